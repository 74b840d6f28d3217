"""The `tables` key, and the keys by which a feature takes its value from a table."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from shardmill.spec.base import OneOrMany, Period, Section, Text
from shardmill.spec.sources import SourceSpec


@dataclass(frozen=True)
class AggregateOptions:
    """What a spec may ask of an aggregate. What it computes is in `shardmill.tables.aggregates`."""

    feature_types: tuple[str, ...] = ("number", "category", "keep")
    takes_any_cell: bool = False  # it asks only whether cells are there or equal, so they need be no numbers
    needs_column: bool = True


_EXTREME = AggregateOptions(("number", "category", "keep", "timestamp"))
AGGREGATE_OPTIONS = {
    "count": AggregateOptions(takes_any_cell=True, needs_column=False),
    "sum": AggregateOptions(),
    "mean": AggregateOptions(),
    "min": _EXTREME,
    "max": _EXTREME,
    "distinct": AggregateOptions(takes_any_cell=True),
    "since": AggregateOptions(takes_any_cell=True, needs_column=False),
    "list": AggregateOptions(("number_list", "category_list")),
}
AggregateName = Literal[tuple(AGGREGATE_OPTIONS)]  # type: ignore[valid-type]


def unless_set(alias: str | None = None) -> Any:
    """Declare an optional key that stored JSON leaves out while it is not set."""
    return Field(default=None, alias=alias, exclude_if=lambda value: value is None)


class TableSpec(Section):
    """One entry of `tables`. `key` maps each of the row's key columns to the table's."""

    sources: Annotated[list[SourceSpec], OneOrMany, Field(min_length=1)]
    key: Annotated[dict[Text, Text], Field(min_length=1)]
    time: Text | None = None
    known: Text | None = None
    within: Period | None = None
    derive: dict[Text, Text] = Field(default_factory=dict)
    where: Text | None = None

    @field_validator("key", mode="before")
    @classmethod
    def _as_mapping(cls, key: Any) -> Any:
        names = key if isinstance(key, list) else [key]
        if isinstance(key, dict) or not all(isinstance(each, str | int | float) for each in names):
            return key
        return {name: name for name in names}

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        for key in ("known", "within"):
            if getattr(self, key) and not self.time:
                raise ValueError(f"`{key}` needs `time`, the column that says when each row happened")
        for key in ("split", "window"):
            if any(getattr(source, key) for source in self.sources):
                raise ValueError(f"a table's sources take no `{key}`; use `where`, `within` or `over`")
        return self
