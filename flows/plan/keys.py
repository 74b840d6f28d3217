"""What each artifact is made from. An artifact's key is the hash of these inputs.

Every name in them is a literal or a key of the spec, so that renaming a class or an attribute redoes
nothing.
"""

import functools
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from shardmill.encoders.pretrained import find_encoders
from shardmill.features.fitted import FittedFeature
from shardmill.hooks import user_code
from shardmill.hooks.loading import hook_file
from shardmill.reading.fields import Field, Reading
from shardmill.reading.jobs import Ingested, IngestedTable
from shardmill.sources.base import Partition, Source
from shardmill.spec.base import Section
from shardmill.spec.label import LabelSpec
from shardmill.spec.pipeline import Spec
from shardmill.spec.training import LEARNER_OPTIONS
from shardmill.storage.files import hash_file, hash_json
from shardmill.store.artifacts import Artifact
from shardmill.store.records import IngestInfo

Inputs = dict[str, Any]

# Raise a number whenever a change to our code can change what an artifact of that kind holds.
VERSIONS = {
    "ingest": 7,
    "unique": 1,
    "lookup": 1,
    "validate": 3,
    "analyze": 1,
    "vectors": 1,
    "shards": 1,
    "materialize": 1,
    "train": 3,
    "evaluate": 6,
    "compare": 2,
}

# Raise this in place of analyze's number where only what is fitted changes, and not what a `fitted.json`
# means. A kept transform then stays, and so do the shards of one that comes out the same.
_FIT_VERSION = 2

# These keys of a source shape no typed copy, or reach its key through the partition or the split.
_NOT_IN_A_READING = ("path", "format", "arrays", "snapshot", "split", "constants", "window", "window_by")
# These keys of a feature say where its values come from, and so reach a transform's key through the data.
_NOT_FITTED = ("column", "encoder", "table", "aggregate", "over")


@functools.cache
def code(kind: str, *libraries: str) -> Inputs:
    """Return the version of our code for a kind of artifact, and those of the libraries that shape it."""
    return {"shardmill": VERSIONS[kind], **{name: metadata.version(name) for name in libraries}}


def section(section: Section | None, *left_out: str) -> Any:
    """Return a part of the spec as JSON, without keys at their defaults, so that a new key redoes nothing."""
    return section and section.model_dump(
        mode="json", by_alias=True, exclude_defaults=True, exclude=set(left_out)
    )


def digests(artifacts: Sequence[Artifact]) -> str:
    """Return one hash that stands for the content of all the artifacts, in order."""
    return hash_json([artifact.digest for artifact in artifacts])


def _hook(spec: Spec, hook: str | None) -> Any:
    return hook and {"function": hook.rpartition(":")[2], "file": hash_file(hook_file(spec, hook))}


def _without_empty(inputs: Inputs) -> Inputs:
    return {key: value for key, value in inputs.items() if value}


def _name(field: Field | None) -> str | None:
    return field.name if field else None


def reading(source: Source, reading: Reading) -> Inputs:
    """Return the inputs that all of a source's partitions share."""
    decoders = ("pillow", "tensorflow") if any(each.kind == "image" for each in reading.fields) else ()
    split = {
        "split": reading.split,
        "eval_share": reading.eval_share,
        "test_share": reading.test_share,
        "key": reading.key,
        "optional": reading.optional,
        "derived_key": [each.as_json() for each in reading.derived_key],
    }
    table = reading.of_table
    roles = table and {"time": _name(table.time), "known": _name(table.known)}
    return {
        "code": code("ingest", "pyarrow", "pandas", "duckdb", *source.libraries, *decoders),
        "reader": source.stored_name,
        "source": section(source.spec, *_NOT_IN_A_READING, *source.secret_keys),
        "features": {each.name: _without_empty(each.as_json()) for each in reading.own_fields},
        "split": _without_empty(split),
        **_without_empty({"where": reading.where and reading.where.as_json(), "table": roles}),
    }


def cell_options(spec: Spec) -> list[Inputs]:
    """Return the options by which each source's cells are read, or only one entry if all sources agree."""
    options = [each.cell_options() for each in spec.sources]
    return options[:1] if all(each == options[0] for each in options) else options


def ingest(reading_hash: str, partition: Partition) -> Inputs:
    """Return the inputs of a partition's typed copy. Its name is not among them, so it may move freely."""
    return {"reading": reading_hash, "content": partition.fingerprint, "values": partition.values}


def unique(table: IngestedTable) -> Inputs:
    """Return the inputs of the record that no key repeats in a table."""
    key = [each.name for each in table.use.join.table_key]
    return {"code": code("unique"), "table": digests(table.partitions), "key": key}


def lookup_features(reading: Reading) -> Inputs:
    """Return a hash of each field that is looked up, by its name."""
    return {each.name: hash_json(each.as_json()) for each in reading.fields if each.lookup}


def lookup(ingested: Artifact, features: Inputs, reached: Sequence[IngestedTable]) -> Inputs:
    """Return the inputs of a partition's rows with their lookups, from the tables' parts that they reach."""
    tables: Inputs = {}
    for each in reached:  # the gate may join one table in two ways
        tables.setdefault(each.use.join.table, []).append(digests(each.partitions))
    return {"code": code("lookup", "duckdb"), "data": ingested.digest, "features": features, "tables": tables}


def cut(ingested: Artifact, bounds: Sequence[float]) -> Inputs:
    """Return the inputs of a partition's rows as a window or a time split leaves them."""
    return {"data": ingested.digest, "bounds": list(bounds)}


def validate_settings(spec: Spec) -> Inputs:
    """Return what a verdict depends on, apart from the data and the baseline."""
    return {"code": code("validate"), "checks": section(spec.checks)}


