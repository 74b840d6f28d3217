"""The numbered model folders that TensorFlow Serving watches.

It serves the highest number, so that is the live model here too, and one rename publishes a version whole
with its record. `published.json` follows, and is put right if a kill came in between.

An object store has no rename, and Serving soon gives up on a number that does not load. There a version is
uploaded elsewhere and copied within the bucket, with `saved_model.pb` last, since nothing loads without it.
"""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field

from shardmill import progress
from shardmill.errors import ShardmillError
from shardmill.serving import served
from shardmill.storage.files import (
    PARTIAL_SUFFIX,
    StorePath,
    atomically,
    describe_file,
    files_in,
    for_each,
    link_or_copy,
    local_copy,
    read_json,
    remove,
    write_json,
)
from shardmill.store.artifacts import Store, damage_in, describe_folder
from shardmill.store.records import Comparison, Metrics, Obstacle, Record, RowCounts

MODEL = "model"
RECORD = f"{served.EXTRA}/version.json"
_RECORD_VERSION = 1
_GRAPH = "saved_model.pb"


class _Rival(Record):
    version: int
    model: str


class Compared(Comparison, _Rival):
    """A comparison, with the number and the model of the live version that it was made with."""


class Blocked(Obstacle, _Rival):
    """Why no comparison could be made, with the number and the model of the version that was live."""


class VersionRecord(Record):
    """How a published version was made. Every field has a default, because its file may be lost."""

    version: int = _RECORD_VERSION  # of this format
    model: str | None = None
    evaluated: str | None = None  # the digest of the artifact that it is a copy of
    previous: int | None = None  # the version that a rollback goes back to
    started_from: int | None = None
    metrics: Metrics = Field(default_factory=dict)
    test_metrics: Metrics | None = None
    comparison: Compared | Blocked | None = None
    run: str | None = None
    inputs: list[dict[str, str]] | None = None
    rows: RowCounts | None = None
    spec: dict[str, Any] | None = None
    folder: str | None = None  # the spec's, from which the paths of any tables start
    code: dict[str, Any] | None = None
    libraries: dict[str, str | None] | None = None
    # The models that rollbacks have taken out of service, and that no run may bring back unasked.
    withdrawn: list[str] = Field(default_factory=list)
    published: str | None = None
    files: dict[str, Any] = Field(default_factory=dict)
    restores: int | None = None  # the version whose model a rollback brought back


class _Pointer(Record):
    """The content of `published.json`, which names the live version. Without that file, `version` is 0."""

    version: int = 0
    evaluated: str | None = None
    metrics: Metrics = Field(default_factory=dict)
    files: dict[str, Any] = Field(default_factory=dict)  # with the version's own record
    condemned: str | None = None  # a fault that only checksums show


@dataclass(frozen=True)
class Version:
    """One numbered folder, which holds a SavedModel and its record."""

    folder: StorePath

    @cached_property
    def record(self) -> VersionRecord:
        """The version's record, which is all defaults where its file is lost or torn."""
        return VersionRecord.model_validate(read_json(self.folder / RECORD) or {})

    @property
    def number(self) -> int:
        """The number that names its folder."""
        return int(self.folder.name)

    @property
    def model(self) -> str:
        """An id that all copies of one model share."""
        return self.record.model or f"version {self.number}"

    @property
    def origin(self) -> int:
        """The number under which its model was first published, before any rollback brought it back."""
        return self.record.restores or self.number

    def holds_back(self, model: str) -> bool:
        """Tell whether a rollback has withdrawn the model.

        The same weights under another id count too, as after an edit of the spec that changed nothing real.
        """
        others = set(map(_weights, self.record.withdrawn)) - {_weights(self.model)}
        return model in self.record.withdrawn or _weights(model) in others

    def damage(self, checksums: bool = False) -> list[str]:
        """Say what is wrong with its files. Without a record, only the files that loading needs are known."""
        if self.record.files:
            return damage_in(self.folder, self.record.files, checksums)
        needed = (self.folder / name for name in (_GRAPH, served.RECORD))
        return [f"{path} is missing" for path in needed if not path.is_file()]


def _weights(model: str) -> str:
    return model.partition(".")[0]


def _numbers(names: Iterable[str]) -> set[int]:
    return {int(name) for name in names if re.fullmatch(r"[1-9][0-9]*", name)}


