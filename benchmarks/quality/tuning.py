"""What `shardmill tune` gains for the `mlp` on the public tables, and what importance costs a run."""

import json
import shutil
import time
from collections.abc import Iterator

from harness.bench import ENVIRONMENT, SHARDMILL, Row
from harness.measure import measure
from harness.models import split_files, write_spec
from quality.public_tables import table_folders
from shardmill.spec.load import load_spec, parse_yaml
from shardmill.store.artifacts import Store, open_artifact

TRIALS = 20


def rows(*names: str) -> Iterator[Row]:
    """Yield each table's test error after a search over that before it, and then how many it has lowered."""
    ratios = []
    for folder in table_folders(names):
        document = json.loads((folder / "pipeline.yaml").read_text())
        document |= {"sources": split_files(folder), "model": {"type": "mlp"}}
        search = [SHARDMILL, "tune", write_spec(folder / "tuned", document), "--trials", TRIALS]
        found, errors = measure(search, env=ENVIRONMENT, memory=False), []
        for each in (document, document | (parse_yaml(found.stdout, "the settings") or {})):
            command = [SHARDMILL, "run", write_spec(folder / "tuned", each), "--trial", "judged", "--json"]
            metrics = json.loads(measure(command, env=ENVIRONMENT, memory=False).stdout)["test_metrics"]
            errors.append(metrics.get("rmse", metrics["loss"]))
        ratios.append(errors[1] / errors[0])
        ours = f"{errors[1]:#.4g}, after {found.seconds:.0f} s"
        yield Row(f"{folder.name}, tuned", ours, f"untuned {errors[0]:#.4g}", ratios[-1], 1, True, digits=3)
    lowered = sum(each < 1 for each in ratios)
    yield Row(f"Tables lowered, of {len(ratios)}", "", "", lowered, len(ratios) // 2 + 1, unit="", digits=0)


def importance_rows(*names: str) -> Iterator[Row]:
    """Yield the time of importance, with the model's first call, over that of the rest of a default run."""
    from shardmill._trainer.evaluation.importance import importance
    from shardmill._trainer.learners import LEARNERS
    from shardmill._trainer.train_stage import open_inputs

    for folder in table_folders(names):
        shutil.rmtree(folder / ".shardmill", ignore_errors=True)
        run = measure([SHARDMILL, "run", folder / "pipeline.yaml"], env=ENVIRONMENT, memory=False)
        store = Store(spec := load_spec(folder / "pipeline.yaml"))
        analyzed, dataset, trained = (
            open_artifact(store.latest(each)) for each in ("analyze", "materialize", "train")
        )
        fitted, task, data = open_inputs(analyzed, dataset)
        predictor = LEARNERS[spec.learner](spec, fitted, task).load(trained)
        started = time.perf_counter()
        importance(predictor, data)
        seconds = time.perf_counter() - started
        rest = f"the rest of the run, {run.seconds - seconds:.0f} s"
        yield Row(
            f"{folder.name}, importance",
            f"{seconds:.1f} s",
            rest,
            seconds / (run.seconds - seconds),
            0.25,
            True,
        )
