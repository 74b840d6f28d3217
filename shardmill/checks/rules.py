"""Hold a partition to the rules that the spec declares, exactly.

The partition's profile clears it in most cases. Where the profile shows a fault, or cannot tell, that one
column is read from the ingested copy and its rows are counted.
"""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import partial
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrays import flags, floats, is_list, lengths_of, sum_by_row
from shardmill.checks.findings import Finding, figure, spelt
from shardmill.checks.profiles import TOKEN_BYTES, ColumnProfile, profile_of
from shardmill.checks.watched import Watched
from shardmill.errors import shown
from shardmill.reading.cells import Habits
from shardmill.reading.chunks import read_chunk
from shardmill.reading.jobs import Ingested
from shardmill.reading.tokens import class_names, to_tokens
from shardmill.spec.checks import Rule
from shardmill.spellings import one_spelling
from shardmill.store.artifacts import Artifact
from shardmill.store.records import IngestInfo
from shardmill.wording import plural

# Marks which of a chunk's values break a rule.
Test = Callable[[pa.Array], np.ndarray]


def check_rules(rules: dict[str, Rule], columns: Sequence[Watched], partition: Ingested) -> Iterator[Finding]:
    """Yield a finding for each rule that the partition breaks. Rows that have left a window break none."""
    profile = profile_of(partition.used)
    for column in columns:
        if not (rule := rules.get(column.name)) or rule.level == "off":
            continue
        described = profile.get(column.field.name, ColumnProfile())
        for key, rows, words in _faults(rule, column, described, partition):
            what = f"{column.title} {words}, which breaks checks.rules.{column.name}.{key}"
            yield Finding("rule", rule.level or "fail", partition.name, column.name, what, rows, key)


def _faults(
    rule: Rule, column: Watched, described: ColumnProfile, partition: Ingested
) -> Iterator[tuple[str, int, str]]:
    """Yield each key of the rule that is broken, how many rows break it, and the words for that."""
    # Rows without a label are in no split, so only the whole partition's record counts them.
    unlabelled = partition.whole.info_as(IngestInfo).rows.unlabelled
    if rule.not_null and (rows := unlabelled if column.name == "label" else described.missing):
        yield "not_null", rows, f"is missing in {plural(rows, 'row')}"
    for key, words, test in _suspicions(rule, column, described):
        rows, example = _count(partition.used, column, test)
        if rows:
            yield key, rows, f"{words} in {plural(rows, 'row')}, such as {example}"


def _suspicions(rule: Rule, column: Watched, described: ColumnProfile) -> Iterator[tuple[str, str, Test]]:
    """Yield each key of the rule that the profile cannot clear, with its words and a test for the values."""
    if numbers := described.numbers:
        if rule.min is not None and numbers.low < (low := _as_number(rule.min, column)):
            yield "min", f"is below {_spelt_number(low, column)}", partial(_beyond, low, np.less)
        if rule.max is not None and numbers.high > (high := _as_number(rule.max, column)):
            yield "max", f"is above {_spelt_number(high, column)}", partial(_beyond, high, np.greater)
    if not rule.allowed or not described.present:
        return
    words = "has a value that is not allowed"
    if column.holds_numbers:
        values = [each for text in rule.allowed for each in _either_width(float(text))]
        yield "allowed", words, lambda cells: ~(np.isin(found := floats(cells), values) | np.isnan(found))
        return
    text = pa.array([*rule.allowed, ""])  # a missing token is empty, and is for `not_null` to judge
    allowed = one_spelling((class_names(text) if column.name == "label" else text).cast(pa.large_binary()))
    listed = described.tokens
    # A profile cuts long tokens short, so it can vouch only for shorter ones.
    uncut = {each for each in allowed.to_pylist() if len(each) < TOKEN_BYTES}
    if not listed or listed.slack or not listed.shares.keys() <= uncut:
        yield "allowed", words, partial(_not_among, allowed)


def _not_among(allowed: pa.Array, tokens: pa.Array) -> np.ndarray:
    return ~flags(pc.is_in(one_spelling(tokens.dictionary), allowed))[tokens.indices.to_numpy()]


def _either_width(value: float) -> list[float]:
    """List the numbers that count as `value`: itself, and its nearest 32-bit float.

    A source of 32-bit floats writes 0.1 as a number that is a little more.
    """
    return [value] if value.is_integer() or abs(value) > 1e6 else [value, float(np.float32(value))]


def _beyond(bound: float, exceeds: np.ufunc, cells: pa.Array) -> np.ndarray:
    return exceeds(values := floats(cells), bound) & ~np.isin(values, _either_width(bound))


def _as_number(bound: float | datetime, column: Watched) -> float:
    """Return a bound as the column stores it. A time without a zone is in the column's zone."""
    if not isinstance(bound, datetime):
        return bound
    return (bound if bound.tzinfo else bound.replace(tzinfo=ZoneInfo(column.field.timezone))).timestamp()


def _spelt_number(value: float, column: Watched) -> str:
    if column.field.kind == "timestamp":
        return f"{np.datetime64(int(value), 's')}Z"
    return figure(value, 12)


def _count(ingested: Artifact, column: Watched, test: Test) -> tuple[int, str]:
    """Count the rows that have a value which `test` marks, and spell the first such value."""
    rows, example = 0, ""
    for chunk in ingested.info_as(IngestInfo).chunks:
        cells = read_chunk(ingested.folder / chunk.file)[column.field.name]
        if column.field.kind == "keep":
            cells = to_tokens(cells, Habits())
        values = cells.flatten() if is_list(cells.type) else cells
        broken = test(values)
        rows += int((sum_by_row(broken, lengths_of(cells)) > 0 if is_list(cells.type) else broken).sum())
        if not example and broken.any():
            value = values[int(broken.argmax())].as_py()
            example = shown(spelt(value)) if isinstance(value, bytes) else _spelt_number(value, column)
    return rows, example
