"""Mergeable statistics of one chunk of train rows, and the file that holds them.

The file is Arrow IPC with one record batch per field: weighted items (tokens, or points that stand for the
numbers around them) as rows, and the moments as the batch's metadata.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.files import open_arrow
from shardmill.reading.cells import flags, floats, is_list
from shardmill.reading.lists import lengths_of

# Each point stands for at most 1/1024 of a chunk, ten times finer than tft.quantiles' default epsilon.
_POINTS = 1024
_SCHEMA = pa.schema([("token", pa.large_binary()), ("point", pa.float64()), ("count", pa.int64())])


def signed_log(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


@dataclass(frozen=True)
class Moments:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # sum of squared distances from the mean

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        if not values.size:
            return cls()
        # Relative to the first value, so that a constant column has exactly no spread.
        shifted = values - values[0]
        mean = shifted.mean()
        shifted -= mean
        return cls(values.size, float(values[0] + mean), float(np.square(shifted, out=shifted).sum()))

    def __add__(self, other: "Moments") -> "Moments":
        if not self.count or not other.count:
            return self if self.count else other
        count, gap = self.count + other.count, other.mean - self.mean
        squares = self.squares + other.squares + gap * gap * self.count * other.count / count
        return Moments(count, self.mean + gap * other.count / count, squares)

    @property
    def std(self) -> float:
        return (self.squares / self.count) ** 0.5 if self.count else 0.0


@dataclass(frozen=True)
class Summary:
    """Both the plain and the logarithmic moments, so that switching `log` reads no source again."""

    plain: Moments = field(default_factory=Moments)
    logged: Moments = field(default_factory=Moments)
    low: float = np.inf
    high: float = -np.inf
    longest: int = 0

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            self.plain + other.plain,
            self.logged + other.logged,
            min(self.low, other.low),
            max(self.high, other.high),
            max(self.longest, other.longest),
        )


Summarized = tuple[Summary, pa.RecordBatch]


def token_counts(tokens: pa.DictionaryArray) -> tuple[pa.Array, np.ndarray]:
    """The tokens that occur, without the missing one. A token may be listed more than once."""
    counts = np.bincount(tokens.indices.to_numpy(), minlength=len(tokens.dictionary))
    used = (counts > 0) & flags(pc.greater(pc.binary_length(tokens.dictionary), 0))
    return tokens.dictionary.filter(used), counts[used]


def summarize(column: pa.Array) -> Summarized:
    longest = 0
    if is_list(column.type):
        column, longest = column.flatten(), int(lengths_of(column).max(initial=0))
    if pa.types.is_dictionary(column.type):
        tokens, counts = token_counts(column)
        items = [tokens, pa.nulls(len(tokens), pa.float64()), counts]
        return Summary(longest=longest), pa.record_batch(items, _SCHEMA)
    values = np.sort(floats(column))
    values = values[: np.searchsorted(values, np.nan)]
    edges = np.linspace(0, len(values), min(len(values), _POINTS) + 1).astype(np.int64)
    points = values[(edges[:-1] + edges[1:]) // 2]
    low, high = (float(values[0]), float(values[-1])) if values.size else (np.inf, -np.inf)
    summary = Summary(Moments.of(values), Moments.of(signed_log(values)), low, high, longest)
    return summary, pa.record_batch(
        [pa.nulls(len(points), pa.large_binary()), points, np.diff(edges)], _SCHEMA
    )


def write_partials(path: Path, rows: pa.RecordBatch, names: Sequence[str]) -> dict[str, Summarized]:
    """Returns what it wrote."""
    written = {name: summarize(rows[name]) for name in names}
    with pa.ipc.new_file(path, _SCHEMA.with_metadata({"fields": json.dumps(list(names))})) as writer:
        for summary, items in written.values():
            writer.write_batch(items, custom_metadata={"summary": json.dumps(asdict(summary))})
    return written


def read_partials(path: Path, names: Sequence[str]) -> Iterator[tuple[str, Summary, pa.RecordBatch]]:
    with pa.OSFile(str(path)) if isinstance(path, Path) else open_arrow(path) as file:
        reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
        positions = {name: n for n, name in enumerate(json.loads(reader.schema.metadata[b"fields"]))}
        for name in names:
            items, metadata = reader.get_batch_with_custom_metadata(positions[name])
            values = json.loads(metadata[b"summary"])
            moments = {key: Moments(**values[key]) for key in ("plain", "logged")}
            yield name, Summary(**{**values, **moments}), items
