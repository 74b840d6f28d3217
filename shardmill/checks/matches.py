"""Check the share of rows that find anything in each table."""

import math
from collections.abc import Iterator, Sequence

from shardmill.checks.distances import share_surprise
from shardmill.checks.findings import Finding, percent
from shardmill.checks.snapshot import Snapshot
from shardmill.errors import shown
from shardmill.reading.fields import TableUse, table_uses
from shardmill.spec.checks import Limit
from shardmill.store.records import Matches

# The probability that chance alone gives a run such a finding.
_FALSE_ALARMS = 1e-4
# A new partition is held to the lowest share among so many before it, so that a weekend is no collapse.
_RECENT_PARTITIONS = 7


def check_matches(limit: Limit, now: Snapshot, before: Snapshot | None) -> Iterator[Finding]:
    """Yield a finding where a partition's share has fallen, where no row matches, or where keys nearly do.

    A fall counts in proportion to the earlier share. It is looked for in each partition that was looked up
    anew, so a table that breaks is noticed even on a night without new rows.
    """
    known = {each.digest for each in before.parts} if before else set()
    changed = [each.name for each in now.parts if each.digest not in known]
    for use in () if limit.is_off else table_uses(now.fields):
        table, earlier = use.join.table, _earlier(use, before)
        counts = {
            name: each for name in changed if (each := now.matches.get(name, {}).get(table)) and each.rows
        }
        recent = list(earlier.values())[-_RECENT_PARTITIONS:]
        is_unmatched = not earlier and not any(each.matched for each in counts.values())
        for name, new in counts.items():
            olds = [earlier[name]] if name in earlier else recent
            old, fall = _fall(olds, new, math.log(len(counts) / _FALSE_ALARMS))
            what = f"{percent(new.share)} of {new.rows:,} rows match tables.{table}"
            if old and fall and fall >= limit.threshold:
                what += f", against {percent(old.share)} before{_hint(new)}"
                yield Finding("match", limit.level(fall), name, None, what, fall, topic=table)
            elif is_unmatched or _hint(new):
                advice = _hint(new) or f". Check its {'`key` and `time`' if use.join.time else '`key`'}"
                yield Finding("match", "warn", name, None, what + advice, 1 - new.share, topic=table)


def _earlier(use: TableUse, before: Snapshot | None) -> dict[str, Matches]:
    """Return the baseline's counts by partition, in order, if it looked the table up in the same way."""
    if not before or (use.join, use.reach) not in [
        (each.join, each.reach) for each in table_uses(before.fields)
    ]:
        return {}
    counts = ((each.name, before.matches.get(each.name, {}).get(use.join.table)) for each in before.parts)
    return {name: each for name, each in counts if each and each.rows}


def _fall(olds: Sequence[Matches], new: Matches, least_surprise: float) -> tuple[Matches | None, float]:
    """Return the earlier count with the lowest share, and how much of that is lost if chance is not why."""
    old = min(olds, key=lambda each: each.share, default=None)
    if (
        not old
        or new.share >= old.share
        or share_surprise(old.share, old.rows, new.share, new.rows) < least_surprise
    ):
        return old, 0.0
    return old, 1 - new.share / old.share


def _hint(matches: Matches) -> str:
    if not matches.near_miss or matches.matched == matches.rows:
        return ""
    own, other = map(shown, matches.near_miss)
    return f". The rows have the key {own} where the table has {other}; give both one spelling under `derive`"
