"""How a build depends on earlier ones: for drift checks, for keeping a transform, and for a warm start.

A build's own result becomes the next one's baseline. Pins therefore remember what given inputs were compared
with the first time, so that a repeated run gets the same keys and is all cached.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from shardmill.checks.drift import drift_since
from shardmill.features.fitted import Fitted
from shardmill.features.registry import spec_fields
from shardmill.serving.publishing import Published, Version
from shardmill.serving.served import Served
from shardmill.spec.base import types_in
from shardmill.spec.pipeline import TransformSpec
from shardmill.storage.files import StorePath, hash_json, read_json, write_json
from shardmill.store.artifacts import Artifact, Slot, Store, open_artifact
from shardmill.store.records import IngestInfo, merge_kept

from . import keys
from .cache import spoilage, usable
from .context import Context
from .ingest_plan import LastIngest

_INGEST_VERSION_WITH_OPTIONS = 4  # from this one on, a baseline's `settings` cover the sources' options


class Pins:
    """Remembers which earlier result a stage used for given inputs. `home` is the spec's folder."""

    def __init__(self, home: StorePath) -> None:
        self._folder = home / "pins"

    def _path(self, stage: str, inputs: keys.Inputs) -> StorePath:
        return self._folder / f"{hash_json([stage, inputs])}.json"

    def get(self, stage: str, inputs: keys.Inputs) -> dict[str, Any]:
        """Return the pin for these inputs, which is empty if there is none."""
        return read_json(self._path(stage, inputs)) or {}

    def set(self, stage: str, inputs: keys.Inputs, pin: dict[str, Any]) -> None:
        if self.get(stage, inputs) != pin:
            write_json(self._path(stage, inputs), pin)

    def unneeded(
        self, accepted: "Accepted", kept: Mapping[tuple[str, str], Artifact | None]
    ) -> list[StorePath]:
        """List the pins that no repeat of a kept run would read. `kept` has the artifacts by kind and key.

        Many nights may share the accepted transform, so its pins count only for the data of a kept verdict.
        """
        made = [(kind, artifact.inputs) for (kind, _), artifact in kept.items() if artifact]
        wanted = {self._path(kind, _without_start(inputs)) for kind, inputs in made if kind == "train"}
        wanted |= {
            self._path("analyze", {"settings": accepted.settings, "refit": refit, "data": inputs["data"]})
            for kind, inputs in made
            if kind == "validate"
            for refit in types_in(TransformSpec.model_fields["refit"].annotation)
        }
        others = {key for _, key in kept} - {accepted.analyze}
        # Unfinished training has no record of its inputs, so it may need any of the warm starts' pins.
        is_training = any(kind == "train" and not artifact for (kind, _), artifact in kept.items())

        def is_needed(path: StorePath) -> bool:
            pin = read_json(path) or {}
            return path in wanted or pin.get("key") in others or ("model" in pin and is_training)

        return [path for path in self._folder.glob("?" * 32 + ".json") if not is_needed(path)]


@dataclass(frozen=True)
class Accepted:
    """The keys of the last accepted build. A build is accepted as soon as its shards are made."""

    validate: str | None = None
    analyze: str | None = None
    fitted_on: str | None = None  # the verdict on the data that the transform was fitted on
    settings: str | None = None  # a hash of all that a kept transform must still agree with

    @classmethod
    def load(cls, home: StorePath) -> "Accepted":
        """Read it from a spec's folder in the store. Before the first build, all its fields are None."""
        return cls(**read_json(home / "accepted.json") or {})


