"""Train a model on a table, and score other rows with it, without exporting it."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill._trainer.learners import LEARNERS
from shardmill._trainer.train_stage import open_inputs
from shardmill.store.records import TrainInfo
from tests.support.runs.building import build
from tests.support.waiting import listening


def fit_table(folder, columns, spec, test=None):
    """Train on four fifths of the columns, and stop on the rest. `test` is by default that rest too.

    The result has the `scores` of the `test` rows in their order, training's `info`, and the `notes`.
    """
    table = pa.table(columns)
    cut = len(table) * 4 // 5
    splits = {"train": table[:cut], "eval": table[cut:], "test": pa.table(test) if test else table[cut:]}
    for split, rows in splits.items():
        pq.write_table(rows.append_column("place", [np.arange(len(rows))]), folder / f"{split}.parquet")
    spec = spec | {
        "sources": [{"path": f"{split}.parquet", "split": split} for split in splits],
        "features": spec["features"] | {"place": "keep"},
    }
    with listening() as notes:
        run = build(folder, spec, "train")
    trained = run.artifacts["train"]
    fitted, task, data = open_inputs(run.artifacts["analyze"], run.artifacts["materialize"])
    (batch,) = data.batches("test", len(splits["test"]))
    scores = LEARNERS[run.spec.learner](run.spec, fitted, task).load(trained).scores(batch)
    return SimpleNamespace(
        scores=scores[np.argsort(batch["place"].astype(int))],
        info=trained.info_as(TrainInfo),
        notes="\n".join(notes),
        run=run,
    )
