"""Before any step, a warm model answers as the published one does, although the transform has moved."""

import functools

import keras
import numpy as np
import pytest
from scipy.special import expit, softmax

from shardmill._trainer.base import TrainJob
from shardmill._trainer.neural.checkpoints import values_of
from shardmill._trainer.neural.models import build_model
from shardmill._trainer.neural.warm_start.carrying import Carrier
from shardmill._trainer.neural.warm_start.input_changes import Change, comparable, observed_changes
from shardmill._trainer.neural.warm_start.layout import trace
from shardmill._trainer.neural.warm_start.start import embedding_widths, warm_start
from shardmill._trainer.train_stage import open_inputs
from shardmill.dataset.columns import Column
from shardmill.features.fitted import Fitted, read_vocabulary
from shardmill.labels.fitted import FittedLabel
from shardmill.reading.jobs import chunks_of
from shardmill.serving.served import Served
from shardmill.spec.load import make_spec
from tests.support.runs.building import build
from tests.support.runs.nights import CITIES, FEATURES, answers, make_rows, night, write_rows
from tests.support.waiting import listening

SPEC = {
    "sources": [{"path": f"{split}.parquet", "split": split} for split in ("train", "eval")],
    "model": {"type": "mlp"},
    "train": {"epochs": 2},
    "gate": [],
}
MANY = tuple(f"town {number}" for number in range(30))
WORDS = tuple(f"w{number}" for number in range(30))


def publish(folder, spec, **options):
    write_rows(folder / "train.parquet", make_rows(500, 0, **options))
    write_rows(folder / "eval.parquet", make_rows(50, 1, **options))
    return night(folder, SPEC | spec)


def warmed(first, spec, train, rows):
    """The outputs for `rows` of a model that is warm on a refit to `train`, that build, and its notes."""
    folder, published = first.spec.folder, first.store.home / "models/1"
    write_rows(folder / "train.parquet", train)
    write_rows(folder / "eval.parquet", rows)
    run = build(folder, SPEC | spec | {"checks": {"drift": "off"}})
    fitted, _, data = open_inputs(run.artifacts["analyze"], run.artifacts["materialize"])
    model = build_model(run.spec, fitted, embedding_widths(published))
    columns = Served.load(published).columns_among(run.partitions[0].task.reading.fields)
    chunks = chunks_of([each.used for each in run.partitions], "train")
    with listening() as notes:
        warm_start(
            model, fitted, TrainJob(folder, run.artifacts["analyze"], None, published, chunks, columns)
        )
    (batch,) = data.batches("eval")
    return np.array(model({name: batch[name] for name in model.input})), run, notes[0]


def tokens(run, name):
    return read_vocabulary(run.artifacts["analyze"].folder, name).to_pylist()


@pytest.mark.training
def test_a_network_of_numbers_tokens_and_lists_with_a_regression_label(tmp_path):
    features = {name: each for name, each in FEATURES.items() if name != "photo"} | {
        "hashed": {"type": "category", "column": "city", "hash_buckets": 3},
        "mixed": {"type": "category", "column": "city", "min_count": 5, "hash_buckets": 2},
        "ranged": {"type": "number", "column": "price", "scale": "min_max", "log": True},
    }
    spec = {
        "features": features,
        "label": {"column": "amount", "task": "regression"},
        "model": {"hidden": [8, 4]},
    }
    first = publish(tmp_path, spec, words=WORDS)
    # More cities, so wider embeddings; fewer words; longer lists; more buckets; and a new feature.
    today = {"cities": (*CITIES[::-1], *MANY), "words": ("new", *WORDS[2::-1]), "level": 80, "day": 3}
    features = {"share": "number", **features, "hashed": features["hashed"] | {"hash_buckets": 6}}
    rows = make_rows(200, 3, **today)
    outputs, run, note = warmed(
        first, spec | {"features": features}, make_rows(500, 2, **today, longest=5), rows
    )

    assert tokens(run, "city")[:4] != tokens(first, "city") and len(tokens(run, "city")) > 20
    rows = [row | {"hashed": row["city"], "mixed": row["city"], "ranged": row["price"]} for row in rows]
    expected = answers(first.summary["published_model"], rows)["prediction"]
    assert expected.std() > 1
    np.testing.assert_allclose(outputs[:, 0], expected, rtol=1e-4)
    assert note == "Continuing from version 1. These start fresh: the weights of share."


@pytest.mark.training
def test_a_linear_model_whose_label_gains_a_class_and_then_changes(tmp_path):
    features = {name: FEATURES[name] for name in ("price", "city", "tags", "history")}
    spec = {
        "features": features,
        "label": {"column": "band", "task": "multiclass"},
        "model": {"type": "linear"},
    }
    first = publish(tmp_path, spec)
    today = {"cities": ("Bern", *CITIES[::-1]), "level": 75}
    rows = make_rows(200, 3, **today)
    outputs, _, note = warmed(first, spec, make_rows(500, 2, **today), rows)
    # The new class, "extreme", sorts first.
    expected = answers(first.summary["published_model"], rows)["probability"]
    np.testing.assert_allclose(softmax(outputs[:, 1:], axis=1), expected, atol=1e-5)
    assert note == "Continuing from version 1."

    *_, note = warmed(first, spec | {"model": {"type": "mlp"}}, make_rows(500, 2, **today), rows)
    assert "starts from scratch: version 1 does not fit" in note


