"""The default model's accuracy on clinc150, plain and with an encoder, beside logistic regression."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import shardmill
from harness.bench import WORK, Row
from harness.models import SPLITS, public_data, run_peer, split_files, train, write_spec

# The options of the feature, and what the peer learns from.
_CASES = {
    "plain": ({}, "TF-IDF"),
    "encoder": ({"encoder": "sentence-transformers/all-MiniLM-L6-v2"}, "the same vectors"),
}


def _write_vectors(dataset: str, path: Path) -> Path:
    """Copy the encoder's vectors and the labels from the shards to a file that the peer can read."""
    data, arrays = shardmill.Dataset.open(dataset), {}
    for split in SPLITS:
        (batch,) = data.batches(split, data.num_rows(split))
        arrays |= {f"{split}_vectors": batch["text"], f"{split}_labels": batch["label"]}
    np.savez(path, **arrays)
    return path


def rows(*names: str) -> Iterator[Row]:
    """Yield, for each of the named cases or for both, by how many points our accuracy is above the peer's."""
    if not set(names) <= set(_CASES):
        sys.exit(f"The cases of text are {', '.join(_CASES)}.")
    if not (data := public_data("clinc150")):
        return
    for name in names or _CASES:
        (options, inputs), folder = _CASES[name], WORK / f"clinc150-{name}"
        spec = {
            "name": "clinc150",
            "sources": split_files(data),
            "label": {"column": "intent", "task": "multiclass"},
            "features": {"text": {"type": "text", **options}},
        }
        ours = train(write_spec(folder, spec))
        given = _write_vectors(ours.dataset, folder / "vectors.npz") if options else data
        peer = run_peer(folder / "peers.json", "peers/logistic.py", given)
        yield Row(
            f"clinc150, {name}, accuracy",
            f"{ours.metrics['accuracy']:.2%} in {ours.seconds:.1f} s",
            f"logistic regression on {inputs} {peer['accuracy']:.2%} in {peer['seconds']:.1f} s",
            100 * (ours.metrics["accuracy"] - peer["accuracy"]),
            -1,
            unit=" points",
        )
