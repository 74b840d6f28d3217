"""Text as words: the Arrow form that writes shards, and the graph that serves."""

import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import DataError
from shardmill.features import fitting, text
from shardmill.features.fitted import read_vocabulary
from shardmill.features.text import split_words
from shardmill.reading.text import to_words
from shardmill.spec.features import Words
from shardmill.statistics import summarize, write_partials
from tests.support.data.reading import read, saved
from tests.support.data.samples import WORDS


def in_arrow(texts):
    return to_words(pa.array(texts, pa.large_string())).to_pylist()


def in_graph(texts):
    return split_words(tf.constant(texts, tf.string)).to_list()


@pytest.mark.parametrize("split", [in_arrow, in_graph])
def test_words(split):
    assert split(list(WORDS)) == [[word.encode() for word in words] for words in WORDS.values()]
    assert split([]) == []


def test_both_forms_agree_on_every_character():
    points = [*range(0xD800), *range(0xE000, sys.maxunicode + 1)]
    texts = ["A".join(map(chr, points[start : start + 512])) for start in range(0, len(points), 512)]
    assert in_graph(texts) == in_arrow(texts)


@given(st.lists(st.text("ΣςσİIı\u0307aA '漢\n") | st.text()))
def test_both_forms_agree_in_any_context(texts):
    assert in_graph(texts) == in_arrow(texts)


def test_missing_text_has_no_words(tmp_path):
    path = saved(tmp_path, "n,note\n1,Very good\n2,NA\n3,\n")
    assert read(path, {"note": "text"}).columns == {"note": [["very", "good"], [], []]}


def test_bytes_that_are_not_text_are_refused(tmp_path):
    pq.write_table(pa.table({"note": [b"caf\xe9"]}), tmp_path / "t.parquet")
    with pytest.raises(DataError, match="'note': it holds bytes that are not text"):
        read(tmp_path / "t.parquet", {"note": "text"})


@pytest.mark.parametrize(
    ("options", "vocabulary", "length"),
    [
        ({}, [b"a", b"b"], 4),
        ({"min_count": 1, "max_length": 9}, [b"a", b"b", b"c"], 9),
        ({"top_k": 1, "hash_buckets": 5}, [b"a"], 4),
    ],
)
def test_vocabulary_and_length_are_bounded_by_default(tmp_path, monkeypatch, options, vocabulary, length):
    monkeypatch.setattr(text, "_TOP_K", 2)
    monkeypatch.setattr(text, "_MAX_LENGTH", 4)
    write_partials(tmp_path / "p", {"x": summarize(to_words(pa.array(["A a b c B", "a"])))})
    fitted = fitting.fit_features({"x": Words(type="text", **options)}, [tmp_path / "p"], tmp_path, tmp_path)
    assert read_vocabulary(tmp_path, "x").to_pylist() == vocabulary
    assert fitted["x"].shape == (length,)
