"""Images and text from the source to an exported model, loaded by a process that has only TensorFlow."""

import pickle
import runpy
import subprocess
import sys

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
import tensorflow_transform as tft
import yaml
from PIL import Image
from scipy.special import expit, softmax

import shardmill
from shardmill.features.fitted import transform_folder
from tests.support import ROOT
from tests.support.data.reading import saved
from tests.support.data.samples import FILES, WORDS, encoded, picture
from tests.support.data.source_files import as_idx
from tests.support.runs.building import build

pytestmark = pytest.mark.training

SERVER = """
import pickle, sys
sys.modules.update(dict.fromkeys(["shardmill", "tensorflow_transform", "apache_beam", "PIL"]))
import tensorflow as tf

answers = []
for folder, request in pickle.load(sys.stdin.buffer):
    model = tf.saved_model.load(folder)
    outputs = model.signatures["serving_default"](**{key: tf.constant(each) for key, each in request.items()})
    answers.append(outputs["probability"].numpy())
pickle.dump(answers, sys.stdout.buffer)
"""
EXAMPLE = ROOT / "examples" / "mnist"
TOKENS = ["a\nb", "a\r", " a", "a", "é"]


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(picture(), "JPEG", exif=exif)


PHOTOS = [*FILES.values(), *map(turned, range(2, 9))]
REQUEST = {
    "photo": PHOTOS,
    "note": [list(WORDS)[row % len(WORDS)] for row in range(len(PHOTOS))],
    "code": [TOKENS[row % len(TOKENS)] for row in range(len(PHOTOS))],
}


def digits(count, seed):
    """Noise, with a bright band whose place is the class."""
    labels = (np.arange(count) % 3).astype(np.uint8)
    images = np.random.default_rng(seed).integers(100, size=(count, 28, 28), dtype=np.uint8)
    images[np.arange(28) // 9 == labels[:, None]] = 255
    return images, labels


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    table = pa.table({**REQUEST, "y": [row % 2 for row in range(len(PHOTOS))]})
    pq.write_table(table, folder / "eval.parquet")
    pq.write_table(table, folder / "train.parquet")
    spec = {
        "sources": [{"path": f"{split}.parquet", "split": split} for split in ("train", "eval")],
        "features": {
            "photo": {"type": "image", "shape": [10, 14, 3]},
            "note": {"type": "text", "top_k": 12, "hash_buckets": 3, "max_length": 5},
            "code": "category",
        },
        "label": {"column": "y", "task": "binary"},
        "dataset": {"layout": "rows"},
        "train": {"epochs": 8, "patience": None},
    }
    return build(folder, spec, "evaluate").artifacts


@pytest.fixture(scope="module")
def mnist(tmp_path_factory):
    """The example, finding a small stand-in where Keras would have left its download."""
    folder = tmp_path_factory.mktemp("mnist")
    (folder / "datasets").mkdir()
    (x_train, y_train), (x_test, y_test) = digits(300, 0), digits(30, 1)
    np.savez_compressed(
        folder / "datasets/mnist.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_HOME", str(folder))
        patch.setattr(keras.datasets.mnist, "load_data", lambda: None)
        arrays = runpy.run_path(EXAMPLE / "run.py")["overrides"]([])
    spec = yaml.safe_load((EXAMPLE / "pipeline.yaml").read_text())
    for number, source in enumerate(spec["sources"]):
        source["arrays"] = arrays[f"sources.{number}.arrays"]
    return build(folder, {**spec, "train": {"epochs": 1}}, "evaluate").artifacts


def stored(artifacts, split):
    (batch,) = shardmill.Dataset.open(artifacts["materialize"].folder).batches(split)
    return batch


def trained(artifacts, split):
    model, batch = (
        keras.saving.load_model(artifacts["train"].folder / "model.keras"),
        stored(artifacts, split),
    )
    return np.array(model({name: batch[name] for name in model.input}))


def test_exported_models_give_the_trainers_predictions(mixed, mnist):
    requests = [(mixed, REQUEST), (mnist, {"image": digits(30, 1)[0][..., None]})]
    sent = pickle.dumps([(str(each["evaluate"].folder / "model"), request) for each, request in requests])
    server = subprocess.run([sys.executable, "-c", SERVER], input=sent, capture_output=True)
    assert server.returncode == 0, server.stderr.decode()
    from_files, from_arrays = pickle.loads(server.stdout)
    np.testing.assert_allclose(from_files, expit(trained(mixed, "eval")[:, 0]), atol=1e-5)
    np.testing.assert_allclose(from_arrays, softmax(trained(mnist, "test"), axis=1), atol=1e-5)


def test_the_graph_gives_the_shards_pixels_and_ids(mixed):
    graph = tf.saved_model.load(str(transform_folder(mixed["analyze"].folder) / "transform_fn"))
    raw = {**REQUEST, "label": ["0"] * len(PHOTOS)}
    outputs = graph.transform_fn({name: tf.constant(each) for name, each in raw.items()})
    batch = stored(mixed, "eval")
    for name in ("photo", "note", "note_mask", "code"):
        np.testing.assert_array_equal(outputs[name], batch[name])
    assert batch["photo"].dtype == np.uint8
    assert sorted(batch["code"][:5]) == [2, 3, 4, 5, 6]
    assert batch["note_mask"].sum(axis=1)[: len(WORDS)].tolist() == [
        min(len(each), 5) for each in WORDS.values()
    ]


def test_rows_shards_parse_with_the_transformed_feature_spec(mixed):
    features = tft.TFTransformOutput(
        str(transform_folder(mixed["analyze"].folder))
    ).transformed_feature_spec()
    dataset = mixed["materialize"].folder
    (shard,) = shardmill.Dataset.open(dataset)._manifest.splits["eval"].shards
    (records,) = tf.data.TFRecordDataset(str(dataset / shard.path)).batch(1000)
    parsed = tf.io.parse_example(records, features)
    for name, values in stored(mixed, "eval").items():
        np.testing.assert_array_equal(parsed[name], values)


def test_the_example_learns_from_ten_shards_of_exact_pixels(mnist):
    assert len(shardmill.Dataset.open(mnist["materialize"].folder)._manifest.splits["train"].shards) == 10
    np.testing.assert_array_equal(stored(mnist, "test")["image"][..., 0], digits(30, 1)[0])
    assert mnist["evaluate"].info["test_metrics"]["accuracy"] == 1


def test_the_example_finds_idx_files_by_either_spelling(tmp_path):
    names = [
        "train-images.idx3-ubyte",
        "train-labels-idx1-ubyte",
        "t10k-images-idx3-ubyte",
        "t10k-labels.idx1-ubyte",
    ]
    paths = [str(saved(tmp_path, as_idx(np.zeros(1, np.uint8)), name)) for name in names]
    found = runpy.run_path(EXAMPLE / "run.py")["overrides"]([str(tmp_path)])
    assert [path for arrays in found.values() for path in arrays.values()] == paths
