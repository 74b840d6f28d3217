"""What must be read from the sources for a spec, and as what.

A field holds only what typing a cell depends on. Scaling and vocabulary options are left out, so that
changing them reads no source again.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal

from pydantic import TypeAdapter

from shardmill.spec.pipeline import Spec
from shardmill.storage.files import hash_json

# The ways to parse a cell, which feature types share. Typed, a number or a timestamp is float64 with NaN for
# missing, a token is bytes in a dictionary with "" for missing, and text is a list of tokens. With
# "cells", nothing is parsed.
Kind = Literal["number", "integer", "token", "timestamp", "text", "image", "keep", "cells"]
# The field by which windows and time splits place a row. No feature can have this name.
TIME = "@time"
# The keys that a field's attributes are stored under, in their order. Renaming an attribute changes none of
# them, and a new attribute goes last.
_STORED_KEYS = "name column kind is_list size required wrap format unit timezone shape raw"
# These are stored only where they are set, and under their attributes' names, as is all that they hold.
_OPTIONAL_KEYS = ("zoned", "formula", "lookup")


@dataclass(frozen=True)
class Field:
    """One typed column: its `name` in a chunk, the source `column` that it is read from, and how.

    A field says all that its values depend on, so two equal fields hold the same values in any spec.
    """

    name: str
    column: str
    kind: Kind
    is_list: bool = False
    size: int | None = None  # a list must have exactly so many values, or none
    required: bool = False  # a row without it is rejected
    wrap: bool = False  # a plain cell counts as a list of one, as in a tf.Example
    format: str | None = None  # this, `unit` and `timezone` are a timestamp feature's options
    unit: str | None = None
    timezone: str = "UTC"
    shape: tuple[int, ...] = ()  # of an image or a list
    raw: bool = False  # an image or text stays as the exported model takes it: checked, but not taken apart
    zoned: bool | None = None  # whether each time must name its zone, or must not; with None, either may
    formula: "Formula | None" = None  # computes the cells, if `column` is a derived one
    lookup: "Lookup | None" = None  # finds the cells in a table

    def as_json(self) -> dict[str, Any]:
        """Return the field as cache keys and the store hold it."""
        stored = dict(zip(_STORED_KEYS.split(), vars(self).values(), strict=False))
        if given := {key for key in _OPTIONAL_KEYS if getattr(self, key) is not None}:
            stored |= _adapter().dump_python(self, mode="json", include=given, exclude_defaults=True)
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Field":
        """Read what `as_json` gave. Attributes that were added since then take their defaults."""
        if stored.keys() & _OPTIONAL_KEYS:
            return _adapter().validate_python(stored)
        values: list[Any] = [tuple(each) if isinstance(each, list) else each for each in stored.values()]
        return cls(*values)

    def named_by_content(self) -> "Field":
        """Return the field under a name that it shares with equal fields only, and with no feature."""
        return replace(self, name=f"{self.column}@{hash_json(replace(self, name='').as_json())[:8]}")

    def with_operands(self) -> Iterator["Field"]:
        """Yield all fields that this one is computed from, each after its own operands, and then this one."""
        for operand in self.formula.operands if self.formula else ():
            yield from operand.field.with_operands()
        yield self

    @property
    def own_parts(self) -> tuple["Field", ...]:
        """What must be read of the row itself: this field, or else the key and time of its lookup."""
        return self.lookup.join.row_fields if self.lookup else (self,)

    @property
    def source_columns(self) -> list[str]:
        """The columns of the row's source that the field depends on."""
        return [each.column for part in self.own_parts for each in part.with_operands() if not each.formula]

    @property
    def has_statistics(self) -> bool:
        """Whether ingest writes partial statistics of the field's train rows, for analyze to merge."""
        return self.kind not in ("keep", "image") and not (self.wrap or self.raw)


@cache
def _adapter() -> TypeAdapter[Field]:
    return TypeAdapter(Field)


@dataclass(frozen=True)
class Operand:
    """A column that an expression uses: its `name` there, its SQL `type`, and the field that gives it."""

    name: str
    type: str
    field: Field
    is_lenient: bool = False  # a cell that does not fit is NULL, as `TRY_CAST` asks, and rejects no row


@dataclass(frozen=True)
class Formula:
    """A DuckDB expression of one row."""

    sql: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Join:
    """How a row finds its rows in a table. A table without `time` has one row for each key."""

    table: str
    row_key: tuple[Field, ...]
    table_key: tuple[Field, ...]
    row_time: Field | None = None
    time: Field | None = None
    known: Field | None = None
    where: Field | None = None

    @property
    def row_fields(self) -> tuple[Field, ...]:
        """What is read of each row."""
        return (*self.row_key, *filter(None, [self.row_time]))


