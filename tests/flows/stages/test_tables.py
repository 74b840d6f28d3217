"""Tables in a whole build: what is redone, what is refused, what is reported, and the gate and `predict`."""

import json
import re
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill._beam_jobs import predict as predict_job
from shardmill._flows.cli import prediction, upkeep
from shardmill._flows.report.page import write_report
from shardmill._flows.workers.worker import call_by_name
from shardmill.errors import DataError, ShardmillError, SpecError
from shardmill.spec.load import load_spec, make_spec
from tests.support.data.flights import example_in
from tests.support.data.reading import as_python, saved
from tests.support.data.tables import column, ingested, rows_of, shards_of, write_csv
from tests.support.runs.building import Build, build, status
from tests.support.servers import postgres_server
from tests.support.waiting import listening

postgres, database = postgres_server.postgres, postgres_server.database

SPEC = {
    "name": "test",
    "sources": {"path": "orders/*.csv"},
    "derive": {"asked": "placed - INTERVAL 1 HOUR", "each": "total / items"},
    "time": "asked",
    "split": {"eval": 0.3},
    "label": {"column": "returned", "task": "binary"},
    "tables": {
        "users": {"sources": {"path": "users.csv"}, "key": {"user": "number"}},
        "visits": {"sources": {"path": "visits/*.csv"}, "key": "user", "time": "seen", "within": "1d"},
    },
    "features": {
        "id": "keep",
        "each": "number",
        "age": {"type": "number", "from": "users"},
        "town": {"type": "keep", "from": "users"},
        "page": {"type": "category", "from": "visits"},
        "dwell": {"type": "number", "from": "visits", "aggregate": "mean", "over": "1d"},
        "pages": {
            "type": "category_list",
            "from": "visits",
            "column": "page",
            "aggregate": "list",
            "max_length": 3,
            "over": "1d",
        },
    },
    "model": {"type": "linear"},
    "train": {"epochs": 1},
    "gate": [],
}


def write_day(folder, day, users=range(40)):
    rng = np.random.default_rng(day)

    def common(n):
        return {"user": rng.choice(users)}, f"2024-05-{day:02} {2 + n % 22:02}:{n % 60:02}"

    orders = [
        {
            "id": 1000 * day + n,
            **user,
            "placed": time,
            "total": rng.integers(90),
            "items": 1 + n % 3,
            "returned": n % 2,
        }
        for n in range(150)
        for user, time in [common(n)]
    ]
    visits = [
        {**user, "seen": time, "page": rng.choice(["a", "b", "c"]), "dwell": rng.random()}
        for n in range(300)
        for user, time in [common(n)]
    ]
    write_csv(folder / f"orders/{day:02}.csv", orders)
    write_csv(folder / f"visits/{day:02}.csv", visits)


def write_users(folder, spelling="{}", years=1):
    users = [{"number": spelling.format(n), "age": years * (20 + n), "town": f"t{n % 3}"} for n in range(36)]
    write_csv(folder / "users.csv", users)


def make_shop(folder, days=4):
    write_users(folder)
    for day in range(1, days + 1):
        write_day(folder, day)
    return folder


def reasons(folder, spec=SPEC):
    return status(make_spec(spec, folder))["stages"]["ingest"]["reasons"]


def looked_up(folder, spec=SPEC):
    """Build, and return the run with the days that it looked up."""
    days = []

    def execute(job, *arguments):
        if job.endswith("look_up"):
            days.extend(task.ingested.inputs["content"] for task in arguments[1])
        call_by_name(job, *arguments)

    run = build(folder, spec, execute=execute)
    return run, [int(each.name[-6:-4]) for each in run.partitions if each.task.partition.fingerprint in days]


