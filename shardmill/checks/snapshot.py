"""What the validate stage keeps of a build's data, so that later builds need nothing else to compare with.

A snapshot is `snapshot.json`, the sum of all partitions' profiles, and the profiles of a few examples.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pydantic

from shardmill.arrays import is_bytes, is_list, is_text
from shardmill.checks.profiles import VERSION, Profile, ProfileSum, profile_of, read_profile, write_profile
from shardmill.reading.fields import Field
from shardmill.reading.jobs import Ingested
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import StorePath, hash_json, read_json, write_json
from shardmill.store.records import IngestInfo, Matches, Record

_INDEX, _MERGED = "snapshot.json", "merged.profile"
# Of each source, these partitions stand as examples: a week of days, and some from all that came before.
_LATEST, _EARLIER = 7, 5

# The type family of each column of a source, such as "numbers" or "lists of text".
Schema = dict[str, str]


@dataclass(frozen=True)
class Part:
    """What a snapshot remembers of one partition."""

    name: str
    identity: str  # the same for the same data, whatever its name
    digest: str  # of the ingested copy, so it changes with the way of reading too
    source: str  # the source's place in the spec and its kind, as in "0 CsvSource"
    rows: int
    profile: str | None = None  # the file, for the few partitions that stand as examples
    schema: str | None = None  # a key of `Snapshot.schemas`, for examples and new partitions


class Snapshot(Record):
    """One build's partitions and fields, and what its checks learnt for the next build's."""

    folder: pydantic.SkipValidation[StorePath] = pydantic.Field(exclude=True)  # may be in a bucket
    parts: list[Part]  # in the order of their arrival
    fields: list[Field]
    schemas: dict[str, Schema]  # by their hash
    calendar: tuple[str, ...] = ()  # the fields that were seen to follow the calendar, or to name partitions
    # By the hash of the rules, the digests of the partitions that broke none of them.
    kept_rules: dict[str, list[str]] = pydantic.Field(default_factory=dict)
    sudden: str | None = None  # the largest change against the baseline, whatever its level
    compared: tuple[str, ...] = ()  # the identities of the new partitions, if there is a `sudden` change
    # By partition and then by table.
    matches: dict[str, dict[str, Matches]] = pydantic.Field(default_factory=dict, exclude_if=operator.not_)

    @classmethod
    def load(cls, folder: StorePath) -> "Snapshot | None":
        """Read a validate artifact's snapshot, or return None if it is absent or of another version."""
        stored = read_json(folder / _INDEX)
        if not stored or stored["version"] != VERSION:
            return None
        return cls(**stored | {"fields": list(map(Field.from_json, stored["fields"]))}, folder=folder)

    def save(self) -> None:
        """Write `snapshot.json`. The profiles were written when the snapshot was taken."""
        fields = [each.as_json() for each in self.fields]
        write_json(self.folder / _INDEX, {"version": VERSION, **self.model_dump(), "fields": fields})

    @cached_property
    def merged(self) -> Profile:
        """The sum of all partitions' profiles."""
        return read_profile(self.folder / _MERGED)

    @cached_property
    def identities(self) -> set[str]:
        """The identities of all partitions."""
        return {each.identity for each in self.parts}

    def profile(self, part: Part) -> Profile:
        """Read an example partition's profile. Any other partition's is empty."""
        return read_profile(self.folder / part.profile) if part.profile else {}

    def with_sources_of(self, later: "Snapshot") -> "Snapshot":
        """Return a copy with each partition in the source that holds its name in the `later` snapshot.

        The spec may have reordered its sources in between.
        """
        sources = {each.name: each.source for each in later.parts}
        parts = [replace(each, source=sources.get(each.name, each.source)) for each in self.parts]
        return self.model_copy(update={"parts": parts})


