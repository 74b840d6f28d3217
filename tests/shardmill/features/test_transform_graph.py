"""Shards are written by `Encoder` and models are served by the saved graph, so the two must agree."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from shardmill.arrays import nest
from shardmill.features.encoding import Encoder
from shardmill.features.fitted import Fitted, transform_folder
from shardmill.reading.cells import Habits
from shardmill.reading.tokens import to_tokens
from tests.support.runs.building import build

SCALES = ["z_score", "min_max", "quantiles", "none"]
TOKENS = [b"a", b"a", b"a", b"line\nbreak", b"\xff\x00", "é".encode(), b" ", b""]
TRAIN = {
    "spread": [-1e4, -3.5, 0.0, 0.1, 2.0, 17.0, 1e5, None],
    "repeats": [0.0, 0.0, 0.0, 1.0, 1.0, 5.0, 5.0, 5.0],
    "constant": [0.1] * 8,
    "big": [2.0**40 + n for n in range(8)],
    "absent": pa.nulls(8, pa.float64()),
    "token": TOKENS,
    "blank": [b""] * 8,
    "numbers": [[1.0, None, -4.0, 9.5][: n % 5] for n in range(8)],
    "grid": [[float(n), 1.0, 2.0, None] for n in range(8)],
    "tokens": [TOKENS[n : n + 3] for n in range(8)],
    "time": [-1e9, -1.5, 0.0, 1e9, 1.7e9, 1.8e9, None, 4e9],
    "y": [2, 9, 10, 2, 9, 10, 2, 9],
    "two": ["no", "yes"] * 4,
    "w": [1.0] * 8,
}
COUNTING = {
    "all": {},
    "top": {"top_k": 2},
    "rare": {"min_count": 100},
    "hashed": {"hash_buckets": 1000},
    "both": {"min_count": 2, "hash_buckets": 3},
}
FEATURES = {
    **{
        f"{column}_{scale}_{log}": {"type": "number", "column": column, "scale": scale, "log": log}
        for column in ("spread", "repeats", "constant", "big", "absent")
        for scale in SCALES
        for log in ([False, True] if column in ("spread", "repeats") else [False])
    },
    **{f"list_{scale}": {"type": "number_list", "column": "numbers", "scale": scale} for scale in SCALES},
    "cut": {"type": "number_list", "column": "numbers", "max_length": 2, "log": True},
    "single": {"type": "number_list", "column": "numbers", "max_length": 1},
    "grid": {"type": "number_list", "shape": [2, 2], "scale": "quantiles"},
    **{f"token_{name}": {"type": "category", "column": "token", **each} for name, each in COUNTING.items()},
    "blank": "category",
    "tokens": "category_list",
    "tokens_cut": {"type": "category_list", "column": "tokens", "max_length": 2, **COUNTING["both"]},
    "tokens_rare": {"type": "category_list", "column": "tokens", **COUNTING["rare"]},
    "time": {"type": "timestamp", "unit": "s"},
}
KNOWN_NUMBERS = [np.nan, -0.0, *TRAIN["spread"][:-1], *TRAIN["repeats"], *TRAIN["big"], 2.0**40 + 2.5]
NUMBERS = st.sampled_from(KNOWN_NUMBERS) | st.floats(-10, 10) | st.floats(-1e13, 1e13)
WORDS = st.sampled_from(TOKENS) | st.binary(max_size=3)
CELLS = {
    "number": NUMBERS,
    "timestamp": st.floats(-4e9, 4e9) | st.sampled_from([np.nan, 0.0, -86_400.0, -1e-9]),
    "category": WORDS,
    "number_list": st.lists(NUMBERS, max_size=6),
    "grid": st.lists(NUMBERS, min_size=4, max_size=4) | st.just([]),
    "category_list": st.lists(WORDS, max_size=5),
}


def both_forms(folder, **spec):
    pq.write_table(pa.table(TRAIN), folder / "data.parquet")
    run = build(folder, {"sources": {"path": "data.parquet", "split": "train"}, **spec}, until="analyze")
    analyzed = run.artifacts["analyze"].folder
    fitted = Fitted.load(analyzed)
    return fitted, Encoder(fitted, analyzed), tf.saved_model.load(transform_folder(analyzed) / "transform_fn")


def as_inputs(cells, is_text, is_list):
    """The same cells as a typed column and as a tensor."""
    flat = [value for cell in cells for value in cell] if is_list else cells
    column = to_tokens(pa.array(flat, pa.binary()), Habits()) if is_text else pa.array(flat, pa.float64())
    tensor = tf.constant(flat, tf.string if is_text else tf.float64)
    if not is_list:
        return column, tensor
    lengths = np.array([len(cell) for cell in cells])
    return nest(column, lengths), tf.RaggedTensor.from_row_lengths(tensor, lengths, validate=False)


def assert_same(encoder, graph, inputs):
    encoded = encoder(pa.record_batch({name: column for name, (column, _) in inputs.items()}))
    served = graph.transform_fn({name: tensor for name, (_, tensor) in inputs.items()})
    assert encoded.keys() == served.keys()
    for name, values in encoded.items():
        assert values.shape == served[name].shape, name
        if values.dtype.kind == "f":
            np.testing.assert_allclose(values, served[name], rtol=2e-7, atol=1e-9, err_msg=name)
        else:
            np.testing.assert_array_equal(values, served[name], err_msg=name)
    return encoded


@pytest.fixture(scope="module")
def every_feature(tmp_path_factory):
    return both_forms(tmp_path_factory.mktemp("graph"), features=FEATURES)


@settings(max_examples=100, phases=[Phase.generate])  # shrinking a failure would take minutes
@given(rows=st.lists(st.fixed_dictionaries(CELLS), min_size=1, max_size=6))
def test_the_encoder_equals_the_saved_graph(every_feature, rows):
    fitted, encoder, graph = every_feature
    inputs = {}
    for name, feature in fitted.features.items():
        cells = [row["grid" if name == "grid" else feature.type] for row in rows]
        inputs[name] = as_inputs(cells, feature.type.startswith("category"), bool(feature.shape))
    encoded = assert_same(encoder, graph, inputs)
    for column in fitted.columns:
        assert encoded[column.name].shape == (len(rows), *column.shape)
        assert np.isfinite(encoded[column.name]).all()
        assert (
            column.ids is None or 0 <= encoded[column.name].min() <= encoded[column.name].max() < column.ids
        )


def test_many_like_features_share_operations_and_keep_their_own_statistics(tmp_path):
    import tensorflow_transform as tft

    scalings = [
        (column, scale) for column in ("spread", "repeats", "big") for scale in ("z_score", "min_max")
    ]
    features = {
        f"n{n}": {"type": "number", "column": column, "scale": scale, "log": log}
        for n, (log, (column, scale)) in enumerate(itertools.product([False, True], scalings * 11))
    }
    features |= {f"c{n}": {"type": "category", "column": "token", "top_k": 1 + n % 5} for n in range(64)}
    _, encoder, graph = both_forms(tmp_path, features=features | {"hashed": FEATURES["token_both"]})
    random = np.random.default_rng(0)
    inputs = {
        name: as_inputs(random.choice(KNOWN_NUMBERS, 9).tolist(), False, False)
        if name[0] == "n"
        else as_inputs([[*TOKENS, b"new"][n] for n in random.permutation(9)], True, False)
        for name in [*features, "hashed"]
    }
    assert_same(encoder, graph, inputs)
    kinds = [each.type for each in graph.transform_fn.graph.get_operations()]
    assert (kinds.count("LookupTableFindV2"), kinds.count("IsNan")) == (2, 2)
    output = tft.TFTransformOutput(str(next(tmp_path.glob(".shardmill/analyze/*/transform"))))
    assert output.vocabulary_by_name("c61") == [b"a", b"\xff\x00"]


def test_tf_transform_gives_some_features_without_the_others(tmp_path):
    import tensorflow_transform as tft

    features = {name: FEATURES[name] for name in ("token_all", "token_top", "spread_none_False")}
    both_forms(tmp_path, features=features, label={"column": "two", "task": "binary"})
    output = tft.TFTransformOutput(str(next(tmp_path.glob(".shardmill/analyze/*/transform"))))
    alone = output.transform_raw_features({"token_top": tf.constant([b"a", b" ", b""])})
    assert {name: each.numpy().tolist() for name, each in alone.items()} == {"token_top": [2, 1, 0]}
    assert output.vocabulary_by_name("token_top") == [b"a", b"\xff\x00"]


def test_a_rounding_error_does_not_move_the_rank_of_a_common_value(tmp_path):
    _, encoder, graph = both_forms(tmp_path, features={"repeats": {"type": "number", "scale": "quantiles"}})
    inputs = {"repeats": as_inputs([-1e-9, 0.0, 1 - 1e-9, 1.0, 5 - 1e-9, 5.0], False, False)}
    ranks = assert_same(encoder, graph, inputs)["repeats"]
    assert ranks.tolist() == pytest.approx([0.37, 0.37, 0.62, 0.62, 1, 1])


@pytest.mark.parametrize(
    ("label", "cells", "expected"),
    [
        ({"column": "y", "task": "multiclass"}, [b"10", b"2", b"9"], [2, 0, 1]),
        ({"column": "two", "task": "binary"}, [b"yes", b"no", b"yes"], [1, 0, 1]),
        ({"column": "y", "positive": [2, 10]}, [b"10", b"2", b"9"], [1, 1, 0]),
        ({"column": "y", "above": 2.1}, [2.1, 2.1 + 1e-12, -5.0], [0, 1, 0]),
        ({"column": "y", "task": "regression"}, [0.0, -2.5, 1e6], [0, -2.5, 1e6]),
    ],
)
def test_labels_and_weights_equal_the_saved_graph(tmp_path, label, cells, expected):
    _, encoder, graph = both_forms(tmp_path, features={"spread": "number"}, label={**label, "weight": "w"})
    numbers = as_inputs([0.0, 0.1, 3.0], False, False)
    inputs = {"spread": numbers, "weight": numbers, "label": as_inputs(cells, type(cells[0]) is bytes, False)}
    assert assert_same(encoder, graph, inputs)["label"].tolist() == expected