def test_only_the_days_that_can_see_a_change_are_looked_up_again(tmp_path):
    assert looked_up(make_shop(tmp_path))[1] == [1, 2, 3, 4]
    assert reasons(tmp_path) == []

    write_day(tmp_path, 5)
    assert reasons(tmp_path) == ["1 new file", "1 new file in tables.visits, for the rows that can see it"]
    assert looked_up(tmp_path)[1] == [5]

    saved(tmp_path, "user,seen,page,dwell\n3,2024-05-02 12:00,late,0.123\n", "visits/late.csv")
    assert reasons(tmp_path) == ["1 new file in tables.visits, for the rows that can see it"]
    run, days = looked_up(tmp_path)
    assert days == [2, 3] and run.results["ingest"].counts == {"partitions_ran": 2, "partitions_cached": 3}
    assert "2 looked up; matched users 89.3%" in run.results["ingest"].detail
    assert shards_of(run) == shards_of(build(tmp_path, SPEC | {"store": "fresh"})) != []

    longer = SPEC | {"features": SPEC["features"] | {"dwell": SPEC["features"]["dwell"] | {"over": "2d"}}}
    assert reasons(tmp_path, longer) == ["5 files to look up: features.dwell changed"]
    other = SPEC | {"derive": SPEC["derive"] | {"each": "total * items"}}
    assert reasons(tmp_path, other) == ["the expression behind features.each changed"]
    (tmp_path / "visits/05.csv").unlink()
    assert reasons(tmp_path) == ["1 file to look up: tables.visits changed"]


def test_verify_and_gc_look_after_lookups_and_force_redoes_them(tmp_path):
    first = build(make_shop(tmp_path, days=2), SPEC, until="ingest")
    expected, folder = rows_of(first), first.partitions[0].whole.folder
    damaged = next(folder.glob("*.arrow"))
    damaged.write_bytes(bytes(damaged.stat().st_size))
    with pytest.raises(ShardmillError, match="lookup.*fails its checksum"):
        upkeep.verify(first.spec)
    assert rows_of(build(tmp_path, SPEC, until="ingest")) == expected
    assert build(tmp_path, SPEC, "ingest", force="ingest").results["ingest"].counts["partitions_cached"] == 0

    saved(tmp_path, (tmp_path / "users.csv").read_text() + "99,1,t0\n", "users.csv")
    build(tmp_path, SPEC, until="ingest")
    assert "from 4 artifacts" in upkeep.collect_garbage(first.spec, keep=1, dry_run=False)
    assert not folder.exists() and reasons(tmp_path) == []


def test_lookups_move_no_row_and_a_window_spares_them(tmp_path):
    make_shop(tmp_path)
    saved(tmp_path, "id,user,placed,total,items,returned\n9000,1,2024-05-04 23:59,1,1,\n", "orders/05.csv")
    plain = {"tables": None, "features": {"id": "keep", "total": "number"}}
    by_time = {"split": {"by": "asked", "eval": "12h"}, "sources": {"path": "orders/*.csv", "window": "36h"}}
    for keys in ({}, by_time):
        run, days = looked_up(tmp_path, SPEC | keys)
        other = build(tmp_path, SPEC | keys | plain, until="ingest")
        assert column(run, "split") == column(other, "split") and run.summary["rows"] == other.summary["rows"]
        assert run.summary["rows"]["unlabelled"] == 1
    assert days == [3, 4, 5] and run.summary["rows_outside_window"] == other.summary["rows_outside_window"]


def findings(run):
    return [(each["level"], each["text"]) for each in run.summary["findings"]]


