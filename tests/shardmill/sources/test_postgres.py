"""PostgreSQL sources against a real server: types, names, snapshots and partitions."""

import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill.errors import SpecError, TransientError
from shardmill.sources.postgres import session as postgres_session
from shardmill.sources.postgres import survey as postgres_survey
from shardmill.sources.registry import open_source
from shardmill.spec.sources import SourceSpec
from shardmill.storage.fingerprints import Fingerprints
from tests.support.data.reading import read, shrink_pieces
from tests.support.runs.building import build
from tests.support.servers import postgres_server

pytestmark = pytest.mark.server
postgres, database = postgres_server.postgres, postgres_server.database

UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
CELLS = {
    "123456789012345678901234567890.5": "123456789012345678901234567890.5",
    "'NaN'::numeric": "NaN",
    "9007199254740993": 9007199254740993,
    "7::int2": 7,
    "0.1::float8 + 0.2::float8": 0.1 + 0.2,
    "1.5::float4": 1.5,
    "1234.5::money": "1234.50",
    "timestamptz '2024-03-04 05:06:07.000008+02'": datetime(2024, 3, 4, 3, 6, 7, 8, UTC),
    "timestamp '2024-03-04 05:06:07'": datetime(2024, 3, 4, 5, 6, 7),
    "date '1969-03-04'": date(1969, 3, 4),
    "timestamptz 'infinity'": None,
    "timestamp '294276-01-01'": None,
    "date '-infinity'": None,
    f"uuid '{UUID}'": UUID,
    "true": True,
    r"bytea '\x00ff'": b"\x00\xff",
    """json '{"a":  1}'""": '{"a":  1}',
    """jsonb '{"a":  1}'""": '{"a": 1}',
    "'sad'::mood": "sad",
    "5::positive": 5,
    "'é漢'::varchar(5)": "é漢",
    "interval '1 day 2 hours'": "1 day 02:00:00",
    "point '(1,2)'": "(1,2)",
    "daterange('2024-03-04', '2024-03-05')": "[2024-03-04,2024-03-05)",
    "'1 2'::int2vector": "1 2",
    "ARRAY[3, NULL]": [3, None],
    "'{}'::int8[]": [],
    "ARRAY[[1, 2], [3, 4]]::float8[]": [1, 2, 3, 4],
    "ARRAY['a,b', NULL]": ["a,b", None],
    "ARRAY[1.25]": ["1.25"],
    "ARRAY['sad'::mood]": ["sad"],
    "ARRAY[5::positive]": [5],
    f"ARRAY[uuid '{UUID}']": [UUID],
    "ARRAY[date '2024-03-04', 'infinity']": [date(2024, 3, 4), None],
}


def listed(server, **keys):
    source = open_source(SourceSpec(database=server.url, **keys), Path.cwd())
    return source, source.partitions(Fingerprints())


def values(source, partition, piece, column="id"):
    return [each for batch in source.read(partition, piece, [column]) for each in batch.rows[0].to_pylist()]


def ids(server, **keys):
    """Of each partition."""
    source, partitions = listed(server, **keys)
    return [[n for piece in source.pieces(each) for n in values(source, each, piece)] for each in partitions]


def fingerprints(server, **keys):
    return [each.fingerprint for each in listed(server, **keys)[1]]


def test_types_arrive_as_documented_and_refuse_nothing_while_unused(database):
    cells = ", ".join(f"{cell} AS v{n}" for n, cell in enumerate(CELLS))
    database.execute(
        f"""CREATE TYPE mood AS ENUM ('sad'); CREATE DOMAIN positive AS int CHECK (VALUE > 0);
        CREATE TABLE t AS SELECT 1 AS id, {cells}; INSERT INTO t (id) VALUES (2)"""
    )
    source, (partition,) = listed(database, table="t")
    schema = source.schema(partition)
    (batch,) = source.read(partition, *source.pieces(partition), schema.names)
    assert batch.rows.schema == schema
    found = dict(zip(CELLS, list(batch.rows.to_pydict().values())[1:], strict=True))
    assert found == {cell: [value, None] for cell, value in CELLS.items()}
    assert read({"database": database.url, "table": "t"}, {"id": "number"}).columns == {"id": [1, 2]}


def test_features_are_read_from_database_types(database):
    query = """SELECT 1.234 AS price, timestamptz '1970-01-01 03:00+02' AS seen, true AS paid,
        ARRAY[1.5, 2] AS history, jsonb '["a", "b"]' AS tags, 1 AS twice, 2 AS twice"""
    features = {"price": "number", "seen": "timestamp", "paid": "category", "history": "number_list"}
    result = read({"database": database.url, "query": query}, {**features, "tags": "category_list"})
    expected = {"price": 1.234, "seen": 3600, "paid": "true", "history": [1.5, 2], "tags": ["a", "b"]}
    assert result.columns == {name: [value] for name, value in expected.items()}


