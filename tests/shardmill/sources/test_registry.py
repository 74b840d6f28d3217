"""Choosing the source for an entry of a spec."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from shardmill.errors import DataError, SpecError
from shardmill.sources.registry import SOURCES, Traits, format_of, source_class, traits_of
from shardmill.spec.load import make_spec
from shardmill.spec.sources import SourceSpec
from tests.support.data.reading import read, saved


def test_stored_names_are_those_that_users_stores_hold():
    released = {"Csv", "Parquet", "Jsonl", "TfRecord", "Arrays", "Images", "Postgres"}
    assert {source.stored_name for source in SOURCES} >= {f"{name}Source" for name in released}


def test_a_files_name_tells_its_format():
    names = {"a.zip": "csv", "a.jsonl.zip": "jsonl", "a.tfrecord-00001-of-00002": "tfrecord", "a.gz": None}
    assert {name: format_of(Path(name)) for name in names} == names


def test_importing_all_sources_loads_no_slow_library():
    script = "import sys, shardmill.sources.registry; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    slow = {"pyarrow.parquet", "pandas", "duckdb", "tfx_bsl", "adbc_driver_postgresql", "charset_normalizer"}
    assert not slow & set(loaded.stdout.split())


def test_traits_need_no_files():
    assert traits_of(SourceSpec(path="absent/*")) == Traits(frozenset(), True)
    assert traits_of(SourceSpec(database="${UNSET}", table="t")) == Traits(frozenset({"database"}), False)


def test_an_unknown_format_is_refused_when_the_spec_is_loaded(tmp_path):
    document = {"name": "t", "sources": {"path": "a", "format": "postgres"}, "features": {"x": "number"}}
    with pytest.raises(
        SpecError, match=r"format: should be 'csv', 'parquet', .*'arrays'.* \(got 'postgres'\)"
    ):
        make_spec(document, tmp_path)


def test_files_must_show_one_format(tmp_path):
    saved(tmp_path, "", "a.unknown")
    with pytest.raises(SpecError, match=r"Add `format:` \(csv, parquet, jsonl, tfrecord, arrays, images"):
        source_class(SourceSpec(path="."), tmp_path)
    saved(tmp_path, "", "b.csv")
    with pytest.raises(SpecError, match=r"more than one kind of file \(a.unknown, b.csv\)"):
        source_class(SourceSpec(path="."), tmp_path)


@pytest.mark.parametrize(("name", "keys"), [("t.jsonl.zip", {}), ("t.zip", {"format": "jsonl"})])
def test_a_zip_may_hold_notes_beside_its_table(tmp_path, name, keys):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("about.txt", "Exported on Monday")
        archive.writestr("t.jsonl", json.dumps({"x": 1}))
    assert read(tmp_path / name, {"x": "number"}, **keys).columns == {"x": [1]}


def test_cell_options_leave_out_where_the_rows_are_and_go():
    placed = {"split": "train", "constants": {"shop": "a"}, "window": "30d", "window_by": "day"}
    file = SourceSpec(path="a.txt", format="csv", decimal=",", trim=False, **placed)
    table = SourceSpec(database="host=db", table="t", partition_by="day", missing="?")
    assert file.cell_options() == {"trim": False, "decimal": ","}
    assert table.cell_options() == {"missing": ["?"]}
    assert SourceSpec(arrays={"x": "x.npy"}).cell_options() == {}


def test_a_table_of_another_format_is_never_passed_over(tmp_path):
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as archive:
        archive.writestr("a.csv", "x\n1\n")
        archive.writestr("b.jsonl", '{"x": 2}\n')
    with pytest.raises(DataError, match="must hold one table, and holds 2"):
        read(tmp_path / "both.zip", {"x": "number"})

    (tmp_path / "data").mkdir()
    for name, value in (("a.log", 1), ("license.csv", 2)):
        (tmp_path / "data" / name).write_text(f'{{"x": {value}}}\n')
    assert read(tmp_path / "data", {"x": "number"}, format="jsonl").columns["x"] == [1, 2]
