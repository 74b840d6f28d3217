"""The default model's test error and training time on eight public tables, beside LightGBM and CatBoost."""

import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from harness.bench import HERE, WORK, Row
from harness.measure import measure
from harness.models import PEERS_PYTHON, run_peer, train, write_spec
from workloads.tables import TABLES


def table_folders(names: tuple[str, ...]) -> Iterator[Path]:
    """Yield the folder of each of the named tables, or of all. A table is written on first use."""
    if not set(names) <= set(TABLES):
        sys.exit(f"The tables are {', '.join(TABLES)}.")
    for name in names or TABLES:
        folder = WORK / "tables" / name
        if not (folder / "pipeline.yaml").exists():
            measure([PEERS_PYTHON, HERE / "workloads/tables.py", folder.parent, name], memory=False)
        yield folder


def rows(*names: str) -> Iterator[Row]:
    """Yield a row for each of the named tables, or for all, and then two that sum them up."""
    ratios, seconds = [], {"ours": 0.0, "LightGBM": 0.0, "CatBoost": 0.0}
    for folder in table_folders(names):
        ours, peers = (
            train(folder / "pipeline.yaml"),
            run_peer(folder / "peers.json", "peers/trees.py", folder),
        )
        metric, title = ("rmse", "RMSE") if "rmse" in ours.metrics else ("loss", "log loss")
        ratios.append(ours.metrics[metric] / min(each["error"] for each in peers.values()))
        seconds["ours"] += ours.seconds
        for peer, each in peers.items():
            seconds[peer] += each["seconds"]
        yield Row(
            f"{folder.name}, {title}",
            f"{ours.metrics[metric]:#.4g} in {ours.seconds:.1f} s",
            ", ".join(
                f"{peer} {each['error']:#.4g} in {each['seconds']:.1f} s" for peer, each in peers.items()
            ),
            ratios[-1],
            1.02,
            at_most=True,
            digits=3,
        )
    mean = statistics.geometric_mean(ratios)
    yield Row(f"Error, geometric mean of {len(ratios)}", "", "the better peer", mean, 0.975, True, digits=3)
    yield Row(
        f"Training time, sum of {len(ratios)}",
        f"{seconds['ours']:.0f} s",
        f"CatBoost {seconds['CatBoost']:.0f} s (LightGBM {seconds['LightGBM']:.0f} s)",
        seconds["ours"] / seconds["CatBoost"],
        1,
        at_most=True,
    )


def flattery_rows(*names: str) -> Iterator[Row]:
    """Yield how much lower a table's test loss is when training may make its choices on those very rows."""
    for folder in table_folders(names):
        spec = json.loads((folder / "pipeline.yaml").read_text())
        spec["sources"] = [
            {"path": str(folder / "train.csv"), "split": "train"},
            {"path": str(folder / "test.csv"), "split": "eval"},
            {"path": str(folder / "eval.csv"), "split": "test"},
        ]
        fair = train(folder / "pipeline.yaml").metrics["loss"]
        flattered = train(write_spec(folder / "swapped", spec)).eval_metrics["loss"]
        yield Row(
            f"{folder.name}, loss on the rows that chose",
            f"{flattered:#.4g}",
            f"chosen on other rows {fair:#.4g}",
            100 * (1 - flattered / fair),
            2,
            at_most=True,
            unit="%",
        )
