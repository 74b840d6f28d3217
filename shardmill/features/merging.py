"""Merge token counts and quantile points of any number of chunks in bounded memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import limits
from shardmill.errors import DataError
from shardmill.reading.splits import hash_bytes

_COUNTS = pa.schema([("token", pa.large_binary()), ("count", pa.int64())])
_SPILL_BUCKETS = 64
_QUANTILE_POINTS = 2**15
# Most frequent first, and ties in reverse byte order, as tft.vocabulary has it.
_VOCABULARY_ORDER = [("count", "descending"), ("token", "descending")]


class TokenCounter:
    """Exact counts. Past `capacity` distinct tokens they spill to files by hash, summed one by one."""

    def __init__(self, spill_folder: Path, capacity: int = 500_000, depth: int = 0) -> None:
        self._folder, self._capacity, self._depth = spill_folder, capacity, depth
        self._held: list[pa.RecordBatch] = []
        self._held_size = 0
        self._spilled = False

    def add(self, items: pa.RecordBatch) -> None:
        self._held.append(items.select(_COUNTS.names))
        # Long tokens count for more, so that memory is bounded in bytes too.
        self._held_size += max(items.num_rows, items.nbytes // 64)
        if self._held_size > 2 * self._capacity or len(self._held) > 1000:
            summed = self._sum()
            if (
                max(summed.num_rows, summed.nbytes // 64) > self._capacity
                and summed.num_rows > _SPILL_BUCKETS
            ):
                self._spill(summed)
            else:
                self._held, self._held_size = summed.to_batches(), max(summed.num_rows, summed.nbytes // 64)

    def _sum(self) -> pa.Table:
        held = pa.Table.from_batches(self._held, _COUNTS)
        self._held, self._held_size = [], 0
        encoded = held["token"].combine_chunks().dictionary_encode()
        counts = np.zeros(len(encoded.dictionary), np.int64)
        np.add.at(counts, encoded.indices.to_numpy(), held["count"].to_numpy())
        return pa.table([encoded.dictionary, counts], _COUNTS.names)

    def _spill(self, counts: pa.Table) -> None:
        self._spilled = True
        self._folder.mkdir(parents=True, exist_ok=True)
        hashes = hash_bytes(counts["token"].combine_chunks()) >> np.uint64(6 * self._depth)
        buckets = (hashes % np.uint64(_SPILL_BUCKETS)).astype(np.uint8)
        ordered = counts.take(np.argsort(buckets, kind="stable"))
        start = 0
        for bucket, size in enumerate(np.bincount(buckets, minlength=_SPILL_BUCKETS)):
            with (self._folder / f"{bucket}.arrows").open("ab") as file:
                for batch in ordered.slice(start, size).to_batches():
                    file.write(batch.serialize())
            start += size

    def totals(self) -> Iterator[pa.Table]:
        """Tables of `token` and `count` that hold each token once."""
        if not self._spilled:
            yield self._sum()
            return
        self._spill(self._sum())
        for bucket in range(_SPILL_BUCKETS):
            path = self._folder / f"{bucket}.arrows"
            counter = TokenCounter(self._folder / str(bucket), self._capacity, self._depth + 1)
            with pa.OSFile(str(path)) as file:
                for message in pa.ipc.MessageReader.open_stream(file):
                    counter.add(pa.ipc.read_record_batch(message, _COUNTS))
            path.unlink()
            yield from counter.totals()

    def vocabulary(self, name: str, top_k: int | None, min_count: int | None) -> pa.Table:
        kept: list[pa.Table] = []
        for counts in self.totals():
            kept.append(counts.filter(pc.greater_equal(counts["count"], min_count or 0)))
            size = sum(map(len, kept))
            if top_k and size > 2 * top_k:
                kept = [pa.concat_tables(kept).sort_by(_VOCABULARY_ORDER)[:top_k].combine_chunks()]
            elif not top_k and size > limits.VOCABULARY_TOKENS:
                raise DataError(
                    f"features.{name} has more than {limits.VOCABULARY_TOKENS:,} distinct values, the limit "
                    "for a vocabulary. Give it `top_k`, `min_count` or `hash_buckets`."
                )
        return pa.concat_tables(kept).combine_chunks().sort_by(_VOCABULARY_ORDER)[:top_k]


class QuantileSketch:
    def __init__(self) -> None:
        self._points: list[np.ndarray] = []
        self._counts: list[np.ndarray] = []

    def add(self, items: pa.RecordBatch) -> None:
        self._points.append(items["point"].to_numpy())
        self._counts.append(items["count"].to_numpy().astype(float))
        if len(self._points) > 256:
            total = sum(counts.sum() for counts in self._counts)
            if total:
                points = self.quantiles((np.arange(_QUANTILE_POINTS) + 0.5) / _QUANTILE_POINTS)
                self._points, self._counts = [points], [np.full(_QUANTILE_POINTS, total / _QUANTILE_POINTS)]

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        """For each share, the least value that so much of the data does not exceed."""
        points = np.concatenate(self._points)
        order = np.argsort(points, kind="stable")
        ranks = np.cumsum(np.concatenate(self._counts)[order])
        return points[order].take(np.searchsorted(ranks, shares * ranks[-1] * (1 - 1e-12)), mode="clip")