class Baseline:
    """Chooses the slots of `validate` and `analyze` for a run's partitions, from the last accepted build."""

    def __init__(self, context: Context) -> None:
        self._context, self._spec, self._store = context, context.spec, context.store
        self._pins, self._accepted = Pins(self._store.builds_home), Accepted.load(self._store.builds_home)

    def _open(self, kind: str, key: str | None) -> Artifact | None:
        artifact = open_artifact(self._store.root / kind / key) if key else None
        if artifact and not spoilage(self._spec, self._store.slot(kind, artifact.inputs), artifact):
            return artifact
        return None

    @property
    def validated(self) -> Artifact | None:
        """The accepted build's verdict, which holds the profile of its data."""
        return self._open("validate", self._accepted.validate)

    @property
    def is_lost(self) -> bool:
        """Whether a build was accepted, and its verdict is since damaged or gone."""
        return self._accepted.validate is not None and self.validated is None

    def validate_slot(self, afresh: bool) -> Slot:
        """Return the slot of the verdict that these partitions had before, or else of a new one."""
        inputs = keys.validate(self._spec, self._context.partitions)
        if not afresh and (verdict := self._open("validate", self._pins.get("validate", inputs).get("key"))):
            return self._store.slot("validate", verdict.inputs)
        baseline = self.validated
        names = hash_json([each.name for each in self._context.partitions])  # findings name their partitions
        inputs |= {"baseline": baseline and baseline.digest, "names": names}
        return self._store.slot("validate", inputs)

    def kept_transform(self) -> Artifact | str:
        """Return the accepted build's transform, or the reason why it cannot be used."""
        if self._accepted.settings != self._settings():
            return "its settings or libraries have changed"
        kept = self._open("analyze", self._accepted.analyze)
        return kept or "the kept one is damaged, or code that it used has changed"

    def analyze_slot(self, afresh: bool) -> tuple[Slot, str | None]:
        """Return the slot of the transform to use. If `refit` would keep one and cannot, also return why."""
        refit, ingested = self._spec.transform.refit, self._context.ingested
        fresh = self._store.slot("analyze", keys.analyze(self._spec, ingested, self._context.plan.raw_schema))
        if afresh or refit == "always":
            return fresh, None
        if pinned := self._open("analyze", self._pins.get("analyze", self._fit_inputs()).get("key")):
            return self._store.slot("analyze", pinned.inputs), None
        if self._accepted.analyze in (None, fresh.key):
            return fresh, None
        if isinstance(kept := self.kept_transform(), str):
            return fresh, kept
        fitted, infos = Fitted.load(kept.folder), [each.info_as(IngestInfo) for each in ingested]
        reason = _changed_type(fitted, infos)
        if refit == "on_drift":
            reason = reason or _new_class(fitted, infos) or self._drift()
        return (fresh, reason) if reason else (self._store.slot("analyze", kept.inputs), None)

    def _drift(self) -> str | None:
        if (now := self._context.artifacts.get("validate")) is None:  # only a forecast may lack a verdict
            return None
        then = self._open("validate", self._accepted.fitted_on)
        return drift_since(self._spec, then, now) if then else "the profile of its data is damaged"

    def _settings(self, with_options: bool = True) -> str:
        """Hash all that a kept transform's statistics depend on, apart from the data."""
        spec, options = self._spec, keys.cell_options(self._spec)
        own = keys.analyze_settings(spec, self._context.plan.raw_schema)
        plan = self._context.plan
        settings = [own, [each.as_json() for each in spec_fields(spec)], keys.section(spec.split)]
        if spec.where or plan.computed:
            tables = [one.cell_options() for each in spec.tables.values() for one in each.sources]
            settings.append([spec.where, [each.as_json() for each in plan.computed.values()], tables])
        # Sources without options add nothing, so that their hash is the one that stores already hold.
        return hash_json(settings + options if with_options and any(options) else settings)

    def upgrade(self) -> None:
        """Bring up to date a baseline whose `settings` were hashed without the sources' options.

        The options that it had are known only from the last ingest, so call this before that is replaced.
        """
        before = list(LastIngest.load(self._store).readings.values())
        is_older = any(each["code"]["shardmill"] < _INGEST_VERSION_WITH_OPTIONS for each in before)
        if is_older and self._accepted.settings == self._settings(with_options=False):
            now = self._context.plan.readings.values()
            agrees = [each["source"] for each in before] == [each["source"] for each in now]
            upgraded = replace(self._accepted, settings=self._settings() if agrees else None)
            write_json(self._store.accepted, asdict(upgraded))

    def _fit_inputs(self) -> keys.Inputs:
        data = keys.digests(self._context.ingested)
        return {"settings": self._settings(), "refit": self._spec.transform.refit, "data": data}

    def accept(self) -> None:
        """Make this build the baseline of the next, and pin its verdict and its transform."""
        verdict, fit = (self._context.artifacts[kind].folder.name for kind in ("validate", "analyze"))
        self._pins.set("validate", keys.validate(self._spec, self._context.partitions), {"key": verdict})
        inputs = self._fit_inputs()
        pin = self._pins.get("analyze", inputs)
        fitted_on = pin["fitted_on"] if pin.get("key") == fit else verdict
        if self._accepted.analyze == fit:
            fitted_on = self._accepted.fitted_on
        self._pins.set("analyze", inputs, {"key": fit, "fitted_on": fitted_on})
        write_json(self._store.accepted, asdict(Accepted(verdict, fit, fitted_on, inputs["settings"])))


