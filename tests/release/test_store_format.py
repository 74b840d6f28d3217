"""A store of format 1, as it was written, opens whole."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_transform as tft

import shardmill
from shardmill._flows.cli import upkeep
from shardmill._flows.cli.rollback import roll_back
from shardmill._trainer.neural.checkpoints import read_arrays
from shardmill._trainer.train_stage import train
from shardmill.errors import ShardmillError
from shardmill.serving.publishing import Published
from shardmill.serving.served import Served
from shardmill.spec.load import load_spec, parse_yaml
from shardmill.storage.files import read_json
from shardmill.store.artifacts import Store, open_artifact
from tests.support import ROOT
from tests.support.runs.nights import night
from tests.support.waiting import listening


@pytest.fixture
def spec_file(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/store-1", tmp_path / "project") / "pipeline.yaml"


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


@pytest.mark.training
def test_the_next_night_has_its_baseline_and_its_versions(spec_file):
    (spec_file.parent / "train-3.csv").write_text("id,price,city,bought\ni,1,Oslo,yes\n")
    run = night(spec_file.parent, parse_yaml(spec_file.read_text(), "spec"))
    assert run.summary["rows"]["read"] == 9 and run.summary["published_model"].endswith("models/3")
    described = read_json(run.artifacts["validate"].folder / "histograms.json")
    assert described["has_baseline"] and described["new_partitions"] == ["train-3.csv"]
    assert run.artifacts["train"].info["started_from"] == 2
    assert run.summary["published_metrics"]["accuracy"] == 1
    upkeep.collect_garbage(run.spec, 1, dry_run=False)
    roll_back(run.spec, None)
    assert "the model of version 1, which is now live as version 5" in roll_back(run.spec, None)
    assert "match their checksums" in upkeep.verify(run.spec)


@pytest.mark.training
def test_its_checkpoint_resumes_to_the_weights_of_an_unbroken_run(spec_file):
    spec = load_spec(spec_file, {"train.warm_start": False})
    store = Store(spec)
    upstream = [open_artifact(store.latest(kind)) for kind in ("analyze", "materialize")]
    # Under keys of their own, because the real one changes with the libraries' versions.
    resumed, unbroken = (store.slot("train", {"attempt": number}) for number in range(2))
    (checkpoints,) = store.root.glob("train/*/checkpoints")
    shutil.copytree(checkpoints, resumed.folder / "checkpoints")
    with listening() as notes:
        for slot in (resumed, unbroken):
            train(spec, slot, *upstream)
    assert "Resuming at step 5 of 12." in notes
    weights = (read_arrays(slot.folder / "variables.npz") for slot in (resumed, unbroken))
    for ours, expected in zip(*weights, strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_a_newer_store_is_refused(spec_file):
    (spec_file.parent / "store/store.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(ShardmillError, match="format version 99"):
        shardmill.Dataset.open(spec_file)
