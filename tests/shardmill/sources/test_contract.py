"""What every registered source promises. To cover a new one, add its writers to `WRITERS`.

A writer saves an Arrow table in a folder, and returns a path or a dict of source keys with absolute paths.
"""

import gzip
import pickle
import shutil
from functools import partial
from importlib import metadata
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill import limits
from shardmill.errors import DataError, SpecError
from shardmill.sources.registry import SOURCES, format_of, traits_of
from shardmill.spec.sources import OPTIONS, SourceSpec
from shardmill.storage.fingerprints import Fingerprints
from tests.support.data import lake_tables, source_files
from tests.support.data.reading import opened, read, saved, shrink_pieces
from tests.support.data.source_files import FEATURES, TABLE, as_lines, write_jsonl
from tests.support.servers import postgres_server

postgres, database = postgres_server.postgres, postgres_server.database


def write_escaped_jsonl(table, folder):
    lines = as_lines(table.to_pylist(), escaped=True).strip()
    return saved(folder, gzip.compress(lines.encode()), "t.ndjson.gz")


def write_tfrecord(table, folder, **options):
    from tests.support.data import tf_examples  # the other cases need not wait for TensorFlow

    return tf_examples.write_table(table, folder, **options)


def write_images(table, folder):
    shutil.rmtree(folder / "photos", ignore_errors=True)
    for row in table.to_pylist():
        saved(folder / "photos", row["image"], row["path"])
    return folder / "photos"


def write_postgres(table, folder, /, database, **keys):
    with database.connect() as connection, connection.cursor() as cursor:
        cursor.executescript("DROP TABLE IF EXISTS staged")
        cursor.adbc_ingest("staged", table)
        # Earlier snapshots are still open, so the table can be refilled but not replaced.
        cursor.executescript(
            """CREATE TABLE IF NOT EXISTS t (LIKE staged); DELETE FROM t; INSERT INTO t TABLE staged;
            DO $$ BEGIN IF to_regclass('v') IS NULL THEN CREATE VIEW v AS TABLE t; END IF; END $$"""
        )
    return {"database": database.url, **keys}


