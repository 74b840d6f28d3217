"""Random tables from each file source, through the encoder and both layouts, back to the values written."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.features.encoding import Encoder
from shardmill.features.fitted import FIRST_TOKEN_ID, MISSING_ID, Fitted, read_vocabulary
from shardmill.features.fitting import feature_columns, fit_features, other_columns
from shardmill.reading.tokens import kept_dtype
from shardmill.spec.load import make_spec
from shardmill.statistics import summarize, write_partials
from tests.support.data.datasets import LAYOUTS, joined, write_dataset
from tests.support.data.reading import readers, saved
from tests.support.data.tf_examples import write_examples

FEATURES = {
    "x": {"type": "number", "scale": "none"},
    "word": "category",
    "history": {"type": "number_list", "scale": "none", "max_length": 3},
    "id": "keep",
    "note": "keep",
}
NUMBERS = st.floats(-(2.0**100), 2.0**100, width=32)
TEXTS = st.text('aé漢😀 ,;\t"\\\r\n', max_size=5)
ROWS = st.fixed_dictionaries(
    {
        "x": NUMBERS,
        "word": TEXTS,
        "history": st.lists(NUMBERS, max_size=3),
        "id": st.none() | st.integers(-(2**63), 2**63 - 1),
        "note": TEXTS,
    }
)
# So that every column has a value, and with it a type.
FIRST = {"x": 0.5, "word": "a", "history": [1.5], "id": 9007199254740993, "note": "a"}


def write_csv(folder, rows):
    with (folder / "t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([FIRST, *([row[name] for name in FIRST] for row in rows)])
    return folder / "t.csv"


def write_parquet(folder, rows):
    pq.write_table(pa.Table.from_pylist(rows), folder / "t.parquet")
    return folder / "t.parquet"


def write_jsonl(folder, rows):
    return saved(folder, "\n".join(map(json.dumps, rows)), "t.jsonl")


def fit(rows, folder):
    spec = make_spec({"name": "t", "sources": [{"path": "t"}], "features": FEATURES}, folder)
    learnt = {name: each for name, each in spec.features.items() if each.type != "keep"}
    write_partials(folder / "partial", {name: summarize(rows[name]) for name in learnt})
    features = fit_features(learnt, [folder / "partial"], folder, folder / "scratch")
    columns = [column for name, each in features.items() for column in feature_columns(name, each)]
    columns += other_columns(None, False, {name: [kept_dtype(rows[name])] for name in ("id", "note")})
    return Fitted(features=features, label=None, columns=tuple(columns))


def restored(arrays, vocabulary):
    words = {MISSING_ID: "", **{FIRST_TOKEN_ID + n: token.decode() for n, token in enumerate(vocabulary)}}
    for row in range(len(arrays["x"])):
        cells = {name: array[row] for name, array in arrays.items()}
        yield {
            "x": float(cells["x"]),
            "word": words[cells["word"]],
            "history": cells["history"][cells["history_mask"]].tolist(),
            "id": None if cells.get("id_missing", cells["id"] == "") else int(cells["id"]),
            "note": cells["note"].decode() if isinstance(cells["note"], bytes) else cells["note"],
        }


@pytest.mark.parametrize("write", [write_csv, write_parquet, write_jsonl, write_examples])
@settings(max_examples=20)
@given(rows=st.lists(ROWS, max_size=12))
def test_random_tables_come_back_from_both_layouts(tmp_path_factory, write, rows):
    folder, rows = tmp_path_factory.mktemp("trip"), [FIRST, *rows]
    ((reader, (piece,)),) = readers(write(folder, rows), FEATURES, trim=False)
    (typed,) = reader.read(piece)
    assert np.all(typed.usable)
    fitted = fit(typed.rows, folder)
    encoded = Encoder(fitted, folder)(typed.rows)
    vocabulary = read_vocabulary(folder, "word").to_pylist()
    for layout in LAYOUTS:
        data = write_dataset(folder, fitted.columns, encoded, layout, shards=min(2, len(rows)))
        assert list(restored(joined(data.batches("train", 5)), vocabulary)) == rows
