"""Published encoders, a tiny one with random weights, and a way to run either."""

import json
import string

import numpy as np
from safetensors.numpy import save_file

from shardmill.encoders.pretrained import find_encoders, load_network
from shardmill.spec.load import make_spec

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k"
TINY_WIDTH = 8


def write_tiny_bert(folder, seed=0):
    """Write a cased BERT of one layer, whose tokens are single ASCII characters, and return its folder."""
    characters = string.ascii_letters + string.digits + string.punctuation
    tokens = ["[UNK]", "[CLS]", "[SEP]", *characters, *(f"##{each}" for each in characters)]
    sizes = {"hidden_size": TINY_WIDTH, "intermediate_size": TINY_WIDTH, "max_position_embeddings": 32}
    counts = {
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": len(tokens),
        "type_vocab_size": 2,
    }
    rules = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": False}
    pieces = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    tokenizer = {
        "added_tokens": [],
        "normalizer": {"type": "BertNormalizer", **rules},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"type": "WordPiece", **pieces, "vocab": {each: n for n, each in enumerate(tokens)}},
    }
    rows = {"word": len(tokens), "position": 32, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (count, TINY_WIDTH) for name, count in rows.items()}
    layer = "attention.self.query attention.self.key attention.self.value attention.output.dense"
    layer += " attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm"
    for name in ["embeddings.LayerNorm", *(f"encoder.layer.0.{each}" for each in layer.split())]:
        shapes[f"{name}.weight"] = (TINY_WIDTH,) * (1 if name.endswith("Norm") else 2)
        shapes[f"{name}.bias"] = (TINY_WIDTH,)
    random = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: random.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "bert", "hidden_act": "gelu", **sizes, **counts}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def spec_with(folder, **options):
    """Return a spec whose one feature, `x`, has these options."""
    return make_spec({"name": "t", "sources": {"path": "t.csv"}, "features": {"x": options}}, folder)


def loaded(folder, **options):
    """Return a function from a list of a feature's raw values to their vectors."""
    import tensorflow as tf

    found = find_encoders(spec_with(folder, **options))["x"]
    found.keep_in(folder, found.digest)
    network = load_network(folder, found.digest, options["type"], tuple(options.get("shape", ())))
    traced = tf.function(network, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    return lambda values: traced(tf.constant(values, tf.string)).numpy()
