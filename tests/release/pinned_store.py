"""Run a pinned build, and read what it stored from the disk as two records: its keys and its content.

The content names each key by a placeholder such as `<ingest-2>`, numbered in the order in which the runs used
them, so it stays the same when keys change. Whatever goes into a key belongs to the keys.
"""

import gzip
import json
import re
import sys
from contextlib import contextmanager
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow as pa
import tensorflow as tf
import xxhash

from shardmill._flows.plan.keys import code
from tests.release.pinned_builds import requests
from tests.support.runs.building import build
from tests.support.runs.nights import answers

HOME = "specs/test"
HASH = re.compile(r"[0-9a-f]{32}(?:\.[0-9a-f]{32})?")
RUN = re.compile(r"\d{4}-\d\d-\d\dT\d{6}\.\d{6}")
TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ")
PORT = re.compile(rb"(?<=127\.0\.0\.1:)\d+")
# Keras numbers a layer by how many of its class the process has made, which depends on the tests before.
LAYER_NUMBER = re.compile(r"(?<=layer ')([a-z0-9]+)_\d+")
# The memo of fingerprints holds only files that were two seconds old, and locks are empty.
IGNORED = re.compile(r"^locks/|/fingerprints\.json$")
UNREPEATABLE = re.compile(r"\.pb$|\.keras$|/variables/|/tensorboard/")
HOST_FACTS = ("rows_per_second", "input_wait_share", "python")
KEY_MATERIAL = {
    "artifact.json": ("inputs", "digest"),
    "accepted.json": ("settings",),
    "partitions.json": ("readings",),
    "training_data.json": ("settings", "code"),
}


@contextmanager
def same_on_every_machine():
    """Shardmill sees every library at version 0 and no JAX, and logarithms lose their last bits."""
    version, distributions, log1p = metadata.version, metadata.distributions, np.log1p

    def for_shardmill(stub, real):
        def choose(*arguments, **options):
            is_ours = sys._getframe(1).f_globals["__name__"].startswith("shardmill")
            return (stub if is_ours else real)(*arguments, **options)

        return choose

    def installed(name):
        return [] if name == "jax" else [SimpleNamespace(name=name, version="0")]

    # NumPy's last bit depends on the CPU's instructions, and it would reach every partial and the keys.
    def rounded_log1p(values):
        exact = log1p(values)
        return exact.astype(np.float32).astype(exact.dtype)

    with (
        mock.patch.object(metadata, "version", for_shardmill(lambda name: "0", version)),
        mock.patch.object(metadata, "distributions", for_shardmill(installed, distributions)),
        mock.patch.object(np, "log1p", for_shardmill(rounded_log1p, log1p)),
    ):
        code.cache_clear()
        try:
            yield
        finally:
            code.cache_clear()


def observe(folder, nights):
    """The result has `keys` and `content`, each with an entry for every file that a night wrote."""
    reader = StoreReader(folder / ".shardmill")
    for number, spec in enumerate(nights, 1):
        with same_on_every_machine():
            build(folder, spec, until=None)
        reader.read_night(number)
    return {"keys": reader.keys, "content": reader.content}


def checksum(content):
    return xxhash.xxh3_128_hexdigest(content)


def hash_of(value):
    return checksum(json.dumps(value, sort_keys=True).encode())


def without_port(raw):
    return PORT.sub(b"<port>", raw)


def load(path):
    return json.loads(without_port(path.read_bytes()))


def with_names(value, names):
    return json.loads(HASH.sub(lambda found: names.get(found[0], found[0]), json.dumps(value)))


def outline(value):
    """Only the keys and the types are left, for curves that jump at a rounding error."""
    if isinstance(value, dict):
        return {key: outline(each) for key, each in value.items()}
    return [outline(each) for each in value[:1]] if isinstance(value, list) else type(value).__name__


def without_host_facts(value):
    if isinstance(value, dict):
        return {key: (outline if key in HOST_FACTS else without_host_facts)(value[key]) for key in value}
    if isinstance(value, str):
        return LAYER_NUMBER.sub(r"\1", TIME.sub("<time>", RUN.sub("<run>", value)))
    return value


def json_style(raw):
    value = json.loads(raw)
    styles = {f"indent {indent}": json.dumps(value, indent=indent) for indent in (None, 1, 2)}
    styles["compact"] = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return next((name for name, text in styles.items() if text.encode() == raw), "other")


def checked_listing(files, folder):
    """The files are pinned one by one, so a record's list need only be true of them."""
    listed = []
    for name, described in files.items():
        raw = (folder / name).read_bytes()
        is_true = list(described.items()) == [("bytes", len(raw)), ("xxh3_128", checksum(raw))]
        listed.append(name if is_true else f"{name} is wrongly described as {described}")
    return listed


def serve(model):
    _, inputs = tf.saved_model.load(str(model)).signatures["serving_default"].structured_input_signature
    outputs = sorted(answers(model, requests()).items())
    return {
        "inputs": {name: f"{each.dtype.name} {each.shape}" for name, each in sorted(inputs.items())},
        "outputs": {
            name: (each.astype(str) if each.dtype == object else each).tolist() for name, each in outputs
        },
    }


