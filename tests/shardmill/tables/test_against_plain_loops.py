"""Every lookup and aggregate against loops over rows, on seeded tables that are full of awkward cases."""

import math
import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.reading.typed_rows import PartitionReader
from shardmill.spec.tables import AGGREGATE_OPTIONS
from shardmill.tables import reach
from shardmill.tables.aggregates import AGGREGATES
from shardmill.tables.finding import with_values
from shardmill.tables.held import HeldTable
from tests.support.data.reading import as_python
from tests.support.data.tables import ingested, rows_of, write_csv

ZONES = [UTC, ZoneInfo("Asia/Kolkata"), ZoneInfo("America/New_York")]
# The clocks change in New York on the first of these days, and the second lies before 1970.
STARTS = [datetime(2024, 3, 10, 5, tzinfo=UTC), datetime(1969, 12, 31, 21, tzinfo=UTC)]
AMOUNTS = [0.1, 0.2, -0.3, 7, -7, 1e-20, 3e15, 1e30, -1e30, 123.456, None]
REACHES = {"short": 600, "long": 3 * 3600, "all": None}
LENGTH = 3


def make_case(seed):
    """Rows and events whose times lie on a coarse grid, so that ties and exact edges are common."""
    rng, start = random.Random(seed), STARTS[seed % 2]

    def moment():
        return start + timedelta(minutes=5 * rng.randrange(72), microseconds=rng.choice([0, 0, 0, 1]))

    def key():
        return {"user": rng.choice(["a", "a", "a", "b", "7", None]), "shop": rng.choice(["x", "x", "y"])}

    rows = [{"id": n, **key(), "at": moment()} for n in range(150)] + [
        {"id": 150, "user": "stranger", "shop": "x", "at": moment()}
    ]
    events = []
    for _ in range(200):
        time = moment()
        known = time + timedelta(minutes=rng.choice([-5, 0, 0, 5, 10, 20, 175, 180, 500]))
        values = {"amount": rng.choice(AMOUNTS), "item": rng.choice(["p", "q", "r", "s", None])}
        events.append({**key(), "time": time, "known": known if rng.random() < 0.97 else None, **values})
    events[0]["time"] = None
    return rows, sorted(events[1:], key=lambda each: each["time"]) + events[:1] if seed % 3 else events


def save(folder, rows, events, seed):
    """Spell each time in some zone, and the events in three files, of which one is Parquet."""
    rng = random.Random(seed)

    def spelt(row):
        times = {name: each for name, each in row.items() if isinstance(each, datetime)}
        return row | {name: each.astimezone(rng.choice(ZONES)).isoformat() for name, each in times.items()}

    for number in range(2):
        write_csv(folder / f"rows/{number}.csv", list(map(spelt, rows[number::2])))
        write_csv(folder / f"events/{number}.csv", list(map(spelt, events[70 * number : 70 * number + 70])))
    last = [each | {"amount": each["amount"] and float(each["amount"])} for each in events[140:]]
    pq.write_table(pa.Table.from_pylist(last), folder / "events.parquet")


def ingest(folder, has_known):
    features = {}
    for span, seconds in REACHES.items():
        common = {"from": "events", "over": seconds and f"{seconds}s"}
        for name in ("count", "sum", "mean", "min", "max", "since"):
            features[f"{name}_{span}"] = {"type": "number", "column": "amount", "aggregate": name, **common}
        features[f"distinct_{span}"] = {"type": "number", "column": "item", "aggregate": "distinct", **common}
        for name in ("count", "since"):
            features[f"{name}_rows_{span}"] = {"type": "number", "aggregate": name, **common}
        for column, kind in (("amount", "number_list"), ("item", "category_list")):
            options = {"type": kind, "column": column, "aggregate": "list", "max_length": LENGTH}
            features[f"{column}s_{span}"] = options | common
    for table in ("events", "recent"):
        features[f"{table}_amount"] = {"type": "number", "from": table, "column": "amount"}
        features[f"{table}_item"] = {"type": "category", "from": table, "column": "item"}
    sources = [{"path": "events/*.csv"}, {"path": "events.parquet"}]
    table = {
        "sources": sources,
        "key": ["user", "shop"],
        "time": "time",
        "known": "known" if has_known else None,
    }
    tables = {"events": table, "recent": table | {"within": "10m"}}
    return ingested(folder, features, sources={"path": "rows/*.csv"}, time="at", tables=tables)


def look_up(folder, has_known):
    return rows_of(ingest(folder, has_known))