def validate(spec: Spec, partitions: Sequence[Ingested]) -> Inputs:
    """Return the inputs of a verdict on the data, apart from the baseline that it is compared with."""
    return {
        **validate_settings(spec),
        "data": digests([each.used for each in partitions]),
        # The rejects file names these, and other partitions may move freely.
        "partitions with rejects": [
            each.name for each in partitions if each.whole.info_as(IngestInfo).rejects
        ],
    }


def analyze_settings(spec: Spec, raw_schema: str | None) -> Inputs:
    """Return what a transform depends on, apart from the rows that it is fitted on."""
    hook = _hook(spec, spec.transform.preprocessing_fn)
    encoders = {name: each.digest for name, each in find_encoders(spec).items()}
    return {
        "code": code("analyze", "numpy", "tensorflow", "tensorflow-transform"),
        "features": {name: section(feature, *_NOT_FITTED) for name, feature in spec.features.items()},
        "order": list(spec.features),
        "label": section(spec.label, "threshold"),
        "transform": {"preprocessing_fn": hook, "schema": raw_schema and hash_json(raw_schema)},
        # An encoder counts by its files and not by its name, so it may move freely.
        **_without_empty({"encoders": encoders}),
    }


def analyze(spec: Spec, ingested: Sequence[Artifact], raw_schema: str | None) -> Inputs:
    """Return the inputs of a transform that is fitted on these partitions."""
    # Whether outliers flatten a column depends on the type in which it is stored.
    stored = not spec.transform.preprocessing_fn and section(spec.dataset).get("float_dtype")
    fit = _without_empty({"version": _FIT_VERSION, "float_dtype": stored})
    return {**analyze_settings(spec, raw_schema), "fit": fit, "data": digests(ingested)}


def vectors(ingested: Artifact, feature: str, fit: FittedFeature) -> Inputs:
    """Return the inputs of one partition's vectors for a feature. They outlast a refit of the transform."""
    assert fit.encoder is not None
    return {
        "code": code("vectors", "tensorflow"),
        "data": ingested.digest,
        "feature": feature,
        "shape": list(fit.shape),
        "encoder": fit.encoder.digest,
    }


def shards_settings(spec: Spec) -> Inputs:
    """Return what a partition's shards depend on, apart from its rows and the transform."""
    decoder = ["tfx-bsl"] if spec.transform.preprocessing_fn else []
    return {"code": code("shards", "numpy", *decoder), "dataset": section(spec.dataset)}


def shards(spec: Spec, ingested: Artifact, analyzed: Artifact, vectors: Sequence[Artifact] = ()) -> Inputs:
    """Return the inputs of one partition's shards. `vectors` are those of its features that have encoders."""
    inputs = {**shards_settings(spec), "data": ingested.digest, "transform": analyzed.digest}
    return inputs | {"vectors": digests(vectors)} if vectors else inputs


def materialize(shard_artifacts: Sequence[Artifact]) -> Inputs:
    """Return the inputs of the dataset that gathers all partitions' shards."""
    return {"code": code("materialize"), "shards": digests(shard_artifacts)}


def train_code() -> Inputs:
    """Return the versions of all that training may use here. `train_settings` picks those that it does."""
    libraries = [*(name for each in LEARNER_OPTIONS.values() for name in each.libraries), "jax"]
    return code("train") | {
        name: each.version for name in libraries for each in metadata.distributions(name=name)
    }


def train_settings(spec: Spec, versions: Inputs) -> Inputs:
    """Return what training depends on, apart from the dataset. `versions` come from `train_code`."""
    used = "shardmill", *spec.model_libraries
    return {
        "code": {name: each for name, each in versions.items() if name in used},
        "model": {**section(spec.model), "type": spec.model_type, "build": _hook(spec, spec.model.build)},
        "train": section(spec.train, "checkpoint_every", "launch", "device"),
    }


def train(spec: Spec, dataset: Artifact, versions: Inputs) -> Inputs:
    """Return the inputs of a trained model, apart from the model that a warm start continues."""
    return {**train_settings(spec, versions), "shards": dataset.digest}


def _evaluate_code() -> Inputs:
    return code("evaluate", "keras", "tensorflow")


def _threshold(label: LabelSpec | None) -> Inputs:
    threshold = label and section(label).get("threshold")
    return {"label": {"threshold": threshold}} if threshold else {}


def evaluate_settings(spec: Spec) -> Inputs:
    """Return what an export and its metrics depend on, apart from the trained model."""
    return {"code": _evaluate_code(), "report": section(spec.report), **_threshold(spec.label)}


def evaluate(spec: Spec, trained: Artifact) -> Inputs:
    """Return the inputs of a model's export and metrics."""
    return {**evaluate_settings(spec), "weights": trained.digest}


def model(trained: Artifact, label: LabelSpec | None) -> str:
    """Return the id that all exports of one trained model share, as long as they have one threshold.

    The part before its dot is of the weights. A hash of the SavedModel would not do, because its bytes
    differ each time that it is written.
    """
    names = (name for each in LEARNER_OPTIONS.values() for name in each.weight_files)
    weights = {name: trained.files[name] for name in names if name in trained.files}
    files = weights | {user_code.RECORD: trained.files.get(user_code.RECORD)}
    of_weights = "+".join(map(hash_json, weights.values()))
    return f"{of_weights}.{hash_json([trained.folder.name, files, _evaluate_code() | _threshold(label)])}"


def compare(candidate: str, live: str) -> Inputs:
    """Return the inputs of two models' comparison. The candidate's id covers the eval rows too."""
    return {"code": code("compare", "tensorflow"), "candidate": candidate, "live": live}
