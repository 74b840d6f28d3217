"""Read a dataset as batches of NumPy arrays."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from shardmill.dataset.columns import Column, unpack
from shardmill.dataset.shards import Manifest
from shardmill.dataset.stream import Request, SplitStream, pooled_copy
from shardmill.errors import ShardmillError, SpecError, suggest
from shardmill.spec.load import GivenSpec, load_spec
from shardmill.storage.files import StorePath, as_path
from shardmill.store.artifacts import Store

if TYPE_CHECKING:
    import pandas as pd


class Dataset:
    """The shards that a run made, to be read as batches of NumPy arrays.

        data = shardmill.Dataset.open("pipeline.yaml")
        for batch in data.batches("train", 1024, shuffle=True, epochs=3):
            train_step(batch["distance"], batch["label"])

    Reading imports no TensorFlow, so any framework can train on the batches. It streams, so the dataset need
    not fit in memory. For a `tf.data.Dataset`, pass this object to `input_fn`.
    """

    def __init__(self, folder: StorePath) -> None:
        self._folder = folder
        self._manifest = Manifest.load(folder)

    @classmethod
    def open(cls, path: GivenSpec | StorePath) -> "Dataset":
        """Open a dataset, given its folder or the spec that made it, as a file or a dictionary.

            Dataset.open("pipeline.yaml")     # the dataset of that spec's latest run
            Dataset.open(summary["dataset"])  # a folder, which may be an s3:// or gs:// URL

        A spec file must be on a local disk. Raise `ShardmillError` if there is no finished dataset.
        """
        if isinstance(path, Mapping):
            if folder := Store(load_spec(path)).latest("materialize"):
                return cls(folder)
            raise ShardmillError("The spec has no dataset yet. Call `shardmill.run` with it first.")
        location = as_path(path).absolute()
        if not isinstance(location, Path) and location.suffix.lower() in (".yaml", ".yml"):
            raise SpecError(f"A spec file must be on a local disk. Download {location} first.")
        if not isinstance(location, Path) or not location.is_file():
            return cls(location)
        folder = Store(load_spec(location)).latest("materialize")
        if folder is None:
            command = f"shardmill run {path} --until materialize"
            raise ShardmillError(f"{path} has no dataset yet. Run `{command}`.")
        return cls(folder)

    def num_rows(self, split: str = "train") -> int:
        """Return the number of rows in a split: "train", "eval" or, if the spec has one, "test"."""
        return self._manifest.splits[self._known(split)].rows

    def steps(self, split: str = "train", batch_size: int = 1024) -> int:
        """Return the number of batches in one epoch of a split, counting a last short one."""
        return Request(batch_size).steps(self.num_rows(split))

    def head(self, split: str = "train", rows: int = 5) -> "pd.DataFrame":
        """Return a split's first rows as a DataFrame, with the transformed values that `batches` gives.

        A column that has several values in a row holds an array in each cell.
        """
        import pandas as pd  # slow to import, and training does without it

        if rows < 0:
            raise ValueError(f"rows must not be negative, and is {rows}.")
        batch = next(self.batches(split, max(1, min(rows, self.num_rows(split)))), {})
        cells = {name: each[:rows] if each.ndim == 1 else list(each[:rows]) for name, each in batch.items()}
        return pd.DataFrame(cells, columns=[column.name for column in self._manifest.columns])

    def batches(
        self,
        split: str = "train",
        batch_size: int = 1024,
        *,
        shuffle: bool = False,
        seed: int = 0,
        epochs: int | None = 1,
        start_step: int = 0,
        worker: int = 0,
        workers: int = 1,
        lanes: int | None = None,
    ) -> Iterator[dict[str, np.ndarray]]:
        """Return an iterator over a split's batches, each a dict of every column's array by name.

            for batch in data.batches("eval", 500):
                print(batch["label"].shape)  # (500,), until an epoch's last batch

        The order depends only on the dataset and the arguments, and is the same as `input_fn` gives.

        - `batch_size` is the rows in a batch, over all workers. An epoch's last batch may be short.
        - `shuffle` gives each epoch an order of its own, which `seed` determines.
        - `epochs` is the number of passes over the split, or None to repeat it for ever.
        - `start_step` skips so many batches without reading them, to resume. It counts on across epochs.
        - `worker` says which of `workers` processes this is, from 0. Each gets an equal part of every batch.
          All get the same number of batches, so a worker's last of an epoch may be empty.
        - `lanes` is the number of equal parts that an epoch is cut into, by default `workers`. It must be a
          multiple of `workers` and divide `batch_size`. For a given value, any number of workers see the
          same batches.

        An empty split gives no batches, and cannot be repeated for ever. A bad argument raises `ValueError`
        at the call, and a missing or damaged shard raises `ShardmillError`.
        """
        lanes = workers if lanes is None else lanes
        request = Request(batch_size, shuffle, seed, epochs, start_step, worker, workers, lanes)
        return self._batches(self._stream(split, request), request.worker_batch_size)

    def _batches(self, stream: SplitStream, size: int) -> Iterator[dict[str, np.ndarray]]:
        """Cut runs into batches. This is apart from `batches`, so that bad arguments fail at the call."""
        names = [column.name for column in self._manifest.columns]
        for run in stream.runs(lambda run: run):
            packed = {group.name: _delivered(run.packed[group.name], group.first) for group in stream.groups}
            arrays = unpack(stream.groups, packed)
            for start in range(0, run.steps * size, size):
                yield {name: arrays[name][start : start + size] for name in names}

    def _stream(self, split: str, request: Request) -> SplitStream:
        return SplitStream(self._folder, self._manifest, self._known(split), request)

    def _known(self, split: str) -> str:
        """Return a split's name, or raise `ValueError` if the dataset has no such split."""
        if split not in self._manifest.splits:
            raise ValueError(f"There is no split {split!r}. {suggest(str(split), self._manifest.splits)}")
        return split

    def __repr__(self) -> str:
        rows = ", ".join(f"{name}={split.rows:,}" for name, split in self._manifest.splits.items())
        return f"<Dataset {self._folder} ({rows})>"


def _delivered(array: np.ndarray, column: Column) -> np.ndarray:
    """Convert an array from a column's stored type to the one that readers give."""
    if column.dtype == "text":
        text = pa.array(array.ravel(), pa.large_binary()).cast(pa.large_string())
        return text.to_numpy(zero_copy_only=False).reshape(array.shape)
    return array if column.stored == column.dtype else pooled_copy(array, column.dtype)
