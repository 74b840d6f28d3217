"""Write datasets without the pipeline, and collect what their readers give."""

import numpy as np

from shardmill import Dataset
from shardmill.dataset.columns import Column, pack
from shardmill.dataset.layouts import make_layout
from shardmill.dataset.shards import MANIFEST, Manifest, Shard, Split, index_path, write_shard

LAYOUTS = ["blocks", "rows"]
ROW = Column.plain("row", "number", "int64")


def write_dataset(folder, columns, values, layout="blocks", shards=3, block_rows=4):
    """Write all of `values` as the train split, with an empty eval split, and open the dataset."""
    coder = make_layout(layout, columns)
    rows, written = len(values[columns[0].name]), []
    for number, chosen in enumerate(np.array_split(np.arange(rows), shards)):
        path = folder / f"train-{number}.tfrecord"
        packed = pack(coder.groups, {name: array[chosen] for name, array in values.items()})
        sums = write_shard(path, coder, [packed], block_rows)[path.name]
        written.append(Shard(path=path.name, index=index_path(path).name, rows=len(chosen), **sums))
    splits = {
        "train": Split(rows=rows, class_rows=None, shards=written),
        "eval": Split(rows=0, class_rows=None, shards=[]),
    }
    manifest = Manifest(layout=layout, task=None, classes=None, columns=columns, splits=splits)
    (folder / MANIFEST).write_text(manifest.model_dump_json())
    return Dataset.open(folder)


def numbered(folder, rows, **options):
    """Write a dataset whose only column, `row`, holds each row's number."""
    return write_dataset(folder, [ROW], {"row": np.arange(rows)}, **options)


def row_numbers(batches):
    """Return the `row` column of each batch as a list."""
    return [np.asarray(batch["row"]).tolist() for batch in batches]


def joined(batches):
    """Return all batches as one."""
    batches = list(batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
