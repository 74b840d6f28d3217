"""Build the one DuckDB query that gives some rows all their lookups in a table.

It reads two relations, whose times are whole microseconds and never negative:

    rows(position, key, t)
    events(position, key, time, seen, the values…)     `seen` is the later of `time` and `known`

An aggregate is not computed over each row's own events. A *ledger* holds its running value after each event,
and a row reads the ledger at its own time with an ASOF join. The cost is thus the same however many events a
row covers. DuckDB's RANGE frames would be shorter to write, but cannot take `known`, and take minutes where
one key has a million rows.
"""

from collections.abc import Callable
from typing import Any

from shardmill.reading.fields import Join

_SO_FAR = "RANGE UNBOUNDED PRECEDING"
_FROM_HERE = "RANGE BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING"
_BEFORE = "< rows.t"
_AS_SEEN = "SELECT *, seen AS t FROM {}"


class Query:
    """A query that is being built. Its methods return SQL expressions for a row of `rows`.

    A `reach` is in microseconds, or None for all the past. `ask` runs another query, and gives its one row.
    """

    def __init__(self, join: Join, ask: Callable[[str], tuple[Any, ...]]) -> None:
        self.ask, self._is_timed, self._has_late_rows = ask, bool(join.time), bool(join.known)
        self._named: dict[str, str] = {}  # each subquery's name, by its text
        self._ledgers: dict[str, tuple[str, dict[str, str]]] = {}  # by their entries
        self._joins: dict[str, str] = {}  # each join's alias, by its text with `{it}` for that

    def sql(self, columns: list[str]) -> str:
        """Return the query that selects each row's position and then `columns`, in no particular order."""
        named = [f"{name} AS ({text})" for text, name in self._named.items()]
        for entries, (name, running) in self._ledgers.items():
            listed = "".join(f", {text} AS {column}" for text, column in running.items())
            named.append(f"{name} AS (SELECT key, t{listed} FROM ({entries}))")
        joins = " ".join(text.format(it=alias) for text, alias in self._joins.items())
        start = f"WITH {', '.join(named)} " if named else ""
        return f"{start}SELECT rows.position, {', '.join(columns)} FROM rows {joins}"

    @property
    def ranked(self) -> str:
        """The events with a `rank`, which is highest for the latest. Of a tie, that is the one known last."""
        text = "SELECT *, row_number() OVER (ORDER BY time, seen, position) AS rank FROM events"
        return self._named.setdefault(text, "ranked")

    def running(self, aggregate: str, entries: str) -> str:
        """Return an aggregate of the key's `entries` that lie before the row's time, or NULL if none does.

        `entries` is a query with the columns `key` and `t`.
        """
        ledger, column = self._in_ledger(entries, "key", aggregate, _SO_FAR)
        return f"{self._read(ledger, _BEFORE)}.{column}"

    def visible(self, aggregate: str, events: str = "events") -> str:
        """Return an aggregate of all the events that are visible to the row, however old."""
        return self.running(aggregate, _AS_SEEN.format(events))

    def total(self, aggregate: str, reach: int | None) -> str:
        """Return a count or an exact sum over the reach."""
        if reach is None:
            return f"coalesce({self.visible(aggregate)}, 0)"
        if not self._has_late_rows:
            return "(coalesce({}, 0) + coalesce({}, 0))".format(*self._halves(aggregate, reach))
        too_old = self.running(aggregate, f"SELECT *, greatest(seen, time + {reach}) AS t FROM events")
        return f"(coalesce({self.visible(aggregate)}, 0) - coalesce({too_old}, 0))"

    def latest_time(self, value: str | None, reach: int | None) -> str:
        """Return the time of the latest visible event within the reach that has a `value`, or NULL."""
        if value or self._has_late_rows:
            time = self.visible(f"max(IF({value or 'time'} IS NULL, NULL, time))")
        else:
            time = self.visible("")
        return f"IF({is_recent(time, reach)}, {time}, NULL)"

    def latest(self, value: str, reach: int | None) -> str:
        """Return the `value` of the latest visible event within the reach, or of a table's one row."""
        if not self._is_timed:
            return f"{self._join('LEFT JOIN events AS {it} ON {it}.key = rows.key')}.{value}"
        rank = self.visible("max(rank)", self.ranked)
        event = self._join(f"LEFT JOIN {self.ranked} AS {{it}} ON {{it}}.rank = {rank}")
        return f"CASE WHEN {is_recent(f'{event}.time', reach)} THEN {event}.{value} END"

    def has_match(self, reach: int | None) -> str:
        """Return whether the row sees any event at all."""
        found = self.latest_time(None, reach) if self._is_timed else self.latest("position", None)
        return f"{found} IS NOT NULL"

    def extreme(self, function: str, of_two: str, value: str, reach: int | None) -> str:
        """Return the `min` or `max` of a value over the reach. `of_two` is `least` or `greatest`."""
        if reach is None:
            return self.visible(f"{function}({value})")
        if self._has_late_rows:
            return self._extreme_of_late_rows(function, of_two, value, reach)
        return f"{of_two}({', '.join(self._halves(f'{function}({value})', reach))})"

    def _halves(self, aggregate: str, reach: int) -> list[str]:
        """Return an aggregate of each of the two parts of the row's reach, or NULL for a part without events.

        Time is cut into blocks as long as the reach. A row then covers the start of its own block, and the
        end of the block before.
        """
        halves = []
        for frame, test, back in ((_SO_FAR, _BEFORE, 0), (_FROM_HERE, f">= rows.t - {reach}", 1)):
            ledger, column = self._in_ledger(
                _AS_SEEN.format("events"), f"key, t // {reach}", aggregate, frame
            )
            entry = self._read(ledger, test)
            halves.append(f"IF({entry}.t // {reach} = rows.t // {reach} - {back}, {entry}.{column}, NULL)")
        return halves

    def _extreme_of_late_rows(self, function: str, of_two: str, value: str, reach: int) -> str:
        """Work by blocks as `_halves` does, where an event may appear late and so be visible only briefly.

        Each event gets a size of block such that it appears in one block and grows too old in the next: the
        reach, or else the highest bit in which those two times differ. A row looks at each size of its key.
        """
        size = (
            f"IF(seen // {reach} < gone // {reach}, {reach}, 1::BIGINT << length(bin(xor(seen, gone))) - 1)"
        )
        spans = (
            f"SELECT key, {value}, seen, time + {reach} AS gone, {size} AS size FROM events WHERE seen < gone"
        )
        spans = self._named.setdefault(spans, f"spans{len(self._named)}")
        probes = f"(SELECT * FROM rows JOIN (SELECT DISTINCT key, size FROM {spans}) USING (key)) AS probe"
        for end, frame, test in (("seen", _SO_FAR, "<"), ("gone", _FROM_HERE, ">=")):
            window = f"PARTITION BY key, size, {end} // size ORDER BY {end} {frame}"
            ledger = (
                f"SELECT key, size, {end} AS t, {function}({value}) OVER ({window}) AS value FROM {spans}"
            )
            same = f"{end}.key = probe.key AND {end}.size = probe.size"
            probes += f" ASOF LEFT JOIN ({ledger}) AS {end} ON {same} AND {end}.t {test} probe.t"
        sides = (
            f"IF({end}.t // probe.size = probe.t // probe.size, {end}.value, NULL)"
            for end in ("seen", "gone")
        )
        overall = f"{function}({of_two}({', '.join(sides)}))"
        found = f"SELECT position, {overall} AS value FROM {probes} GROUP BY position"
        return self._join(f"LEFT JOIN ({found}) AS {{it}} ON {{it}}.position = rows.position") + ".value"

    def _in_ledger(self, entries: str, partition: str, aggregate: str, frame: str) -> tuple[str, str]:
        """Have a ledger hold a running aggregate, and return their names. Without one, the column is `t`."""
        name, running = self._ledgers.setdefault(entries, (f"ledger{len(self._ledgers)}", {}))
        text = f"{aggregate} OVER (PARTITION BY {partition} ORDER BY t {frame})"
        return name, running.setdefault(text, f"running{len(running)}") if aggregate else "t"

    def _read(self, ledger: str, test: str) -> str:
        """Join each row to the nearest entry of its key whose time passes `test`, and return that's alias."""
        return self._join(f"ASOF LEFT JOIN {ledger} AS {{it}} ON {{it}}.key = rows.key AND {{it}}.t {test}")

    def _join(self, text: str) -> str:
        return self._joins.setdefault(text, f"joined{len(self._joins)}")


def is_recent(time: str, reach: int | None) -> str:
    """Return the condition that an event's time lies within the row's reach."""
    return "true" if reach is None else f"{time} >= rows.t - {reach}"