def test_a_table_that_breaks_is_a_finding_even_without_new_rows(tmp_path):
    run = build(make_shop(tmp_path), SPEC)
    known = np.mean([age is not None for age in column(run, "age")])
    assert run.summary["tables"]["users"] == {"rows": 36, "rejected": 0, "matched": pytest.approx(known)}
    assert findings(run) == []
    run.context.summary.outcome = "done"
    assert re.search(r'id="tables".*users.*36 rows.*visits', write_report(run.context).read_text(), re.DOTALL)

    write_users(tmp_path, spelling="{:03}")
    hint = r"The rows have the key '(\d+)' where the table has '0+\1'"
    with pytest.raises(DataError, match=rf"0% of 150 rows match tables.users, against \d+.* before. {hint}"):
        build(tmp_path, SPEC)
    (first,) = (text for _, text in findings(build(tmp_path, SPEC | {"store": "new"}, "validate")))
    assert re.search(hint, first)

    write_users(tmp_path, spelling="{}.0", years=12)
    with pytest.raises(DataError, match="the data as a whole: 'age'") as refusal:
        build(tmp_path, SPEC)
    assert "match" not in str(refusal.value)


def test_a_repeated_key_or_a_bad_table_is_refused_before_the_rows_are_read(tmp_path):
    make_shop(tmp_path, days=1)
    for users, said in (
        ("7,1,a\n8,1,a\n7.0,2,b\n,3,c\n,4,d\n", "tables.users.key: 2 rows have the same number, '7'"),
        ("7,old,a\n8,1,a\n", "tables.users: users.csv: 1 of 2 rows cannot be read"),
    ):
        saved(tmp_path, "number,age,town\n" + users, "users.csv")
        with pytest.raises(DataError, match=said):
            build(tmp_path, SPEC)
    assert (
        not list(tmp_path.glob(".shardmill/lookup/*"))
        and len(list(tmp_path.glob(".shardmill/ingest/*"))) == 3
    )


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("tables.users.key", {"usr": "number"}, "tables.users.key: the data has no column 'usr'"),
        ("tables.users.key", "user", "tables.users.key: tables.users has no column 'user'"),
        ("tables.visits.time", "page", "tables.visits.time: 'page' holds VARCHAR, not times"),
        ("tables.visits.known", "loaded", "tables.visits.known: tables.visits has no column 'loaded'"),
        ("tables.visits.where", "dwel > 0", "tables.visits.where: .* Did you mean 'dwell'"),
        ("tables.visits.sources.0.path", "nowhere.csv", "tables.visits.sources: .*nowhere"),
        ("tables.users.within", "1d", "tables.users: `within` needs `time`"),
        (
            "derive.asked",
            "placed AT TIME ZONE 'UTC'",
            "tables.visits.time: 'seen' has no time zone, and the rows'",
        ),
        ("time", None, "the spec needs a top-level `time`"),
        ("features.age.column", "aeg", "features.age: tables.users has no column 'aeg'"),
        ("features.age.from", "user", "features.age.from: there is no table 'user'. Did you mean 'users'"),
        ("features.age.aggregate", "sum", "features.age: an `aggregate` needs a table with a `time`"),
        ("features.age.over", "1d", "features.age: `over` needs an `aggregate`"),
        ("features.pages.max_length", None, "features.pages: `aggregate: list` needs `max_length`"),
        ("features.dwell.type", "text", "features.dwell: `aggregate: mean` needs the type number"),
        ("label.from", "visits", "label.from: needs a table without `time`"),
        ("tables.users.key", {"returned": "number"}, "features.age is computed from the label 'returned'"),
    ],
)
def test_a_mistake_is_refused_by_its_key_before_any_job(tmp_path, key, value, said):
    path = saved(make_shop(tmp_path, days=1), json.dumps(SPEC), "spec.yaml")
    with pytest.raises(SpecError, match=said):
        Build(load_spec(path, {key: value}), execute=None).run_stage("ingest")


