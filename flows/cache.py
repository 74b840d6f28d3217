"""Decide hits and misses, and keep the record of what a run used."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from shardmill import progress, user_code
from shardmill.files import write_json
from shardmill.locks import holding
from shardmill.spec.pipeline import Spec
from shardmill.store import Artifact, Slot, Store

_PER_PARTITION = ("ingest", "cut", "shards")


def spoilage(spec: Spec, slot: Slot, artifact: Artifact | None) -> list[str]:
    """Why what is in the slot, finished or not, must not be used."""
    changed = user_code.changes(spec, slot.folder) if slot.kind in ("analyze", "train") else []
    return changed or (artifact.damage() if artifact else [])


class Cache:
    def __init__(self, spec: Spec, store: Store) -> None:
        self._spec, self._store = spec, store
        self.run_name = f"{datetime.now(UTC):%Y-%m-%dT%H%M%S.%f}"
        self._used: dict[str, list[str]] = {}
        self._cleared: set[str] = set()

    def ensure(
        self, slots: Sequence[Slot], make: Callable[[set[str]], None], force: bool
    ) -> tuple[list[Artifact], set[str]]:
        """The artifacts in `slots`, all of one kind, and the keys of those that `make` was called for."""
        unique = {slot.key: slot for slot in slots}
        if not unique:
            return [], set()
        kind = slots[0].kind
        # Before the work, so that `gc` keeps what an interrupted run had got done.
        self._used[kind] = list(dict.fromkeys([*self._used.get(kind, ()), *unique]))
        write_json(self._store.runs / f"{self.run_name}.json", self._used)
        force = force and kind not in self._cleared  # a retry keeps what the forced attempt finished
        found = {key: None if force else self._usable(slot) for key, slot in unique.items()}
        missing = {key for key, artifact in found.items() if artifact is None}
        if missing:
            # Specs that share a store may want the same artifact at once.
            lock = self._store.root / "locks" / (kind if kind in _PER_PARTITION else slots[0].key)
            with holding(lock, "Waiting for another run that shares this store."):
                missing = {key for key in sorted(missing) if self._prepare(unique[key], force)}
                self._cleared.add(kind)
                if missing:
                    make(missing)
        return [artifact for slot in slots if (artifact := found[slot.key] or slot.find())], missing

    def _usable(self, slot: Slot) -> Artifact | None:
        artifact = slot.find()
        return None if artifact is None or spoilage(self._spec, slot, artifact) else artifact

    def _prepare(self, slot: Slot, force: bool) -> bool:
        """Clear the slot of what cannot be built on. Returns whether it still has to be made."""
        artifact = slot.find()
        if reasons := spoilage(self._spec, slot, artifact):
            progress.emit(progress.Note(f"{reasons[0]}, so that work is redone.", warning=True))
        if reasons or force:
            slot.clear()
        return bool(reasons or force or not artifact)
