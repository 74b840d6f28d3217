"""Profiles: small descriptions of some rows' columns, which can be added up and stored.

A column's profile holds a few hundred points or its commonest tokens, however many rows it describes. Ingest
makes one for each partition, and the checks read those in place of the rows.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrays import bytes_and_offsets, flags, floats, is_bytes, is_list, is_text, lengths_of
from shardmill.reading.fields import TIME, Field
from shardmill.reading.images import decoded_images, pixels_of
from shardmill.reading.text import to_words
from shardmill.spellings import one_spelling
from shardmill.statistics import ColumnPartials, Moments, summarize
from shardmill.storage.files import FileEntry, StorePath, writing
from shardmill.store.artifacts import Artifact
from shardmill.store.records import IngestInfo

# The version of profiles' files and of snapshots. A baseline of another version is not compared with.
VERSION = 1
# How many points a merged `Numbers` keeps.
POINTS = 256
# How far a share of `Numbers` can be off: about two points' worth, and the error of ingest's statistics.
RANK_ERROR = 0.01
# How many tokens a `Tokens` lists, and how many bytes of each.
TOKENS = 512
TOKEN_BYTES = 200
_ORDER_SAMPLE = 128


@dataclass(frozen=True, eq=False)
class Numbers:
    """A distribution of numbers, as sorted `points` that each stand for `counts` of the values around them.

    It is exact while there are few distinct values. `low`, `high` and `moments` are always exact.
    """

    points: np.ndarray
    counts: np.ndarray
    low: float
    high: float
    moments: Moments = field(default_factory=Moments)
    in_order: bool = False  # whether they mostly rise, or mostly fall, from row to row

    @cached_property
    def _ranks(self) -> np.ndarray:
        """How many values come before each point, and last, how many there are in all."""
        return np.concatenate([[0], np.cumsum(self.counts)])

    @property
    def total(self) -> int:
        """How many values there are."""
        return int(self._ranks[-1])

    def share_up_to(self, values: np.ndarray, inclusive: bool = True) -> np.ndarray:
        """Return the share of the numbers that lie up to each of `values`, or below it if not `inclusive`."""
        return self._ranks[self.points.searchsorted(values, "right" if inclusive else "left")] / self.total

    def quantiles(self, shares: np.ndarray | Sequence[float]) -> np.ndarray:
        """Return, for each share, the least point that this share of the numbers does not exceed."""
        return self.points.take(self._ranks[1:].searchsorted(np.multiply(shares, self.total)), mode="clip")

    @property
    def are_whole(self) -> bool:
        """Whether all points are whole numbers."""
        return bool((self.points == np.floor(self.points)).all())

    @cached_property
    def magnitudes(self) -> "Numbers | None":
        """The numbers without signs and zeros, which a change of unit leaves alone. None if all are zero."""
        if self.low > 0:
            return self
        real = self.points != 0
        return counted(np.abs(self.points[real]), self.counts[real]) if real.any() else None

    @classmethod
    def merged(cls, parts: Sequence["Numbers"]) -> "Numbers | None":
        """Add up distributions into one of at most `POINTS` points. Return None if there are none."""
        if not parts:
            return None
        values, weights = [each.points for each in parts], [each.counts for each in parts]
        joined = counted(np.concatenate(values), np.concatenate(weights))
        points, counts, ranks = joined.points, joined.counts, joined._ranks
        if len(points) > POINTS:
            # Neighbours hand their counts to their median, so that no weight is lost however often this runs.
            cells = ((ranks[1:] - counts / 2) * (POINTS / joined.total)).astype(np.int64)
            edges = ranks[np.flatnonzero(np.diff(cells, prepend=-1, append=POINTS + 1))]
            points, counts = points[ranks[1:].searchsorted((edges[:-1] + edges[1:]) / 2)], np.diff(edges)
        low, high = min(each.low for each in parts), max(each.high for each in parts)
        moments = sum((each.moments for each in parts), Moments())
        return cls(points, counts, low, high, moments, all(each.in_order for each in parts))


def counted(values: np.ndarray, counts: np.ndarray) -> Numbers:
    """Return the distribution of `values` that occur `counts` times. They may repeat, and be in any order."""
    order = values.argsort(kind="stable")
    values = values[order]
    starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
    totals = np.add.reduceat(counts[order], starts)
    return Numbers(values[starts], totals, float(values[0]), float(values[-1]))


@dataclass(frozen=True, eq=False)
class Tokens:
    """The commonest of `total` tokens, with their counts.

    Any token, listed or not, may have occurred up to `slack` times more than its count says. Without slack,
    the list is complete and exact.
    """

    tokens: pa.Array
    counts: np.ndarray
    total: int
    slack: int = 0

    @cached_property
    def shares(self) -> dict[bytes, float]:
        """The share of each listed token."""
        return dict(zip(self.tokens.to_pylist(), (self.counts / self.total).tolist(), strict=True))

    @cached_property
    def novelty(self) -> float:
        """The share of further tokens that will not be listed, as Good and Turing estimate it."""
        return 1 - int(self.counts[self.counts > self.slack + 1].sum()) / self.total

    def commoner_than(self, share: float) -> list[bytes]:
        """List the tokens that have at least this share."""
        return self.tokens.filter(self.counts >= share * self.total).to_pylist()

    @classmethod
    def most_frequent(cls, tokens: pa.Array, counts: np.ndarray, total: int, slack: int = 0) -> "Tokens":
        """Keep at most `TOKENS` of the counted tokens, each cut to `TOKEN_BYTES`."""
        if len(counts) > TOKENS:
            dropped = int(np.partition(counts, -TOKENS - 1)[-TOKENS - 1])
            kept = np.flatnonzero(counts > dropped)
            tokens, counts, slack = tokens.take(kept), counts[kept], slack + dropped
        offsets = bytes_and_offsets(tokens)[1]
        if (offsets[1:] - offsets[:-1] > TOKEN_BYTES).any():
            tokens = pc.binary_slice(tokens, 0, TOKEN_BYTES)
        return cls(tokens, counts, total, slack)

    @classmethod
    def merged(cls, parts: Sequence["Tokens"]) -> "Tokens | None":
        """Add up lists of tokens. Return None if there are none."""
        if not parts:
            return None
        encoded = pa.concat_arrays([each.tokens for each in parts]).dictionary_encode()
        counts = np.bincount(encoded.indices.to_numpy(), np.concatenate([each.counts for each in parts]))
        total, slack = sum(each.total for each in parts), sum(each.slack for each in parts)
        return cls.most_frequent(encoded.dictionary, counts.astype(np.int64), total, slack)


@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """What is known of one column of some rows: how many are missing, and its numbers or its tokens.

    The values of lists are pooled, and an empty list is missing. A `keep` column, and one without any value,
    has neither numbers nor tokens.
    """

    rows: int = 0
    missing: int = 0
    numbers: Numbers | None = None
    tokens: Tokens | None = None

    @property
    def present(self) -> int:
        """How many rows have a value.

        This is the size of the sample for lists too, because the values of one row are not independent.
        """
        return self.rows - self.missing

    @classmethod
    def merged(cls, parts: Sequence["ColumnProfile"]) -> "ColumnProfile":
        """Add up profiles of the same column."""
        rows, missing = sum(each.rows for each in parts), sum(each.missing for each in parts)
        numbers = Numbers.merged([each.numbers for each in parts if each.numbers])
        return cls(rows, missing, numbers, Tokens.merged([each.tokens for each in parts if each.tokens]))


# The profile of some rows: each column's, by its field's name.
Profile = dict[str, ColumnProfile]


class ProfileSum:
    """Adds up any number of profiles in bounded memory."""

    _HELD = 32

    def __init__(self) -> None:
        self._parts: dict[str, list[ColumnProfile]] = {}

    def add(self, profile: Profile) -> None:
        """Add a profile, which need not have the same columns as the others."""
        for name, column in profile.items():
            parts = self._parts.setdefault(name, [])
            parts.append(column)
            if len(parts) > self._HELD:
                parts[:] = [ColumnProfile.merged(parts)]

    def total(self) -> Profile:
        """Return the sum of the profiles so far, which is empty if there are none."""
        return {name: ColumnProfile.merged(parts) for name, parts in self._parts.items()}


def describe_rows(
    rows: pa.RecordBatch, fields: Sequence[Field], known: Mapping[str, ColumnPartials]
) -> Profile:
    """Make the profile of typed rows.

    `known` holds the columns that ingest has already sorted and counted for its statistics, so that this work
    is not done twice.
    """
    described = (each for each in fields if each.name != TIME)
    return {each.name: _describe(rows[each.name], each, known.get(each.name)) for each in described}


def _describe(cells: pa.Array, field: Field, known: ColumnPartials | None) -> ColumnProfile:
    """Make the profile of one column."""
    if field.kind == "keep":
        absent = flags(pc.is_null(cells, nan_is_null=True))
        if is_text(cells.type) or is_bytes(cells.type):
            absent = absent | flags(pc.equal(pc.binary_length(cells), 0))
        return ColumnProfile(len(cells), int(absent.sum()))
    if field.kind == "image":  # an image is described by its brightness
        pixels = pixels_of(decoded_images(cells, field), field.shape).reshape(len(cells), -1)
        cells = pa.array(pixels.sum(axis=1, dtype=np.uint32) / pixels.shape[1])
    elif field.kind == "text" and field.raw:
        cells = to_words(cells)
    summary, items, counts = known or summarize(cells)
    total, listed = int(counts.sum()), is_list(cells.type)
    missing = int((lengths_of(cells) == 0).sum()) if listed else len(cells) - total
    if not total:
        return ColumnProfile(len(cells), len(cells))
    if field.kind in ("token", "text"):
        return ColumnProfile(len(cells), missing, tokens=Tokens.most_frequent(items, counts, total))
    in_order = _in_order(cells.flatten() if listed else cells)
    numbers = Numbers(items, counts, summary.low, summary.high, summary.plain, in_order)
    return ColumnProfile(len(cells), missing, numbers)


def _in_order(values: pa.Array) -> bool:
    """Return whether nine in ten steps through a sample of the values go the same way."""
    sample = floats(values)[:: 1 + len(values) // _ORDER_SAMPLE]
    rises, falls = np.count_nonzero(sample[1:] > sample[:-1]), np.count_nonzero(sample[1:] < sample[:-1])
    return bool(min(rises, falls) <= (rises + falls) / 10)


def write_profile(path: StorePath, profile: Profile) -> FileEntry:
    """Write a profile as Arrow IPC.

    The points, tokens and counts of all columns lie end to end in three arrays. JSON in the schema's metadata
    says where to cut them, and holds all else.
    """
    points, tokens, counts = [np.zeros(0)], [pa.array([], pa.large_binary())], [np.zeros(0, np.int64)]
    entries: dict[str, dict[str, Any]] = {}
    for name, column in profile.items():
        entry = entries[name] = {"rows": column.rows, "missing": column.missing}
        if numbers := column.numbers:
            points.append(numbers.points)
            counts.append(numbers.counts)
            entry |= {"points": len(numbers.points), "low": numbers.low, "high": numbers.high}
            entry |= {"moments": vars(numbers.moments), "in_order": numbers.in_order}
        elif listed := column.tokens:
            tokens.append(listed.tokens)
            counts.append(listed.counts)
            entry |= {"tokens": len(listed.tokens), "total": listed.total, "slack": listed.slack}
    arrays = pa.array(np.concatenate(points)), pa.concat_arrays(tokens), pa.array(np.concatenate(counts))
    batch = pa.record_batch(
        [pa.LargeListArray.from_arrays(np.array([0, len(each)]), each) for each in arrays],
        names=["points", "tokens", "counts"],
        metadata={"version": str(VERSION), "columns": json.dumps(entries)},
    )
    with writing(path) as file, pa.ipc.new_stream(file, batch.schema) as writer:
        writer.write_batch(batch)
    return file.entry


def read_profile(path: StorePath) -> Profile:
    """Read a profile that `write_profile` wrote."""
    batch = pa.ipc.open_stream(path.read_bytes()).read_next_batch()
    points, counts = batch["points"].values.to_numpy(), batch["counts"].values.to_numpy()
    # An earlier release listed each spelling of a token by itself.
    tokens, profile = one_spelling(stored := batch["tokens"].values), {}
    may_repeat = not tokens.equals(stored)
    for name, entry in json.loads(batch.schema.metadata[b"columns"]).items():
        numbers = listed = None
        size = entry.get("points") or entry.get("tokens", 0)
        if "points" in entry:
            bounds, moments = (entry["low"], entry["high"]), Moments(**entry["moments"])
            numbers = Numbers(points[:size], counts[:size], *bounds, moments, entry["in_order"])
            points = points[size:]
        elif "tokens" in entry:
            listed = Tokens(tokens[:size], counts[:size], entry["total"], entry["slack"])
            listed = Tokens.merged([listed]) if may_repeat else listed
            tokens = tokens[size:]
        counts = counts[size:]
        profile[name] = ColumnProfile(entry["rows"], entry["missing"], numbers, listed)
    return profile


def profile_of(ingested: Artifact) -> Profile:
    """Read an ingested partition's profile, which is empty if the partition has no rows."""
    name = ingested.info_as(IngestInfo).profile
    return read_profile(ingested.folder / name) if name else {}