def test_decimal_commas_in_a_text_column_leave_numerics_alone(database):
    source = {"database": database.url, "query": "SELECT 1.234 AS exact, '2,5' AS typed"}
    assert read(source, {"exact": "number", "typed": "number"}).columns == {"exact": [1.234], "typed": [2.5]}


def test_fingerprints_ignore_order_and_settings_but_not_content_or_columns(database):
    database.execute(
        r"""CREATE TABLE t AS SELECT n AS id, 1 / n::float8 AS x, date '2024-03-04' AS day,
        bytea '\x00' AS raw, timestamptz '2024-03-04Z' AS seen FROM generate_series(1, 9) n"""
    )
    before = fingerprints(database, table="t")
    options = "?options=-c TimeZone=Pacific/Apia -c DateStyle=German -c extra_float_digits=-9"
    other = open_source(SourceSpec(database=database.url + options, table="t"), Path.cwd())
    assert [each.fingerprint for each in other.partitions(Fingerprints())] == before
    assert fingerprints(database, query="SELECT * FROM t ORDER BY id DESC") == before
    changed = [
        "SELECT id, x + 1e-15 AS x, day, raw, seen FROM t",
        "SELECT id AS di, x, day, raw, seen FROM t",
        "SELECT id::int8, x, day, raw, seen FROM t",
        "TABLE t UNION ALL TABLE t UNION ALL TABLE t",
    ]
    assert len({*before, *(fingerprints(database, query=query)[0] for query in changed)}) == 5


def test_tables_with_odd_names_are_found(database):
    database.execute(
        """CREATE SCHEMA "My Shop"; CREATE TABLE "My Shop"."a.b""; --" AS SELECT 1 AS id, 2 AS "x"" y";
        CREATE TABLE "Trips" AS SELECT 2 AS id; CREATE TABLE trips AS SELECT 3 AS id;
        CREATE MATERIALIZED VIEW "select" AS SELECT 4 AS id"""
    )
    names = {'My Shop.a.b"; --': 1, '"My Shop"."a.b""; --"': 1, "Trips": 2, 'public."Trips"': 2}
    names |= {"trips": 3, "PUBLIC.TRIPS": 3, "select": 4}
    assert {name: ids(database, table=name) for name in names} == {name: [[n]] for name, n in names.items()}
    assert ids(database, table='My Shop.a.b"; --', partition_by='x" y') == [[1]]


@pytest.mark.parametrize(
    "ending", [";", " ;\n; -- that's all", "-- no more", "; /* ; */", ", ';--'", ", $a$;--$a$;"]
)
def test_a_query_may_end_as_it_does_in_an_editor(database, ending):
    assert ids(database, query=f"SELECT 1 AS id{ending}") == [[1]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"table": "trip"}, "has no table 'trip'. Did you mean 'trips'"),
        ({"table": "trips", "partition_by": "idd"}, "no column 'idd' to partition by. Did you mean 'id'"),
        ({"table": "trips", "partition_by": "id"}, "more than 2 partitions"),
        ({"query": "SELECT * FORM trips"}, 'syntax error at or near "FORM"'),
        ({"query": "SELECT fare FROM trips"}, 'column "fare" does not exist'),
        ({"query": "DELETE FROM trips RETURNING id"}, "syntax error"),
        ({"query": "SELECT 1; DELETE FROM trips"}, "syntax error"),
        ({"query": "SELECT wipe()"}, "read-only transaction"),
    ],
)
def test_mistakes_are_named_and_change_nothing(database, monkeypatch, keys, message):
    monkeypatch.setattr(postgres_survey, "MOST_PARTITIONS", 2)
    database.execute(
        """CREATE TABLE trips AS SELECT generate_series(1, 3) AS id;
        CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'DELETE FROM trips RETURNING 1'"""
    )
    with pytest.raises(SpecError, match=message):
        listed(database, **keys)
    assert database.rows("SELECT count(*) FROM trips") == [(3,)]


