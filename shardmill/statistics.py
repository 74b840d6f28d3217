"""Statistics that ingest takes of each chunk of train rows, and that analyze merges in bounded memory.

A chunk's statistics are its *partials*. Their file is Arrow IPC with one record batch for each field. The
batch's metadata holds a `Summary`, and its rows are counted *items*: tokens, or points that each stand for
the numbers around them. A point is stored as its eight bytes, so that all batches have one small schema.
"""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import limits
from shardmill.arrays import coded, floats, hash_bytes, is_coded, is_empty, is_list, lengths_of
from shardmill.errors import DataError
from shardmill.spellings import one_spelling
from shardmill.storage.files import FileEntry, StorePath, open_arrow, writing
from shardmill.token_keys import keys_of, tokens_of

# Each point stands for at most 1/1024 of a chunk, ten times finer than tft.quantiles' default epsilon.
_POINTS = 1024
_SCHEMA = pa.schema([("item", pa.binary()), ("count", pa.int32())])
_POINT_OFFSETS = pa.py_buffer(8 * np.arange(_POINTS + 1, dtype=np.int32))


def signed_log(values: np.ndarray) -> np.ndarray:
    """Return log(1 + |x|) with the sign of x, which is defined for zero and negative numbers too."""
    return np.copysign(np.log1p(np.abs(values)), values)


@dataclass(frozen=True)
class Moments:
    """The count, mean and spread of some numbers. Adding two gives those of both sets together."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # sum of squared distances from the mean

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        """Return the moments of values without NaN. They are all 0 if there is no value."""
        if not values.size:
            return cls()
        # Relative to the first value, so that a constant column has exactly no spread.
        shifted = values - values[0]
        mean = shifted.sum() / values.size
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
        """The standard deviation of the population, or 0 if there is no value."""
        return (self.squares / self.count) ** 0.5 if self.count else 0.0


@dataclass(frozen=True)
class Summary:
    """A column's statistics of fixed size, which merge by adding. Tokens have only `longest`.

    It has both the plain and the logarithmic moments, so that switching `log` reads no source again.
    """

    plain: Moments = Moments()
    logged: Moments = Moments()  # of `signed_log`
    low: float = np.inf
    high: float = -np.inf
    longest: int = 0  # of the column's lists

    def __add__(self, other: "Summary") -> "Summary":
        low, high = min(self.low, other.low), max(self.high, other.high)
        longest = max(self.longest, other.longest)
        return Summary(self.plain + other.plain, self.logged + other.logged, low, high, longest)


class ColumnPartials(NamedTuple):
    """A column's statistics in one chunk. Its `items` are an Arrow array of tokens, or NumPy's of points."""

    summary: Summary
    items: pa.Array | np.ndarray
    counts: np.ndarray


def token_counts(tokens: pa.DictionaryArray) -> tuple[pa.Array, np.ndarray]:
    """Return the tokens that occur and their counts, without the missing one. A token may be listed twice."""
    counts = np.bincount(tokens.indices.to_numpy(), minlength=len(tokens.dictionary))
    used = (counts > 0) & ~(missing := is_empty(tokens.dictionary))
    if len(used) > 1 and missing[-1] and used[:-1].all():  # as is usual, and then no copy is needed
        return tokens.dictionary[:-1], counts[:-1]
    return tokens.dictionary.filter(used), counts[used]


def summarize(column: pa.Array) -> ColumnPartials:
    """Return the statistics of a typed column of numbers or tokens, or of lists of them."""
    longest = 0
    if is_list(column.type):
        column, longest = column.flatten(), int(lengths_of(column).max(initial=0))
    if isinstance(column, pa.DictionaryArray) and not is_coded(column):
        tokens, counts = token_counts(column)
        return ColumnPartials(Summary(longest=longest), one_spelling(tokens), counts)
    values, logs = _sorted_with_logs(column)
    middles, counts = _even_parts(len(values))
    low, high = (float(values[0]), float(values[-1])) if values.size else (np.inf, -np.inf)
    return ColumnPartials(
        Summary(Moments.of(values), Moments.of(logs), low, high, longest), values[middles], counts
    )


@functools.lru_cache(maxsize=64)
def _even_parts(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut so many values into a part for each point, and return each part's middle and its size."""
    edges = np.linspace(0, count, min(count, _POINTS) + 1).astype(np.int64)
    return (edges[:-1] + edges[1:]) // 2, np.diff(edges)


