"""The store: folders of finished work, each named by a hash of what went into it.

A stage asks the `Store` for the `Slot` that its inputs lead to. If the slot is empty, the stage fills its
folder and commits it, which writes `artifact.json` last. Only a folder with that file is an `Artifact`, so
half-done work never looks finished.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NotRequired, TypedDict, TypeVar

from shardmill.errors import ShardmillError, SpecError
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import (
    PARTIAL_SUFFIX,
    FileEntry,
    StorePath,
    describe_file,
    files_in,
    for_each,
    hash_file,
    hash_json,
    read_json,
    remove,
    write_json,
)
from shardmill.storage.objects.path import ObjectPath
from shardmill.store.records import Record

Info = TypeVar("Info", bound=Record)
Entries = dict[str, FileEntry]  # the size and checksum of each file in a folder, by its relative name
Listing = Mapping[str, StorePath]  # the files of a folder, as `files_in` gives them

FORMAT_VERSION = 1
RECORD = "artifact.json"
TRIALS = "trials"  # the folder, in a spec's home
_MARKER = "store.json"


class ArtifactRecord(TypedDict):
    """The content of an `artifact.json`.

    It stays the dictionary that JSON gives, because a run may open 100,000 of them.
    """

    version: int
    inputs: dict[str, Any]
    digest: str
    files: Entries
    info: dict[str, Any]
    condemned: NotRequired[str]  # a fault that checksums have shown


@dataclass(frozen=True)
class Artifact:
    """A finished folder of the store, with the record that was written when it was committed."""

    folder: StorePath
    record: ArtifactRecord
    _parsed: dict[type, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def info(self) -> dict[str, Any]:
        """What the artifact's stage recorded, as raw JSON."""
        return self.record["info"]

    def info_as(self, kind: type[Info]) -> Info:
        """Return what the artifact's stage recorded as a typed record, which is parsed only once."""
        if kind not in self._parsed:
            self._parsed[kind] = kind.model_validate(self.info)
        return self._parsed[kind]

    @property
    def inputs(self) -> dict[str, Any]:
        """What the artifact was made from. Its key is a hash of this."""
        return self.record["inputs"]

    @property
    def files(self) -> Entries:
        """The size and checksum of each file, by its name relative to the folder."""
        return self.record["files"]

    @property
    def digest(self) -> str:
        """A hash that stands for the artifact's content in the keys of later stages."""
        return self.record["digest"]

    def damage(self, checksums: bool = False, listed: Listing | None = None) -> list[str]:
        """Describe what is wrong with the artifact's files. The list is empty if they are whole.

        The arguments are those of `damage_in`. A check without checksums also reports what `condemn`
        recorded.
        """
        known = [self.record["condemned"]] if "condemned" in self.record and not checksums else []
        return known + damage_in(self.folder, self.files, checksums, listed)

    def condemn(self, fault: str) -> None:
        """Record a fault that only checksums show, so that the quick check by sizes reports it too."""
        write_json(self.folder / RECORD, {**self.record, "condemned": fault})


@dataclass(frozen=True)
class Slot:
    """The place of the artifact that `inputs` lead to, whether or not it has been made."""

    root: StorePath
    kind: str
    inputs: dict[str, Any]

    @cached_property
    def key(self) -> str:
        """The hash of the kind and the inputs, which names the folder."""
        return hash_json([self.kind, self.inputs])

    @cached_property
    def folder(self) -> StorePath:
        """The artifact's folder, which may not exist yet."""
        return self.root / self.kind / self.key

    def find(self) -> Artifact | None:
        """Return the slot's artifact, or None if it is not finished. Its files are not checked."""
        return open_artifact(self.folder)

    def clear(self) -> None:
        """Delete whatever is in the slot, finished or not."""
        # The record goes first, so that a half-removed folder never looks finished.
        (self.folder / RECORD).unlink(missing_ok=True)
        remove(self.folder)

    def fresh_folder(self) -> StorePath:
        """Empty the slot, and return its folder, ready to be filled."""
        self.clear()
        self.folder.mkdir(parents=True)
        return self.folder

    def commit(self, info: Record, files: Entries | None = None, digest: str | None = None) -> Artifact:
        """Mark the folder as finished by writing its record, and return the artifact.

        Pass `files` where their checksums are known already; otherwise the folder is hashed.
        `digest` is by default a hash of the key and the files.
        """
        files = describe_folder(self.folder) if files is None else files
        digest = digest or hash_json([self.key, files])
        record = ArtifactRecord(
            version=FORMAT_VERSION, inputs=self.inputs, digest=digest, files=files, info=info.as_json()
        )
        write_json(self.folder / RECORD, record)
        return Artifact(self.folder, record)


