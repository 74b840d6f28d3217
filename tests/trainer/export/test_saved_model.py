"""Exported models, moved away from their store and loaded by a process that has only TensorFlow."""

import json
import shutil
import subprocess
import sys

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import accuracy_score, roc_auc_score

import shardmill
from tests.support.runs.building import build

pytestmark = pytest.mark.training

SERVER = """
import json, sys
sys.modules.update(dict.fromkeys(["shardmill", "tensorflow_transform", "apache_beam"]))
import tensorflow as tf

answers = {}
for name, requests in json.load(sys.stdin).items():
    model = tf.saved_model.load(name)
    inputs = model.signatures["serving_default"].structured_input_signature[1]
    answers[name] = {"inputs": {key: each.dtype.name for key, each in inputs.items()}}
    answers[name]["signatures"] = sorted(model.signatures)
    for title, request in requests.items():
        serve = model.signatures["serving_padded" if "padded" in title else "serving_default"]
        try:
            outputs = serve(**{key: tf.constant(each, inputs[key].dtype) for key, each in request.items()})
            answers[name][title] = {key: each.numpy().tolist() for key, each in outputs.items()}
        except tf.errors.InvalidArgumentError as error:
            answers[name][title] = error.message
json.dump(answers, sys.stdout, default=bytes.decode)
"""

PREPROCESSING = """
import tensorflow as tf
import tensorflow_transform as tft

def preprocessing_fn(inputs):
    size = inputs["Size"]
    size = tf.sparse.to_dense(tf.SparseTensor(size.indices, size.values, [size.dense_shape[0], 1]))
    return {
        "size": tft.scale_to_z_score(size),
        "visit count": inputs["visit-count"],
        "colour": tft.compute_and_apply_vocabulary(inputs["class"]),
        "tags": tft.compute_and_apply_vocabulary(inputs["tags"], num_oov_buckets=1),
        "big": tf.cast(inputs["amount"] > 1000, tf.int64),
    }
"""

SCHEMA = """
feature { name: "Size" type: FLOAT }
feature { name: "visit-count" type: INT shape { dim { size: 1 } } presence { min_fraction: 1 } }
feature { name: "class" type: BYTES }
feature { name: "tags" type: BYTES value_count { max: 9 } }
feature { name: "amount" type: FLOAT shape { dim { size: 1 } } presence { min_fraction: 1 } }
"""

FEATURES = {
    "Size": "number",
    "class": "category",
    "cast": {"type": "category", "column": "class", "top_k": 2, "hash_buckets": 3},
    "when": {"type": "timestamp", "unit": "s"},
    "tags": {"type": "category_list", "max_length": 3},
    "history": "number_list",
    "grid": {"type": "number_list", "shape": [2, 2]},
    "row": "keep",
}
SPECS = {
    "binary": {"features": FEATURES, "label": {"column": "amount", "above": 1000, "weight": "share"}},
    "multiclass": {
        "features": {"Size": "number", "class": "category", "tags": "category_list", "row": "keep"},
        "label": {"column": "band", "task": "multiclass"},
        "model": {"type": "linear"},
        "dataset": {"float_dtype": "float16"},
    },
    "regression": {
        "features": {"Size": "number", "class": "category", "row": "keep"},
        "label": {"column": "amount", "task": "regression"},
    },
    "user": {
        "features": {"row": "keep"},
        "transform": {"preprocessing_fn": "features.py:preprocessing_fn", "schema": "schema.pbtxt"},
        "label": {"column": "big", "task": "binary"},
    },
}
SERVED_AS = {"class": "class_", "visit-count": "visit_count"}
INPUTS = {
    "binary": ["Size", "class", "cast", "when", "tags", "history", "grid"],
    "multiclass": ["Size", "class", "tags"],
    "regression": ["Size", "class"],
    "user": ["Size", "visit-count", "class", "tags"],
}
WITH_LISTS = ("binary", "multiclass", "user")


