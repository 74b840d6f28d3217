"""A store of format 1, as it was written, opens whole."""

import json
import shutil
from pathlib import Path

import pytest
import tensorflow as tf
import tensorflow_transform as tft
from building import build
from shardmill._flows import upkeep
from shardmill._flows.publishing import Published

import shardmill
from shardmill.errors import ShardmillError
from shardmill.features.served import Served
from shardmill.spec.load import load_spec, parse_yaml
from shardmill.store import Store


@pytest.fixture
def spec_file(tmp_path):
    return shutil.copytree(Path(__file__).parent / "fixtures/store-1", tmp_path / "project") / "pipeline.yaml"


def test_shards_transform_and_model_open(spec_file):
    spec = load_spec(spec_file)
    assert "match their checksums" in upkeep.verify(spec)
    (batch,) = shardmill.Dataset.open(spec_file).batches("eval")
    expected = {"price": [-2, 2], "city": [1, 3], "label": [1, 0], "id": ["e", "f"]}
    assert {name: values.tolist() for name, values in batch.items()} == expected
    transform = tft.TFTransformOutput(str(Store(spec).latest("analyze") / "transform"))
    assert transform.vocabulary_by_name("city") == [b"Oslo", b"Lima"]
    folder = Published(Store(spec)).folder()
    assert list(Served.load(folder).fields()) == ["price", "city"]
    model = tf.saved_model.load(str(folder))
    answer = model.signatures["serving_default"](
        price=tf.constant([0, 4], tf.float64), city=tf.constant(["Oslo"] * 2)
    )
    assert answer["prediction"].numpy().tolist() == [b"yes", b"no"]


def test_a_run_goes_on_from_it(spec_file):
    run = build(spec_file.parent, parse_yaml(spec_file.read_text(), "spec"))
    assert run.summary["rows"]["read"] == 6


def test_a_newer_store_is_refused(spec_file):
    (spec_file.parent / "store/store.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(ShardmillError, match="format version 99"):
        shardmill.Dataset.open(spec_file)