class Published:
    """A spec's published versions, as they are when this is made."""

    def __init__(self, store: Store) -> None:
        home = store.builds_home
        self._folder, self._pointer_file = home / "models", home / "published.json"
        self._upload, self._cleared_file = store.scratch / "upload", home / "cleared.json"
        self._pointer = _Pointer.model_validate(read_json(self._pointer_file) or {})
        if isinstance(self._folder, Path):
            taken = _numbers(each.name for each in self._folder.glob("*"))
            ours = {each for each in taken if (self._folder / str(each)).is_dir()}
            self._unfinished = set[int]()
        else:
            names = files_in(self._folder)
            taken = _numbers(name.partition("/")[0] for name in names if "/" in name)
            ours = {each for each in taken if each <= self._pointer.version or f"{each}/{_GRAPH}" in names}
            self._unfinished = taken - ours
        self._highest = max([self._pointer.version, *taken])
        self.versions = {number: Version(self._folder / str(number)) for number in sorted(ours)}

    @property
    def live(self) -> Version | None:
        """The version that is served, or None if there is none."""
        return self.versions[max(self.versions)] if self.versions else None

    def folder(self) -> StorePath | None:
        """Return the live version's folder, or None if there is none."""
        return self.live.folder if self.live else None

    def damage(self, checksums: bool = False) -> list[str]:
        """Say what is wrong with the live version's files."""
        if (live := self.live) is None:
            return []
        if self._pointer.version == live.number:
            known = [self._pointer.condemned] if self._pointer.condemned and not checksums else []
            return known + damage_in(live.folder, self._pointer.files, checksums) or live.damage()
        return live.damage(checksums)

    def whole_copy(self, model: str) -> Version | None:
        """Return the newest version that holds the model and passes its checksums."""
        copies = (each for each in reversed(self.versions.values()) if each.model == model)
        return next((each for each in copies if not each.damage(checksums=True)), None)

    def verify(self) -> list[str]:
        """Check all versions' checksums, and return the live one's faults, which the next run will mend."""
        live, pointed = self.live, self._pointer.version
        if faults := self.damage(checksums=True):
            self.heal()
            write_json(self._pointer_file, self._pointer.as_json() | {"condemned": faults[0]}, indent=1)
        for version in self.versions.values():
            if version is not live and (damage := version.damage(checksums=True)):
                text = f"Version {version.number} cannot be rolled back to: {damage[0]}."
                progress.emit(progress.Note(text, warning=True))
        gone = pointed > (live.number if live else 0)
        return faults + [f"{self._folder / str(pointed)} is missing"] * gone

    def heal(self) -> None:
        """Make `published.json` name the live version, in case a kill came just after publishing."""
        if (live := self.live) is None or self._pointer.version == live.number:
            return
        evaluated, metrics = live.record.evaluated, live.record.metrics
        if listed := live.record.files:  # hashing these again would download the model from a bucket
            files = dict(sorted((listed | {RECORD: describe_file(live.folder / RECORD)}).items()))
        else:
            files = describe_folder(live.folder)
        self._pointer = _Pointer(version=live.number, evaluated=evaluated, metrics=metrics, files=files)
        write_json(self._pointer_file, self._pointer.as_json(), indent=1)

    def clear_unfinished(self) -> None:
        """Remove what a killed publication left, which Serving would try in place of the live version.

        The caller holds the run lock. The numbers are not used again, as Serving may have given up on them.
        """
        if self._unfinished:
            write_json(self._cleared_file, self._last_number())
        unfinished = (self._folder / str(number) for number in self._unfinished)
        for leftover in [*self._folder.glob(f".*{PARTIAL_SUFFIX}"), *unfinished]:
            remove(leftover)
        self._unfinished = set()

    def _last_number(self) -> int:
        return max(self._highest, read_json(self._cleared_file) or 0)

    def publish(self, source: StorePath, record: VersionRecord) -> Version:
        """Copy a SavedModel to the next number. The caller holds the run lock."""
        self.clear_unfinished()
        version = Version(self._folder / str(self._last_number() + 1))
        place = atomically(version.folder) if isinstance(version.folder, Path) else self._uploading(version)
        with place as scratch, local_copy(source) as local:
            shutil.copytree(local, scratch)
            remove(scratch / RECORD)
            now, files = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", describe_folder(scratch)
            record = record.model_copy(update={"version": _RECORD_VERSION, "published": now, "files": files})
            write_json(scratch / RECORD, record.as_json(), indent=1)
        self.versions[version.number], self._highest = version, version.number
        self.heal()
        return version

    @contextmanager
    def _uploading(self, version: Version) -> Iterator[Path]:
        """Yield a local path for a version in a bucket, whose number appears only once all is uploaded."""
        remove(self._upload)
        with atomically(self._upload) as scratch:
            yield scratch
        files, folder = files_in(self._upload), version.folder
        try:
            for_each(folder, lambda name: link_or_copy(files[name], folder / name), files.keys() - {_GRAPH})
        except BaseException:
            self._highest, self._unfinished = version.number, {version.number}
            with suppress(ShardmillError):  # then the next run does it
                self.clear_unfinished()
            raise
        # If this copy's answer is lost, the version may be live, so it is not cleared here.
        link_or_copy(files[_GRAPH], folder / _GRAPH)
        with suppress(ShardmillError):  # the next run empties the scratch folder too
            remove(self._upload)