def make_rows(count, seed, strangers=()):
    random, rows = np.random.default_rng(seed), []

    def sometimes(value):
        return None if random.random() < 0.15 else value

    for row in range(count):
        size, colour = random.normal(), str(random.choice(["red", "grün", "two\nlines", *strangers]))
        amount = 1000 + 200 * size + 100 * (colour == "red") + random.normal(0, 20)
        tags = random.choice(["a", "b", "c", "", *strangers], random.integers(7 if strangers else 5))
        rows.append(
            {
                "row": row,
                "Size": sometimes(size),
                "visit-count": int(random.integers(4)),
                "class": sometimes(colour),
                "when": sometimes(1_700_000_000 + int(random.integers(10**7))),
                "tags": sometimes(tags.tolist()),
                "history": sometimes(random.normal(size=random.integers(4)).tolist()),
                "grid": sometimes(random.normal(size=4).tolist()),
                "share": random.uniform(1e4, 1e5),
                "amount": amount,
                "band": "low" if amount < 900 else "high" if amount > 1100 else "middle",
            }
        )
    return rows


EVAL_ROWS = make_rows(200, 1, strangers=("unseen", "new"))
BLANK = dict.fromkeys(EVAL_ROWS[0]) | {"visit-count": 0}


def request_for(rows, names):
    request = {}
    for name in names:
        cells = [row["class" if name == "cast" else name] for row in rows]
        if name in ("tags", "history", "grid"):
            request[name] = [value for cell in cells for value in cell or []]
            request[f"{name}_lengths"] = [len(cell or []) for cell in cells]
        else:
            missing = "" if name in ("class", "cast") else float("nan")
            request[SERVED_AS.get(name, name)] = [missing if cell is None else cell for cell in cells]
    return request


def stacked(rows, names, width=8):
    """Make a request as TensorFlow Serving does from `instances`, by stacking what each row has."""
    instances = [request_for([row], names) for row in rows]
    for instance in instances:
        for name, values in instance.items():
            filler = "a" if name == "tags" else 7.0  # which would change the answer if it were read
            is_list = f"{name}_lengths" in instance
            instance[name] = values + [filler] * (width - len(values)) if is_list else values[0]
    return {name: [each[name] for each in instances] for name in instances[0]}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """For each spec: what `model.keras` gives on the eval shards, the stage's report, and the answers."""
    folder, elsewhere = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("elsewhere")
    pq.write_table(pa.Table.from_pylist(make_rows(1000, 0)), folder / "train.parquet")
    pq.write_table(pa.Table.from_pylist(EVAL_ROWS), folder / "eval.parquet")
    (folder / "features.py").write_text(PREPROCESSING)
    (folder / "schema.pbtxt").write_text(SCHEMA)
    sources = [{"path": f"{split}.parquet", "split": split} for split in ("train", "eval")]
    results, requests = {}, {}
    for name, spec in SPECS.items():
        artifacts = build(folder, {"sources": sources, "train": {"epochs": 4}, **spec}, "evaluate").artifacts
        shutil.copytree(artifacts["evaluate"].folder / "model", elsewhere / name)
        (batch,) = shardmill.Dataset.open(artifacts["materialize"].folder).batches("eval")
        model = keras.saving.load_model(artifacts["train"].folder / "model.keras")
        outputs = np.array(model({key: batch[key] for key in model.input}))[np.argsort(batch["row"])]
        results[name] = {"trained": outputs.astype(np.float64), "info": artifacts["evaluate"].info}
        requests[name] = {
            "all": request_for(EVAL_ROWS, INPUTS[name]),
            "blank": request_for([BLANK], INPUTS[name]),
            "none": request_for([], INPUTS[name]),
        }
    for name in WITH_LISTS:
        requests[name]["padded"] = stacked(EVAL_ROWS, INPUTS[name])
    blank = stacked([BLANK], INPUTS["multiclass"], width=0)
    requests["multiclass"] |= {"padded blank": blank, "padded too little": blank | {"tags_lengths": [1]}}
    one = request_for([BLANK], INPUTS["binary"])
    requests["binary"]["short grid"] = one | {"grid": [1.0], "grid_lengths": [1]}
    requests["binary"]["uneven"] = one | {"Size": [1.0, 2.0]}
    requests["user"]["required"] = requests["user"]["blank"] | {"visit_count": [float("nan")]}
    requests["user"]["fraction"] = requests["user"]["blank"] | {"visit_count": [2.7]}
    shutil.rmtree(folder)
    server = subprocess.run(
        [sys.executable, "-c", SERVER],
        input=json.dumps(requests),
        cwd=elsewhere,
        capture_output=True,
        text=True,
    )
    assert server.returncode == 0, server.stderr[-3000:]
    return {name: results[name] | answers for name, answers in json.loads(server.stdout).items()}


