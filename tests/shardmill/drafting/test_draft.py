"""`shardmill init`: the types it chooses, what it leaves out, and that the spec runs."""

import csv

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from shardmill.drafting.draft import write_draft
from shardmill.errors import SpecError
from shardmill.spec.load import load_spec, parse_yaml
from tests.support.runs.building import build
from tests.support.runs.commands import make_project, shardmill

ROWS = 400


def table():
    rng = np.random.default_rng(0)
    churned = rng.random(ROWS) < 0.3
    words = ["late", "parcel", "great", "again", "never", "help", "thanks", "broken"]
    return {
        "Customer ID": range(1000, 1000 + ROWS),
        "token": [f"t{n:x}q" for n in rng.permutation(10**6)[:ROWS]],
        "Größe (cm)": rng.normal(170, 10, ROWS).round(1),
        "2024 spend: #1": rng.lognormal(3, 2, ROWS).round(2),
        "zip": rng.choice(["01234", "00501", "90210"], ROWS),
        "weight": np.where(rng.random(ROWS) < 0.1, "?", rng.integers(50, 90, ROWS).astype(str)),
        "plan": rng.choice(["free", "pro"], ROWS),
        "joined": np.datetime64("2024-01-01") + rng.integers(0, 300, ROWS),
        "remark": [" ".join(rng.choice(words, 7)) for _ in range(ROWS)],
        "visits": [str(rng.integers(0, 9, n % 4).tolist()) for n in range(ROWS)],
        "country": ["NO"] * ROWS,
        "cancel_reason": np.where(churned, rng.choice(["price", "moved"], ROWS), ""),
        "refund": churned * 50 + rng.random(ROWS).round(2),
        "Churned": np.where(churned, "yes", "no"),
    }


