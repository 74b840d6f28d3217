"""`derive` and `where`: their values, the types that columns get, and what is refused before any work."""

import re
from datetime import UTC, datetime
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import shardmill
from shardmill import sql
from shardmill.errors import DataError, SpecError
from shardmill.reading.fields import Field
from tests.support.data.reading import saved
from tests.support.data.tables import column, ingested, rows_of, write_csv
from tests.support.runs.building import build

ROWS = """id,price,area,zip,code,day,at,sold,note
1,300,50,00501,517,2024-01-31,2024-01-31T10:00:00Z,true,it's; DROP TABLE batch
2,125,0,10001,1205,2024-03-01,2024-03-01T23:30:00-02:00,FALSE,NA
3,NA,20,10002,5,,,,b
"""
LENIENT = {"max_rejected": 1}


def seconds(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


CASES = {
    "price / area": ("number", [6, None, None]),
    "per_area * 2": ("number", [12, None, None]),
    '"Price" + ID': ("number", [301, 127, None]),
    "code // 100 * 60 + code % 100": ("number", [317, 725, 5]),
    "code || '-' || zip": ("category", ["517-00501", "1205-10001", "5-10002"]),
    "left(code, 1)": ("category", ["5", "1", "5"]),
    "zip::INTEGER + 1": ("number", [502, 10002, 10003]),
    "coalesce(code = 'x', true)": ("category", ["false"] * 3),
    "day - DATE '2024-01-01'": ("number", [30, 60, None]),
    '"at" - INTERVAL 2 HOUR': ("timestamp", [seconds(2024, 1, 31, 8), seconds(2024, 3, 1, 23, 30), None]),
    "\"at\" - (day::TIMESTAMP AT TIME ZONE 'UTC')": ("number", [36_000, 91_800, None]),
    "hour(\"at\" AT TIME ZONE 'Asia/Tokyo')": ("number", [19, 10, None]),
    "NOT sold": ("number", [0, 1, None]),
    "sold + 1 -- a comment": ("number", [2, 1, None]),
    "upper(note)": ("category", ["IT'S; DROP TABLE BATCH", "", "B"]),
    "list_transform([price, area], lambda x: x + 1)": ("number_list", [[301, 51], [126, 1], [None, 21]]),
    "day >= '2024-02-01'": ("number", [0, 1, None]),
    "coalesce((area - area) / area > 0.5, true)": ("number", [0, 1, 0]),
    "greatest(zip, '900')": ("number", [900, 10001, 10002]),
    "1": ("number", [1, 1, 1]),
}


def test_expressions_work_on_a_csv_file_without_casts(tmp_path):
    saved(tmp_path, ROWS, "rows.csv")
    derive = {"per_area": "price / area"} | {f"c{n}": text for n, text in enumerate(CASES)}
    features = {f"c{n}": kind for n, (kind, _) in enumerate(CASES.values())}
    run = ingested(tmp_path, features, derive=derive)
    for number, (text, (_, expected)) in enumerate(CASES.items()):
        assert column(run, f"c{number}") == expected, text
    for field in run.plan.computed.values():
        assert Field.from_json(field.as_json()) == field


def test_a_column_has_one_type_in_all_files_however_they_were_saved(tmp_path):
    saved(tmp_path, "id,price,code\n1,300,517\n2,100,5\n", "rows/1.csv")
    saved(tmp_path, 'id;price;code\n3;"1.002,5";1205\n4;oops;5\n5;2,5;7,5\n', "rows/2.csv")
    pq.write_table(pa.table({"id": [6], "price": [8], "code": [930.0]}), tmp_path / "3.parquet")
    sources = [{"path": "rows/*.csv"}, {"path": "3.parquet"}]
    spec = {"sources": sources, "derive": {"half": "price / 2", "hour": "code // 100"}, "checks": LENIENT}
    run = build(tmp_path, spec | {"features": {"id": "keep", "half": "number", "hour": "number"}}, "validate")
    assert column(run, "half") == [150, 50, 501.25, 4] and column(run, "hour") == [5, 0, 12, 9]
    listed = Path(run.summary["rejected"]).read_text()
    assert "is not a finite number, and 'half' takes it as DOUBLE" in listed and '"oops"' in listed
    assert "is not a whole number, and 'hour' takes it as BIGINT" in listed and '"line 4"' in listed


def test_text_that_is_used_as_text_keeps_its_spelling(tmp_path):
    saved(tmp_path, "id,zip,size,day,clock,big\n1,10001.0,1.10,01/13/2024,10:30,1\n", "rows/1.csv")
    saved(tmp_path, f"id,zip,size,day,clock,big\n2,02134,3,01/14/2024,11:30,{2**53 + 1}\n", "rows/2.csv")
    cases = {
        "zip": ["10001", "02134"],
        "coalesce(zip, size)": ["10001", "02134"],
        "concat(size, '/', zip)": ["1.10/10001", "3/02134"],
        "coalesce(big, 0)": ["1", str(2**53 + 1)],
        "hour(strptime(day || ' ' || clock, '%m/%d/%Y %H:%M'))": ["10", "11"],
    }
    derive = {f"c{n}": text for n, text in enumerate(cases)}
    run = ingested(tmp_path, dict.fromkeys(derive, "category"), derive=derive, sources={"path": "rows"})
    assert {text: column(run, name) for name, text in derive.items()} == cases


def test_derived_text_is_not_taken_to_have_the_sources_decimal_comma(tmp_path):
    saved(tmp_path, "id;a\n1;1,5\n2;1,125\n", "rows.csv")
    derive = {"point": "replace(a, ',', '.')", "comma": "trim(a)"}
    keys = {"sources": {"path": "rows.csv", "decimal": ","}, "derive": derive, "checks": LENIENT}
    run = ingested(tmp_path, dict.fromkeys(derive, "number"), **keys)
    assert column(run, "point") == column(run, "comma") == [1.5] and run.summary["rows"]["rejected"] == 1


def test_a_cell_that_does_not_fit_a_rarer_type_rejects_its_row(tmp_path):
    pq.write_table(pa.table({"id": [1], "clock": pa.array([3600], pa.time32("s"))}), tmp_path / "1.parquet")
    saved(tmp_path, "id,clock\n2,02:00:00\n3,banana\n4,\n", "2.csv")
    keys = {"sources": [{"path": "1.parquet"}, {"path": "2.csv"}], "derive": {"hour": "hour(clock)"}}
    run = ingested(tmp_path, {"hour": "number"}, checks=LENIENT, **keys)
    assert column(run, "hour") == [1, 2, None] and run.summary["rows"]["rejected"] == 1


def test_a_row_that_cannot_be_computed_is_rejected_alone_and_try_cast_rejects_none(tmp_path):
    saved(tmp_path, "id,text,size\n1,x12,1\n2,xy,2\n3,x3,tall\n4,x4,4\n", "rows.csv")
    derive = {"number": "text[2:]::INTEGER", "lenient": "TRY_CAST(size AS DOUBLE)"}
    run = ingested(tmp_path, dict.fromkeys(derive, "number"), derive=derive, checks=LENIENT)
    assert column(run, "number") == [12, 3, 4] and column(run, "lenient") == [1, None, 4]
    assert run.summary["rows"]["rejected"] == 1


def test_a_time_without_a_zone_among_those_with_one_is_rejected(tmp_path):
    saved(tmp_path, "id,t\n1,2024-01-01T10:00Z\n2,2024-01-01T11:00Z\n3,2024-01-01T12:00\n", "rows.csv")
    run = ingested(tmp_path, {"hour": "number"}, derive={"hour": "hour(t)"}, checks=LENIENT)
    assert column(run, "hour") == [10, 11]


def test_dates_in_doubt_are_refused_with_the_way_out(tmp_path):
    saved(tmp_path, "id,day\n1,03/04/2024\n2,05/06/2024\n", "rows.csv")
    with pytest.raises(DataError, match="read it with strptime"):
        ingested(tmp_path, {"month": "number"}, derive={"month": "month(day)"})
    told = ingested(tmp_path, {"month": "number"}, derive={"month": "month(strptime(day, '%d/%m/%Y'))"})
    features = {"month": "number", "day": {"type": "timestamp", "format": "%m/%d/%Y"}}
    by_feature = ingested(tmp_path, features, derive={"month": "month(day)"})
    assert column(told, "month") == [4, 6] and column(by_feature, "month") == [3, 5]


def test_where_leaves_rows_out_before_they_are_read(tmp_path):
    saved(tmp_path, "id,size,price\n1,5,1\n2,0,junk\n3,,2\n4,7,3\n5,big,4\n", "rows.csv")
    run = ingested(
        tmp_path, {"price": "number"}, where="twice > 0", derive={"twice": "2 * size"}, checks=LENIENT
    )
    assert list(rows_of(run)) == [1, 4]
    assert (run.summary["rows_filtered"], run.summary["rows"]["rejected"], run.summary["rows"]["read"]) == (
        2,
        1,
        3,
    )
    with pytest.raises(DataError, match="`where` leaves out all 5 rows"):
        build(tmp_path, {"sources": {"path": "rows.csv"}, "features": {"id": "number"}, "where": "id > 9"})


def test_deriving_moves_no_row_to_another_split_unless_the_key_is_derived(tmp_path):
    write_csv(tmp_path / "rows.csv", [{"id": n, "size": n % 7, "mail": f"{n}@{n % 20}"} for n in range(300)])
    derive = {"size": "size * 2", "domain": "split_part(mail, '@', 2)"}
    for split in ({"eval": 0.3}, {"eval": 0.3, "key": "size"}):
        plain = ingested(tmp_path, {"size": "number"}, split=split)
        wider = ingested(tmp_path, {"size": "number", "domain": "category"}, split=split, derive=derive)
        assert column(wider, "split") == column(plain, "split") and "eval" in column(plain, "split")
        assert column(wider, "size") == [2 * each for each in column(plain, "size")]
    run = ingested(tmp_path, {"domain": "category"}, split={"eval": 0.3, "key": "domain"}, derive=derive)
    assert len(set(zip(column(run, "domain"), column(run, "split"), strict=True))) == 20
    assert set(column(run, "split")) == {"train", "eval"}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("price +", "this is not one SQL expression"),
        ("price, area", "this is not one SQL expression"),
        ("1; DROP TABLE batch", "this is not one SQL expression"),
        ("prize / 2", "the data has no column 'prize'. Did you mean 'price'"),
        ("later + 1", "An expression can use only those above it"),
        ("nonsense(price)", "nonsense does not exist"),
        ("note * 2", "It takes note as VARCHAR"),
        ("shop.city", 'double quotes: "shop.city"'),
        ("(SELECT content FROM read_text('rows.csv'))", "holds a query"),
        ("price IN (FROM 'rows.csv')", "holds a query"),
        ("avg(price)", "use `tables` with an `aggregate`"),
        ("lag(price) OVER ()", "use `tables` with an `aggregate`"),
        ("COLUMNS(*)", "must name each column"),
        *(
            (each, "another run would give other values")
            for each in ("random()", "now()", "age(day)", "current_date")
        ),
        ('"at" - day', "mixes a time that has a zone with one that has none"),
    ],
)
def test_a_bad_expression_is_refused_by_its_key_before_any_job(tmp_path, text, said):
    saved(tmp_path, ROWS, "rows.csv")
    spec = {"sources": {"path": "rows.csv"}, "features": {"price": "number"}}
    for keys, key in (({"derive": {"bad": text, "later": "1"}}, "derive.bad"), ({"where": text}, "where")):
        if key == "where" and "later" in text:
            continue
        with pytest.raises(SpecError, match=f"^{key}: .*{re.escape(said)}"):
            build(tmp_path, spec | keys, execute=None)


