"""The numbered model folders that TensorFlow Serving watches.

It serves the highest number, so that is the live model here too, and one rename publishes a version whole
with its record. `published.json` follows, and is put right if a kill came in between.
"""

import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from shardmill import progress
from shardmill.features import served
from shardmill.files import PARTIAL_SUFFIX, atomically, read_json, remove, write_json
from shardmill.store import Artifact, Store, describe_folder

MODEL = "model"
RECORD = f"{served.EXTRA}/version.json"
_RECORD_VERSION = 1


@dataclass(frozen=True)
class Version:
    folder: Path

    @cached_property
    def record(self) -> dict[str, Any]:
        """Empty for the earliest versions."""
        return read_json(self.folder / RECORD) or {}

    @property
    def number(self) -> int:
        return int(self.folder.name)

    @property
    def model(self) -> str:
        """The same for all copies of one model."""
        return self.record.get("model", f"version {self.number}")

    @property
    def origin(self) -> int:
        """The number under which its model was published before a rollback brought it back."""
        return self.record.get("restores") or self.number

    @property
    def withdrawn(self) -> list[str]:
        """The models that rollbacks have taken out of service, and that no run may bring back unasked."""
        return self.record.get("withdrawn", [])

    def damage(self, checksums: bool = False) -> list[str]:
        if self.record:
            return Artifact(self.folder, self.record).damage(checksums)
        needed = (self.folder / name for name in ("saved_model.pb", served.RECORD))
        return [f"{path} is missing" for path in needed if not path.is_file()]


class Published:
    def __init__(self, store: Store) -> None:
        self._folder, self._pointer_file = store.home / "models", store.home / "published.json"
        self._pointer = read_json(self._pointer_file) or {}
        numbered = [each for each in self._folder.glob("[1-9]*") if each.name.isdecimal()]
        self._highest = max([self._pointer.get("version", 0), *(int(each.name) for each in numbered)])
        ours = (Version(each) for each in numbered if each.is_dir())
        self.versions = {each.number: each for each in sorted(ours, key=lambda each: each.number)}

    @property
    def live(self) -> Version | None:
        return self.versions[max(self.versions)] if self.versions else None

    def folder(self) -> Path | None:
        return self.live.folder if self.live else None

    def damage(self, checksums: bool = False) -> list[str]:
        """Of the live version."""
        if (live := self.live) is None:
            return []
        if self._pointer.get("version") == live.number:
            return Artifact(live.folder, self._pointer).damage(checksums) or live.damage()
        return live.damage(checksums)

    def whole_copy(self, model: str) -> Version | None:
        """The newest version that holds the model and passes its checksums."""
        copies = (each for each in reversed(self.versions.values()) if each.model == model)
        return next((each for each in copies if not each.damage(checksums=True)), None)

    def verify(self) -> list[str]:
        """What fails its checksum in the live version. If anything does, the next run publishes afresh."""
        live, pointed = self.live, self._pointer.get("version", 0)
        if faults := self.damage(checksums=True):
            self.heal()
            write_json(self._pointer_file, {**self._pointer, "condemned": faults[0]}, indent=1)
        for version in self.versions.values():
            if version is not live and (damage := version.damage(checksums=True)):
                text = f"Version {version.number} cannot be rolled back to: {damage[0]}."
                progress.emit(progress.Note(text, warning=True))
        gone = pointed > (live.number if live else 0)
        return faults + [f"{self._folder / str(pointed)} is missing"] * gone

    def heal(self) -> None:
        """Have the pointer name the live version."""
        if (live := self.live) is None or self._pointer.get("version") == live.number:
            return
        self._pointer = {
            "version": live.number,
            "evaluated": live.record.get("evaluated"),
            "metrics": live.record.get("metrics", {}),
            "files": describe_folder(live.folder) | live.record.get("files", {}),
        }
        write_json(self._pointer_file, self._pointer, indent=1)

    def publish(self, source: Path, record: dict[str, Any]) -> Version:
        """Copy a SavedModel to the next number. The caller holds the run lock."""
        for leftover in self._folder.glob(f".*{PARTIAL_SUFFIX}"):
            remove(leftover)
        version = Version(self._folder / str(self._highest + 1))
        with atomically(version.folder) as scratch:
            shutil.copytree(source, scratch)
            remove(scratch / RECORD)
            now, files = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", describe_folder(scratch)
            record = {"version": _RECORD_VERSION, **record, "published": now, "files": files}
            write_json(scratch / RECORD, record, indent=1)
        self.versions[version.number], self._highest = version, version.number
        self.heal()
        return version