def take_snapshot(
    spec: Spec,
    folder: StorePath,
    partitions: Sequence[Ingested],
    fields: list[Field],
    before: Snapshot | None,
) -> Snapshot:
    """Describe a build's partitions, and write their profiles into `folder`.

    Whatever has not changed is carried over from the baseline, `before`. The caller adds what the checks
    learn, and then saves the snapshot.
    """
    earlier = before.parts if before else []
    positions = {each.identity: position for position, each in enumerate(earlier)}
    arrived = sorted(partitions, key=lambda each: positions.get(each.identity, len(earlier)))
    numbers = {id(source): number for number, source in enumerate(spec.sources)}
    sources = [f"{numbers[id(each.task.source.spec)]} {each.task.source.stored_name}" for each in arrived]
    examples = _examples(sources, arrived)
    known = {each.digest: before.schemas[each.schema] for each in earlier if before and each.schema}
    parts, schemas = [], {}
    for position, (source, each) in enumerate(zip(sources, arrived, strict=True)):
        info, profile, key = each.whole.info_as(IngestInfo), None, None
        if info.profile and position in examples:
            profile = f"{position:05}.profile"
            (folder / profile).write_bytes((each.whole.folder / info.profile).read_bytes())
        if profile or (before and info.rows.read and each.identity not in positions):
            schema = known.get(each.whole.digest) or _schema_of(each)
            schemas[key := hash_json(schema)] = schema
        parts.append(Part(each.name, each.identity, each.whole.digest, source, info.rows.read, profile, key))
    write_profile(folder / _MERGED, _merged(arrived, before))
    matches = {each.name: found for each in arrived if (found := each.whole.info_as(IngestInfo).matches)}
    return Snapshot(folder=folder, parts=parts, fields=fields, schemas=schemas, matches=matches)


def _examples(sources: Sequence[str], partitions: Sequence[Ingested]) -> set[int]:
    """Choose the positions of each source's example partitions, among those that have rows."""
    by_source: dict[str, list[int]] = {}
    for position, (source, partition) in enumerate(zip(sources, partitions, strict=True)):
        if partition.whole.info_as(IngestInfo).profile:
            by_source.setdefault(source, []).append(position)
    chosen: set[int] = set()
    for positions in by_source.values():
        older = positions[:-_LATEST]
        spread = np.linspace(0, len(older), _EARLIER, endpoint=False).astype(int) if older else ()
        chosen.update(positions[-_LATEST:], (older[each] for each in spread))
    return chosen


def _merged(partitions: Sequence[Ingested], baseline: Snapshot | None) -> Profile:
    """Add up all partitions' profiles, starting from the baseline's sum where it can be used.

    Profiles cannot be subtracted, so all are added again once a partition has left or changed.
    """
    total, included = ProfileSum(), Counter(each.digest for each in (baseline.parts if baseline else ()))
    if baseline and included <= Counter(each.whole.digest for each in partitions):
        total.add(baseline.merged)
    else:
        included.clear()
    for partition in partitions:
        included[partition.whole.digest] -= 1
        if included[partition.whole.digest] < 0:
            total.add(profile_of(partition.whole))
    return total.total()


def _schema_of(partition: Ingested) -> Schema:
    """Ask the source for all of a partition's columns, whether or not the spec uses them."""
    return {each.name: _family(each.type) for each in partition.task.source.schema(partition.task.partition)}


def _family(kind: pa.DataType) -> str:
    """Name a type's family, or return "" if the type is unknown because the column is empty.

    Families are coarse, because exports turn integers into floats as soon as one is missing.
    """
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return _family(kind.storage_type)
    if types.is_dictionary(kind):
        return _family(kind.value_type)
    if is_list(kind):
        return (inner := _family(kind.value_type)) and f"lists of {inner}"
    families = {
        "": types.is_null(kind),
        "text": is_text(kind),
        "bytes": is_bytes(kind),
        "booleans": types.is_boolean(kind),
        "numbers": types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind),
        "times": types.is_temporal(kind),
    }
    return next((name for name, fits in families.items() if fits), "nested values")
