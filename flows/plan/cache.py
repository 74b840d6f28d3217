"""Find finished work in the store, have the rest made, and record what a run used."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from shardmill import progress
from shardmill.errors import TransientError
from shardmill.hooks import user_code
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import StorePath, for_each, write_json
from shardmill.storage.locks import claiming
from shardmill.store.artifacts import RECORD, Artifact, Slot, Store, files_by_key

# Fills the slots that it is given, and commits each.
Job = Callable[[list[Slot]], None]

_MADE_WITH_USER_CODE = ("analyze", "train")
# From this many artifacts in an object store, one listing of their kind beats a listing of each.
_LISTED_TOGETHER = 8


def spoilage(
    spec: Spec, slot: Slot, artifact: Artifact | None, listed: Mapping[str, StorePath] | None = None
) -> list[str]:
    """Say why what is in the slot, finished or not, must not be used. An empty list means that it may be."""
    changed = user_code.changes(spec, slot.folder) if slot.kind in _MADE_WITH_USER_CODE else []
    return changed or (artifact.damage(listed=listed) if artifact else [])


def apart_from_builds(spec: Spec, slot: Slot) -> Slot:
    """Return the slot, or for a trial that would have to clear it, one that is the trial's alone.

    What a hook imports or reads is not in the key, and a build may need what was made before that changed.
    """
    if spec.trial and user_code.changes(spec, slot.folder):
        return replace(slot, inputs=slot.inputs | {"trial": [spec.name, spec.trial]})
    return slot


def usable(spec: Spec, slots: Sequence[Slot]) -> list[Artifact | None]:
    """Return each slot's artifact, or None where it is unfinished or spoiled. The slots are of one kind."""
    if not slots:
        return []
    kind = slots[0].folder.parent
    together = not isinstance(kind, Path) and len(slots) >= _LISTED_TOGETHER
    listing = files_by_key(kind) if together else None

    def look(slot: Slot) -> Artifact | None:
        listed = None if listing is None else listing.get(slot.key, {})
        artifact = slot.find() if listed is None or RECORD in listed else None
        return None if artifact is None or spoilage(spec, slot, artifact, listed) else artifact

    return for_each(kind, look, slots)


def _finished(slot: Slot) -> Artifact:
    if (artifact := slot.find()) is None:
        raise TransientError(f"{slot.folder} was just made, and is gone. Something else removed it.")
    return artifact


class Cache:
    """One run's use of the store. `run_name` is its start time, and names its record, log and report."""

    def __init__(self, spec: Spec, store: Store) -> None:
        self._spec, self._store = spec, store
        self.run_name = f"{datetime.now(UTC):%Y-%m-%dT%H%M%S.%f}"
        self._used: dict[str, list[str]] = {}
        self._cleared: set[str] = set()  # the keys of the steps that this run has begun to fill

    def ensure(self, slots: Sequence[Slot], job: Job, force: bool) -> tuple[list[Artifact], set[str]]:
        """Return the artifacts in `slots`, and the keys of those that `job` had to make.

        The slots are all of one kind. With `force`, finished ones are made again too.
        """
        unique = {slot.key: slot for slot in slots}
        if not unique:
            return [], set()
        kind, root = slots[0].kind, self._store.root
        # Recorded before the work, so that `gc` keeps what an interrupted run had got done.
        self._used[kind] = list(dict.fromkeys([*self._used.get(kind, ()), *unique]))
        write_json(self._store.runs / f"{self.run_name}.json", self._used)

        force = force and self._cleared.isdisjoint(unique)  # a retry keeps what the forced attempt finished
        found: dict[str, Artifact | None] = dict.fromkeys(unique)
        if not force:
            found.update(zip(unique, usable(self._spec, list(unique.values())), strict=True))
        to_make: list[Slot] = []
        if lacking := [unique[key] for key, artifact in found.items() if artifact is None]:
            # Specs that share a store may want the same artifact at once.
            busy = "Waiting for another run that shares this store."
            with claiming(root / "locks" / "claims", {slot.key for slot in lacking}, busy):
                needed = for_each(root, lambda slot: self._prepare(slot, force), lacking)
                self._cleared.update(unique)
                if to_make := list(itertools.compress(lacking, needed)):
                    job(to_make)
                made = for_each(root, _finished, lacking)
            found.update(zip((slot.key for slot in lacking), made, strict=True))
        return [artifact for slot in slots if (artifact := found[slot.key])], {slot.key for slot in to_make}

    def _prepare(self, slot: Slot, force: bool) -> bool:
        """Clear the slot of what cannot be built on, and return whether it still has to be made."""
        artifact = slot.find()
        if reasons := spoilage(self._spec, slot, artifact):
            progress.emit(progress.Note(f"{reasons[0]}, so that work is redone.", warning=True))
        if reasons or force:
            slot.clear()
        return bool(reasons or force or not artifact)
