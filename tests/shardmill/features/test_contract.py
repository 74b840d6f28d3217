"""What every feature type must do. A new type needs an entry in `EXAMPLES`, and then passes all of this."""

import io
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from PIL import Image

from shardmill.arrays import floats, is_list, lengths_of, plain
from shardmill.errors import SpecError
from shardmill.features.encoding import Encoder
from shardmill.features.fitted import Fitted, FittedFeature, read_vocabulary
from shardmill.features.fitting import feature_columns, fit_features
from shardmill.features.registry import FEATURE_TYPES, feature_field, feature_type
from shardmill.reading.fields import Reading
from shardmill.reading.images import image_form
from shardmill.reading.typed_rows import PartitionReader
from shardmill.serving.served import Served
from shardmill.sources.registry import open_source
from shardmill.spec.features import OPTIONS
from shardmill.spec.load import make_spec
from shardmill.statistics import summarize, write_partials
from shardmill.storage.fingerprints import Fingerprints


def png(shade):
    Image.new("RGB", (3, 2), (shade, 0, 255 - shade)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


# For each type, some options and a source's cells. The last cell is left out of the fit, so it can be unseen.
EXAMPLES = {
    "number": [({}, [1.5, -2.0, 1e6]), ({"scale": "quantiles", "log": True}, [0.0, 0.0, 7.0, 3.0])],
    "number_list": [
        ({"scale": "min_max"}, [[1.0, None], [], [4.0], [1.0, 2.0, 3.0]]),
        ({"shape": [2, 1]}, [[1.0, 2.0], [3.0, None], [9.0, 9.0]]),
    ],
    "category": [({}, ["a", "b", "a", "new"]), ({"hash_buckets": 7}, ["a", "b", "new"])],
    "category_list": [({"top_k": 1, "hash_buckets": 3}, [["a", "b"], ["a"], [], ["new", "a", "b"]])],
    "text": [({}, ["Good, GOOD!", "bad 猫", "", "a new and longer text"])],
    "image": [({"shape": [2, 2, 3]}, [png(0), png(200)]), ({"shape": [1, 2]}, [[0, 255], [7, 8]])],
    "timestamp": [({}, ["2024-01-31 08:00", "1969-07-20", "2031-12-31 23:59"])],
}
CASES = [(name, number) for name in FEATURE_TYPES for number in range(len(EXAMPLES.get(name, [])))]


def spec_with(features, folder):
    return make_spec({"name": "t", "sources": {"path": "t.parquet"}, "features": features}, folder)


def typed(spec, field):
    """Return the source's column as it is read for `field`, and which of its rows are usable."""
    source = open_source(spec.sources[0], spec.folder)
    (partition,) = source.partitions(Fingerprints())
    (piece,) = source.pieces(partition)
    (rows,) = PartitionReader(source, partition, Reading((field,), "train")).read(piece)
    return rows.rows["x"], rows.usable


@dataclass
class Case:
    """An example, read with a missing cell after its own, and fitted on its first `train_rows` rows."""

    name: str
    number: int
    folder: object
    train_rows: int = -1

    def __post_init__(self):
        options, cells = EXAMPLES[self.name][self.number]
        pq.write_table(pa.table({"x": [*cells, None]}), self.folder / "t.parquet")
        self.spec = spec_with({"x": {"type": self.name, **options}}, self.folder)
        self.type, self.options = feature_type(self.name), self.spec.features["x"]
        field = feature_field("x", self.options)
        column, self.usable = typed(self.spec, field)
        assert self.usable[:-1].all()
        self.cells = column.filter(self.usable)
        train = pa.record_batch({"x": column[: len(cells)][: self.train_rows]})
        write_partials(self.folder / "partials", {"x": summarize(train["x"])} if field.has_statistics else {})
        forms = {"x": [image_form(column)]} if field.kind == "image" else {}
        fits = fit_features(self.spec.features, [self.folder / "partials"], self.folder, self.folder, forms)
        self.fit, self.columns = fits["x"], feature_columns("x", fits["x"])
        self.fitted = Fitted(features=fits, label=None, columns=self.columns)

    def encode(self, cells):
        return Encoder(self.fitted, self.folder)(pa.record_batch({"x": cells}))

    def request(self):
        """Return the usable cells in the form that `raw_input` asks for, read as `predict` reads them."""
        served = Served(features=self.spec.features, label={"column": "y", "task": "binary"})
        cells, raw = (
            typed(self.spec, served.fields()["x"])[0].filter(self.usable),
            self.type.raw_input(self.fit),
        )
        flat = plain(cells.flatten() if is_list(cells.type) else cells)
        values = floats(flat) if raw.dtype == "float64" else flat.to_numpy(zero_copy_only=False)
        tensor = tf.constant(values.reshape(-1, *raw.shape), "int64" if raw.dtype == "uint8" else raw.dtype)
        return tf.RaggedTensor.from_row_lengths(tensor, lengths_of(cells)) if raw.is_list else tensor

    def lookup(self):
        if not self.fit.vocabulary_size:
            return None
        tokens = read_vocabulary(self.folder, "x").to_pylist()
        positions = tf.lookup.KeyValueTensorInitializer(tokens, np.arange(len(tokens)))
        return tf.lookup.StaticHashTable(positions, -1).lookup


@pytest.fixture(
    scope="module",
    params=[(*each, rows) for each in CASES for rows in (-1, 0)],
    ids=lambda each: f"{each[0]}-{each[1]}-{'fitted' if each[2] else 'no_train_values'}",
)
def case(request, tmp_path_factory):
    name, number, train_rows = request.param
    return Case(name, number, tmp_path_factory.mktemp("contract"), train_rows)


@pytest.mark.parametrize("name", FEATURE_TYPES)
def test_every_type_has_an_example(name):
    assert EXAMPLES.get(name), f"add {name!r} to EXAMPLES"


def test_the_spec_offers_exactly_the_registered_types():
    assert {name for name, options in OPTIONS.items() if options.is_input} == set(FEATURE_TYPES)


def test_a_type_says_how_its_cells_are_parsed(case):
    assert case.type.kind == case.type.field("x", case.spec.features["x"]).kind


def test_columns_describe_what_encode_gives(case):
    encoded = case.encode(case.cells)
    assert case.fit.type == case.name and case.columns[0].name == "x"
    for column in case.columns:
        values = encoded[column.name]
        assert column.is_input
        assert (values.shape, values.dtype) == ((len(case.cells), *column.shape), column.dtype)
        assert column.ids is None or 0 <= values.min() <= values.max() < column.ids
        if column.role != "number":
            np.testing.assert_array_equal(values.astype(column.stored), values)


def test_a_long_column_gives_the_rows_of_a_short_one(case):
    cells = case.cells
    if cells.type == pa.float64():  # many small counts are encoded once for each value
        cells = pa.array([0.0, 3.0, np.nan])
    repeats = np.arange(5000 if cells.type == pa.float64() else 50) % len(cells)
    short, long = case.encode(cells), case.encode(cells.take(repeats))
    for column in case.columns:
        np.testing.assert_array_equal(long[column.name], short[column.name][repeats], strict=True)


def test_a_missing_cell_is_rejected_or_gives_finite_values(case):
    assert len(case.cells) == case.usable.sum()
    assert all(np.isfinite(values).all() for values in case.encode(case.cells).values())


def test_a_row_is_encoded_alike_alone_and_among_others(case):
    together = case.encode(case.cells)
    for row in range(len(case.cells)):
        for name, values in case.encode(case.cells[row : row + 1]).items():
            np.testing.assert_array_equal(values[0], together[name][row])


def test_the_graph_equals_encode(case):
    raw, lookup, encoded = case.request(), case.lookup(), case.encode(case.cells)
    any_rows = tf.type_spec_from_value(raw)._unbatch()._batch(None)
    graph = tf.function(lambda raw: case.type.graph(raw, case.fit, lookup), [any_rows], autograph=False)
    for column, tensor in zip(case.columns, graph(raw), strict=True):
        assert tensor.dtype == (tf.float32 if column.role == "number" else tf.int64)
        assert tensor.shape == encoded[column.name].shape
        np.testing.assert_allclose(tensor, encoded[column.name], rtol=2e-7, atol=1e-9)


def test_the_options_and_the_fit_survive_json(case):
    case.fitted.save(case.folder)
    assert Fitted.load(case.folder) == case.fitted
    Served(features=case.spec.features, label={"column": "y", "task": "binary"}).save(case.folder)
    assert Served.load(case.folder).features == case.spec.features


def test_no_other_feature_may_take_the_name_of_one_of_its_tensors(case):
    names = [column.name for column in case.columns[1:]]
    for name in names + ["x_lengths"] * case.type.raw_input(case.fit).is_list:
        with pytest.raises(SpecError, match=f"{name!r} is taken by features.x"):
            spec_with({"x": case.options.model_dump(), name: "number"}, case.folder)


def test_no_type_imports_tensorflow_before_a_graph_is_built():
    code = (
        "import sys; from shardmill.features.registry import *; list(map(feature_type, FEATURE_TYPES)); "
        "sys.exit('tensorflow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_stored_keys_outlast_a_new_field():
    class Wider(FittedFeature):
        period: float = 360.0

    stored = (
        '{"type":"number","shape":[],"padded":false,"log":false,"scale":"z_score","mean":0.0,"std":0.0,'
        '"low":0.0,"high":0.0,"boundaries":[],"vocabulary_size":0,"hash_buckets":0,"takes_arrays":false'
    )
    assert (
        FittedFeature(type="number").model_dump_json()
        == Wider(type="number").model_dump_json()
        == stored + "}"
    )
    assert Wider(type="number", own=[1], period=24).model_dump_json() == stored + ',"own":[1],"period":24.0}'