@pytest.mark.parametrize(("name", "classes"), [("binary", ["false", "true"]), ("user", ["0", "1"])])
def test_binary_answers_equal_the_trainers(served, name, classes):
    logits, answer = served[name]["trained"][:, 0], served[name]["all"]
    np.testing.assert_allclose(answer["probability"], expit(logits), atol=1e-5, strict=True)
    assert answer["prediction"] == [classes[int(logit > 0)] for logit in logits]


def test_multiclass_answers_equal_the_trainers_through_float16(served):
    logits, answer = served["multiclass"]["trained"], served["multiclass"]["all"]
    np.testing.assert_allclose(answer["probability"], softmax(logits, axis=1), atol=1e-5, strict=True)
    assert answer["prediction"] == [("high", "low", "middle")[best] for best in logits.argmax(axis=1)]


def test_regression_answers_are_in_the_labels_units(served):
    answer = served["regression"]["all"]
    assert set(answer) == {"prediction"}
    np.testing.assert_allclose(answer["prediction"], served["regression"]["trained"][:, 0], rtol=1e-5)
    errors = np.subtract(answer["prediction"], [row["amount"] for row in EVAL_ROWS])
    assert served["regression"]["info"]["metrics"]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), 1e-4)
    assert np.median(np.abs(errors)) < 50


def test_reported_metrics_are_those_of_the_served_model(served):
    labels, weights = zip(*((row["amount"] > 1000, row["share"]) for row in EVAL_ROWS), strict=True)
    auc = roc_auc_score(labels, served["binary"]["all"]["probability"], sample_weight=weights)
    assert served["binary"]["info"]["metrics"]["auc"] == pytest.approx(auc, abs=1e-4)
    accuracy = accuracy_score([row["band"] for row in EVAL_ROWS], served["multiclass"]["all"]["prediction"])
    assert served["multiclass"]["info"]["metrics"]["accuracy"] == pytest.approx(accuracy)
    assert all(each["info"]["beats_constant"] for each in served.values())


def test_signatures_take_raw_values_and_no_label(served):
    assert served["multiclass"]["inputs"] == {
        "Size": "float64",
        "class_": "string",
        "tags": "string",
        "tags_lengths": "int64",
    }
    assert served["user"]["inputs"] == served["multiclass"]["inputs"] | {"visit_count": "float64"}


@pytest.mark.parametrize("name", SPECS)
def test_a_row_of_missing_values_and_an_empty_batch_are_answered(served, name):
    blank = served[name]["blank"]
    assert len(blank["prediction"]) == 1
    assert np.isfinite(blank.get("probability", blank["prediction"])).all()
    assert served[name]["none"]["prediction"] == []


def test_malformed_requests_are_refused_by_name(served):
    assert "grid_lengths: each must be 4" in served["binary"]["short grid"]
    assert "same number of rows" in served["binary"]["uneven"]
    assert "visit-count: the schema requires a value" in served["user"]["required"]
    assert "visit-count: the schema takes only whole numbers" in served["user"]["fraction"]


@pytest.mark.parametrize("name", WITH_LISTS)
def test_stacked_rows_with_padded_lists_get_the_same_answers(served, name):
    assert served[name]["padded"] == served[name]["all"]


def test_padded_lists_may_have_no_width_and_must_hold_their_lengths(served):
    assert served["multiclass"]["padded blank"] == served["multiclass"]["blank"]
    assert "tags_lengths: each row of tags needs one length" in served["multiclass"]["padded too little"]


def test_only_a_model_with_lists_has_the_padded_signature(served):
    assert served["regression"]["signatures"] == ["serving_default"]
