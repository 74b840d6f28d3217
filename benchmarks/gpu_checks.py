"""Check the trainer on a GPU: its scores beside a CPU's, resuming after a kill, and its speed from shards.

Prints what each check found, and exits with 1 if any has failed. The `cnn` needs MNIST's four files in the
folder `mnist` under SHARDMILL_TEST_DATA.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from harness.bench import ENVIRONMENT, HERE, SHARDMILL, WORK, Row
from harness.measure import measure
from harness.models import public_data, write_spec
from quality.clicks import workload

_PRECISIONS = ("float32", "mixed_bfloat16", "mixed_float16")
_BATCH_SIZES = (4096, 65_536)
_SCORE_MARGIN = 0.005  # of AUC or accuracy
_LOSS_MARGIN = 1.01


def _specs(options: argparse.Namespace) -> Iterator[tuple[str, Path]]:
    """Yield the title and the spec of each model, with no store yet."""
    train = {"backend": options.backend, "epochs": options.epochs}
    clicks = workload(options.rows)
    document = json.loads(clicks.read_text()) | {"train": train}
    document["sources"] = [each | {"path": str(clicks.parent / each["path"])} for each in document["sources"]]
    documents = {f"`{kind}` on clicks": document | {"model": {"type": kind}} for kind in ("mlp", "auto")}
    if folder := public_data("mnist"):
        files = {name: str(next(folder.glob(f"train-{name}s*"))) for name in ("image", "label")}
        documents["`cnn` on MNIST"] = {
            "name": "mnist",
            "sources": [{"arrays": files}],
            "label": {"column": "label", "task": "multiclass"},
            "features": {"image": {"type": "image", "shape": [28, 28, 1]}},
            "model": {"type": "cnn"},
            "train": train,
        }
    for title, each in documents.items():
        shutil.rmtree(WORK / "gpu", ignore_errors=True)
        yield title, write_spec(WORK / "gpu", each)


def _command(spec: Path, **train: object) -> list[object]:
    settings = (f"--set=train.{key}={value}" for key, value in train.items())
    return [SHARDMILL, "run", spec, "--until", "train", "--json", *settings]


def _best_epoch(command: list[object]) -> dict[str, float]:
    """Train afresh unless it has begun, and return the net's eval metrics in its best epoch."""
    folder = Path(json.loads(measure(command, env=ENVIRONMENT, memory=False).stdout)["training"])
    info = json.loads((folder / "artifact.json").read_text())["info"]
    shutil.rmtree(folder)
    return info["history"][info["best_epoch"] - 1]


def _score_rows(title: str, spec: Path, device: str) -> Iterator[Row]:
    on_cpu = _best_epoch(_command(spec, device="cpu"))
    metric = "auc" if "auc" in on_cpu else "accuracy"
    for precision in _PRECISIONS:
        ours, theirs = _best_epoch(_command(spec, device=device, precision=precision))[metric], on_cpu[metric]
        cells = f"{title}, {precision}: {metric}", f"{ours:.4f}", f"CPU {theirs:.4f}"
        yield Row(*cells, ours - theirs, -_SCORE_MARGIN, unit="", digits=4)


def _resume_row(title: str, spec: Path, device: str) -> Row:
    """Kill a run at its first checkpoint, and compare the run that resumes it with an unbroken one."""
    command = _command(spec, device=device, checkpoint_every=20)
    unbroken = _best_epoch(command)["loss"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=ENVIRONMENT, **quiet) as run:
        while run.poll() is None and not any(spec.parent.glob(".shardmill/train/*/checkpoints/[!.]*")):
            time.sleep(0.02)
        run.kill()
    if any(spec.parent.glob(".shardmill/train/*/artifact.json")) or run.returncode >= 0:
        sys.exit("The run ended before it could be killed. Give more --rows.")
    resumed = _best_epoch(command)["loss"]
    cells = f"{title}, loss after a kill", f"{resumed:.5f}", f"unbroken {unbroken:.5f}"
    return Row(*cells, resumed / unbroken, _LOSS_MARGIN, at_most=True, digits=4)


def _rows(options: argparse.Namespace) -> Iterator[Row]:
    for number, (title, spec) in enumerate(_specs(options)):
        yield from _score_rows(title, spec, options.device)
        if not number:
            yield _resume_row(title, spec, options.device)


def main() -> int:
    """Print the tables, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["tensorflow", "jax"], default="jax")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="cpu only tries the script")
    parser.add_argument("--rows", type=int, default=2_000_000, help="of the click log")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200, help="in each turn that is timed")
    options, met = parser.parse_args(), True
    print("| Check | On the device | Compared with | Result | Floor | Met |\n|---|---|---|---|---|---|")
    for row in _rows(options):
        print(row, flush=True)
        met &= row.met
    for size in _BATCH_SIZES:
        print(flush=True)
        chosen = (f"--{key}={getattr(options, key)}" for key in ("backend", "device", "steps"))
        script = [sys.executable, HERE / "train_device.py", *chosen, f"--batch-size={size}", "--data=clicks"]
        met &= subprocess.run(script, check=False).returncode == 0
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