def test_the_rows_own_history_may_hold_labels_that_were_known_in_time(tmp_path):
    saved(
        tmp_path,
        "id,user,t,y\n1,a,2024-01-01 10:00,1\n2,a,2024-01-01 12:00,0\n3,a,2024-01-02 12:00,1\n",
        "rows.csv",
    )
    past = {"sources": {"path": "rows.csv"}, "key": "user", "time": "t"}
    features = {"rate": {"type": "number", "from": "past", "column": "y", "aggregate": "mean"}}
    keys = {"label": {"column": "y", "task": "binary"}, "derive": {"later": "t + INTERVAL 1 HOUR"}}
    assert column(ingested(tmp_path, features, time="t", tables={"past": past}, **keys), "rate") == [
        None,
        1,
        0.5,
    ]
    with pytest.raises(
        SpecError, match="features.rate is computed from the label 'y'. A row is visible to itself"
    ):
        ingested(tmp_path, features, time="later", tables={"past": past}, **keys)
    by_label = past | {"derive": {"t": "CASE WHEN y = 1 THEN t END"}}
    count = {"rate": {"type": "number", "from": "past", "aggregate": "count"}}
    with pytest.raises(SpecError, match="features.rate is computed from the label 'y'"):
        ingested(tmp_path, count, time="later", tables={"past": by_label}, **keys)
    past |= {"derive": {"settled": "t + INTERVAL 5 HOUR"}, "known": "settled"}
    run = ingested(tmp_path, features, time="later", tables={"past": past}, **keys)
    assert column(run, "rate") == [None, None, 0.5]


def test_the_label_and_every_kind_of_value_may_come_from_a_table(tmp_path):
    saved(tmp_path, "id\n1\n2\n3\n", "rows.csv")
    lines = 'id,y,note,tags,born,open\n1,TRUE,Big Dog,"[1, 2]",02/01/2024,1\n2,false,,,,1\n3,true,,,,0\n'
    saved(tmp_path, lines, "facts.csv")
    features = {"note": "text", "tags": "number_list", "born": "timestamp"}
    features = {name: {"type": kind, "from": "facts"} for name, kind in features.items()}
    features["born"]["format"] = "%d/%m/%Y"
    keys = {
        "tables": {"facts": {"sources": {"path": "facts.csv"}, "key": "id", "where": "open"}},
        "split": {"eval": 0},
    }
    run = ingested(tmp_path, features, label={"column": "y", "from": "facts", "task": "binary"}, **keys)
    assert rows_of(run) == {
        1: {"label": "true", "note": ["big", "dog"], "tags": [1, 2], "born": 1704153600, "split": "train"},
        2: {"label": "false", "note": [], "tags": [], "born": None, "split": "train"},
    }
    assert run.summary["rows"]["unlabelled"] == 1


def test_equal_times_and_decimals_meet_as_keys_whatever_their_precision(tmp_path):
    times = [datetime(2024, 1, 2), datetime(2024, 1, 2, 10), datetime(2024, 1, 2, 10, 0, 30, 500_000)]
    facts = {
        "t": pa.array(times, pa.timestamp("ns")),
        "n": [Decimal("7.00")] * 3,
        "size": ["1.10", "1.1", "2"],
    }
    pq.write_table(pa.table(facts), tmp_path / "facts.parquet")
    spelt = ["2024-01-02", "2024-01-02T10:00:00", "2024-01-02 10:00:30.5", "2024-01-02 10:00:30"]
    write_csv(tmp_path / "rows.csv", [{"id": n, "t": each, "n": 7} for n, each in enumerate(spelt)])
    tables = {"facts": {"sources": {"path": "facts.parquet"}, "key": ["t", "n"]}}
    run = ingested(tmp_path, {"n": "number", "size": {"type": "keep", "from": "facts"}}, tables=tables)
    assert column(run, "size") == ["1.10", "1.1", "2", None]


def test_a_table_without_rows_matches_nothing_and_says_so(tmp_path):
    make_shop(tmp_path, days=1)
    saved(tmp_path, "user,seen,page,dwell\n", "visits/01.csv")
    run = build(tmp_path, SPEC, until="validate")
    assert set(column(run, "dwell")) == {None} and not any(column(run, "pages"))
    assert findings(run) == [
        ("warn", "orders/01.csv: 0% of 150 rows match tables.visits. Check its `key` and `time`.")
    ]