def write_csv(path, columns, delimiter=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([columns, *zip(*columns.values(), strict=True)])
    return str(path)


def drafted(folder, data, label):
    write_draft(data, label, folder / "spec.yaml")
    return load_spec(folder / "spec.yaml"), (folder / "spec.yaml").read_text()


def test_the_shells_handling_of_globs_is_allowed_for(tmp_path):
    done = shardmill(make_project(tmp_path), "init", "data/part-00.csv", "data/part-01.csv")
    assert done.returncode == 2 and "Put quotes around a glob" in done.stderr
    settings = "--set", "sources.0.path=*/part-00.csv", "--set", "schedule.cron=*/5 * * * *"
    assert "1 new file" in shardmill(tmp_path, "status", "pipeline.yaml", *settings).stdout


def test_types_names_and_omissions(tmp_path):
    spec, text = drafted(tmp_path, write_csv(tmp_path / "t.csv", table()), "churned")
    assert (spec.label.column, spec.label.task) == ("Churned", "binary")
    assert {name: (each.type, each.column) for name, each in spec.features.items()} == {
        "grosse_cm": ("number", "Größe (cm)"),
        "x_2024_spend_1": ("number", "2024 spend: #1"),
        "zip": ("category", None),
        "weight_value": ("number", "weight"),
        "plan": ("category", None),
        "joined": ("timestamp", None),
        "remark": ("text", None),
        "visits": ("number_list", None),
    }
    assert spec.features["x_2024_spend_1"].log and not spec.features["grosse_cm"].log
    reasons = {line.split()[1]: line for line in text.splitlines() if "left out" in line}
    expected = {"customer_id": "an id", "token": "an id", "country": "constant"}
    for name, words in {
        **expected,
        "cancel_reason": "almost perfectly",
        "refund": "almost perfectly",
    }.items():
        assert words in reasons[f"{name}:"]


def test_the_command_writes_a_spec_that_runs_from_another_folder(tmp_path):
    write_csv(tmp_path / "t.csv", table())
    done = shardmill(tmp_path, "init", "t.csv", "--label", "Churned", "-o", "specs/churn.yaml")
    assert done.returncode == 0, done.stderr
    run = build(tmp_path / "specs", parse_yaml((tmp_path / "specs/churn.yaml").read_text(), "spec"))
    assert (run.spec.name, run.summary["rows"]["read"], run.summary["rows"]["rejected"]) == ("churn", ROWS, 0)
    again = shardmill(tmp_path, "init", "t.csv", "-o", "specs/churn.yaml")
    assert again.returncode == 2 and "exists already" in again.stderr


def test_a_spreadsheet_export_gets_the_same_features(tmp_path):
    columns = table()
    clean = drafted(tmp_path, write_csv(tmp_path / "t.csv", columns), "Churned")[0]
    for name in ("Größe (cm)", "2024 spend: #1", "refund"):
        columns[name] = [str(value).replace(".", ",") for value in columns[name]]
    (folder := tmp_path / "german").mkdir()
    spec = drafted(folder, write_csv(folder / "t.csv", columns, ";"), "Churned")[0]
    assert (spec.features, spec.sources[0].decimal) == (clean.features, ",")


def test_ambiguous_dates_are_left_out_with_the_option_that_settles_them(tmp_path):
    columns = {"day": [f"0{n % 9 + 1}/04/2024" for n in range(50)], "x": [n % 7 for n in range(50)]}
    spec, text = drafted(tmp_path, write_csv(tmp_path / "t.csv", columns), None)
    assert list(spec.features) == ["x"] and "format: '%d/%m/%Y'" in text


@pytest.mark.parametrize(
    ("label", "task"), [("amount", "regression"), ("stars", "multiclass"), ("flag", "binary")]
)
def test_tasks_and_typed_columns(tmp_path, label, task):
    rng = np.random.default_rng(1)
    columns = {
        "amount": rng.normal(size=ROWS),
        "stars": rng.integers(1, 6, ROWS),
        "flag": rng.random(ROWS) < 0.5,
    }
    columns |= {
        "vector": rng.normal(size=(ROWS, 3)).tolist(),
        "tags": [["a", "b"][: n % 3] for n in range(ROWS)],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    spec = drafted(tmp_path, str(tmp_path / "t.parquet"), label)[0]
    assert (spec.label.task, len(spec.features)) == (task, 4)
    assert (spec.features["vector"].shape, spec.features["tags"].type) == ([3], "category_list")


def test_a_file_sorted_by_label_leaks_nothing(tmp_path):
    rng = np.random.default_rng(2)
    columns = {"shop": [f"s{n}" for n in rng.integers(0, 250, ROWS)], "x": rng.integers(0, 3, ROWS)}
    data = write_csv(tmp_path / "t.csv", {**columns, "y": np.arange(ROWS) < 200})
    assert list(drafted(tmp_path, data, "y")[0].features) == ["shop", "x"]


def test_headers_stay_text(tmp_path):
    names = ["a\nname: evil", "null", "b: {c", "B_C", "日本"]
    columns = {name: [(n * step) % 7 for n in range(40)] for step, name in enumerate(names, 1)}
    spec = drafted(tmp_path, write_csv(tmp_path / "t.csv", columns), None)[0]
    assert (spec.name, [each.column or name for name, each in spec.features.items()]) == ("spec", names)


def test_a_misspelt_label_suggests_the_near_name(tmp_path):
    with pytest.raises(SpecError, match="Did you mean 'Churned'"):
        drafted(tmp_path, write_csv(tmp_path / "t.csv", table()), "churnd")
    assert not (tmp_path / "spec.yaml").exists()


def test_numbered_class_folders_are_classes(tmp_path):
    for number in range(50):
        (folder := tmp_path / "photos" / str(number % 25)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 6), number).save(folder / f"{number}.png")
    spec = drafted(tmp_path, str(tmp_path / "photos"), "label")[0]
    assert (spec.label.task, list(spec.features), spec.features["image"].shape) == (
        "multiclass",
        ["image"],
        [6, 8, 1],
    )


def test_a_label_that_some_files_lack_is_named_as_such(tmp_path):
    write_csv(tmp_path / "a.csv", {"x": [1, 2], "y": [0, 1]})
    write_csv(tmp_path / "b.csv", {"x": [1, 2], "z": [3, 4]})
    with pytest.raises(SpecError, match="only some of the files have it"):
        drafted(tmp_path, str(tmp_path / "*.csv"), "y")
