"""How the training data spelt its cells, which a model keeps so that one row alone is read the same way."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from pydantic import Field

from shardmill.reading.cells import EITHER_MARK, LIKELY_POINT, MISSING, Habits
from shardmill.reading.typed_rows import habits_of
from shardmill.sources.base import Source
from shardmill.sources.registry import SOURCES, format_of
from shardmill.spec.sources import SourceSpec
from shardmill.store.records import Record, Settled


class SourceDialect(Record):
    """One source's format, and those of its options that say what a cell means."""

    format: str
    missing: list[str] | None = None
    trim: bool | None = None
    decimal: str | None = None
    units: dict[str, str] = Field(default_factory=dict)
    constants: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def of(cls, format_name: str, spec: SourceSpec) -> "SourceDialect":
        """Take the options from a source's entry in the spec."""
        return cls.model_validate(spec.model_dump() | {"format": format_name})

    @property
    def kind(self) -> type[Source]:
        """The class that read the source."""
        return next(each for each in SOURCES if each.name == self.format)


class Dialect(Record):
    """The options of all training sources, and what their rows settled that the options left open."""

    sources: list[SourceDialect]
    settled: Settled = Field(default_factory=Settled)

    @classmethod
    def from_provenance(cls, sources: Iterable[Mapping[str, Any]], partitions: Sequence[str]) -> "Dialect":
        """Make do with what a version's record says, for a model that holds no dialect of its own."""

        def format_name(keys: Mapping[str, Any]) -> str:
            if "path" not in keys:
                return "arrays" if "arrays" in keys else "postgres"
            by_suffix = (format_of(PurePath(name)) for name in (keys["path"], *partitions))
            return keys.get("format") or next(filter(None, by_suffix), "parquet")

        recorded = [SourceDialect(**{**keys, "format": format_name(keys)}) for keys in sources]
        return cls(sources=recorded or [SourceDialect(format="csv")])

    @property
    def decimal(self) -> str:
        """The decimal mark, or how to read each cell by its own if there were both or none for sure."""
        marks = {*self.settled.decimals, *filter(None, (each.decimal for each in self.sources))}
        if "," in marks:
            return "," if len(marks) == 1 else EITHER_MARK
        return "." if "." in marks else LIKELY_POINT

    @property
    def units(self) -> dict[str, str]:
        """The unit of each column that has one in any source."""
        return {column: unit for each in self.sources for column, unit in each.units.items()}

    @property
    def constants(self) -> dict[str, str]:
        """The constants on which all sources agree, and which a row therefore need not have."""
        first = self.sources[0].constants.items()
        return {
            name: value for name, value in first if all(s.constants.get(name) == value for s in self.sources)
        }

    @property
    def omits_missing_cells(self) -> bool:
        """Whether any source's rows may leave out a column in which they have no value."""
        return any(each.kind.omits_missing_cells for each in self.sources)

    def habits_for(self, source: Source, given: Collection[str]) -> Habits:
        """Return how to read a whole source for the model. The options that are `given` stay the source's.

        What is missing or trimmed is as in training. The decimal mark and the order of dates describe a file,
        so those of training decide only what the source's own rows leave in doubt.
        """
        usual = self.settled.model_copy(update={"decimals": [self.decimal] * (self.decimal in (".", ","))})
        own = replace(habits_of(source), usual=usual)
        alike = [each for each in self.sources if each.format == source.name]
        if any((each.missing, each.trim) != (alike[0].missing, alike[0].trim) for each in alike):
            return own  # only the spec can tell which of them this source is like
        trained = Dialect(sources=alike or self.sources).habits()
        trim = trained.trim or (source.hand_typed and not alike)
        return replace(
            own,
            hand_typed=own.hand_typed or trained.hand_typed,
            missing=own.missing if "missing" in given else trained.missing,
            trim=own.trim if "trim" in given else trim,
        )

    def habits(self) -> Habits:
        """Return habits that read each cell by itself. It is missing, or trimmed, if any source says so."""
        listed = [each.missing for each in self.sources if each.missing is not None]
        has_defaults = any(each.kind.hand_typed and each.missing is None for each in self.sources)
        missing = sorted(set(MISSING if has_defaults else ()).union(*listed)) if listed else None
        trim = any(each.kind.hand_typed if each.trim is None else each.trim for each in self.sources)
        return Habits(has_defaults, missing, trim, self.decimal, usual=self.settled, is_fixed=True)