WRITERS = {
    "csv": source_files.CSV_WRITERS,
    "parquet": source_files.PARQUET_WRITERS,
    "jsonl": {
        "plain": write_jsonl,
        "gzip": write_escaped_jsonl,
        "windows": partial(write_jsonl, end="\r\n\r\n", encoding="utf-8-sig"),
        "utf16": partial(write_jsonl, end="\r\n", encoding="utf-16"),
        "array": source_files.write_json_array,
    },
    "tfrecord": {
        "plain": write_tfrecord,
        "gzip": partial(write_tfrecord, name="data_tfrecord-00000-of-00001.gz", compression="GZIP"),
    },
    "arrays": {"npy": source_files.write_npy, "npz": source_files.write_npz},
    "images": {"folders": write_images},
    "delta": {"table": lake_tables.write_delta},
    "iceberg": {"table": lake_tables.write_iceberg},
    "sqlite": {"table": source_files.write_sqlite},
    "excel": {"sheet": source_files.write_excel},
    "avro": {"snappy": source_files.write_avro},
    "arrow": {"file": source_files.write_feather, "stream": source_files.write_arrow_stream},
    "postgres": {
        "table": partial(write_postgres, table="t"),
        "view": partial(write_postgres, table="v"),
        "query": partial(write_postgres, query="SELECT * FROM t;"),
    },
}
# A folder of images cannot hold any table, only one with these columns. The source does not decode the files.
PHOTOS = pa.table(
    {
        "path": [f"{n // 100}/{n:03}.png" for n in range(300)],
        "label": [str(n // 100) for n in range(300)],
        "image": [f"picture {n}" for n in range(300)],
    }
)
CASES = [
    pytest.param(kind, variant, id=f"{kind}-{variant}", marks=[pytest.mark.server] * (kind == "postgres"))
    for kind, writers in WRITERS.items()
    for variant in writers
]
every_case = pytest.mark.parametrize(("kind", "variant"), CASES)
cases_of_any_table = pytest.mark.parametrize(
    ("kind", "variant"), [case for case in CASES if case.values[0] != "images"]
)


@pytest.fixture
def write(kind, variant, request, tmp_path):
    """Saves a table as the case's source."""
    server = {"database": request.getfixturevalue("database")} if kind == "postgres" else {}
    return lambda table: WRITERS[kind][variant](table, tmp_path, **server)


@pytest.fixture
def table(kind):
    return PHOTOS if kind == "images" else TABLE


@pytest.fixture
def features(table):
    """One for each column, under another name because `label` is reserved."""
    return {
        f"my_{name}": {"type": FEATURES.get(name, "category"), "column": name} for name in table.column_names
    }


def test_every_source_has_its_cases_and_its_options():
    names = sorted(source.name for source in SOURCES)
    assert names == sorted(kind for kind, writers in WRITERS.items() if writers) == sorted(OPTIONS)
    assert len({source.stored_name for source in SOURCES}) == len(SOURCES)


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_what_a_source_declares_exists(source):
    assert source.secret_keys <= OPTIONS[source.name] <= SourceSpec.model_fields.keys()
    assert all(map(metadata.version, source.libraries))
    for suffix in source.suffixes:
        assert format_of(Path(f"a{suffix}")) == format_of(Path(f"A{suffix.upper()}.gz")) == source.name


@every_case
def test_the_registry_finds_the_source_and_its_traits(kind, write, table):
    source = opened(write(table))
    traits = traits_of(source.spec)
    assert (source.name, traits.cheap_to_list) == (kind, source.cheap_to_list)
    assert traits.secret_keys >= source.secret_keys


@every_case
def test_an_option_of_another_source_is_refused(kind, write, table, features):
    foreign = {"tensors": {"x": "int8:1"}} if "skip_rows" in OPTIONS[kind] else {"skip_rows": 1}
    with pytest.raises(SpecError, match=f"`{next(iter(foreign))}` does not apply to a {kind} source"):
        read(write(table), features, **foreign)


@every_case
@pytest.mark.parametrize("piece_bytes", [700, 2**20])
def test_pieces_cover_each_row_once_and_in_order(write, table, features, piece_bytes, monkeypatch):
    shrink_pieces(monkeypatch, piece_bytes)
    result = read(write(table), features)
    assert result.columns == table.rename_columns(list(features)).to_pydict()
    assert result.rejects == []


@every_case
def test_pickled_pieces_give_small_batches_of_the_named_columns(write, table, monkeypatch):
    shrink_pieces(monkeypatch, 700)
    source, first = opened(write(table)), table.column_names[0]
    work = [(each, piece) for each in source.partitions(Fingerprints()) for piece in source.pieces(each)]
    source, work = pickle.loads(pickle.dumps((source, work)))
    batches = [batch for each, piece in work for batch in source.read(each, piece, [first])]
    assert {tuple(batch.rows.schema.names) for batch in batches} == {(first,)}
    assert max(batch.rows.num_rows for batch in batches) < 100
    assert sum(batch.rows.num_rows for batch in batches) == len(table)
    assert all(set(source.schema(each).names) == set(table.column_names) for each, _ in work)


@every_case
def test_fingerprints_follow_the_content(write, table):
    def fingerprints(path):
        return [each.fingerprint for each in opened(path).partitions(Fingerprints())]

    path = write(table)
    before = fingerprints(path)
    assert fingerprints(path) == before
    assert fingerprints(write(table[:-1])) != before


@every_case
def test_a_misspelt_column_suggests_the_near_name(write, table, features):
    name = table.column_names[-1]
    misspelt = name[:-1] + name[-2:]
    with pytest.raises(DataError, match=f"no column '{misspelt}'. Did you mean '{name}'"):
        read(write(table), features | {f"my_{name}": {"type": "category", "column": misspelt}})


@every_case
def test_too_many_columns_are_refused(write, table, features, monkeypatch):
    monkeypatch.setattr(limits, "COLUMNS", 2)
    with pytest.raises(DataError, match="has 3 columns; the limit is 2"):
        read(write(table), features)


@cases_of_any_table
def test_a_table_without_rows_reads_as_none(write):
    assert read(write(TABLE[:0]), FEATURES).read == 0


@cases_of_any_table
def test_a_huge_cell_is_refused_only_where_it_is_used(write, monkeypatch):
    monkeypatch.setattr(limits, "CELL_BYTES", 1000)
    path = write(pa.table({"id": [1, 2], "note": ["x" * 1000, "x" * 1001]}))
    with pytest.raises(
        DataError, match=r"(line|row|object) \d: cannot use column 'note'.*1,001 bytes.*limit"
    ):
        read(path, {"id": "number", "note": "category"})
    assert read(path, {"id": "number"}).columns == {"id": [1, 2]}


@cases_of_any_table
@settings(max_examples=12)
@given(
    rows=st.lists(
        st.tuples(st.none() | st.floats(-1e30, 1e30), st.text('aé漢 ,;\t"\r\n', max_size=6)), min_size=1
    )
)
def test_random_tables_round_trip(kind, write, rows):
    sizes, cities = zip(*rows, strict=True)
    if kind == "excel":  # XML has one kind of line break
        cities = [each.replace("\r", "\n") for each in cities]
    # A cell of line breaks and delimiters can look like whole rows, which is asked about.
    options = {"quotes": "doubled"} if kind == "csv" else {}
    table = pa.table({"id": range(len(rows)), "size": pa.array(sizes, pa.float64()), "city": cities})
    assert read(write(table), FEATURES, trim=False, **options).columns == table.to_pydict()
