"""The keys by which rows and tables meet: hashing them, and finding those that repeat or nearly match."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardmill import sql
from shardmill.arrays import is_missing, plain
from shardmill.reading.chunks import read_chunk
from shardmill.reading.fields import Field
from shardmill.spellings import one_spelling
from shardmill.tables.reach import ChunkFile

_ODD = np.uint64(0x9E3779B97F4A7C15)
# The search for a near miss compares so many unmatched rows with so many of the table's.
_UNMATCHED_ROWS, _COMPARED_ROWS = 200, 200_000
_DAY, _MINUTE = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d"
_EQUAL_KEYS = {
    r"^(0|-?[1-9]\d*)\.00+$": r"\1",
    rf"^({_DAY})[T ]({_MINUTE}[\d:.]*)(?:Z|\+00:?00|\+00)$": r"\1 \2Z",
    rf"^({_DAY})[T ]({_MINUTE})(?::00(?:\.0+)?|(:\d\d)(?:\.0+)?|(:\d\d\.\d*[1-9])0*)?(Z?)$": r"\1 \2\3\4\5",
    rf"^({_DAY}) 00:00$": r"\1",
}
# Applied in order, these leave what is the same in all usual spellings of a code, a number or a date.
_LOOSENING = {r"\s": "", r"^\+?0+(\d)": r"\1", r"(00:00)?([.,]0+)?z?$": ""}


def _as_key(tokens: pa.Array) -> pa.Array:
    """Give one spelling to a category, and also to a time or a whole decimal whatever its precision."""
    tokens = one_spelling(tokens)
    if pc.any(pc.match_substring_regex(tokens, r"[:.]\d\d")).as_py():
        for pattern, rewrite in _EQUAL_KEYS.items():
            tokens = pc.replace_substring_regex(tokens, pattern, rewrite)
    return tokens


def hashed(rows: pa.RecordBatch, key: Sequence[Field]) -> tuple[np.ndarray, np.ndarray]:
    """Return two 64-bit halves of a hash of each row's key, and which rows lack any part of their key."""
    halves, missing = np.zeros((rows.num_rows, 2), np.uint64), np.zeros(rows.num_rows, bool)
    for field in key:
        tokens = rows[field.name]
        spellings = _as_key(tokens.dictionary).to_numpy(zero_copy_only=False)
        digests = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, spellings)), np.uint64).reshape(-1, 2)
        halves = halves * _ODD + digests.take(tokens.indices.to_numpy(), axis=0)
        missing |= is_missing(tokens)
    return halves, missing


def spelt(rows: pa.RecordBatch, key: Sequence[Field]) -> list[str]:
    """Return each row's key for a message, with commas between its parts."""
    parts = zip(*(rows[field.name].to_pylist() for field in key), strict=True)
    return [b", ".join(each).decode(errors="backslashreplace") for each in parts]


def repeated_key(table: Sequence[ChunkFile], key: Sequence[Field], spill: Path) -> tuple[str, int] | None:
    """Return the key that most of a table's rows have, with their number, or None if no key repeats."""

    def with_hashes() -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        for rows in (read_chunk(each.path) for each in table):
            halves, missing = hashed(rows, key)
            yield rows.filter(~missing), halves[~missing]

    schema = pa.schema(dict.fromkeys(["high", "low"], pa.uint64()))
    batches = (pa.record_batch(list(halves.T), schema) for _, halves in with_hashes())
    with sql.confined(spill) as connection:
        connection.register("keys", pa.RecordBatchReader.from_batches(schema, batches))
        query = "SELECT count(*) AS rows, high, low FROM keys GROUP BY ALL HAVING rows > 1 ORDER BY ALL DESC"
        if not (found := connection.sql(f"{query} LIMIT 1").fetchall()):
            return None
    count, commonest = found[0][0], np.array(found[0][1:], np.uint64)
    having = (rows.filter((halves == commonest).all(axis=1)) for rows, halves in with_hashes())
    return next(spelt(rows[:1], key)[0] for rows in having if rows.num_rows), count


def some_of(rows: pa.RecordBatch, key: Sequence[Field], chosen: np.ndarray) -> pa.RecordBatch:
    """Return the keys of a few of the chosen rows that have one, for `near_miss`."""
    places = np.flatnonzero(chosen & ~np.any([is_missing(rows[each.name]) for each in key], axis=0))
    places = places[:: 1 + len(places) // _UNMATCHED_ROWS]
    return pa.record_batch({each.name: plain(rows[each.name].take(places)) for each in key})


def near_miss(
    unmatched: pa.RecordBatch, key: Sequence[Field], table: Sequence[ChunkFile], table_key: Sequence[Field]
) -> tuple[str, str] | None:
    """Return a key of the unmatched rows and one of the table's first rows that differ only in spelling."""
    exact, loose = _joined(unmatched, key), _joined(unmatched, key, loosely=True)
    left = _COMPARED_ROWS
    for chunk in table:
        rows = read_chunk(chunk.path)[:left]
        theirs = _joined(rows, table_key)
        places = pc.index_in(loose, _joined(rows, table_key, loosely=True))
        if (row := pc.index(pc.and_not(places.is_valid(), pc.is_in(exact, theirs)), True).as_py()) >= 0:
            return spelt(unmatched.slice(row, 1), key)[0], spelt(
                rows.slice(places[row].as_py(), 1), table_key
            )[0]
        if not (left := left - rows.num_rows):
            break
    return None


def _joined(rows: pa.RecordBatch, key: Sequence[Field], loosely: bool = False) -> pa.Array:
    """Return each row's key as one value."""
    parts = [_as_key(plain(rows[field.name])) for field in key]
    if loosely:
        parts = [pc.ascii_lower(each.view(pa.large_string())).view(pa.large_binary()) for each in parts]
        for pattern, rewrite in _LOOSENING.items():
            parts = [pc.replace_substring_regex(each, pattern, rewrite) for each in parts]
    return pc.binary_join_element_wise(*parts, pa.scalar(b"\0", pa.large_binary()))