@pytest.mark.training
def test_numbers_that_are_named_like_masks_are_no_masks(tmp_path):
    features = {"price": "number", "price_mask": {"type": "number", "column": "share"}}
    spec = {"label": {"column": "amount", "task": "regression"}, "model": {"hidden": [4]}}
    first = publish(tmp_path, spec | {"features": features})
    features |= {"time_mask": {"type": "timestamp", "column": "when"}}
    rows = make_rows(50, 3, level=80)
    outputs, _, note = warmed(first, spec | {"features": features}, make_rows(500, 2, level=80), rows)
    expected = answers(first.summary["published_model"], [row | {"price_mask": row["share"]} for row in rows])
    np.testing.assert_allclose(outputs[:, 0], expected["prediction"], rtol=1e-4)
    assert note == "Continuing from version 1. These start fresh: the weights of time_mask."


def numbers(**shapes):
    columns = tuple(Column.plain(name, "number", "float32", shape) for name, shape in shapes.items())
    return Fitted(features={}, label=None, columns=columns)


def test_only_a_real_mask_lets_a_list_change_its_length():
    old, new = numbers(x=(2,), x_mask=()), numbers(x=(3,), x_mask=())
    assert [each.name for each in comparable(old, new)] == ["x_mask"]


def test_a_users_output_that_is_named_like_a_mask_hides_no_values():
    x, other = np.random.default_rng(0).normal(size=(2, 50))
    pairs = [({"x": 2 * x + 3, "x_mask": other}, {"x": x, "x_mask": other})]
    changes = observed_changes(numbers(x=(), x_mask=()).columns, pairs)
    assert (changes["x"].scale, changes["x"].shift) == pytest.approx((2, 3))
    assert not changes["x_mask"].rescales


HOOKS = """
import keras
import tensorflow_transform as tft
from keras import layers

def fn(inputs):
    return {
        "price": tft.scale_to_z_score(inputs["price"]),
        "city": tft.compute_and_apply_vocabulary(inputs["city"]),
    }

def build(inputs, info):
    city = keras.Sequential([layers.Embedding(info.ids["city"], 3), layers.Flatten()])(inputs["city"])
    hidden = layers.Dense(4, "tanh")(layers.Concatenate()([city, inputs["price"]]))
    return layers.Dense(1)(layers.LayerNormalization()(hidden))
"""
SCHEMA = """
feature { name: "price" type: FLOAT shape { dim { size: 1 } } presence { min_fraction: 1 } }
feature { name: "city" type: BYTES shape { dim { size: 1 } } presence { min_fraction: 1 } }
"""


@pytest.mark.training
def test_a_users_transform_and_model(tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    (tmp_path / "schema.pbtxt").write_text(SCHEMA)
    spec = {
        "transform": {"preprocessing_fn": "hooks.py:fn", "schema": "schema.pbtxt"},
        "model": {"build": "hooks.py:build"},
        "label": {"column": "amount", "above": 55},
    }
    first = publish(tmp_path, spec)
    cities = ("Bern", *CITIES[::-1])
    rows = make_rows(200, 3, (*cities, "unseen"), level=60)
    outputs, _, note = warmed(first, spec, make_rows(500, 2, cities, level=60), rows)
    expected = answers(first.summary["published_model"], rows)["probability"]
    np.testing.assert_allclose(expit(outputs[:, 0]), expected, atol=1e-4)
    assert note == "Continuing from version 1."


class Opaque(keras.Layer):
    def __init__(self):
        super().__init__()
        self.table = keras.layers.Embedding(4, 2)

    def call(self, ids):
        return self.table(ids)


def small_model(encode, swapped=False):
    inputs = {"id": keras.Input((2,), dtype="int32", name="id"), "x": keras.Input((2,), name="x")}
    parts = [keras.layers.Flatten()(encode(inputs["id"])), keras.layers.Dense(3, "tanh")(inputs["x"])]
    output = keras.layers.Dense(1)(keras.layers.Concatenate()(parts[::-1] if swapped else parts))
    return keras.Model(inputs, output)


def masked_mean(ids):
    return keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(4, 2, mask_zero=True)(ids))


