"""`predict`, `load` and `serve` give the answers of the SavedModel for rows that were parsed by hand."""

import base64
import csv
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import shardmill
from shardmill._flows.cli import prediction
from shardmill._flows.workers.worker import call_by_name
from shardmill.spec.load import load_spec
from tests.support.data.reading import saved
from tests.support.data.tables import write_csv
from tests.support.models.encoders import write_tiny_bert
from tests.support.runs.building import build
from tests.support.runs.nights import answers
from tests.support.servers.model_server import serving

pytestmark = pytest.mark.training

SOURCE = {"path": "data/*.csv", "missing": ["?", "-1"], "units": {"price": "€"}, "constants": {"shop": "web"}}
PLAIN = {
    "price": "number",
    "city": "category",
    "shop": "category",
    "when": "timestamp",
    "remark": "text",
    "tags": "category_list",
    "history": "number_list",
    "grid": {"type": "number_list", "shape": [2, 2]},
}
PHOTO = {"photo": {"type": "image", "shape": [8, 8, 1]}}
WITH_TABLES = {
    "derive": {"each": "price / items", "asked": '"when" - INTERVAL 1 HOUR'},
    "time": "asked",
    "tables": {
        "cities": {"sources": {"path": "cities.csv", "missing": "?"}, "key": "city"},
        "sales": {"sources": {"path": "sales.csv", "missing": "?"}, "key": "city", "time": "sold"},
    },
    "features": {
        **PLAIN,
        "each": "number",
        "size": {"type": "number", "from": "cities"},
        "recent": {"type": "number", "from": "sales", "column": "total", "aggregate": "sum", "over": "30d"},
    },
}
BINARY, CLASSES = {"column": "amount", "above": 5}, {"column": "band", "task": "multiclass"}
NUMBER = {"column": "amount", "task": "regression"}
HOOK = """
import tensorflow as tf
import tensorflow_transform as tft

def fn(inputs):
    price, city = (tft.sparse_tensor_to_dense_with_shape(inputs[n], [None, 1], none) for n, none in NONE)
    return {"price": tft.scale_to_z_score(price), "city": tft.compute_and_apply_vocabulary(city)}

NONE = [("price", 0.0), ("city", "")]
"""
SCHEMA = 'feature {name: "price" type: FLOAT} feature {name: "city" type: BYTES}'
CASES = {
    "auto, binary, tables": {"label": BINARY, **WITH_TABLES},
    "trees, multiclass": {"label": CLASSES, "model": {"type": "trees", "trees": {"rounds": 10}}},
    "mlp, regression, encoder": {
        "label": NUMBER,
        "model": {"type": "mlp"},
        "features": PLAIN | {"remark": {"type": "text", "encoder": "tiny"}},
    },
    "cnn, multiclass": {"label": CLASSES, "features": PLAIN | PHOTO},
    "linear, preprocessing_fn": {
        "label": BINARY,
        "model": {"type": "linear"},
        "features": {},
        "transform": {"preprocessing_fn": "hook.py:fn", "schema": "schema.pbtxt"},
    },
}


