"""Shardmill turns raw data into sharded TFRecords and a servable model, as one spec file describes.

    import shardmill

    summary = shardmill.run("pipeline.yaml")                   # build whatever is out of date
    batches = shardmill.input_fn(summary["dataset"], "train")  # the shards, as a tf.data.Dataset
    scores = shardmill.load("pipeline.yaml").predict(rows)     # the live model's answers for raw rows

`Dataset` reads the same shards as NumPy arrays, and `read_tfrecords` reads TFRecords from elsewhere. Only the
names in `__all__` are public.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shardmill.errors import ShardmillError

if TYPE_CHECKING:
    from shardmill.dataset.reader import Dataset
    from shardmill.dataset.tf_input import input_fn
    from shardmill.serving.model import Model, load
    from shardmill.to_numpy.tfrecords import read_tfrecords

__all__ = ["Dataset", "Model", "ShardmillError", "input_fn", "load", "read_tfrecords", "run"]

# The module that defines each name.
_LAZY = {
    "Dataset": "shardmill.dataset.reader",
    "Model": "shardmill.serving.model",
    "input_fn": "shardmill.dataset.tf_input",
    "load": "shardmill.serving.model",
    "read_tfrecords": "shardmill.to_numpy.tfrecords",
    "pipeline": "shardmill._flows.automation.flow",  # only as the entrypoint of a Prefect deployment
}


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used, so that `import shardmill` stays instant."""
    if name not in _LAZY:
        raise AttributeError(f"module 'shardmill' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def run(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    *,
    until: str | None = None,
    force: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    trial: str | None = None,
) -> dict[str, Any]:
    """Run a spec's stages as a Prefect flow, and return the summary that `shardmill run --json` prints.

        summary = shardmill.run("pipeline.yaml", overrides={"train.epochs": 5})
        print(summary["metrics"], summary["published_model"])

    A stage whose inputs have not changed is taken from the store, so it is cheap to call this again.

    - `spec` is the path of the spec file, or the spec as a dictionary, whose paths start from the working
      folder.
    - `until` names the last stage to run, such as "materialize". It overrides the spec's own `until`.
    - `force` names a stage to redo even if it is cached. All later stages are redone too.
    - `overrides` maps dotted spec keys to the values that they take in this run.
    - `trial` names the run as a trial, which shares the cache, and neither publishes nor moves the baseline.

    The summary's `outcome` is "done", or "unchanged" if every stage was cached. Any other outcome raises
    `ShardmillError`, whose `summary` says how far the run got.
    """
    launcher = importlib.import_module("shardmill._flows.automation.entry")
    return launcher.run(spec, until=until, force=force, overrides=overrides, trial=trial)
