"""Everything that a stopped run needs in order to go on as if it had not stopped."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

from shardmill import progress
from shardmill.files import atomically

_KEPT = 2


@dataclass
class State:
    """Where training stands. The step alone fixes the position in the data and the learning rate."""

    step: int = 0
    epoch_loss: float = 0.0  # summed over the rows of the epoch so far
    best_epoch: int = 0
    best_loss: float | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0.0
    input_seconds: float = 0.0


def values_of(variables: Sequence[keras.Variable]) -> list[np.ndarray]:
    return [np.array(variable.numpy()) for variable in variables]


def assign(variables: Sequence[keras.Variable], values: Sequence[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def write_arrays(path: Path, arrays: Sequence[np.ndarray]) -> None:
    with atomically(path) as scratch, scratch.open("wb") as file:
        np.savez(file, *arrays)


def read_arrays(path: Path) -> list[np.ndarray]:
    """The archive's checksums are verified on the way."""
    with path.open("rb") as file, np.load(file) as archive:
        return [archive[name] for name in archive.files]


class Checkpoints:
    """One file for each: the state as JSON, `variables`, and then the best weights so far."""

    def __init__(self, folder: Path, variables: Sequence[keras.Variable]) -> None:
        self._folder, self._variables = folder, variables

    def save(self, state: State, best: Sequence[np.ndarray]) -> None:
        header = np.frombuffer(json.dumps(asdict(state)).encode(), np.uint8)
        write_arrays(self._folder / f"{state.step:012d}.npz", [header, *values_of(self._variables), *best])
        for path in self._newest_first()[_KEPT:]:
            path.unlink()

    def restore(self) -> tuple[State, list[np.ndarray]]:
        """Load the newest whole checkpoint into the variables. Without one, training starts afresh."""
        for path in self._newest_first():
            try:
                header, *arrays = read_arrays(path)
                state = State(**json.loads(header.tobytes()))
            except (zipfile.BadZipFile, EOFError, OSError, ValueError):
                progress.emit(progress.Note(f"The checkpoint {path} is damaged; going back.", warning=True))
                path.unlink()
                continue
            assign(self._variables, arrays[: len(self._variables)])
            return state, arrays[len(self._variables) :]
        return State(), []

    def _newest_first(self) -> list[Path]:
        return sorted(self._folder.glob("[0-9]*.npz"), reverse=True)