def png(grey):
    Image.new("L", (5, 9), grey).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def seconds(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


# Taken alone, none of these rows tells its decimal mark or which number is the day.
COLUMNS = ["price", "city", "when", "remark", "tags", "history", "grid", "items", "photo"]
RAW = [
    ["1.250 €", "Lima ", "03/04/2024", " Good, 猫", "['a', 'b']", "[1, 2]", "[[1, 2], [3, 4]]", "2", "9.png"],
    ["4,125", "?", "05/02/2024", "?", "", "?", "", "0", "90.png"],
    ["-1", "NA", "2024-03-01 00:30", "so-so", "[]", "[7]", "[4, 3, 2, 1]", "1", "200.png"],
]
PARSED = {
    "price": [1250, 4.125, np.nan],
    "city": ["Lima", "", "NA"],
    "shop": ["web"] * 3,
    "when": [seconds(2024, 4, 3), seconds(2024, 2, 5), seconds(2024, 3, 1, 0, 30)],
    "remark": ["Good, 猫", "", "so-so"],
    "tags": [["a", "b"], [], []],
    "history": [[1, 2], [], [7]],
    "grid": [[1, 2, 3, 4], [], [4, 3, 2, 1]],
    "photo": [png(9), png(90), png(200)],
    "each": [625, np.nan, np.nan],
    "size": [10, np.nan, 3],
    "recent": [12, 0, 5],
}


def write_semicolons(path, header, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([header, *rows])


def write_project(folder):
    random, rows = np.random.default_rng(0), []
    for n in range(240):
        price, city, grey = random.uniform(0, 2000), ["Lima", "Oslo", "NA", "?"][n % 4], (9, 90, 200)[n % 3]
        amount = int(price / 400 + 3 * (city == "Lima") + grey / 100 + n % 12 / 4)
        lists = [str(["a", "b", "c"][: n % 4]), str([n % 5] * (n % 3)), str([n % 2, 1, 2, n % 7])]
        when, remark = f"{1 + n % 28:02}/{1 + n % 12:02}/2024 {n % 24}:00", ["good 猫", "bad", "so-so"][n % 3]
        cells = [f"{price:.2f} €".replace(".", ","), city, when, remark, *lists, 1 + n % 3, f"{grey}.png"]
        rows.append([*cells, amount, "abc"[amount // 4]])
    write_semicolons(folder / "data/1.csv", [*COLUMNS, "amount", "band"], rows)
    write_semicolons(folder / "new.csv", COLUMNS, RAW)
    for grey in (9, 90, 200):
        (folder / f"{grey}.png").write_bytes(png(grey))
    saved(folder, "city,size\nLima,10\nOslo,0.7\nNA,3\n", "cities.csv")
    sales = [("Lima", "03-01", 100), ("Lima", "03-20", 5), ("Lima", "04-02", 7), ("Lima", "04-03", 100)]
    sales += [("NA", "02-29", 5), ("NA", "03-01", 100), ("Oslo", "06-01", 1)]
    write_csv(folder / "sales.csv", [{"city": c, "sold": f"2024-{day}", "total": n} for c, day, n in sales])
    saved(folder, HOOK, "hook.py")
    saved(folder, SCHEMA, "schema.pbtxt")
    write_tiny_bert(folder / "tiny")


def assert_same(ours, expected):
    for name, values in expected.items():
        if values.dtype == object:
            assert list(ours[name]) == [each.decode() for each in values]
        else:
            np.testing.assert_allclose(np.stack(list(ours[name])), values, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_every_way_of_scoring_reads_untidy_rows_as_training_did(case, tmp_path, monkeypatch):
    write_project(tmp_path)
    keys = {"name": "test", "sources": SOURCE, "split": {"eval": 0.2}, "features": PLAIN, "gate": []}
    spec = keys | {"train": {"epochs": 2, "batch_size": 32}} | CASES[case]
    folder = build(tmp_path, spec, until="publish").summary["published_model"]
    expected = answers(folder, pd.DataFrame(PARSED).to_dict("records"))
    assert len(np.unique(expected.get("probability", expected["prediction"]), axis=0)) > 1

    # Neither the training data nor the spec's options are needed any more.
    shutil.rmtree(tmp_path / "data")
    path = saved(tmp_path, json.dumps(spec | {"sources": {"path": "data/*.csv"}}), "pipeline.yaml")
    monkeypatch.setattr(prediction.Worker, "__call__", lambda _, *job: call_by_name(*job))
    data = json.dumps({"path": str(tmp_path / "new.csv"), "constants": {"shop": "web"}})
    prediction.predict(load_spec(path), data, tmp_path / "scores.parquet")
    command = pq.read_table(tmp_path / "scores.parquet").to_pandas()
    assert_same(command, expected)

    model, frame = shardmill.load(path), pd.DataFrame(RAW, columns=COLUMNS, index=["x", "y", "x"])
    records = frame.to_dict("records")
    scores = model.predict(frame)
    assert list(scores.index) == ["x", "y", "x"] and list(scores) == [*command, "error"]
    assert scores["error"].isna().all()
    with ThreadPoolExecutor(3) as pool:
        alone = pd.concat(pool.map(lambda row: model.predict([row]), records))
    others = (model.predict(each) for each in (records, pl.DataFrame(records), pa.Table.from_pylist(records)))
    for each in (scores, alone, *others):
        assert_same(each, expected)
    assert list(model.predict([])) == list(scores)

    sent = [
        row | {"photo": {"b64": base64.b64encode((tmp_path / row["photo"]).read_bytes()).decode()}}
        for row in records
    ]
    with serving(tmp_path, tmp_path / "server.log") as server:
        together = server.predict(*sent).json()["predictions"]
        singly = [server.predict(row).json()["predictions"][0] for row in sent]
        operation = server.client.get("/openapi.json").json()["paths"][f"{server.path}:predict"]["post"]
        (example,) = operation["requestBody"]["content"]["application/json"]["schema"]["examples"]
        assert server.post(json=example).status_code == 200
        if "photo" in spec["features"]:
            refusal = server.predict(records[0] | {"photo": str(tmp_path / "9.png")})
            assert refusal.status_code == 400 and "must come as its bytes" in refusal.json()["error"]
    for each in (together, singly):
        assert_same(pd.DataFrame(each), expected)
        assert list(each[0]) == list(command)
    if spec["label"] == CLASSES:
        assert (
            list(scores["classes"].iloc[0])
            == together[0]["classes"]
            == list(model.classes)
            == ["a", "b", "c"]
        )
        assert_same(scores, {"confidence": expected["probability"].max(axis=1)})