@pytest.mark.training
def test_predict_and_the_gate_compute_what_training_did(tmp_path, monkeypatch):
    monkeypatch.setattr(prediction.Worker, "__call__", lambda _, *job: call_by_name(*job))
    first = build(make_shop(tmp_path, days=2), SPEC, until="publish")
    given, score_rows = {}, predict_job.score_rows

    def spying(model, rows, usable, kept):
        for row in rows.filter(usable).to_pylist():
            number = int(row.pop("id"))
            given[number] = {name: as_python(value) for name, value in row.items()}
        return score_rows(model, rows, usable, kept)

    monkeypatch.setattr(predict_job, "score_rows", spying)
    with listening() as notes:
        prediction.predict(first.spec, str(tmp_path / "orders"), tmp_path / "scores.parquet")
    assert (
        first.summary["tables"]["users"]["matched"] == 0.9 and "90% of the rows match tables.users." in notes
    )
    unscored = ("label", "split")
    assert given == {
        key: {n: v for n, v in row.items() if n not in unscored} for key, row in rows_of(first).items()
    }

    # The tables count as they are now, and a row without its time keeps its place.
    saved(tmp_path, "user,seen,page,dwell\n1,2024-06-01 10:00,new,4\n", "visits/new.csv")
    new = saved(tmp_path, "id,user,placed,total,items\n1,1,,5,1\n2,1,2024-06-01 12:00,5,1\n", "new.csv")
    lenient = make_spec(SPEC | {"checks": {"max_rejected": 1}}, tmp_path)
    prediction.predict(lenient, str(new), tmp_path / "scores.parquet")
    scores = pq.read_table(tmp_path / "scores.parquet").to_pydict()
    assert given[2] == {"each": 5, "age": 21, "town": "t1", "page": "new", "dwell": 4, "pages": ["new"]}
    assert scores["id"] == ["1", "2"] and scores["probability"][0] is None and scores["probability"][1] > 0

    # The live model gets its own features, although the spec derives another and has lost a table.
    features = {name: SPEC["features"][name] for name in ("each", "age")}
    changed = {
        "derive": {"each": "total * items"},
        "time": None,
        "tables": {"users": SPEC["tables"]["users"]},
    }
    second = build(tmp_path, SPEC | changed | {"features": features}, until="publish")
    assert second.summary["published_metrics"]["loss"] == pytest.approx(
        first.summary["metrics"]["loss"], rel=1e-5
    )


@pytest.mark.training
def test_the_flights_example_learns_from_its_tables(tmp_path):
    spec = example_in(tmp_path / "data") | {"model": {"type": "trees", "trees": {"rounds": 60}}}
    run = build(tmp_path, spec, until="evaluate")
    assert run.summary["rows"]["read"] == 336_776 and run.summary["test_metrics"]["auc"] > 0.69
    assert run.summary["tables"]["weather"]["matched"] > 0.99


@pytest.mark.server
def test_a_table_may_be_in_postgresql_and_its_password_reaches_no_file(tmp_path, database):
    database.execute(
        "CREATE TABLE users AS SELECT n AS number, 20.5::numeric + n AS age, 't' AS town "
        "FROM generate_series(0, 39) n"
    )
    users = {"sources": {"database": database.url, "table": "users"}, "key": {"user": "number"}}
    users["derive"] = {"age": "age * 2"}
    run = build(make_shop(tmp_path, days=1), SPEC | {"tables": SPEC["tables"] | {"users": users}}, "publish")
    orders = np.genfromtxt(tmp_path / "orders/01.csv", delimiter=",", names=True)
    assert column(run, "age") == list(41 + 2 * orders["user"])
    stored = [path.read_bytes() for path in Path(tmp_path, ".shardmill").rglob("*") if path.is_file()]
    assert not any(b"postgresql://" in each for each in stored)