def _sorted_with_logs(numbers: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers without NaN in order, and the `signed_log` of each."""
    if is_coded(numbers := coded(numbers)):
        distinct = floats(numbers.dictionary)[:-1]
        counts = np.bincount(numbers.indices.to_numpy(), minlength=len(distinct))[: len(distinct)]
        return distinct.repeat(counts), signed_log(distinct).repeat(counts)
    values = np.sort(floats(numbers))
    values = values[: values.searchsorted(np.nan)]
    return values, signed_log(values)


def write_partials(path: StorePath, partials: Mapping[str, ColumnPartials]) -> FileEntry:
    """Write the statistics of a chunk's columns into a file."""
    schema = _SCHEMA.with_metadata({"fields": json.dumps(list(partials))})
    with writing(path) as file, file.for_arrow() as sink, pa.ipc.new_file(sink, schema) as writer:
        for summary, items, counts in partials.values():
            if isinstance(items, np.ndarray):
                stored = pa.Array.from_buffers(
                    pa.binary(), len(items), [None, _POINT_OFFSETS, pa.py_buffer(items)]
                )
                metadata = {"numbers": json.dumps(summary, default=vars)}
            else:
                stored, metadata = items.cast(pa.binary()), {"longest": str(summary.longest)}
            writer.write_batch(pa.record_batch([stored, counts.astype(np.int32)], _SCHEMA), metadata)
    return file.entry


def read_partials(path: StorePath, names: Sequence[str]) -> Iterator[tuple[str, ColumnPartials]]:
    """Yield the name and the statistics of each of the named columns in a file."""
    with pa.OSFile(str(path)) if isinstance(path, Path) else open_arrow(path) as file:
        reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
        positions = _positions(reader.schema.metadata[b"fields"])
        for name in names:
            batch, metadata = reader.get_batch_with_custom_metadata(positions[name])
            items, counts = batch.columns
            if b"numbers" in metadata:
                values = json.loads(metadata[b"numbers"])
                summary = Summary(**values | {key: Moments(**values[key]) for key in ("plain", "logged")})
                items = np.frombuffer(items.buffers()[2], float, len(items))
            else:
                summary = Summary(longest=int(metadata[b"longest"]))
            yield name, ColumnPartials(summary, items, counts.to_numpy())


@functools.lru_cache(maxsize=1)
def _positions(fields: bytes) -> dict[str, int]:
    return {name: n for n, name in enumerate(json.loads(fields))}


_COUNTS = pa.schema([("token", pa.large_binary()), ("count", pa.int64())])
_SPILL_BUCKETS = 64
_KEYED_AT_ONCE = 2**15
_QUANTILE_POINTS = 2**15
# Most frequent first, and ties in reverse byte order, as tft.vocabulary has it.
_VOCABULARY_ORDER = [("count", "descending"), ("token", "descending")]


def _size(tokens: pa.Array) -> int:
    """Return the number of tokens, with long ones counting for more, so that bytes are bounded too."""
    return max(len(tokens), tokens.get_total_buffer_size() // 48)


def _exact_keys(tokens: pa.Array) -> np.ndarray | None:
    """Return the tokens' keys, or None if any of them is not exact."""
    parts = [np.zeros(0, np.uint64)]
    for start in range(0, len(tokens), _KEYED_AT_ONCE):
        keys, hashed = keys_of(tokens.slice(start, _KEYED_AT_ONCE))
        if hashed.size:
            return None
        parts.append(keys)
    return np.concatenate(parts)


def _sum_by_token(tokens: pa.Array, counts: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """Return each token once, with the sum of its counts."""
    encoded = tokens.dictionary_encode()
    totals = np.zeros(len(encoded.dictionary), np.int64)
    np.add.at(totals, encoded.indices.to_numpy(), counts)
    return encoded.dictionary, totals


def _sum_by_key(keys: np.ndarray, counts: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """Return each exact key's token once, with the sum of its counts. Sorting alone sums those that are 1."""
    ordered = np.sort(keys)
    starts = np.flatnonzero(np.concatenate([[len(keys) > 0], ordered[1:] != ordered[:-1]]))
    distinct, totals = ordered[starts], np.diff(starts, append=len(keys))
    others = np.flatnonzero(counts != 1)
    others = others[keys[others].argsort()]  # in order, they are found within the processor's cache
    np.add.at(totals, distinct.searchsorted(keys[others]), counts[others] - 1)
    return tokens_of(distinct), totals


class TokenCounter:
    """Sums the counts of tokens exactly, in bounded memory.

    Past `capacity` distinct tokens, the counts spill to files by a hash of the token, and the files are
    summed one by one. A file that is too large spills in its turn, one `depth` down, by other bits of the
    hash.
    """

    def __init__(self, spill_folder: Path, capacity: int = 500_000, depth: int = 0) -> None:
        self._folder, self._capacity, self._depth = spill_folder, capacity, depth
        self._tokens: list[pa.Array] = []
        self._counts: list[np.ndarray] = []
        self._held_size = 0
        self._spilled = False

    def add(self, tokens: pa.Array, counts: np.ndarray) -> None:
        """Add one chunk's tokens, with their counts."""
        self._hold(tokens, counts)
        if self._held_size > 2 * self._capacity or len(self._tokens) > 1000:
            tokens, counts = self._sum()
            pa.default_memory_pool().release_unused()  # Arrow would keep the parts' room a while
            is_too_large = _size(tokens) > self._capacity and len(tokens) > _SPILL_BUCKETS
            (self._spill if is_too_large else self._hold)(tokens, counts)

    def _hold(self, tokens: pa.Array, counts: np.ndarray) -> None:
        self._tokens.append(tokens.cast(pa.large_binary()))
        self._counts.append(counts)
        self._held_size += _size(tokens)

    def _sum(self) -> tuple[pa.Array, np.ndarray]:
        """Return the tokens in memory with the sum of each one's counts, and let go of them."""
        tokens = pa.chunked_array(self._tokens, pa.large_binary()).combine_chunks()
        counts = np.concatenate([np.zeros(0, np.int64), *self._counts])
        self._tokens, self._counts, self._held_size = [], [], 0
        keys = _exact_keys(tokens)
        return _sum_by_token(tokens, counts) if keys is None else _sum_by_key(keys, counts)

    def _spill(self, tokens: pa.Array, counts: np.ndarray) -> None:
        """Append each token's count to the file of its hash bucket."""
        self._spilled = True
        self._folder.mkdir(parents=True, exist_ok=True)
        rows = pa.record_batch([tokens, counts], _COUNTS)
        hashes = hash_bytes(tokens) >> np.uint64(6 * self._depth)
        buckets = (hashes % np.uint64(_SPILL_BUCKETS)).astype(np.uint8)
        for bucket in range(_SPILL_BUCKETS):
            with (self._folder / f"{bucket}.arrows").open("ab") as file:
                file.write(rows.filter(buckets == bucket).serialize())

    def totals(self) -> Iterator[pa.Table]:
        """Yield tables of `token` and `count`, which between them hold each token once."""
        if not self._spilled:
            yield pa.table([*self._sum()], schema=_COUNTS)
            return
        self._spill(*self._sum())
        for bucket in range(_SPILL_BUCKETS):
            path = self._folder / f"{bucket}.arrows"
            counter = TokenCounter(self._folder / str(bucket), self._capacity, self._depth + 1)
            with pa.OSFile(str(path)) as file:
                for message in pa.ipc.MessageReader.open_stream(file):
                    tokens, counts = pa.ipc.read_record_batch(message, _COUNTS).columns
                    counter.add(tokens, counts.to_numpy())
            path.unlink()
            yield from counter.totals()

    def vocabulary(self, name: str, top_k: int | None, min_count: int | None) -> pa.Table:
        """Return the `top_k` commonest tokens that occur `min_count` times or more, with their counts.

        Without `top_k`, raise DataError for the feature `name` if there are more than a vocabulary may hold.
        """
        kept: list[pa.Table] = []
        for counts in self.totals():
            kept.append(counts.filter(pc.greater_equal(counts["count"], min_count or 0)))
            size = sum(map(len, kept))
            if top_k and size > 2 * top_k:
                kept = [_commonest(pa.concat_tables(kept), top_k)]
            elif not top_k and size > limits.VOCABULARY_TOKENS:
                raise DataError(
                    f"features.{name} has more than {limits.VOCABULARY_TOKENS:,} distinct values, the limit "
                    "for a vocabulary. Give it `top_k`, `min_count` or `hash_buckets`."
                )
        return _commonest(pa.concat_tables(kept), top_k)


def _commonest(counts: pa.Table, top_k: int | None) -> pa.Table:
    """Return the `top_k` commonest tokens with their counts, in a vocabulary's order."""
    # Most need not be sorted. Arrow pads a slice's file with what follows it, though, and keys hash that.
    if top_k and len(counts) > (needed := top_k + 64):
        numbers = counts["count"].to_numpy()
        counts = counts.filter(numbers >= np.partition(numbers, -needed)[-needed])
    counts = counts.combine_chunks()
    if (keys := _exact_keys(counts["token"].combine_chunks())) is None:
        return counts.sort_by(_VOCABULARY_ORDER)[:top_k]
    by_token = keys.byteswap().argsort()  # with its first byte highest, a key sorts as its token does
    return counts.take(by_token[counts["count"].to_numpy()[by_token].argsort(kind="stable")][::-1])[:top_k]


class QuantileSketch:
    """Merges the points of many chunks into quantiles, thinning them now and then to bound its memory."""

    def __init__(self) -> None:
        self._points: list[np.ndarray] = []
        self._counts: list[np.ndarray] = []

    def add(self, points: np.ndarray, counts: np.ndarray) -> None:
        """Add one chunk's points, with their counts."""
        self._points.append(points)
        self._counts.append(counts.astype(float))
        if len(self._points) > 256:
            total = sum(counts.sum() for counts in self._counts)
            if total:
                points = self.quantiles((np.arange(_QUANTILE_POINTS) + 0.5) / _QUANTILE_POINTS)
                self._points, self._counts = [points], [np.full(_QUANTILE_POINTS, total / _QUANTILE_POINTS)]

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        """Return for each share the least value that so much of the data does not exceed.

        At least one point must have been added.
        """
        points = np.concatenate(self._points)
        order = np.argsort(points, kind="stable")
        ranks = np.cumsum(np.concatenate(self._counts)[order])
        return points[order].take(np.searchsorted(ranks, shares * ranks[-1] * (1 - 1e-12)), mode="clip")


# What merges the items of many chunks, where their summaries are not enough.
Merger = TokenCounter | QuantileSketch


# Outliers are few distinct values, although a sentinel among them may fill any share of the rows.
_OUTLYING_POINTS, _OUTLYING_SHARE = 3, 1 / 8
# How many times farther out than all other values an outlier lies: at the least, at the least among a handful
# of values (as week 52 is no outlier among weeks 1 and 2), and where nothing else speaks for it.
_LEAST_GAP, _HANDFUL_GAP, _SURE_GAP = 15, 200, 10_000
_HANDFUL = 8
# The values that vary must be this many, and this share of all, to show what their tail is like.
_TELLING_COUNT, _TELLING_SHARE = 100, 0.05
# A value within this share of the others' size may be the next of a series, as 20240101 follows 20231231.
_SAME_SIZE = 0.01


def inlier_range(points: np.ndarray, counts: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """Return the least and the greatest of a distribution's values that are no far outliers.

    The `points` each stand for `counts` values, and `low` and `high` are the exact extremes. Without an
    outlier, those two are the result.

    A far outlier lies beyond an empty stretch that is many times as wide as all the values before it. The
    heavier their tail, the wider it must be, so that a price or a count has none. Distances are taken from
    the middle of the distinct values, which neither a sentinel nor a mass of zeros can move.
    """
    values, places = np.unique(np.append(points, [low, high]), return_inverse=True)
    weights = np.bincount(places[:-2], counts, len(values))
    if len(values) <= 2:  # a constant or a flag has no spread to judge by, only a size
        near, far = sorted((low, high), key=abs)
        return (near, near) if abs(far) > _SURE_GAP * (abs(near) or _SURE_GAP) else (low, high)
    middle = values[(len(values) - 1) // 2]
    order = np.argsort(np.abs(values - middle), kind="stable")
    values, weights, distances = values[order], weights[order], np.abs(values[order] - middle).tolist()
    most = min(max(_OUTLYING_POINTS, int(len(values) * _OUTLYING_SHARE)), len(values) // 2)
    for kept in range(len(values) - most, len(values)):
        if distances[kept] <= _LEAST_GAP * (reach := distances[kept - 1]):
            continue
        varying = weights[:kept].sum() - weights[:kept].max()
        gap = (_LEAST_GAP if kept > _HANDFUL else _HANDFUL_GAP) * reach / distances[kept // 2]
        is_telling = varying >= max(_TELLING_COUNT, _TELLING_SHARE * weights.sum())
        if not is_telling or distances[kept] < _SAME_SIZE * abs(middle):
            gap = _SURE_GAP
        if distances[kept] > min(gap, _SURE_GAP) * reach:
            return float(values[:kept].min()), float(values[:kept].max())
    return low, high
