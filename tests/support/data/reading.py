"""Read a source into plain Python values, the way ingest does."""

import importlib
import math
import pkgutil
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from shardmill import sources
from shardmill.features.registry import spec_fields
from shardmill.reading.fields import plan_reading
from shardmill.reading.typed_rows import PartitionReader
from shardmill.sources.csv import source as csv
from shardmill.sources.registry import open_source
from shardmill.spec.load import make_spec
from shardmill.spec.sources import SPLITS, SourceSpec
from shardmill.storage.fingerprints import Fingerprints


@dataclass
class Result:
    columns: dict = field(default_factory=dict)  # of the usable rows; missing numbers are None
    splits: list = field(default_factory=list)
    rejects: list = field(default_factory=list)
    read: int = 0


def shrink_pieces(monkeypatch, size):
    """Make every source cut pieces of about `size` bytes, so that a small file has many."""
    names = [found.name for found in pkgutil.walk_packages(sources.__path__, "shardmill.sources.")]
    for module in list(map(importlib.import_module, names)):  # all first, or one would import a patched value
        if hasattr(module, "PIECE_BYTES"):
            monkeypatch.setattr(module, "PIECE_BYTES", size)
    monkeypatch.setattr(csv, "BLOCK_BYTES", max(size // 3, 8))


def located(source):
    """The keys and the spec's folder for a path, or for a dict of source keys whose paths are absolute."""
    return (source, Path.cwd()) if isinstance(source, dict) else ({"path": source.name}, source.parent)


def opened(path):
    """The source that reads all columns of a path, or of a dict of source keys."""
    keys, folder = located(path)
    return open_source(SourceSpec(**keys), folder)


def readers(path, features, *, label=None, shares=None, **options):
    """Each partition's reader and pieces. Nothing has been read yet."""
    keys, folder = located(path)
    document = {"name": "t", "sources": [{**keys, **options}], "features": features}
    document |= {key: value for key, value in {"label": label, "split": shares}.items() if value}
    spec = make_spec(document, folder)
    reading = plan_reading(spec, spec_fields(spec), spec.sources[0].split)
    source = open_source(spec.sources[0], spec.folder, reading.columns)
    return [
        (PartitionReader(source, partition, reading), source.pieces(partition))
        for partition in source.partitions(Fingerprints())
    ]


def read(path, features, **options):
    """Read all rows, and check that each is accounted for. `options` go to `readers`."""
    result = Result()
    for reader, pieces in readers(path, features, **options):
        for piece in pieces:
            for typed in reader.read(piece):
                for name, values in typed.rows.filter(pa.array(typed.usable)).to_pydict().items():
                    result.columns.setdefault(name, []).extend(map(as_python, values))
                result.splits += [SPLITS[split] for split in typed.splits[typed.usable]]
                result.rejects += typed.rejects
                result.read += typed.read
    assert result.read == len(result.splits) + len(result.rejects)
    return result


def as_python(value):
    if isinstance(value, list):
        return list(map(as_python, value))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return None if isinstance(value, float) and math.isnan(value) else value


def saved(folder, content, name="t.csv"):
    """Write text or bytes to a file, and return its path."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