@dataclass(frozen=True)
class Lookup:
    """What a field takes from the table rows that are visible and at most `reach` seconds old.

    Without an `aggregate`, that is the `value` of the latest. Without a `value`, an aggregate takes all rows.
    """

    join: Join
    value: Field | None = None
    aggregate: str | None = None
    reach: float | None = None
    length: int | None = None  # the most values of a list


@dataclass(frozen=True)
class TableUse:
    """The fields that are looked up through one join, by their names."""

    join: Join
    lookups: Mapping[str, Lookup]

    @property
    def reach(self) -> float:
        """The most seconds that any of the lookups looks back."""
        return max(each.reach or math.inf for each in self.lookups.values())

    @property
    def values(self) -> tuple[Field, ...]:
        """The table's fields whose values are looked up."""
        return _distinct(each.value for each in self.lookups.values())

    @property
    def reading(self) -> "Reading":
        """How the table's own rows are read."""
        join = self.join
        fields = _distinct([*join.table_key, join.time, join.known, *self.values])
        return Reading(fields, "train", where=join.where, of_table=join)


def table_uses(fields: Iterable[Field]) -> list[TableUse]:
    """Group the fields that are looked up by their joins, in the order of the tables' names."""
    joins: dict[Join, dict[str, Lookup]] = {}
    for field in fields:
        if field.lookup:
            joins.setdefault(field.lookup.join, {})[field.name] = field.lookup
    return sorted((TableUse(*each) for each in joins.items()), key=lambda use: use.join.table)


def _distinct(fields: Iterable[Field | None]) -> tuple[Field, ...]:
    return tuple(sorted({each.name: each for each in fields if each}.values(), key=lambda each: each.name))


@dataclass(frozen=True)
class Reading:
    """How the rows of one source become typed columns and splits."""

    fields: tuple[Field, ...]
    split: str | None = None  # of all the rows; with None, a hash places each
    eval_share: float = 0.0
    test_share: float = 0.0
    key: tuple[str, ...] = ()  # the columns to hash, or else all of them
    # A `preprocessing_fn` may compute the label or weight, so the source need not hold them.
    optional: tuple[str, ...] = ()
    where: Field | None = None  # only the rows for which it is true are taken
    derived_key: tuple[Field, ...] = ()  # those of `key` that are derived, and not in the source
    of_table: Join | None = None  # if the rows are a table's

    @cached_property
    def uses(self) -> list[TableUse]:
        """The fields that are looked up, by their joins."""
        return table_uses(self.fields)

    @cached_property
    def own_fields(self) -> tuple[Field, ...]:
        """The fields that are read of the source itself, with the keys and times of any lookups."""
        return tuple({part.name: part for field in self.fields for part in field.own_parts}.values())

    @cached_property
    def needs_tensorflow(self) -> bool:
        """Whether reading may import TensorFlow, which decodes images."""
        return any(field.kind == "image" for field in self.fields)

    @property
    def is_final(self) -> bool:
        """Whether later stages take the rows as they are read, so that they need statistics."""
        return not self.uses and not self.of_table

    def needs(self, field: Field) -> bool:
        """Tell whether the source must have what the field reads. It must always have a lookup's key."""
        return field.name not in self.optional or bool(field.lookup)

    @property
    def columns(self) -> list[str]:
        """The source columns that must exist."""
        needed = [field for field in (*self.fields, self.where) if field and self.needs(field)]
        derived = {field.column: field.source_columns for field in self.derived_key}
        key = [name for each in self.key for name in derived.get(each, [each])]
        return list(dict.fromkeys([*(name for field in needed for name in field.source_columns), *key]))

    @property
    def hashes_whole_rows(self) -> bool:
        """Whether a row's split depends on all its columns, so that the unused ones must be read too."""
        return self.split is None and not self.key


def plan_reading(spec: Spec, fields: list[Field], named_split: str | None) -> Reading:
    """Return how to read one source: its fields in order of name, and how its rows get their split.

    `named_split` is the source's own `split`, if it has one.
    """
    optional = ("label", "weight") if spec.transform.preprocessing_fn else ()
    ordered = tuple(sorted(fields, key=lambda field: field.name))
    split = spec.split
    # A source that is named as eval or test replaces that split's default share.
    named = {source.split for source in spec.sources}
    eval_share = 0.0 if "eval" in named and "eval" not in split.model_fields_set else split.eval
    # A split by time moves every night, so it is made later, from the ingested rows.
    if named_split or split.by or not (eval_share or split.test):
        return Reading(ordered, named_split or "train", optional=optional)
    return Reading(ordered, None, eval_share, split.test, tuple(split.key or ()), optional)
