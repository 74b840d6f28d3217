"""The tasks that the flow hands to the Beam jobs, and the ingested partitions that it gets back.

They live here so that the flow can make them without importing Beam.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardmill.reading.cells import Habits
from shardmill.reading.fields import Reading, TableUse
from shardmill.sources.base import Partition, Source
from shardmill.storage.files import StorePath, hash_json
from shardmill.store.artifacts import Artifact, Slot
from shardmill.store.records import IngestInfo, RowCounts


@dataclass(frozen=True)
class IngestTask:
    """Asks for one partition to be read, typed and split into `slot`."""

    source: Source
    partition: Partition
    reading: Reading
    slot: Slot


@dataclass(frozen=True)
class IngestedTable:
    """The typed copies of a table's partitions, in order, as one join reads them."""

    use: TableUse
    partitions: list[Artifact]


@dataclass(frozen=True)
class LookupTask:
    """Asks for an ingested partition's rows to be written into `slot` with what they find in the tables."""

    ingested: Artifact
    reading: Reading
    slot: Slot


@dataclass(frozen=True)
class CutTask:
    """Asks for an ingested partition to be split again by time, into `slot`.

    A row later than `bounds[n]` goes to `SPLITS[n]` or a later split. A row later than none is dropped.
    """

    ingested: Artifact
    reading: Reading
    bounds: tuple[float, float, float]
    slot: Slot


@dataclass(frozen=True)
class EncodeTask:
    """Asks for one feature of an ingested partition to be turned into vectors by its encoder, into `slot`."""

    ingested: Artifact
    feature: str
    slot: Slot


@dataclass(frozen=True)
class MaterializeTask:
    """Asks for an ingested partition to be transformed and written as shards into `slot`."""

    ingested: Artifact
    slot: Slot
    vectors: Mapping[str, StorePath] = field(default_factory=dict)  # the folder of each encoded feature


@dataclass(frozen=True)
class PredictTask:
    """Asks for a source's rows to be scored by `model`. Rows that cannot be read go to `rejects`."""

    source: Source
    partitions: list[Partition]
    reading: Reading
    model: Path
    output: Path
    rejects: Path
    tables: Sequence[IngestedTable] = ()
    habits: Habits | None = None  # in place of the source's own


@dataclass(frozen=True)
class Ingested:
    """One ingested partition, as a build uses it.

    `whole` has all the partition's rows, looked up, and its rejects. `used` has those that this build takes.
    They are the same artifact unless a window or a split by time has cut the partition.
    """

    task: IngestTask
    whole: Artifact
    used: Artifact

    @property
    def name(self) -> str:
        """The partition's name, as messages give it."""
        return self.task.partition.name

    @property
    def identity(self) -> str:
        """A hash that is the same for the same data, whatever its name is and however it is read."""
        return hash_json([self.task.partition.fingerprint, self.task.partition.values])


def count_rows(partitions: Sequence[Ingested]) -> RowCounts:
    """Add up where the partitions' rows went. Rows that have left a window are not counted, even as read."""
    used = RowCounts.total(each.used.info_as(IngestInfo).rows for each in partitions)
    whole = RowCounts.total(each.whole.info_as(IngestInfo).rows for each in partitions)
    unusable = {"rejected": whole.rejected, "unlabelled": whole.unlabelled}
    return used.model_copy(update={"read": used.usable + sum(unusable.values()), **unusable})


def count_filtered(partitions: Sequence[Ingested]) -> int:
    """Count the rows that `where` has left out of the partitions."""
    return sum(each.whole.info_as(IngestInfo).filtered for each in partitions)


def chunks_of(ingested: Sequence[Artifact], split: str) -> list[StorePath]:
    """List the Arrow files that hold one split's rows in these ingested partitions, in order."""
    chunks = [(each.folder, chunk) for each in ingested for chunk in each.info_as(IngestInfo).chunks]
    return [folder / chunk.file for folder, chunk in chunks if chunk.split == split]