def in_memory(run, step):
    """Look the run's rows up again as `load` does, so many at a time, and return them by their ids."""
    reading, found = run.plan.tasks[0].reading, {}
    tables = [
        HeldTable(use, run.spec.tables[use.join.table].sources, run.spec.folder, 0) for use in reading.uses
    ]
    for task in run.plan.tasks:
        for piece in task.source.pieces(task.partition):
            for typed in PartitionReader(task.source, task.partition, reading).read(piece):
                for own in (typed.rows[start : start + step] for start in range(0, len(typed.rows), step)):
                    for row in with_values(
                        own, [each.find(own) for each in tables], reading
                    ).rows.to_pylist():
                        found[int(row["id"])] = {name: as_python(value) for name, value in row.items()}
    return found


def seen_after(event, has_known):
    times = [event["time"], *[event["known"]] * has_known]
    return None if None in times else max(times)


def plain_answer(row, events, has_known):
    visible = [
        each
        for each in events
        if row["user"] is not None and (each["user"], each["shop"]) == (row["user"], row["shop"])
        if (seen := seen_after(each, has_known)) and seen < row["at"]
    ]
    visible.sort(key=lambda each: (each["time"], seen_after(each, has_known)))  # a tie stays in file order

    def age(event):
        return (row["at"] - event["time"]).total_seconds()

    answer = {}
    for span, seconds in REACHES.items():
        covered = [each for each in visible if seconds is None or age(each) <= seconds]
        paid = [each for each in covered if each["amount"] is not None]
        amounts, items = [each["amount"] for each in paid], [each["item"] for each in covered if each["item"]]
        values = {
            "count": len(amounts),
            "count_rows": len(covered),
            "sum": math.fsum(amounts),
            "mean": math.fsum(amounts) / len(amounts) if amounts else None,
            "min": min(amounts, default=None),
            "max": max(amounts, default=None),
            "distinct": len(set(items)),
            "since": age(paid[-1]) if paid else None,
            "since_rows": age(covered[-1]) if covered else None,
            "amounts": amounts[::-1][:LENGTH],
            "items": items[::-1][:LENGTH],
        }
        answer |= {f"{name}_{span}": value for name, value in values.items()}
    for table, within in (("events", math.inf), ("recent", 600)):
        latest = visible[-1] if visible and age(visible[-1]) <= within else {"amount": None, "item": None}
        answer |= {f"{table}_amount": latest["amount"], f"{table}_item": latest["item"] or ""}
    return answer


def cut_work_small(monkeypatch):
    for name, rows in (("_LOT_ROWS", 40), ("_GROUP_ROWS", 50), ("_BUCKET_ROWS", 200)):
        monkeypatch.setattr(reach, name, rows)


@pytest.mark.parametrize(("seed", "has_known"), [(0, False), (1, False), (2, True), (3, True), (4, True)])
def test_every_lookup_equals_a_loop_over_the_rows(tmp_path, monkeypatch, seed, has_known):
    rows, events = make_case(seed)
    save(tmp_path, rows, events, seed)
    if seed % 2:
        cut_work_small(monkeypatch)
    found, held = rows_of(run := ingest(tmp_path, has_known)), in_memory(run, step=(9, 1000)[seed % 2])
    assert list(found) == [row["id"] for row in rows]
    for row in rows:
        for name, value in plain_answer(row, events, has_known).items():
            is_rounded = name.startswith(("sum", "mean")) and value is not None
            expected = pytest.approx(value, rel=1e-14, abs=1e-15) if is_rounded else value
            assert held[row["id"]][name] == found[row["id"]][name] == expected, (row, name)


@pytest.mark.parametrize(("seed", "has_known"), [(5, False), (6, True)])
def test_no_change_at_or_after_a_rows_time_reaches_it(tmp_path, monkeypatch, seed, has_known):
    rows, events = make_case(seed)
    now = sorted(row["at"] for row in rows)[len(rows) // 2]
    _, others = make_case(seed + 100)
    changed = [
        event if (seen_after(event, has_known) or now) < now else other | {"time": now, "known": now}
        for event, other in zip(events, others, strict=True)
    ]
    save(tmp_path / "before", rows, events, seed)
    save(tmp_path / "after", rows, changed, seed)
    before = look_up(tmp_path / "before", has_known)
    cut_work_small(monkeypatch)  # nor does the way in which the work is cut up change a bit of any value
    after = look_up(tmp_path / "after", has_known)
    earlier = [row["id"] for row in rows if row["at"] <= now]
    assert [after[each] for each in earlier] == [before[each] for each in earlier]
    assert after != before


def test_the_spec_knows_every_aggregate():
    assert AGGREGATE_OPTIONS.keys() == AGGREGATES.keys()
