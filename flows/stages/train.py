"""The train stage, as a run and `shardmill train` both run it, and the data that either starts from."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from shardmill import progress
from shardmill.errors import DataError, ShardmillError
from shardmill.reading.fields import Field
from shardmill.reading.jobs import chunks_of
from shardmill.serving.publishing import Version
from shardmill.serving.served import Served
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import StorePath, hash_json, read_json, write_json
from shardmill.store.artifacts import Artifact, Slot, Store, open_artifact
from shardmill.store.records import TrainInfo
from shardmill.wording import plural

from ..plan import keys
from ..plan.baseline import StartingPoint, starting_point
from ..plan.cache import apart_from_builds
from ..plan.context import Context
from .remote_training import train_elsewhere
from .stage import Stage, StageResult, Step, Steps, Table

_FILE = "training_data.json"
_VERSION = 1
_SAMPLED_CHUNKS = 64


@dataclass(frozen=True)
class TrainingData:
    """A fitted transform and its dataset, with what a warm start needs to know of the rows behind them.

    It is kept in the store for machines that have neither the sources nor Beam.
    """

    analyzed: Artifact
    dataset: Artifact
    # The flow's library versions. They stand in the key wherever training runs, so that the flow finds it.
    code: keys.Inputs
    # For a warm start: the ingested fields, and some files of train rows from across the data.
    fields: list[Field]
    chunks: list[StorePath]

    @classmethod
    def of(cls, context: Context) -> Self:
        """Take it from a run that has its dataset."""
        made, chunks = context.artifacts, chunks_of(context.ingested, "train")
        fields = context.partitions[0].task.reading.fields
        sampled = chunks[:: 1 + len(chunks) // _SAMPLED_CHUNKS]
        return cls(made["analyze"], made["materialize"], keys.train_code(), list(fields), sampled)

    def save(self, spec: Spec, store: Store) -> None:
        """Record it as the spec's latest."""
        record = {
            "version": _VERSION,
            "settings": _settings(spec),
            "analyze": self.analyzed.folder.name,
            "materialize": self.dataset.folder.name,
            "code": self.code,
            "fields": [each.as_json() for each in self.fields],
            "chunks": [path.parts[-3:] for path in self.chunks],
        }
        write_json(store.home / _FILE, record)

    @classmethod
    def load(cls, spec: Spec, store: Store, check_settings: bool = True) -> Self:
        """Read the spec's latest, and refuse one that is damaged or was made with other settings."""
        advice = "Run `shardmill run SPEC --until materialize` where the sources are."
        if not (record := read_json(store.home / _FILE)):
            raise ShardmillError(f"{store.root} has no dataset of {spec.name}. {advice}")
        if check_settings and record["settings"] != _settings(spec):
            fault = "The dataset was made with other features, label, split or layout."
            raise ShardmillError(f"{fault} {advice}")
        analyzed = open_artifact(store.root / "analyze" / record["analyze"])
        dataset = open_artifact(store.root / "materialize" / record["materialize"])
        if not analyzed or not dataset or analyzed.damage() or dataset.damage():
            raise ShardmillError(f"The dataset of {spec.name} is damaged or gone. {advice}")
        fields = list(map(Field.from_json, record["fields"]))
        chunks = [store.root.joinpath(*parts) for parts in record["chunks"]]
        return cls(analyzed, dataset, record["code"], fields, chunks)


def _settings(spec: Spec) -> str:
    """Hash the parts of the spec that a dataset must have been made with to be trained on."""
    features = [[name, keys.section(each)] for name, each in spec.features.items()]
    sections = keys.section(spec.label, "threshold"), keys.section(spec.split), keys.section(spec.dataset)
    tables = {name: keys.section(each, "sources") for name, each in spec.tables.items()}
    # Those that are not set add nothing, so that the hash of other specs is the one that stores already hold.
    computed = filter(None, (spec.derive, spec.where, spec.time, tables))
    return hash_json([features, *sections, keys.section(spec.transform, "refit"), *computed])


class Train(Stage):
    """Has the trainer fit the model, on this machine or through `train.launch`."""

    name = "train"
    kinds = ("train",)
    done_word, done_headline = "Trained", "A model is trained"
    progress_bar = "Training"

    def __init__(self, context: Context, data: TrainingData | None = None) -> None:
        """Make the stage. Given `data` in place of the earlier stages, it always trains on this machine."""
        super().__init__(context)
        self._given = data

    @cached_property
    def _data(self) -> TrainingData:
        return self._given or TrainingData.of(self.context)

    def choose_start(self) -> StartingPoint:
        """Return the slot to fill, and the published version to continue."""
        inputs = keys.train(self.spec, self._data.dataset, self._data.code)
        start = starting_point(self.context, self._data.analyzed, inputs, self.is_forced)
        return replace(start, slot=apart_from_builds(self.spec, start.slot))

    def steps(self) -> Steps:
        if (rows := self.context.summary.rows) and not rows.eval:
            raise DataError(
                f"None of the {rows.read:,} rows is in the eval split, which training needs. "
                "Raise `split.eval`, or stop with `--until materialize`."
            )
        start = self.choose_start()
        if self.context.is_build:
            start.pin(self.store)

        def train(_: list[Slot]) -> None:
            if start.why_cold:
                progress.emit(progress.Note(f"Training starts from scratch: {start.why_cold}."))
            if self.spec.train.launch and not self._given:
                train_elsewhere(self.context, start.slot, start.version)
            else:
                self.train_here(start.slot, start.version)

        yield Step([start.slot], train)

    def train_here(self, slot: Slot, start: Version | None) -> None:
        """Train in this machine's worker process, from the weights of `start` if there is one."""
        data, job = self._data, "_trainer.train_stage:train"
        warm: tuple[object, ...] = ()
        if start:
            warm = start.folder, Served.load(start.folder).columns_among(data.fields), data.chunks
        self.context.execute(job, self.spec, slot, data.analyzed, data.dataset, *warm)

    def finish(self) -> StageResult:
        trained, summary = self.context.artifacts["train"], self.context.summary
        info = trained.info_as(TrainInfo)
        summary.training, summary.device = str(trained.folder), info.device
        origin = f", from version {info.started_from}" if info.started_from else ""
        early = f", stopped early (best: {info.best_epoch})" if info.stopped_early else ""
        trees = f", and {plural(info.blend.rounds, 'round')} of trees" if info.blend else ""
        return StageResult(
            self.ran, f"{plural(info.epochs, info.unit)} on {info.device}{origin}{early}{trees}"
        )

    def settings(self) -> keys.Inputs:
        return keys.train_settings(self.spec, keys.train_code())

    def tables(self) -> Iterator[Table]:
        if trained := self.context.artifacts.get("train"):
            info = trained.info_as(TrainInfo)
            yield Table("epochs", info.history, f"Metrics by {info.unit}; the best was {info.best_epoch}")
