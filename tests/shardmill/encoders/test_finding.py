"""A model that cannot be fetched or used is refused in plain words, before any data is read."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from shardmill._flows.plan.context import start_context
from shardmill.encoders.pretrained import find_encoders
from shardmill.errors import SpecError, TransientError
from shardmill.serving.served import Served
from shardmill.spec.load import make_spec
from tests.support.models.encoders import MINILM, spec_with, write_tiny_bert

FIND = """
import sys, pathlib
from shardmill.encoders.pretrained import find_encoders
from shardmill.spec.load import make_spec
features = {"x": {"type": "text", "encoder": sys.argv[1]}}
spec = make_spec({"name": "t", "sources": {"path": "t.csv"}, "features": features}, pathlib.Path())
print(find_encoders(spec)["x"].digest, "tensorflow" in sys.modules)
"""
TOKEN, SIGNATURE = "hf_notarealtoken", "notarealsignature"


def changed(name, **keys):
    def change(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | keys))

    return change


def written(name, text):
    return lambda folder: (folder / name).write_text(text)


def modules(*steps):
    entries = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in steps]
    return written("modules.json", json.dumps(entries))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (changed("config.json", model_type="roberta"), "model_type is 'roberta', and only 'bert' or"),
        (changed("config.json", hidden_act="relu"), "activation is 'relu'"),
        (changed("config.json", auto_map={"AutoModel": "own.Model"}), "names code to run"),
        (changed("config.json", num_hidden_layers=2), "has no encoder.layer.1.attention.self.query.weight"),
        (changed("config.json", pretrained_cfg={}), "it is a model for images"),
        (changed("tokenizer.json", model={"type": "Unigram"}), "tokenizer is 'Unigram'"),
        (changed("tokenizer.json", post_processor=None), "settings are incomplete"),
        (modules(("Transformer", ""), ("Pooling", "1"), ("Dense", "2")), "'Transformer, Pooling, Dense'"),
        (modules(("Transformer", ""), ("Pooling", "..")), "outside its folder"),
        (written("config.json", "{"), "not valid JSON"),
        (written("model.safetensors", "version 1 of a pointer to a large file"), "damaged or cut short"),
        (lambda at: (at / "model.safetensors").rename(at / "pytorch_model.bin"), "pickled weights are never"),
        (shutil.rmtree, "there is no such folder"),
    ],
)
def test_an_unusable_model_stops_a_run_before_it_has_a_store(tmp_path, spoil, reason):
    spoil(write_tiny_bert(tmp_path / "tiny"))
    with pytest.raises(SpecError, match=f"features.x.encoder: cannot use 'tiny', because .*{reason}"):
        start_context(spec_with(tmp_path, type="text", encoder="tiny"), execute=print)
    assert not (tmp_path / ".shardmill").exists()


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({}, "not one of timm's models"),
        ({"architecture": "resnet50d", "pretrained_cfg": {}}, "architecture is 'resnet50d'"),
        (
            {"architecture": "resnet18", "pretrained_cfg": {}, "model_args": {"output_stride": 8}},
            "output_stride",
        ),
    ],
)
def test_an_image_model_of_another_kind_is_refused(tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SpecError, match=reason):
        find_encoders(spec_with(tmp_path, type="image", shape=[8, 8, 3], encoder="."))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "text", "encoder": "a/b", "top_k": 5}, "remove `top_k`"),
        ({"type": "text", "encoder": ""}, "OWNER/MODEL"),
        ({"type": "text", "encoder": "s3://bucket/model"}, "a folder on this machine"),
        ({"type": "image", "encoder": "a/b", "shape": [8, 8]}, "takes RGB"),
        ({"type": "category", "encoder": "a/b"}, "unknown key"),
    ],
)
def test_options_that_cannot_go_with_an_encoder(tmp_path, options, message):
    with pytest.raises(SpecError, match=message):
        spec_with(tmp_path, **options)


@pytest.mark.parametrize(
    "name", ["./a/b", "a/b.", "a/b.git", "a/b--c", "a/b..c", "a/" + "b" * 97, "~no-such-user/b"]
)
def test_a_name_that_is_no_folder_and_cannot_be_a_models_is_refused(tmp_path, name):
    with pytest.raises(SpecError, match="no such folder, and a name on Hugging Face has the form"):
        find_encoders(spec_with(tmp_path, type="text", encoder=name))


def test_an_encoded_image_is_no_input_for_a_cnn(tmp_path):
    features = {"x": {"type": "image", "shape": [8, 8, 3], "encoder": "a/b"}}
    document = {"name": "t", "sources": {"path": "t.csv"}, "features": features}
    assert make_spec(document, tmp_path).model_type != "cnn"
    with pytest.raises(SpecError, match="`image` without an `encoder`"):
        make_spec(document | {"model": {"type": "cnn"}}, tmp_path)


def test_a_model_without_an_encoder_does_not_record_the_key(tmp_path):
    features = {"x": "text", "y": {"type": "image", "shape": [2, 2]}}
    assert (
        "encoder" not in Served(features=features, label={"column": "z", "task": "binary"}).model_dump_json()
    )


def test_a_missing_extra_is_named_and_other_specs_do_without_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert find_encoders(spec_with(tmp_path, type="text")) == {}
    with pytest.raises(SpecError, match=r"needs the `encoders` extra.* pip install .*\.\[encoders\]"):
        find_encoders(spec_with(tmp_path, type="text", encoder=MINILM))


def test_a_model_that_changes_after_its_key_is_known_is_not_kept(tmp_path):
    found = find_encoders(spec_with(tmp_path, type="text", encoder=str(write_tiny_bert(tmp_path / "a"))))["x"]
    digest = found.digest
    write_tiny_bert(tmp_path / "a", seed=1)
    with pytest.raises(TransientError, match="changed while it was being read"):
        found.keep_in(tmp_path / "analyzed", digest)


@contextmanager
def serving(handler):
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def refusing_hub():
    """A stand-in for Hugging Face that answers with its `status`, and quotes the token in its complaint."""

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            server.tokens.append(self.headers["Authorization"])
            self.send_response(server.status)
            self.send_header("X-Error-Message", f"No access for {self.headers['Authorization']}")
            if server.status == 404:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_HEAD = do_GET

    with serving(Refusing) as server:
        server.tokens, server.status = [], 404
        yield server


@pytest.fixture
def faltering_hub(tmp_path):
    """A stand-in that serves a tiny model at signed addresses, and breaks off its weights once."""
    files = {each.name: each.read_bytes() for each in write_tiny_bert(tmp_path / "tiny").iterdir()}
    commit, cuts = "c" * 40, ["model.safetensors"]
    tree = [{"type": "file", "path": name, "size": len(each), "oid": name} for name, each in files.items()]

    class Faltering(BaseHTTPRequestHandler):
        def answer(self, status, length, headers=()):
            self.send_response(status)
            for header in [("Content-Length", length), *headers]:
                self.send_header(*header)
            self.end_headers()

        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            signed = f"http://127.0.0.1:{server.server_port}/{name}?Signature={SIGNATURE}"
            tag = hashlib.sha256(files[name]).hexdigest()
            facts = {"X-Repo-Commit": commit, "X-Linked-Etag": tag, "X-Linked-Size": len(files[name])}
            self.answer(302, 0, [("Location", signed), *facts.items()])

        def do_GET(self):
            name = self.path.partition("?")[0].rpartition("/")[2]
            listed = tree if "/tree/" in self.path else {"id": "owner/model", "sha": commit}
            body = files.get(name) or json.dumps(listed).encode()
            self.answer(200, len(body))
            self.wfile.write(b"" if name in cuts and cuts.pop() else body)

    with serving(Faltering) as server:
        yield server


def find_with(hub, name, **variables):
    address = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_TOKEN": TOKEN}
    environment = os.environ | address | variables
    return subprocess.run([sys.executable, "-c", FIND, name], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(("status", "message"), [(404, "SpecError: .*set HF_TOKEN"), (403, r"\(HTTP 403\)")])
def test_a_failed_download_is_explained_without_the_token(refusing_hub, tmp_path, status, message):
    refusing_hub.status = status
    done = find_with(refusing_hub, "owner/model", HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
    assert f"Bearer {TOKEN}" in refusing_hub.tokens
    assert re.search(message, done.stderr) and TOKEN not in done.stderr + done.stdout
    assert not any(TOKEN.encode() in each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())


def test_a_download_that_is_resumed_does_not_show_its_signed_address(faltering_hub, tmp_path):
    cache = str(tmp_path / "cache")
    done = find_with(faltering_hub, "owner/model", HF_HOME=cache, HF_HUB_CACHE=cache)
    assert (
        done.stdout.split()[0] == find_encoders(spec_with(tmp_path, type="text", encoder="tiny"))["x"].digest
    )
    assert "resume" in done.stderr and SIGNATURE not in done.stderr and TOKEN not in done.stderr


def test_offline_mode_and_a_cache_that_cannot_be_written_are_named(faltering_hub, tmp_path):
    cache = str(tmp_path / "cache")
    done = find_with(faltering_hub, "owner/model", HF_HOME=cache, HF_HUB_CACHE=cache, HF_HUB_OFFLINE="1")
    assert "(HF_HUB_OFFLINE is set)" in done.stderr
    blocked = str(tmp_path / "tiny/config.json")
    done = find_with(faltering_hub, "owner/model", HF_HOME=cache, HF_HUB_CACHE=blocked)
    assert re.search(r"ShardmillError: .*config.json.*Not a directory.*HF_HUB_CACHE", done.stderr)


def test_a_fetched_model_needs_neither_the_network_nor_tensorflow_for_its_key(
    refusing_hub, tmp_path, published
):
    digest = find_encoders(spec_with(tmp_path, type="text", encoder=published(MINILM)))["x"].digest
    assert find_with(refusing_hub, MINILM).stdout.split() == [digest, "False"]
    assert refusing_hub.tokens == []