def _new_class(fitted: Fitted, infos: Sequence[IngestInfo]) -> str | None:
    if not fitted.label or fitted.label.positive:
        return None
    seen = {name for each in infos for counts in each.labels.values() for name in counts}
    return "the label has a new class" if seen - set(fitted.label.classes) else None


def _changed_type(fitted: Fitted, infos: Sequence[IngestInfo]) -> str | None:
    """Name a `keep` column whose stored type cannot hold its new values, as when numbers became text."""
    dtypes = merge_kept(each.kept for each in infos)
    for column in (each for each in fitted.columns if each.role == "keep" and each.dtype != "bytes"):
        others = set(dtypes.get(column.name, ())) - {column.dtype}
        if "bytes" in others if column.is_string else others:
            return f"features.{column.name} has values of another type"
    return None


@dataclass(frozen=True)
class StartingPoint:
    """The slot that training fills, and the published version that it continues.

    `version` is None for a cold start, and where the slot's artifact is made already.
    """

    slot: Slot
    version: Version | None = None
    why_cold: str | None = None

    def pin(self, store: Store) -> None:
        """Remember a warm start's origin, because its own result is about to become the live model."""
        if "start" in self.slot.inputs:
            pin = {"model": self.slot.inputs["start"], "why_cold": self.why_cold}
            Pins(store.builds_home).set("train", _without_start(self.slot.inputs), pin)


def _without_start(inputs: keys.Inputs) -> keys.Inputs:
    return {key: value for key, value in inputs.items() if key != "start"}


def starting_point(context: Context, analyzed: Artifact, inputs: keys.Inputs, afresh: bool) -> StartingPoint:
    """Choose what training starts from. `afresh` says that it is to run even if its result is there."""
    spec, store = context.spec, context.store
    if not spec.train.warm_start:
        return StartingPoint(store.slot("train", inputs))

    def slot(model: str | None) -> Slot:
        return store.slot("train", {**inputs, "start": model})

    published = Published(store)
    live = published.live
    if pin := Pins(store.builds_home).get("train", inputs):
        pinned = StartingPoint(slot(pin["model"]), why_cold=pin["why_cold"])
        if pin["model"] is None or (not afresh and usable(spec, [pinned.slot])[0]):
            return pinned
        # Work that is still to do must not build on a model that has been rolled back since.
        if live and not live.holds_back(pin["model"]) and (version := published.whole_copy(pin["model"])):
            return StartingPoint(slot(version.model), version)
    if live is None:
        return StartingPoint(slot(None), why_cold="no model is published yet")
    if (version := published.whole_copy(live.model)) is None:
        return StartingPoint(slot(None), why_cold=f"version {live.number} is damaged")
    label = Fitted.load(analyzed.folder).label
    assert spec.label is not None and label is not None
    if reason := Served.load(version.folder).other_question(spec.label, label.classes, context.plan.computed):
        return StartingPoint(slot(None), why_cold=f"version {live.number} does not fit, because {reason}")
    return StartingPoint(slot(version.model), version)