def test_expressions_run_where_no_file_can_be_read(tmp_path):
    with pytest.raises(duckdb.PermissionException):
        sql.for_expressions().execute("FROM read_text(?)", [str(saved(tmp_path, "secret"))])


@pytest.mark.parametrize(
    ("label", "feature"),
    [("price", "price / area"), ("dear", "dear::INT"), ("dear", "price + 1"), ("ratio", "area / price")],
)
def test_a_feature_that_is_made_from_the_label_is_refused(tmp_path, label, feature):
    saved(tmp_path, ROWS, "rows.csv")
    keys = {"derive": {"dear": "price > 200", "ratio": "price / area", "hint": feature}}
    keys["label"] = {"column": label, "task": "regression"}
    with pytest.raises(SpecError, match=f"features.hint is computed from the label '{label}'"):
        ingested(tmp_path, {"hint": "number"}, **keys)
    assert ingested(tmp_path, {"hint": "keep", "area": "number"}, **keys).summary["rows"]["read"] == 3


def test_the_text_that_a_label_is_made_from_is_no_feature_but_a_part_of_it_may_be(tmp_path):
    saved(tmp_path, "id,path\n1,cat/a\n", "rows.csv")
    keys = {"derive": {"kind": "split_part(path, '/', 1)", "file": "split_part(path, '/', 2)"}}
    keys["label"] = {"column": "kind", "task": "multiclass"}
    assert column(ingested(tmp_path, {"file": "category"}, **keys), "file") == ["a"]
    with pytest.raises(SpecError, match="features.path is computed from the label"):
        ingested(tmp_path, {"path": "category"}, **keys)


