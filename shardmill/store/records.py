"""Typed records of what each stage stores in the `info` of its `artifact.json`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Record(BaseModel):
    """Data that passes between modules or is stored as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def as_json(self) -> dict[str, Any]:
        """Return the fields that were given, so that an optional one stays out of the stored JSON."""
        return self.model_dump(mode="json", exclude_unset=True)


Metrics = dict[str, float]


class RowCounts(Record):
    """Where the rows went. `read` is the sum of the others."""

    read: int
    train: int
    eval: int
    test: int
    rejected: int
    unlabelled: int

    @classmethod
    def total(cls, parts: Iterable["RowCounts"]) -> "RowCounts":
        """Add up the counts of several parts. Without any, all are zero."""
        return cls(**dict.fromkeys(cls.model_fields, 0) | sum_counts(map(vars, parts)))

    @property
    def usable(self) -> int:
        """How many rows are in a split."""
        return self.train + self.eval + self.test


class Chunk(Record):
    """One Arrow file of typed rows, which all belong to one split."""

    split: str
    file: str
    rows: int
    string_bytes: int  # of the `keep` columns, whose size in a shard their type does not tell
    times: tuple[float, float] | None = None  # the earliest and the latest, where rows are placed in time
    partials: str | None = None  # the file of its statistics, which only train rows have
    # For lookups. Of rows that look something up, their first and last `time`. Of a table's rows, the first
    # moment after which any is visible, and their last `time`.
    moments: tuple[float, float] | None = None


class Matches(Record):
    """How many rows were looked up in a table, and how many of them saw any row there."""

    rows: int
    matched: int
    near_miss: tuple[str, str] | None = None  # a row's key and a table's that differ only in their spelling

    @classmethod
    def total(cls, parts: Sequence["Matches"]) -> "Matches":
        """Add up the counts of several parts, and keep the first near miss."""
        near_miss = next((each.near_miss for each in parts if each.near_miss), None)
        rows, matched = sum(each.rows for each in parts), sum(each.matched for each in parts)
        return cls(rows=rows, matched=matched, near_miss=near_miss)

    @property
    def share(self) -> float:
        """The share of the rows that matched, which is 0 without any rows."""
        return self.matched / max(self.rows, 1)


class Settled(Record):
    """What rows have shown of how their source spells things, where its options may leave that open."""

    decimals: list[str] = Field(default_factory=list)  # the marks that were given, found or likely
    date_formats: dict[str, list[str]] = Field(default_factory=dict)  # by field
    class_ids: list[str] = Field(default_factory=list)  # the columns in which -1 means no class

    @classmethod
    def total(cls, parts: Sequence["Settled"]) -> "Settled":
        """Join what several parts have settled."""
        return cls(
            decimals=sorted({mark for each in parts for mark in each.decimals}),
            date_formats=merge_kept(each.date_formats for each in parts),
            class_ids=sorted({column for each in parts for column in each.class_ids}),
        )

    def __bool__(self) -> bool:
        return bool(self.decimals or self.date_formats or self.class_ids)


class IngestInfo(Record):
    """What one partition holds, once it is ingested, looked up or cut by time."""

    rows: RowCounts
    chunks: list[Chunk]
    rejects: list[str]  # the files that list its rejected rows
    labels: dict[str, dict[str, int]]  # the rows of each class, by split
    kept: dict[str, list[str]]  # the dtypes of each `keep` column, and the forms of each image
    profile: str | None
    filtered: int = 0  # the rows that `where` left out, which `rows` does not count
    matches: dict[str, Matches] = Field(default_factory=dict)  # by table
    settled: Settled = Field(default_factory=Settled)


class ReportedFinding(Record):
    """Something that a check found, as the summary and the report show it."""

    check: str
    level: str
    partition: str
    column: str | None
    text: str


class ValidationInfo(Record):
    """The verdict on a build's data. `refusal` says why the data may not go on, if it may not."""

    refusal: str | None
    findings: list[ReportedFinding]


class TransformInfo(Record):
    """The size of a fitted transform."""

    columns: int


class WrittenShard(Record):
    """One shard file of a partition."""

    split: str
    file: str
    rows: int
    class_rows: list[int]


class ShardsInfo(Record):
    """The shards of one partition."""

    shards: list[WrittenShard]


class DatasetInfo(Record):
    """The size of a dataset. `borrows` are the keys of the shard artifacts that its manifest points into."""

    shards: int
    bytes: int
    borrows: list[str] = Field(default_factory=list)


class BlendInfo(Record):
    """What the parts of an `auto` model came to. The losses are on the eval rows."""

    net_share: float
    rounds: int  # of trees
    net_loss: float
    trees_loss: float
    loss: float


class TrainInfo(Record):
    """How training went. For a blend, all but `blend` is about its net."""

    learner: str = "neural"
    unit: str = "epoch"  # what the fields that count epochs really count; trees have rounds
    device: str
    started_from: int | None = None  # the published version that a warm start continued
    least_widths: dict[str, int] = Field(default_factory=dict)  # of the embeddings that it took over
    epochs: int
    steps: int
    batch_size: int
    learning_rate: float
    best_epoch: int
    stopped_early: bool
    rows_per_second: float
    input_wait_share: float
    history: list[dict[str, int | float]]  # each epoch's number, last step, train loss and eval metrics
    blend: BlendInfo | None = None

    @property
    def eval_loss(self) -> float:
        """The eval loss of the model that was kept."""
        kept = next(each for each in self.history if each["epoch"] == self.best_epoch)
        return self.blend.loss if self.blend else kept["loss"]


class EvaluationInfo(Record):
    """A model's metrics, and whether it beats a constant prediction by more than chance."""

    metrics: Metrics
    beats_constant: bool
    against_constant: str
    test_metrics: Metrics | None = None
    threshold: float | None = None
    class_metrics: dict[str, Metrics] | None = None
    importance: dict[str, float] | None = None


class Comparison(Record):
    """The new model's metrics and the live model's, on the same eval rows."""

    rows: int
    metrics: Metrics
    published_metrics: Metrics
    loss_by_chance: float  # the largest difference in loss that chance explains


class Obstacle(Record):
    """Why the live model cannot be scored on the eval rows, as a clause that follows "because"."""

    obstacle: str


def sum_counts(parts: Iterable[dict[str, int]]) -> dict[str, int]:
    """Add up the counts under each name. A count of zero is kept."""
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)


def merge_kept(parts: Iterable[dict[str, list[str]]]) -> dict[str, list[str]]:
    """Join mappings such as `IngestInfo.kept`: for each column, all that any part has seen, sorted."""
    dtypes: dict[str, list[str]] = {}
    for part in parts:
        for name, seen in part.items():
            dtypes[name] = sorted({*seen, *dtypes.get(name, ())})
    return dtypes
