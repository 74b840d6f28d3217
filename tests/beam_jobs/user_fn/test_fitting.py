"""A `preprocessing_fn` as it would be written for TFX."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
import tensorflow_transform as tft

import shardmill
from shardmill.errors import ShardmillError, SpecError
from shardmill.reading.tfx_schema import input_fields, schema_text
from shardmill.spec.load import make_spec
from shardmill.storage.fingerprints import Fingerprints
from tests.support.runs.building import build

SCHEMA = """
feature { name: "fare" type: FLOAT presence { min_fraction: 1 } shape { dim { size: 1 } } }
feature { name: "tips" type: FLOAT value_count { min: 1 max: 1 } }
feature { name: "company" type: BYTES value_count { min: 1 max: 1 } }
feature { name: "stops" type: INT value_count { max: 9 } }
"""
MODULE = """
import tensorflow as tf
import tensorflow_transform as tft
from taxi_filling import filled

def preprocessing_fn(inputs):
    assert isinstance(inputs["tips"], tf.SparseTensor) and isinstance(inputs["fare"], tf.Tensor)
    return {
        "fare_xf": tft.scale_to_z_score(inputs["fare"]),
        "company_xf": tft.compute_and_apply_vocabulary(filled(inputs["company"], "?"), num_oov_buckets=1),
        "stops_xf": tf.cast(inputs["stops"], tf.float32),
        "big_tipper": tf.cast(filled(inputs["tips"], 0.0) > 0.2 * inputs["fare"][:, 0], tf.int64),
    }
"""
FILLING = """
import tensorflow as tf

def filled(x, default):
    return tf.sparse.to_dense(tf.SparseTensor(x.indices, x.values, [x.dense_shape[0], 1]), default)[:, 0]
"""
TRAIN = 'fare,tips,company,stops\n10,3,b,"[1, 2]"\n20,,a,[]\n30,1,b,[7]\n40,9,,\n50,0,b,[3]\n60,20,a,[4]\n'
SPEC = {
    "sources": [{"path": "train.csv", "split": "train"}, {"path": "eval.csv", "split": "eval"}],
    "label": {"column": "big_tipper", "task": "binary"},
    "transform": {"preprocessing_fn": "taxi.py:preprocessing_fn", "schema": "schema.pbtxt"},
    "dataset": {"layout": "rows"},
}


def write_project(folder, module=MODULE):
    evaluation = "fare,tips,company,stops\n1000,0,new,[5]\n"
    files = {"schema.pbtxt": SCHEMA, "taxi.py": module, "taxi_filling.py": FILLING}
    for name, text in {**files, "train.csv": TRAIN, "eval.csv": evaluation}.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def taxi(tmp_path_factory):
    return build(write_project(tmp_path_factory.mktemp("taxi")), SPEC)


def test_stock_analyzers_sparse_inputs_and_a_computed_label(taxi):
    data, fares = shardmill.Dataset.open(taxi.summary["dataset"]), np.arange(10.0, 70, 10)
    (train,), (held_out,) = data.batches("train"), data.batches("eval")
    np.testing.assert_allclose(train["fare_xf"][:, 0], (fares - fares.mean()) / fares.std(), rtol=1e-5)
    np.testing.assert_allclose(held_out["fare_xf"], [[(1000 - fares.mean()) / fares.std()]], rtol=1e-5)
    assert (train["company_xf"].tolist(), held_out["company_xf"].tolist()) == ([0, 1, 0, 2, 0, 1], [3])
    assert train["label"].tolist() == [1, 0, 0, 1, 0, 1]
    stops = [row[mask].tolist() for row, mask in zip(train["stops_xf"], train["stops_xf_mask"], strict=True)]
    assert stops == [[1, 2], [], [7], [], [3], [4]]


def test_rows_parse_with_the_transformed_feature_spec(taxi):
    feature_spec = tft.TFTransformOutput(taxi.summary["transform"]).transformed_feature_spec()
    records = tf.data.TFRecordDataset(tf.io.gfile.glob(f"{taxi.summary['dataset']}/train/*.tfrecord"))
    parsed = tf.io.parse_example(next(iter(records.batch(6))), feature_spec)
    assert parsed["big_tipper"].numpy().tolist() == [1, 0, 0, 1, 0, 1]
    assert parsed["stops_xf"].values.numpy().tolist() == [1, 2, 7, 3, 4]


def test_without_a_schema_one_is_inferred(tmp_path):
    module = (
        "def preprocessing_fn(inputs):\n    return {'twice': 2 * inputs['fare'], 'tips': inputs['tips']}\n"
    )
    spec = {**SPEC, "transform": {"preprocessing_fn": "taxi.py:preprocessing_fn"}, "dataset": {}}
    run = build(
        write_project(tmp_path, module), {**spec, "label": {"column": "company", "task": "multiclass"}}
    )
    (train,) = shardmill.Dataset.open(run.summary["dataset"]).batches("train")
    assert train["twice"].tolist() == [[20], [40], [60], [100], [120]]
    assert train["tips_mask"][:, 0].tolist() == [True, False, True, True, True]
    assert train["label"].tolist() == [1, 0, 1, 1, 0]


def test_nan_and_empty_bytes_make_an_inferred_column_sparse(tmp_path):
    pq.write_table(pa.table({"a": [1.0, np.nan], "b": [b"x", b""], "c": [1.0, 2.0]}), tmp_path / "t.parquet")
    keys = {"name": "t", "sources": {"path": "t.parquet"}, "transform": {"preprocessing_fn": "f.py:f"}}
    fields = input_fields(schema_text(make_spec(keys, tmp_path), Fingerprints()))
    assert {field.column: field.required for field in fields} == {"a": False, "b": False, "c": True}


@pytest.mark.parametrize(
    ("module", "kind", "words"),
    [
        (
            "def preprocessing_fn(inputs):\n    return {'x': inputs['fair']}\n",
            ShardmillError,
            "line 2: KeyError: 'fair'",
        ),
        ("def preprocess_fn(inputs): ...\n", SpecError, "Did you mean 'preprocess_fn'"),
        (
            "def preprocessing_fn(inputs):\n    return {'big_tip': inputs['fare']}\n",
            SpecError,
            "Did you mean 'big_tip'",
        ),
    ],
)
def test_mistakes_are_told_in_the_users_terms(tmp_path, module, kind, words):
    with pytest.raises(kind, match=words) as caught:
        build(write_project(tmp_path, module), SPEC)
    assert not caught.value.transient and "\n" not in str(caught.value)