@pytest.mark.parametrize(
    "keys",
    [
        ["'it''s'", r"'back\'", "'NULL'", "''", "NULL"],
        ["1.0", "1.00", "NULL"],
        ["timestamptz '2024-03-04 05:06Z'", "'infinity'"],
        ["0.1::float8 + 0.2", "0.3"],
        ["json '{}'", "'[]'"],
    ],
)
def test_each_value_of_the_key_is_one_partition(database, keys):
    rows = ", ".join(f"({n}, {key})" for n, key in enumerate(keys))
    database.execute(f"CREATE TABLE t AS SELECT * FROM (VALUES {rows}) v(id, key)")
    assert sorted(ids(database, table="t", partition_by="key")) == [[n] for n in range(len(keys))]
    assert len({each.name for each in listed(database, table="t", partition_by="key")[1]}) == len(keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"table": "t"},
        {"table": "t", "partition_by": "day"},
        {"table": "parted"},
        {"table": "parted", "partition_by": "day"},
        {"query": "SELECT * FROM t", "partition_by": "day"},
    ],
    ids=lambda keys: "-".join(keys.values()),
)
def test_four_readers_see_each_row_once_while_the_table_changes(database, monkeypatch, keys):
    shrink_pieces(monkeypatch, 8000)
    table = keys.get("table", "t")
    database.execute(
        f"""CREATE TABLE t (id int, day int); CREATE TABLE parted (LIKE t) PARTITION BY LIST (day);
        CREATE TABLE first PARTITION OF parted FOR VALUES IN (1);
        CREATE TABLE rest PARTITION OF parted DEFAULT;
        INSERT INTO {table} SELECT n, nullif(n % 4, 0) FROM generate_series(1, 6000) n"""
    )
    source, partitions = listed(database, **keys)
    work = [(each, piece) for each in partitions for piece in source.pieces(each)]
    assert len(work) >= 4
    copy, work = pickle.loads(pickle.dumps((source, work)))
    finished = threading.Event()

    def change(turn):
        database.execute(
            f"""UPDATE {table} SET day = nullif((id + {turn}) % 4, 0) WHERE id % 5 = {turn % 5};
            DELETE FROM {table} WHERE id % 97 = {turn}; INSERT INTO {table} VALUES (-1, NULL)"""
        )
        database.execute(f"VACUUM (TRUNCATE false) {table}")

    def keep_changing():
        for turn in itertools.takewhile(lambda _: not finished.is_set(), itertools.count(2)):
            change(turn)

    change(1)
    with ThreadPoolExecutor(1) as writer, ThreadPoolExecutor(4) as readers:
        changing = writer.submit(keep_changing)
        try:
            seen = [n for part in readers.map(lambda job: values(copy, *job), work) for n in part]
        finally:
            finished.set()
        changing.result()
    assert sorted(seen) == list(range(1, 6001))


def test_pieces_belong_to_their_snapshot(database):
    database.execute("CREATE TABLE t AS SELECT 1 AS id")
    (source, (first,)), (_, (second,)) = listed(database, table="t"), listed(database, table="t")
    assert repr(source.pieces(first)) != repr(source.pieces(second))
    source.close()
    with pytest.raises(TransientError, match="snapshot"):
        values(source, first, *source.pieces(first))


def test_a_connection_lost_mid_stream_is_transient(database, monkeypatch):
    shrink_pieces(monkeypatch, 10_000)
    query = "SELECT repeat('x', 1000) AS id FROM generate_series(1, 50000)"  # more than the sockets buffer
    source, (partition,) = listed(database, query=query)
    batches = source.read(partition, *source.pieces(partition), ["id"])
    next(batches)
    ended = database.rows(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query ^@ 'COPY (SELECT c0'"
    )
    assert ended == [(True,)]
    with pytest.raises(TransientError):
        list(batches)


def test_a_reader_queued_behind_a_migration_gives_way(database, monkeypatch):
    monkeypatch.setitem(postgres_session._READER_SETTINGS, "lock_timeout", "50ms")
    database.execute("CREATE TABLE t AS SELECT 1 AS id")
    source, (partition,) = listed(database, table="t")
    with ThreadPoolExecutor(1) as pool, closing(source):
        migration = pool.submit(database.execute, "ALTER TABLE t ADD extra int")
        while not migration.done() and not database.rows("SELECT 1 FROM pg_locks WHERE NOT granted"):
            pass
        with pytest.raises(TransientError, match="lock timeout"):
            values(source, partition, *source.pieces(partition))
    migration.result()


def test_only_changed_partitions_are_fetched_and_big_ids_stay_exact(database, tmp_path):
    database.execute(
        """CREATE TABLE t (id int8, x int, day date);
        INSERT INTO t VALUES (9007199254740993, 1, '2024-01-01'), (NULL, 2, '2024-01-01'),
                             (3, 3, '2024-01-02'), (4, 4, NULL)"""
    )
    source = {"database": database.url, "table": "t", "partition_by": "day", "split": "train"}
    spec = {"sources": [source], "features": {"id": "keep", "x": "number"}}
    assert build(tmp_path, spec, "ingest").results["ingest"].counts["partitions_ran"] == 3
    database.execute("UPDATE t SET x = x; UPDATE t SET id = 5 WHERE day IS NULL")
    database.execute("VACUUM FULL t")  # which would wait for ever if the run had kept its snapshot
    run = build(tmp_path, spec)
    assert run.results["ingest"].counts == {"partitions_ran": 1, "partitions_cached": 2}
    batches = shardmill.Dataset.open(run.summary["dataset"]).batches("train", batch_size=4)
    kept = np.concatenate([batch["id"] for batch in batches])
    assert (kept.dtype, len(kept)) == (np.int64, 4)
    assert {9007199254740993, 3, 5} < set(kept.tolist())