class StoreReader:
    """It reads a store after each night, and notes the files that are new, changed or gone."""

    def __init__(self, root):
        self.root, self.keys, self.content = root, {}, {}
        self._names, self._artifacts, self._files, self._first_copies = {}, {}, {}, {}
        # These hashes follow from trained weights, a saved graph or a port, which differ between runs.
        self._unrepeatable = {}

    def read_night(self, night):
        for kind, keys in load(max((self.root / HOME / "runs").iterdir())).items():
            for key in keys:
                self._name_artifact(kind, key)
        for reading in load(self.root / HOME / "partitions.json")["readings"]:
            self._names[reading] = f"<reading of {self._first_partition(reading)}>"
        if (model := self.root / HOME / "models" / str(night)).exists():
            self._name_model(model)
            self.content[f"night {night}: predictions"] = serve(model)
        paths = (path for path in self.root.rglob("*") if path.is_file())
        files = {path.relative_to(self.root).as_posix(): path.read_bytes() for path in paths}
        changed = (name for name in files | self._files if files.get(name) != self._files.get(name))
        labels = {name: self._label(name) for name in changed if not IGNORED.search(name)}
        assert len(set(labels.values())) == len(labels), labels
        for name in sorted(labels, key=labels.get):
            entry = f"night {night}: {labels[name]}"
            self.content[entry] = self._read(entry, name, files[name]) if name in files else "removed"
        self._files = files

    def _first_partition(self, reading):
        partitions = load(self.root / HOME / "partitions.json")["partitions"]
        return next(name for name, each in partitions.items() if each["reading"] == reading)

    def _name_artifact(self, kind, key):
        if key in self._names:
            return
        folder, known = self.root / kind / key, self._artifacts.setdefault(kind, [])
        known.append(record := load(folder / "artifact.json") | {"key": key})
        name, inputs = f"{kind}-{len(known)}", record["inputs"]
        self._names |= {record["digest"]: f"<digest of {name}>"} | {key: f"<{name}>"}
        if kind == "materialize" and self._artifacts["shards"][-1]["digest"] in self._unrepeatable:
            self._unrepeatable[inputs["shards"]] = "<digests of the shards>"
        if kind == "validate" and PORT.search((self.root / HOME / "partitions.json").read_bytes()):
            self._unrepeatable[inputs["names"]] = "<names that hold a port>"
        if follows := kind == "compare" or with_names(inputs, self._unrepeatable) != inputs:
            self._unrepeatable[key] = self._names[key]
        if follows or kind == "train" or (folder / "user_code.json").exists():
            self._unrepeatable[record["digest"]] = self._names[record["digest"]]

    def _name_model(self, folder):
        model = load(folder / "assets.extra/version.json")["model"]
        self._names[model] = self._unrepeatable[model] = f"<model {folder.name}>"
        trained, evaluated = self._artifacts["train"][-1], self._artifacts["evaluate"][-1]
        (weights,) = (name for name in trained["files"] if name.endswith(".npz"))
        files = {name: trained["files"].get(name) for name in (weights, "user_code.json")}
        parts = files[weights], [trained["key"], files, evaluated["inputs"]["code"]]
        self.keys[f"model {folder.name} is named by its weights, key and code"] = model == ".".join(
            map(hash_of, parts)
        )

    def _label(self, name):
        if name.startswith(f"{HOME}/pins/"):
            pin = with_names(load(self.root / name), self._names)
            return f"{HOME}/pins/<pin of {pin.get('key', 'train').strip('<>')}>.json"
        return RUN.sub("<run>", with_names(name, self._names))

    def _read(self, entry, name, raw):
        path = self.root / name
        if UNREPEATABLE.search(name):
            return "present"
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                return [f"{key} {each.dtype} {each.shape}" for key, each in arrays.items()]
        if path.suffix in (".digest", ".jsonl"):
            return with_names(raw.decode(), self._names)
        if path.parent.name == "vocabularies":
            return {"checksum": checksum(raw), "values": str(pa.ipc.open_file(raw).read_all().to_pydict())}
        raw = without_port(raw) if path.suffix == ".json" else raw
        if path.suffix == ".json" and path.name != "histograms.json":
            return self._read_json(entry, path, raw)
        raw = gzip.decompress(raw) if path.suffix == ".gz" else raw
        return f"{len(raw)} bytes, {checksum(raw)}"

    def _read_json(self, entry, path, raw):
        is_copied = path.name in ("fitted.json", "layout.json", "shardmill.json")
        if is_copied and self._first_copies.setdefault(raw, entry) != entry:
            return f"the same as {self._first_copies[raw]}"
        value, material = json.loads(raw), {}
        if path.name == "artifact.json" or path.parent.name == "pins":
            material["key"] = path.parent.name if path.name == "artifact.json" else path.stem
        for field in KEY_MATERIAL.get(path.name, ()):
            material[field], value[field] = value[field], "<among the keys>"
        if material:
            self.keys[entry] = with_names(material, self._unrepeatable)
        if path.name == "artifact.json":
            value["files"] = checked_listing(value["files"], path.parent)
        elif path.name == "version.json":
            value["files"] = checked_listing(value["files"], path.parents[1])
        elif path.name == "published.json":
            value["files"] = checked_listing(value["files"], path.parent / "models" / str(value["version"]))
        elif path.name == "details.json":
            value = outline(value)
        return {"style": json_style(raw), "json": without_host_facts(with_names(value, self._names))}