@pytest.mark.parametrize(
    ("encode", "traceable"),
    [(masked_mean, True), (lambda ids: Opaque()(ids), False), (lambda ids: keras.ops.one_hot(ids, 4), False)],
    ids=["masked embedding", "custom layer", "one-hot"],
)
@pytest.mark.parametrize("moved", [[0, 1, 2, 3], [0, 1, 3, 2]], ids=["same ids", "moved ids"])
def test_weights_that_cannot_follow_their_ids_are_left_behind(encode, traceable, moved):
    label = FittedLabel(task="binary", classes=("a", "b"))
    old, new = small_model(encode), small_model(encode, swapped=True)
    changes = {"id": Change(ids=np.array(moved)), "x": Change()}
    carrier = Carrier(trace(old, label), trace(new, label), (label, label), changes, {})
    for place, values in carrier.carry(values_of(old.variables), values_of(new.variables)).items():
        new.variables[place].assign(values.astype(np.float32))
    ids, x = np.int32([[2, 0], [3, 1], [1, 0]]), np.ones((3, 2), np.float32)
    outputs = np.array(new({"id": ids, "x": x}))
    if traceable or moved == sorted(moved):
        np.testing.assert_allclose(outputs, old({"id": np.int32(moved)[ids], "x": x}), atol=1e-6)
        assert not carrier.fresh | carrier.unused
    else:
        assert np.ptp(outputs) < 1e-6 and carrier.fresh | carrier.unused


@pytest.mark.parametrize(("hidden", "fresh"), [([4, 3], 0), ([4, 2], 2), ([5, 3], 3)])
def test_a_cnn_keeps_its_layers_up_to_the_first_that_differs(tmp_path, hidden, fresh):
    label = FittedLabel(task="binary", classes=("a", "b"))
    fitted = Fitted(features={}, label=label, columns=(Column.plain("photo", "image", "uint8", (2, 2, 3)),))
    spec = {"name": "test", **SPEC, "features": {"photo": FEATURES["photo"]}}
    old, new = (
        build_model(make_spec(spec | {"model": {"hidden": sizes}, "train": {"seed": seed}}, tmp_path), fitted)
        for seed, sizes in enumerate(([4, 3], hidden))
    )
    carrier = Carrier(trace(old, label), trace(new, label), (label, label), {"photo": Change()}, {})
    carried = carrier.carry(values_of(old.variables), values_of(new.variables))
    assert len(carrier.fresh) == fresh and len(carried) == len(new.weights) - 2 * fresh
    for place, values in carried.items():
        np.testing.assert_array_equal(values, old.variables[place].numpy())


SOURCELESS = {"keras": keras, "__name__": "sourceless"}
exec(
    """
class Scaled(keras.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def call(self, values):
        return values * self.factor
""",
    SOURCELESS,
)


def times(values, factor):
    return values * factor


@pytest.mark.parametrize(
    "layer",
    [
        SOURCELESS["Scaled"],
        lambda n: keras.layers.Lambda(functools.partial(times, factor=n)),
        lambda n: keras.layers.Lambda(times, arguments={"factor": n}),
        lambda n: keras.layers.Lambda(lambda values: values * n),
        lambda n: keras.layers.Lambda({1: keras.ops.square, 2: keras.ops.abs}[n]),
        lambda n: keras.layers.TimeDistributed(keras.layers.Dense(2, {1: "relu", 2: "tanh"}[n])),
    ],
    ids=["no source", "partial", "arguments", "closure", "stock function", "wrapped layer"],
)
def test_a_changed_setting_is_noticed_and_a_second_build_is_not(layer):
    def built(setting):
        inputs = {"x": keras.Input((2, 2), name="x")}
        model = keras.Model(
            inputs, keras.layers.Dense(1)(keras.layers.Flatten()(layer(setting)(inputs["x"])))
        )
        return model, trace(model, label)

    label = FittedLabel(task="binary", classes=("a", "b"))
    old, layout = built(1)
    for setting in (1, 2):
        new, new_layout = built(setting)
        carrier = Carrier(layout, new_layout, (label, label), {"x": Change()}, {})
        carrier.carry(values_of(old.variables), values_of(new.variables))
        assert bool(carrier.fresh | carrier.unused) == (setting == 2)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.head = keras.layers.Embedding(4, 2), keras.layers.Dense(2)

    def call(self, inputs):
        return self.head(self.table(inputs["id"]))


def shared_layers(inputs):
    dense, vectors = keras.layers.Dense(2), keras.layers.Embedding(4, 2)(inputs["id"])
    return dense(keras.layers.Lambda(lambda x: x * 2)(dense(vectors))[:, ::-1])


@pytest.mark.parametrize(
    "make", [lambda inputs: Subclassed()(inputs), shared_layers], ids=["subclass", "shared"]
)
@pytest.mark.parametrize("classes", [("a", "b"), ("b", "c")], ids=["same classes", "moved classes"])
def test_an_output_that_cannot_follow_its_classes_starts_fresh(make, classes):
    inputs = {"id": keras.Input((), dtype="int32", name="id")}
    old, new = (keras.Model(inputs, make(inputs)) for _ in range(2))
    labels = tuple(FittedLabel(task="multiclass", classes=each) for each in (("a", "b"), classes))
    carrier = Carrier(trace(old, labels[0]), trace(new, labels[1]), labels, {"id": Change()}, {})
    carried = carrier.carry(values_of(old.variables), values_of(new.variables))
    assert [values.shape for values in carried.values()].count((2, 2)) == (classes == ("a", "b"))
