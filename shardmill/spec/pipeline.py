"""`Spec`, which is a whole spec file, and those of its keys that are too small for a module of their own."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Union, get_args

from pydantic import ByteSize, Field, PositiveInt, PrivateAttr, field_validator, model_validator

from shardmill.errors import SpecError, suggest
from shardmill.limits import MIB
from shardmill.spec.base import Bytes, Hook, Memory, OneOrMany, Seconds, Section, Text, Texts
from shardmill.spec.checks import ChecksSpec
from shardmill.spec.features import OPTIONS, Encodable, FeatureSpec, Image, TypeAlone
from shardmill.spec.label import LabelSpec
from shardmill.spec.runner import RunnerSpec
from shardmill.spec.schedule import ScheduleSpec
from shardmill.spec.sources import SourceSpec, SplitSpec
from shardmill.spec.tables import TableSpec
from shardmill.spec.training import LEARNER_OPTIONS, ModelSpec, TrainSpec, learner_of
from shardmill.spec.tuning import Space, TrackingSpec
from shardmill.storage.files import StorePath, as_path
from shardmill.storage.objects.names import check_url

StageName = Literal["ingest", "validate", "analyze", "materialize", "train", "evaluate", "publish"]
STAGES: tuple[StageName, ...] = get_args(StageName)


# The options of any one feature type, chosen by `type`. A type checker cannot follow a computed union.
if TYPE_CHECKING:
    Feature = FeatureSpec
else:
    Feature = Annotated[Union[*OPTIONS.values()], Field(discriminator="type"), TypeAlone]


class TransformSpec(Section):
    """The `transform` key: when to fit again, and a user's own `preprocessing_fn` with its schema."""

    refit: Literal["always", "on_drift", "never"] = "always"
    preprocessing_fn: Hook | None = None
    schema_file: str | None = Field(default=None, alias="schema")


class DatasetSpec(Section):
    """The `dataset` key: how the shards are laid out, and how large they are."""

    layout: Literal["blocks", "rows"] = "blocks"
    shard_size: Bytes = ByteSize(128 * MIB)
    shards_per_partition: PositiveInt | None = None
    float_dtype: Literal["float32", "float16"] = "float32"

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.layout == "rows" and self.float_dtype == "float16":
            raise ValueError("a tf.Example row holds only float32; use `layout: blocks` for float16")
        if self.shards_per_partition and "shard_size" in self.model_fields_set:
            raise ValueError("give `shard_size` or `shards_per_partition`, not both (set the other to null)")
        return self


class GateRule(Section):
    """One entry of `gate`: bounds on a metric. `max_worse` is measured from the published model's."""

    metric: str
    min: float | None = None
    max: float | None = None
    max_worse: float | None = Field(default=None, ge=0)

    @model_validator(mode="after")
    def _has_bound(self) -> Self:
        if self.min is None and self.max is None and self.max_worse is None:
            raise ValueError("give `min`, `max` or `max_worse`")
        return self


class StageSpec(Section):
    """One entry of `stages`: how often a stage is tried again, and how long it may take."""

    retries: int = Field(default=2, ge=0)
    timeout: Seconds | None = None


class ReportSpec(Section):
    """The `report` key. `slices` are the features by whose values the metrics are broken down."""

    slices: Texts = Field(default_factory=list)


_FOLDER_NAME, _FOLDER_NAME_RULE = r"\w[\w.-]{0,99}", "use up to 100 letters, digits, '_', '-' and '.'"


