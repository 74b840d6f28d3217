"""Write shard files with their indexes, and read the manifest that lists them."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
import xxhash
from pydantic import ValidationError

from shardmill.dataset.columns import Column, Packed, row_count
from shardmill.dataset.layouts import Layout
from shardmill.errors import ShardmillError
from shardmill.storage.files import StorePath, for_each, read_json, writing
from shardmill.store.artifacts import Entries
from shardmill.store.records import Record

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# A shard's index file holds one of these for each block.
INDEX = np.dtype([("offset", "<u8"), ("bytes", "<u8"), ("rows", "<u8"), ("xxh3_64", "<u8")])
# A block is small enough that a shuffle window spans a thousand, and large enough that fetching is cheap.
_BLOCK_ROWS = 256
_BLOCK_BYTES = 64 * 1024


class Shard(Record):
    """One shard file. Its `path` and that of its `index` are relative to the dataset's folder."""

    path: str
    index: str
    rows: int
    bytes: int
    xxh3_128: str


class Split(Record):
    """The shards of the train, eval or test split, in the order of an unshuffled epoch."""

    rows: int
    class_rows: list[int] | None  # the rows of each of the manifest's `classes`
    shards: list[Shard]


class Manifest(Record):
    """The content of `manifest.json`: all that a reader needs to know of a dataset."""

    version: int = FORMAT_VERSION
    layout: Literal["blocks", "rows"]
    split_hash: str = "xxh3-sum-v1"
    task: str | None
    classes: list[str] | None
    columns: list[Column]
    splits: dict[str, Split]

    @classmethod
    def load(cls, folder: StorePath) -> "Manifest":
        """Read a dataset folder's manifest. Raise `ShardmillError` if it is absent, broken or too new."""
        document = read_json(folder / MANIFEST)
        version = document.get("version") if isinstance(document, dict) and "splits" in document else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ShardmillError(
                f"{folder} has dataset format {version}, and this Shardmill reads up to "
                f"{FORMAT_VERSION}. Upgrade Shardmill."
            )
        try:
            return cls.model_validate(document)
        except ValidationError:
            raise ShardmillError(
                f"{folder} is not a finished Shardmill dataset: it has no readable {MANIFEST}."
            ) from None


def rows_per_block(row_bytes: float) -> int:
    """Return how many rows of this mean size go into one block."""
    return int(np.clip(_BLOCK_BYTES // max(row_bytes, 1), 1, _BLOCK_ROWS))


def write_shard(path: StorePath, layout: Layout, parts: Iterable[Packed], block_rows: int) -> Entries:
    """Write a shard and its index, and return the size and checksum of each by its name.

    Each of `parts` is cut into blocks by itself, so the last block of each may be short.
    """
    index, offset = [], 0
    with writing(path) as file:
        for packed in parts:
            rows = row_count(packed)
            sizes = [min(block_rows, rows - start) for start in range(0, rows, block_rows)]
            for size, block in zip(sizes, layout.encode(packed, block_rows), strict=True):
                file.write(block)
                index.append((offset, len(block), size, xxhash.xxh3_64_intdigest(block)))
                offset += len(block)
    with writing(beside := index_path(path)) as index_file:
        index_file.write(np.array(index, INDEX).tobytes())
    return {path.name: file.entry, beside.name: index_file.entry}


def index_path(shard: StorePath) -> StorePath:
    """Return the path of a shard's index file."""
    return shard.with_suffix(".index")


def damaged(path: StorePath, fault: str) -> ShardmillError:
    """Return the error for a shard file with a `fault` such as "is missing", and how to rebuild it."""
    return ShardmillError(
        f"The shard file {path} {fault}. Run the spec again with `--force materialize` to rebuild it."
    )


def read_indexes(folder: StorePath, shards: Sequence[Shard]) -> tuple[np.ndarray, np.ndarray]:
    """Return the `INDEX` entries of all blocks of `shards`, and the position in `shards` of each one's shard.

    Raise `ShardmillError` if a file is missing, or if an index does not match the manifest.
    """

    def read(shard: Shard) -> np.ndarray:
        path = folder / shard.index
        try:
            (folder / shard.path).stat()
            content = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise damaged(folder / shard.path, "or its index is missing") from None
        index = np.frombuffer(content, INDEX, len(content) // INDEX.itemsize)
        end_to_end = np.array_equal(np.cumsum(index["bytes"]), index["offset"] + index["bytes"])
        if not end_to_end or (index["rows"].sum(), index["bytes"].sum()) != (shard.rows, shard.bytes):
            raise damaged(path, "does not match the manifest")
        return index

    indexes = for_each(folder, read, shards)
    shard_of = np.repeat(np.arange(len(shards)), list(map(len, indexes)))
    return np.concatenate([np.empty(0, INDEX), *indexes]), shard_of
