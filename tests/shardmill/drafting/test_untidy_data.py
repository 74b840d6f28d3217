"""`shardmill init` on data as people really have it. Each draft must read every row."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.drafting.draft import write_draft
from shardmill.errors import DataError
from shardmill.spec.load import load_spec, parse_yaml
from tests.support.data import lake_tables, source_files
from tests.support.data.reading import saved
from tests.support.runs.building import build

ROWS = 200
PLAIN = {"height": "number", "colour": "category"}


def pots(seed=0):
    rng = np.random.default_rng(seed)
    colours, sold = rng.choice(["amber", "jade"], ROWS), rng.choice(["no", "yes"], ROWS)
    return pd.DataFrame({"height": rng.integers(20, 400, ROWS) / 4, "colour": colours, "sold": sold})


def drafted(path, label="sold"):
    """Return each used column's type, the spec, and the counts of rows that it reads."""
    write_draft(str(path), label, file := path.parent / "spec.yaml")
    spec = load_spec(file)
    rows = build(path.parent, parse_yaml(file.read_text(), "spec"), "ingest").summary["rows"]
    assert rows["rejected"] == 0
    return {each.column or name: each.type for name, each in spec.features.items()}, spec, rows


@pytest.mark.parametrize(
    "write",
    [
        lake_tables.write_delta,
        lake_tables.write_iceberg,
        source_files.write_sqlite,
        source_files.write_excel,
        source_files.write_avro,
        source_files.write_feather,
        source_files.write_json_array,
    ],
)
def test_each_format(tmp_path, write):
    types, _, rows = drafted(write(pa.table(pots().to_dict("list")), tmp_path))
    assert (types, rows["read"]) == (PLAIN, ROWS)


def test_marks_units_arrays_and_an_index(tmp_path):
    table, numbers = pots(), np.random.default_rng(1).integers(1, 90, ROWS)
    table["height"] = table["height"].mask(numbers < 9)
    table["width"] = ["?" if n > 50 else n + 0.5 for n in numbers]
    table["share"] = [f"{n}%" for n in numbers]
    table["price"] = [f"${n * 30:,}" for n in numbers]
    table["sizes"] = [np.array([n, 2.0]) for n in numbers]
    table.set_axis(numbers).to_csv(tmp_path / "t.csv", na_rep="-")
    types, spec, _ = drafted(tmp_path / "t.csv")
    assert types == PLAIN | dict.fromkeys(["width", "share", "price"], "number") | {"sizes": "number_list"}
    assert (spec.sources[0].units, spec.sources[0].decimal) == ({"share": "%", "price": "$"}, ".")


def test_bytes_views_and_maps(tmp_path):
    rng, table = np.random.default_rng(0), pa.table(pots().to_dict("list"))
    odd = {
        "colour": table["colour"].cast(pa.string_view()),
        "shop": pa.array(rng.choice([b"north", b"south"], ROWS).tolist()),
        "blob": pa.array([b"\xff" + rng.bytes(60) for _ in range(ROWS)]),
        "pairs": pa.array([[("a", n)] for n in range(ROWS)], pa.map_(pa.string(), pa.int64())),
        "parts": pa.array([[{"a": n}] for n in range(ROWS)]),
        "nothing": pa.nulls(ROWS),
        "__index_level_0__": rng.integers(0, 50, ROWS),
    }
    pq.write_table(
        pa.table(dict(zip(table.column_names, table.columns, strict=True)) | odd), tmp_path / "t.pq"
    )
    assert drafted(tmp_path / "t.pq")[0] == PLAIN | {"shop": "category"}


def test_a_file_without_a_header_keeps_its_first_row(tmp_path):
    pots().to_csv(tmp_path / "t.csv", index=False, header=False)
    types, _, rows = drafted(tmp_path / "t.csv", "column_3")
    assert (types, rows["read"]) == ({"column_1": "number", "column_2": "category"}, ROWS)


def test_years_are_a_header(tmp_path):
    pots().assign(colour=pots(1)["height"]).set_axis(["2023", "2024", "sold"], axis=1).to_csv(
        tmp_path / "t.csv", index=False
    )
    assert drafted(tmp_path / "t.csv", None)[1].sources[0].column_names is None


@pytest.mark.parametrize("test_has_labels", [True, False])
def test_files_named_by_their_split(tmp_path, test_has_labels):
    (tmp_path / "data").mkdir()
    for seed, name in enumerate(["train-0", "train-1", "validation-0", "test-0"]):
        table = pots(seed) if test_has_labels or "test" not in name else pots(seed).drop(columns="sold")
        table.to_parquet(tmp_path / "data" / f"{name}.parquet")
    rows = drafted(tmp_path / "data")[2]
    assert (rows["train"], rows["eval"], rows["test"]) == (2 * ROWS, ROWS, ROWS * test_has_labels)


@pytest.mark.parametrize("name", ["t.csv", "t.json", "t.parquet", "t.xlsx", "t.avro", "t.arrow", "t.csv.zst"])
@pytest.mark.parametrize("content", [b"", b"\n\n", b"[]", bytes(range(256)) * 9, bytes(9999)], ids=len)
def test_a_file_without_a_table_is_refused_in_words(tmp_path, name, content):
    with pytest.raises(DataError):
        write_draft(str(saved(tmp_path, content, name)), None, tmp_path / "spec.yaml")
