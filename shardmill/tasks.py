"""What the flow hands to the Beam jobs, without importing Beam."""

from dataclasses import dataclass
from pathlib import Path

from shardmill.reading.fields import Reading
from shardmill.sources.base import Partition, Source
from shardmill.store import Artifact, Slot


@dataclass(frozen=True)
class IngestTask:
    source: Source
    partition: Partition
    reading: Reading
    slot: Slot


@dataclass(frozen=True)
class CutTask:
    """A row later than `bounds[n]` is in `SPLITS[n]` or a later split. One later than none is dropped."""

    ingested: Artifact
    reading: Reading
    bounds: tuple[float, float, float]
    slot: Slot


@dataclass(frozen=True)
class MaterializeTask:
    ingested: Artifact
    slot: Slot


@dataclass(frozen=True)
class PredictTask:
    source: Source
    partitions: list[Partition]
    reading: Reading
    model: Path
    output: Path
    rejects: Path
