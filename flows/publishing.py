"""Publish: the gate, and the numbered model folders that TensorFlow Serving can watch."""

import shutil
from pathlib import Path
from typing import Any

from shardmill.errors import GateError
from shardmill.files import atomically, read_json, write_json
from shardmill.spec.pipeline import Spec
from shardmill.store import Artifact, Store, describe_folder

MODEL = "model"


def check_gate(spec: Spec, evaluated: Artifact) -> None:
    info, failures = evaluated.info, []
    if spec.gate is None and not info["beats_constant"]:
        failures.append(
            f"it does not beat a constant prediction by more than chance: {info['against_constant']}"
        )
    for rule in spec.gate or []:
        value = info["metrics"].get(rule.metric)
        if value is None:
            failures.append(f"{rule.metric} is undefined, because the eval split has only one class")
        elif rule.min is not None and value < rule.min:
            failures.append(f"{rule.metric} is {value:.4f}, below the gate's {rule.min:g}")
        elif rule.max is not None and value > rule.max:
            failures.append(f"{rule.metric} is {value:.4f}, above the gate's {rule.max:g}")
    if failures:
        raise GateError(
            f"The model was not published: {'; '.join(failures)}. Train longer or on other features, "
            "or change `gate` (`gate: []` publishes any model)."
        )


class Published:
    def __init__(self, store: Store) -> None:
        self._versions, self._pointer = store.home / "models", store.home / "published.json"

    def _current(self) -> dict[str, Any]:
        return read_json(self._pointer) or {}

    def folder(self) -> Path | None:
        version = self._current().get("version")
        return self._versions / str(version) if version else None

    def holds(self, evaluated: Artifact) -> bool:
        """Whether the published model is this one, and whole."""
        model = self._model()
        return bool(model and self._current()["evaluated"] == evaluated.digest and not model.damage())

    def _model(self) -> Artifact | None:
        folder = self.folder()
        return Artifact(folder, self._current()) if folder else None

    def verify(self) -> list[str]:
        """What fails its checksum. If anything does, the next run publishes afresh."""
        model = self._model()
        if faults := model.damage(checksums=True) if model else []:
            write_json(self._pointer, {**self._current(), "condemned": faults[0]}, indent=1)
        return faults

    def publish(self, evaluated: Artifact) -> None:
        version = 1 + max(
            (int(path.name) for path in self._versions.glob("[0-9]*") if path.name.isdecimal()), default=0
        )
        with atomically(self._versions / str(version)) as scratch:
            shutil.copytree(evaluated.folder / MODEL, scratch)
        pointer = {"version": version, "evaluated": evaluated.digest, "metrics": evaluated.info["metrics"]}
        write_json(
            self._pointer, {**pointer, "files": describe_folder(self._versions / str(version))}, indent=1
        )