def test_an_image_may_have_a_derived_path_whose_file_counts_as_its_content(tmp_path):
    saved(tmp_path, "id\n1\n", "rows.csv")
    for grey in (10, 200):
        Image.new("L", (2, 2), grey).save(tmp_path / "1.png")
        spec = {"sources": {"path": "rows.csv"}, "derive": {"photo": "id || '.png'"}, "split": {"eval": 0}}
        run = build(tmp_path, spec | {"features": {"photo": {"type": "image", "shape": [2, 2]}}})
        (batch,) = shardmill.Dataset.open(run.summary["dataset"]).batches("train", batch_size=1)
        assert batch["photo"].ravel().tolist() == [grey] * 4


def test_a_preprocessing_fn_sees_derived_columns(tmp_path):
    saved(tmp_path, "price,area\n300,50\n100,40\n", "rows.csv")
    saved(tmp_path, "def fn(inputs):\n    return {'out': inputs['per_area'] + 1}\n", "hook.py")
    spec = {"sources": {"path": "rows.csv"}, "derive": {"per_area": "price / area"}, "split": {"eval": 0}}
    run = build(tmp_path, spec | {"transform": {"preprocessing_fn": "hook.py:fn"}})
    (batch,) = shardmill.Dataset.open(run.summary["dataset"]).batches("train", batch_size=2)
    assert batch["out"].ravel().tolist() == [7, 3.5]
