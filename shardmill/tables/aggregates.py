"""What each `aggregate` computes, as SQL. Its name and what it may be asked for are in `spec/tables.py`.

All are exact. A result therefore does not depend on the order of a table's rows, nor on any row that is not
covered, and a partition comes out the same whichever others are looked up with it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from shardmill.tables.query import Query, is_recent

# A sum of floats depends on their order. So each is cut into whole numbers of so many bits, at fixed places.
_LIMB_BITS = 62
_LOWEST_LIMB = -3  # what lies below is too small for float32


@dataclass(frozen=True)
class Covered:
    """The events that an aggregate covers. Those in which the column `value` is missing are left out."""

    value: str | None  # without one, all events count
    reach: int | None  # in microseconds
    length: int | None  # the most values of a list


def _count(query: Query, covered: Covered) -> str:
    return query.total(f"count({covered.value or '*'})", covered.reach)


def _sum(query: Query, covered: Covered) -> str:
    value = covered.value
    # Only the limbs that are in use are summed. The others would add exactly zero.
    largest, least_fraction = query.ask(
        f"SELECT max(abs({value})), min(abs({value})) FILTER ({value} <> trunc({value})) FROM events"
    )
    highest = math.frexp(largest or 1)[1] // _LIMB_BITS
    lowest = max(_LOWEST_LIMB, (math.frexp(least_fraction)[1] - 53) // _LIMB_BITS) if least_fraction else 0
    total = "0::DOUBLE"
    for limb in range(lowest, highest + 1):
        unit, step = f"'{2.0 ** (limb * _LIMB_BITS)}'::DOUBLE", f"'{2.0**_LIMB_BITS}'::DOUBLE"
        digits = f"trunc({value} / {unit} - trunc({value} / {unit} / {step}) * {step})::BIGINT"
        total = f"({total} + {query.total(f'sum({digits})', covered.reach)}::DOUBLE * {unit})"
    return total


def _mean(query: Query, covered: Covered) -> str:
    return f"{_sum(query, covered)} / nullif({_count(query, covered)}, 0)"


def _min(query: Query, covered: Covered) -> str:
    return query.extreme("min", "least", str(covered.value), covered.reach)


def _max(query: Query, covered: Covered) -> str:
    return query.extreme("max", "greatest", str(covered.value), covered.reach)


def _distinct(query: Query, covered: Covered) -> str:
    """Count the distinct values. An event adds one only for as long as no earlier one has the same value."""
    gone = f"greatest(seen, time + {covered.reach})" if covered.reach else str(2**62)
    earlier = (
        f"PARTITION BY key, {covered.value} ORDER BY seen ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
    )
    spans = f"""
        SELECT key, greatest(seen, max({gone}) OVER ({earlier})) AS start, {gone} AS gone
        FROM events WHERE {covered.value} IS NOT NULL QUALIFY start < gone"""
    steps = f"SELECT key, unnest([start, gone]) AS t, unnest([1, -1]) AS step FROM ({spans})"
    return f"coalesce({query.running('sum(step)', steps)}, 0)::BIGINT"


def _since(query: Query, covered: Covered) -> str:
    return f"(rows.t - {query.latest_time(covered.value, covered.reach)}) / 1e6"


def _list(query: Query, covered: Covered) -> str:
    """List the latest values, with the very latest first."""
    rank = f"IF({covered.value} IS NULL, NULL, rank)"
    latest = query.visible(f"arg_max((time, {covered.value}), {rank}, {covered.length})", query.ranked)
    return f"[event[2] FOR event IN {latest} IF {is_recent('event[1]', covered.reach)}]"


AGGREGATES: dict[str, Callable[[Query, Covered], str]] = {
    "count": _count,
    "sum": _sum,
    "mean": _mean,
    "min": _min,
    "max": _max,
    "distinct": _distinct,
    "since": _since,
    "list": _list,
}
