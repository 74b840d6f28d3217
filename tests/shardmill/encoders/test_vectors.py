"""Our forward passes against what sentence-transformers and timm gave, and our tokenizer against theirs."""

import json

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from shardmill.encoders.files import HubFiles
from shardmill.encoders.text.vocabulary import Vocabulary
from shardmill.encoders.text.word_pieces import WordPieces
from tests.shardmill.encoders.record_reference import (
    IMAGE_MODELS,
    REFERENCE,
    TEXT_MODELS,
    TEXTS,
    images,
    summary,
)
from tests.support.models.encoders import MINILM, TINY_WIDTH, loaded, write_tiny_bert


def distances(vectors, name):
    """Return how far each vector is from the recorded one, as a share of its length."""
    expected = np.array(json.loads(REFERENCE.read_text())[name])
    return np.linalg.norm(summary(vectors) - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_texts_get_the_vectors_of_sentence_transformers(name, tmp_path, published):
    assert distances(loaded(tmp_path, type="text", encoder=published(name))(TEXTS), name).max() < 1e-3


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_images_get_the_vectors_of_timm(name, tmp_path, published):
    encode = loaded(tmp_path, type="image", shape=IMAGE_MODELS[name], encoder=published(name))
    assert distances(encode(images()), name).max() < 0.02  # a cosine of 0.999 would allow 0.045


@pytest.fixture(scope="module", params=[True, False], ids=["uncased", "cased"])
def tokenizers(request, published):
    files = HubFiles(published(MINILM))
    settings = files.json("tokenizer.json") | {"truncation": None, "padding": None}
    settings["normalizer"]["lowercase"] = request.param
    files.json = lambda name, default=None: settings if name == "tokenizer.json" else default
    ours = WordPieces(Vocabulary.read(files, lowers_case=False), most=10_000)
    traced = tf.function(ours, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    return traced, Tokenizer.from_str(json.dumps(settings)).compile()


# Their tables of Unicode are older than Python's, so the scripts that have grown since are left out.
CHARACTERS = st.characters(max_codepoint=0x52F) | st.sampled_from(
    "東京でガ서울ﬁ①…\u200d\u2028\ufeff\ue000\ufffd👍"
)
PARTS = st.text(CHARACTERS) | st.sampled_from(["[SEP]", "[sep]", "unaffable", "Hello", " ", "##s", "y" * 100])


@given(st.lists(st.lists(PARTS, max_size=5).map("".join), max_size=4))
@example(TEXTS)
def test_texts_get_the_ids_of_the_tokenizers_library(tokenizers, texts):
    ours, theirs = tokenizers
    assert ours(tf.constant(texts, tf.string)).to_list() == [list(theirs.encode(each).ids) for each in texts]


def test_a_text_gets_the_same_vector_alone_and_among_others(tmp_path):
    encode = loaded(tmp_path, type="text", encoder=str(write_tiny_bert(tmp_path / "tiny")))
    texts = [b"ab", b"", b"a longer one", b"cd", b"ab", b"a\xffb", b"z " * 10**6]
    together = encode(texts)
    np.testing.assert_allclose(together, [encode([each])[0] for each in texts], atol=1e-5)
    are_alike = np.isclose(together, together[0], atol=1e-5).all(axis=1)
    assert list(are_alike) == [True, False, False, False, True, True, False]  # a stray byte is dropped
    assert encode([]).shape == (0, TINY_WIDTH)


def test_pooling_and_normalising_follow_the_modules(tmp_path):
    folder = write_tiny_bert(tmp_path / "tiny")
    (folder / "pool").mkdir()

    def of_empty_text(config, *more):
        steps = {"Transformer": "", "Pooling": "pool"} | dict.fromkeys(more, "")
        modules = [{"type": f"sentence_transformers.models.{kind}", "path": at} for kind, at in steps.items()]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "pool/config.json").write_text(json.dumps(config))
        return loaded(tmp_path, type="text", encoder="tiny")([""])[0]

    first = of_empty_text({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})
    last = 2 * of_empty_text({"pooling_mode": "mean"}) - first  # an empty text has two tokens
    largest = np.maximum(first, last)
    assert np.abs(first - last).max() > 0.01
    scaled = of_empty_text({"pooling_mode": "max"}, "Normalize")
    np.testing.assert_allclose(scaled, largest / np.linalg.norm(largest), atol=1e-5)
