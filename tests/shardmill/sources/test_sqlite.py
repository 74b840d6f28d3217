"""SQLite files, with their loose types and their write-ahead logs."""

import sqlite3
from contextlib import closing

import pytest

from shardmill.errors import DataError, SpecError
from shardmill.storage.fingerprints import Fingerprints
from tests.support.data.reading import opened, read, saved

X = {"x": "number"}


def database(folder, script):
    with closing(sqlite3.connect(folder / "a b?.db")) as connection:
        connection.executescript(script)
    return folder / "a b?.db"


def test_a_column_may_mix_types(tmp_path):
    path = database(
        tmp_path, "CREATE TABLE t (x); INSERT INTO t VALUES (1), (2.5), ('3'), (NULL), (''), ('n')"
    )
    result = read(path, X)
    assert result.columns == {"x": [1, 2.5, 3, None, None]}
    assert [(each.place, each.value) for each in result.rejects] == [("row 6", "n")]


def test_a_table_or_a_query_chooses_the_rows(tmp_path):
    script = 'CREATE TABLE a AS SELECT 1 x; CREATE TABLE "b""; c" AS SELECT 2 x'
    path = database(tmp_path, script)
    with pytest.raises(SpecError, match="has several tables"):
        read(path, X)
    assert read(path, X, table='b"; c').columns == {"x": [2]}
    assert read(path, X, query="SELECT x + 5 AS x FROM a").columns == {"x": [6]}
    before = path.read_bytes()
    with pytest.raises(SpecError, match=r"the `query` fails.*readonly"):
        read(path, X, query="DELETE FROM a RETURNING x")
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_rows_that_are_only_in_the_log_count(tmp_path):
    path = database(tmp_path, "PRAGMA journal_mode = WAL; CREATE TABLE t AS SELECT 1 x")
    (before,) = opened(path).partitions(Fingerprints())
    with closing(sqlite3.connect(path)) as writer:
        writer.executescript("INSERT INTO t VALUES (2)")
        assert read(path, X).columns == read(tmp_path, X).columns == {"x": [1, 2]}
        assert opened(path).partitions(Fingerprints())[0].fingerprint != before.fingerprint


def test_another_kind_of_file_is_refused(tmp_path):
    with pytest.raises(DataError, match="is not a readable SQLite database"):
        read(saved(tmp_path, "x\n1\n" * 100, "t.db"), X)