class Spec(Section):
    """A checked spec. Make one with `load_spec` or `make_spec`, which also tell it where its file is."""

    name: Text
    store: str = ".shardmill"
    sources: Annotated[list[SourceSpec], OneOrMany, Field(min_length=1)]
    derive: dict[Text, Text] = Field(default_factory=dict)
    where: Text | None = None
    time: Text | None = None
    tables: dict[Text, TableSpec] = Field(default_factory=dict)
    split: SplitSpec = Field(default_factory=SplitSpec)
    label: LabelSpec | None = None
    features: dict[Text, Feature] = Field(default_factory=dict)
    transform: TransformSpec = Field(default_factory=TransformSpec)
    dataset: DatasetSpec = Field(default_factory=DatasetSpec)
    model: ModelSpec = Field(default_factory=ModelSpec)
    train: TrainSpec = Field(default_factory=TrainSpec)
    checks: ChecksSpec = Field(default_factory=ChecksSpec)
    gate: Annotated[list[GateRule], OneOrMany] | None = None
    stages: dict[StageName, StageSpec] = Field(default_factory=dict)
    runner: RunnerSpec = Field(default_factory=RunnerSpec)
    memory: Literal["auto"] | Memory = "auto"
    until: StageName | None = None
    schedule: ScheduleSpec = Field(default_factory=ScheduleSpec)
    report: ReportSpec = Field(default_factory=ReportSpec)
    tune: Space = Field(default_factory=dict)
    tracking: TrackingSpec = Field(default_factory=TrackingSpec)

    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _name: str = PrivateAttr(default="pipeline.yaml")
    _trial: str | None = PrivateAttr(default=None)

    @property
    def trial(self) -> str | None:
        """The name of the trial that the spec is run as, or None for a build."""
        return self._trial

    def as_trial(self, name: str | None) -> "Spec":
        """Return the spec, to be run as the trial of this name."""
        if name is not None and not re.fullmatch(_FOLDER_NAME, name):
            raise SpecError(f"--trial: {_FOLDER_NAME_RULE}.")
        copy = self.model_copy()
        copy._trial = name
        return copy

    @property
    def file(self) -> Path:
        """The spec's own file."""
        return self._folder / self._name

    @property
    def folder(self) -> Path:
        """The folder that the spec's paths are relative to."""
        return self._folder

    @property
    def all_sources(self) -> dict[str, SourceSpec]:
        """The sources of the rows and of the tables, by their dotted keys."""
        lists = {"": self.sources, **{f"tables.{name}.": each.sources for name, each in self.tables.items()}}
        return {f"{key}sources.{n}": one for key, each in lists.items() for n, one in enumerate(each)}

    @property
    def images(self) -> list[Image]:
        """The options of the features that the model takes as pixels, which an encoded image is not."""
        return [each for each in self.features.values() if isinstance(each, Image) and not each.encoder]

    @property
    def encoders(self) -> dict[str, str]:
        """The `encoder` of each feature that has one."""
        features = self.features.items()
        return {name: each.encoder for name, each in features if isinstance(each, Encodable) and each.encoder}

    @property
    def model_type(self) -> str:
        """The spec's `model.type`, or else the default. A `build` hook is trained as a plain network is."""
        if self.model.type or self.model.trees:
            return self.model.type or "auto"
        if self.images:
            return "cnn"
        return "mlp" if self.model.build or self.model.shapes_a_net else "auto"

    @property
    def learner(self) -> str:
        """The name of the learner that trains the spec's model."""
        return learner_of(self.model_type)

    @property
    def model_libraries(self) -> tuple[str, ...]:
        """The distributions whose versions can change what the model learns.

        Some may not be installed here: a machine that trains on JAX needs no TensorFlow, and the reverse.
        """
        return tuple(dict.fromkeys([*LEARNER_OPTIONS[self.learner].libraries, self.train.backend]))

    def trained_by(self, learner: str) -> "Spec":
        """Return the spec, with that learner's first type of model in place of the default one.

        A warm start uses this to go on with the kind of model that is live, if the spec names none.
        """
        if self.model.type or self.model.trees or self.model_type != "auto":
            return self
        model = self.model.model_copy(update={"type": LEARNER_OPTIONS[learner].types[0]})
        return self.model_copy(update={"model": model})

    def resolve(self, path: str) -> StorePath:
        """Return a path or a bucket's URL from the spec as a path object, relative to the spec's folder."""
        return as_path(path, self._folder)

    @field_validator("name")
    @classmethod
    def _usable_as_folder(cls, name: str) -> str:
        if not re.fullmatch(_FOLDER_NAME, name):
            raise ValueError(_FOLDER_NAME_RULE)
        return name

    @field_validator("stages", mode="before")
    @classmethod
    def _without_empty_stages(cls, stages: Any) -> Any:
        """Drop a stage with nothing after it, as when its lines are commented out."""
        if not isinstance(stages, dict):
            return stages
        return {stage: keys for stage, keys in stages.items() if keys is not None}

    _folder_or_bucket = field_validator("store")(check_url)

    @model_validator(mode="after")
    def _distinct_feature_names(self) -> Self:
        """Require names that can name tensors, and that differ from all others even when case is ignored."""
        owners = {"label": "the label", "weight": "the row weight"}
        for name, feature in self.features.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise ValueError(
                    f"features: {name!r} is not an identifier. Name it with letters, digits and '_', "
                    f"and add `column: {name}`"
                )
            for suffix in ("", *feature.companions):
                taken = (name + suffix).lower()
                if taken in owners:
                    raise ValueError(
                        f"features.{name}: the name {name + suffix!r} is taken by {owners[taken]}. "
                        "Rename the feature, and give its source column as `column`"
                    )
                owners[taken] = f"features.{name}"
        return self

    @model_validator(mode="after")
    def _one_transform(self) -> Self:
        """Require either built-in features or a `preprocessing_fn`, and no input that is the label."""
        inputs = {name: each for name, each in self.features.items() if each.is_input}
        if self.transform.preprocessing_fn and inputs:
            raise ValueError("a `transform.preprocessing_fn` replaces `features`; only `keep` ones may stay")
        if not self.transform.preprocessing_fn and not inputs:
            raise ValueError("give `features` (other than `keep`), or a `transform.preprocessing_fn`")
        if self.transform.schema_file and not self.transform.preprocessing_fn:
            raise ValueError("`transform.schema` needs a `transform.preprocessing_fn`")
        if self.transform.preprocessing_fn:
            self.runner.check_can_fit_user_transform()
        for name, feature in inputs.items():
            is_beside_label = self.label and feature.table == self.label.table and not feature.aggregate
            column = (feature.column or name).casefold()
            if self.label and is_beside_label and column == self.label.column.casefold():
                raise ValueError(f"features.{name} is the label column; remove it, or make it `keep`")
        return self

    @model_validator(mode="after")
    def _workers_see_the_data(self) -> Self:
        paths: dict[str, str | None] = {"store": self.store}
        for key, source in self.all_sources.items():
            paths[f"{key}.path"] = source.path
            paths |= {f"{key}.arrays.{name}": each for name, each in (source.arrays or {}).items()}
        self.runner.check_can_reach(paths)
        return self

    @model_validator(mode="after")
    def _tables_suit_their_uses(self) -> Self:
        uses = {f"features.{name}": (each.table, each.aggregate) for name, each in self.features.items()}
        for key, (name, aggregate) in (uses | {"label": (self.label and self.label.table, None)}).items():
            if not name:
                continue
            if (table := self.tables.get(name)) is None:
                hint = suggest(name, self.tables) if self.tables else "Add it under `tables`."
                raise ValueError(f"{key}.from: there is no table {name!r}. {hint}")
            if aggregate and not table.time:
                raise ValueError(f"{key}: an `aggregate` needs a table with a `time`, and {name!r} has none")
            if table.time and key == "label":
                raise ValueError(f"label.from: needs a table without `time`, and {name!r} has one")
            if table.time and not self.time:
                raise ValueError(
                    f"tables.{name} has a `time`, so the spec needs a top-level `time` too: the column that "
                    "holds the moment at which each row's prediction is made"
                )
        return self

    @model_validator(mode="after")
    def _cnn_has_an_image(self) -> Self:
        if self.model.type == "cnn" and not self.images:
            kind = "`image`" + " without an `encoder`" * bool(self.encoders)
            raise ValueError(f"model: a cnn needs a feature of type {kind}. Add one, or use `type: mlp`")
        return self

    @model_validator(mode="after")
    def _names_what_exists(self) -> Self:
        """Require that the features, metrics and classes that other keys speak of are there."""
        if not self.transform.preprocessing_fn:  # whose columns are known only with its schema
            self.checks.check_columns(self.features, self.label)
            for name in self.report.slices:
                if name not in self.features:
                    hint = suggest(name, self.features)
                    raise ValueError(f"report.slices: there is no feature {name!r}. {hint}")
        if self.label:
            self.label.check_suits([rule.metric for rule in self.gate or []], bool(self.train.class_weight))
        return self