def open_artifact(folder: StorePath) -> Artifact | None:
    """Return the artifact in a folder, or None if the folder has no readable record."""
    record = read_json(folder / RECORD)
    return Artifact(folder, record) if record else None


def damage_in(
    folder: StorePath, files: Mapping[str, FileEntry], checksums: bool = False, listed: Listing | None = None
) -> list[str]:
    """Describe each of `files` that is missing from the folder or differs from its entry.

    Sizes are compared, and with `checksums` the content too, which is much slower. `listed` is the folder's
    `files_in`, where the caller has that already.
    """
    if listed is None and isinstance(folder, ObjectPath):
        listed = files_in(folder)
    faults = []
    for name, expected in files.items():
        path = folder / name if listed is None else listed.get(name)
        if path is None or not path.is_file():
            faults.append(f"{folder / name} is missing")
        elif (size := path.stat().st_size) != expected["bytes"]:
            faults.append(f"{path} has {size:,} bytes, not {expected['bytes']:,}")
        elif checksums and hash_file(path) != expected["xxh3_128"]:
            faults.append(f"{path} fails its checksum")
    return faults


def describe_folder(folder: StorePath) -> Entries:
    """Return the size and checksum of each file in a folder, except records and half-written files."""
    listed = files_in(folder).items()
    files = {name: path for name, path in listed if path.name != RECORD and path.suffix != PARTIAL_SUFFIX}
    return dict(zip(files, for_each(folder, describe_file, files.values()), strict=True))


def files_by_key(kind_folder: StorePath) -> dict[str, dict[str, StorePath]]:
    """Return the `files_in` of every artifact of a kind, by its key, from a single listing."""
    listed: dict[str, dict[str, StorePath]] = {}
    for name, path in files_in(kind_folder).items():
        key, _, inner = name.partition("/")
        listed.setdefault(key, {})[inner] = path
    return listed


class Store:
    """One spec's view of a store, which several specs may share.

    The artifacts lie under `root`, and belong to all specs. The spec's own files lie under `home`. A trial
    has a `home` of its own, and only reads the `builds_home`. Making a `Store` writes nothing.
    """

    def __init__(self, spec: Spec) -> None:
        self.root = spec.resolve(spec.store).resolve()
        self.builds_home = self.root / "specs" / spec.name
        self.trials = self.builds_home / TRIALS
        self.home = self.trials / spec.trial if spec.trial else self.builds_home
        self.scratch = self.home / "scratch"  # a run's temporary files
        self.runs = self.home / "runs"  # the artifacts that each run used
        self.partitions = self.home / "partitions.json"  # what the last run ingested
        self.lookups = self.home / "lookups.json"  # what the last run looked each partition up in
        self.fingerprints = self.builds_home / "fingerprints.json"  # the hashes of the input files
        self.accepted = self.builds_home / "accepted.json"  # the baseline that builds are measured against
        self.lock = self.root / "locks" / "store"  # runs share it, and upkeep holds it alone
        marker = read_json(self.root / _MARKER)
        self.exists = marker is not None
        if marker and marker["version"] > FORMAT_VERSION:
            raise ShardmillError(
                f"The store {self.root} has format version {marker['version']}, and this Shardmill "
                f"reads up to {FORMAT_VERSION}. Upgrade Shardmill."
            )

    def create(self) -> None:
        """Make the store and the spec's folder in it, unless they exist."""
        try:
            self.home.mkdir(parents=True, exist_ok=True)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise SpecError(f"store: cannot make {self.root}: {error.strerror}.") from None
        if not (self.root / _MARKER).exists():
            write_json(self.root / _MARKER, {"version": FORMAT_VERSION})

    def slot(self, kind: str, inputs: dict[str, Any]) -> Slot:
        """Return the slot of the artifact of a kind that is made from `inputs`."""
        return Slot(self.root, kind, inputs)

    def latest(self, kind: str) -> StorePath | None:
        """Return the folder of a kind that the spec's last run made or found, or None if there is none."""
        key = (read_json(self.home / "latest.json") or {}).get(kind)
        return self.root / kind / key if key else None

    def set_latest(self, artifact: Artifact) -> None:
        """Make an artifact the one that `latest` gives for its kind."""
        pointers = read_json(self.home / "latest.json") or {}
        write_json(self.home / "latest.json", {**pointers, artifact.folder.parent.name: artifact.folder.name})
