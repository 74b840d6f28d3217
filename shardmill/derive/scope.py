"""Give expressions their types, and refuse those that cannot work, before any partition is ingested."""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from shardmill.derive import plans
from shardmill.derive.definitions import (
    NOT_REPEATABLE,
    OF_OTHER_ROWS,
    Definitions,
    Expression,
    plain_words,
)
from shardmill.derive.sample import Guess, Sample
from shardmill.errors import SpecError, suggest
from shardmill.features.registry import feature_field
from shardmill.reading import formulas, spark_vectors
from shardmill.reading.cells import Habits, Unreadable
from shardmill.reading.conversion import convert
from shardmill.reading.fields import Field, Formula, Operand
from shardmill.sources.base import match_columns, plain_name
from shardmill.spec.features import FeatureSpec, Timestamp

# What a column is read as if one of these casts is written directly on it.
_CAST_TO = {
    **dict.fromkeys(["VARCHAR", "TEXT", "STRING"], "VARCHAR"),
    **dict.fromkeys(["DOUBLE", "FLOAT", "FLOAT4", "FLOAT8", "REAL", "DECIMAL", "NUMERIC"], "DOUBLE"),
}
_SPELT_KINDS = ("token", "text", "keep", "image")
_MOST_TRIES = 200  # of types for one expression's columns
_ADVICE = {
    "volatile": f"this {NOT_REPEATABLE}",
    "aggregates are not": f"this holds an aggregate, and an expression {OF_OTHER_ROWS}",
    "without an explicit time zone": (
        "this mixes a time that has a zone with one that has none. Convert one, as in "
        "`departed AT TIME ZONE 'America/New_York'`"
    ),
}


class _Unfit(Exception):
    """An expression does not work with the types that were tried. The message names its key."""


class Scope:
    """The columns of the rows or of one table: those of its sources, and the derived ones.

    `features` are the spec's features that read it. A timestamp feature says how its column is spelt.
    """

    def __init__(self, definitions: Definitions, sample: Sample, features: Mapping[str, FeatureSpec]) -> None:
        self.definitions, self.sample = definitions, sample
        self._stamps = {
            plain_name(each.column or name): each
            for name, each in features.items()
            if isinstance(each, Timestamp)
        }
        self._typed: dict[tuple[Expression, bool], tuple[Formula, str]] = {}

    def check(self) -> None:
        """Raise SpecError if any expression cannot work, even one that nothing uses."""
        for expression in self.definitions:
            self._with_types(expression)

    def has_stored(self, column: str) -> bool:
        """Tell whether the sources have the column. Sources without any rows have every column."""
        sampled = False
        for names in self.sample.columns():
            if match_columns([column], [*names, *spark_vectors.vectors_among(names)], "The data"):
                return True
            sampled = True
        return not sampled

    def require(self, column: str, key: str) -> None:
        """Raise SpecError, naming `key`, unless the column is derived or in the sources."""
        if not self.definitions.find(column):
            self._require_stored(column, key)

    def _require_stored(self, column: str, key: str) -> None:
        if not self.has_stored(column):
            names = [*next(self.sample.columns()), *(each.name for each in self.definitions)]
            is_later = self.definitions.find(column)
            hint = "An expression can use only those above it." if is_later else suggest(column, names)
            where = self.definitions.prefix.rstrip(".") or "the data"
            raise SpecError(f"{key}: {where} has no column {column!r}. {hint}")

    def field(self, field: Field, key: str) -> Field:
        """Return the field with its formula, if its column is derived. `key` is its place in the spec."""
        if not (expression := self.definitions.find(field.column)):
            return field
        formula, sql_type = self._with_types(expression, as_text=field.kind in _SPELT_KINDS)
        if sql_type == "INTERVAL" and field.kind != "cells":
            formula = replace(formula, sql=f"epoch({formula.sql}\n)")
        try:
            convert(plans.no_values(formula), field, Habits())
        except Unreadable as error:
            raise SpecError(f"{key}: cannot use {expression.key}: {error}.") from None
        return replace(field, formula=formula)

    def where(self) -> Field | None:
        """Return the field that says which rows are wanted, if there is a `where`."""
        if not (expression := self.definitions.where):
            return None
        formula, _ = self._with_types(replace(expression, sql=f"({expression.sql}\n) IS TRUE"))
        return Field("", expression.name, "cells", formula=formula).named_by_content()

    def likeliest_type(self, column: str) -> str | None:
        """Return a column's SQL type, or None if the sample has no value to tell it by."""
        if expression := self.definitions.find(column):
            return self._with_types(expression)[1]
        return guess.types[0] if (guess := self._guess(column)).has_values else None

    def holds_fractions(self, column: str) -> bool:
        """Tell whether the column has fractions, which are not text in the source."""
        if expression := self.definitions.find(column):
            return self._with_types(expression, as_text=True)[1] == "DOUBLE"
        return (guess := self._guess(column)).types[0] == "DOUBLE" and not guess.is_text

    def time(self, column: str, key: str) -> tuple[Field, bool | None]:
        """Return the field that reads a column as times, and whether they have a zone, if that is known."""
        self.require(column, key)
        stamp, sql_type = self._stamps.get(plain_name(column)), self.likeliest_type(column)
        field = replace(feature_field("", stamp), column=column) if stamp else Field("", column, "timestamp")
        is_time = sql_type is None or sql_type.startswith(("TIMESTAMP", "DATE"))
        if not (is_time or field.unit or field.format):
            raise SpecError(
                f"{key}: {column!r} holds {sql_type}, not times. Under `derive`, make a time of it with "
                "strptime(…), or with to_timestamp(…) for seconds since 1970."
            )
        if stamp and (stamp.unit or "timezone" in stamp.model_fields_set):
            return self.field(field, key), True
        is_zoned = sql_type == "TIMESTAMPTZ" if sql_type else None
        return self.field(replace(field, zoned=is_zoned), key), is_zoned

    def _guess(self, column: str) -> Guess:
        return self.sample.guess(column, self._time_format(column))

    def _time_format(self, column: str) -> str | None:
        stamp = self._stamps.get(plain_name(column))
        return stamp.format if stamp and not self.definitions.find(column) else None

    def _with_types(self, expression: Expression, as_text: bool = False) -> tuple[Formula, str]:
        """Return the expression with the types that suit it best, and the type of its result.

        `as_text` says that the result will be spelt, as a category or a key is.
        """
        if (expression, as_text) not in self._typed:
            guesses = self._guesses(expression)
            types = self._likeliest_types(expression, guesses)
            types = self._least_lossy(expression, types, guesses, as_text)
            types = self._widened(expression, types, guesses, as_text)
            self._typed[expression, as_text] = self._formula(expression, types)
        return self._typed[expression, as_text]

    def _likeliest_types(self, expression: Expression, guesses: Mapping[str, Guess]) -> dict[str, str]:
        """Return the first types with which the expression works, or raise SpecError."""
        first_fault = None
        for types in itertools.islice(_choices(guesses), _MOST_TRIES):
            try:
                self._formula(expression, types)
            except _Unfit as fault:
                first_fault = first_fault or fault
            else:
                return types
        raise SpecError(str(first_fault))

    def _least_lossy(
        self, expression: Expression, types: dict[str, str], guesses: Mapping[str, Guess], as_text: bool
    ) -> dict[str, str]:
        """Leave as text what is only used as text, and read as numbers the codes that are put in order.

        Otherwise `zip || '-'` would drop a later leading zero, and '95' would be greater than '100'.
        """

        def loss(types: Mapping[str, str]) -> tuple[float, int]:
            try:
                formula, result = self._formula(expression, types)
            except _Unfit:
                return math.inf, 0
            is_spelt = as_text and not result.startswith("VARCHAR")
            return plans.orderings_of_text(formula), plans.spellings(formula) + is_spelt

        cast = {column for part in expression.with_parts() for column in part.casts}
        free = {column: each.types for column, each in guesses.items() if each.is_text and column not in cast}
        for sql_type in ("BIGINT", "VARCHAR"):
            movable = [column for column, choices in free.items() if sql_type in choices]
            for columns in (movable, *([each] for each in movable)):
                types = min(types, types | dict.fromkeys(columns, sql_type), key=loss)
        return types

    def _guesses(self, expression: Expression) -> dict[str, Guess]:
        """Return the types to try for each source column. A cast on a column says what to try first."""
        guesses: dict[str, Guess] = {}
        for part in expression.with_parts():
            for column in (name for name, earlier in part.uses.items() if not earlier):
                self._require_stored(column, part.key)
                guess = guesses.setdefault(column, self._guess(column))
                if (cast := part.casts.get(column)) and "VARCHAR" in guess.types:
                    wanted = _CAST_TO.get(cast.type, guess.types[0])
                    guesses[column] = replace(guess, types=tuple(dict.fromkeys([wanted, *guess.types])))
        return guesses

    def _widened(
        self, expression: Expression, types: dict[str, str], guesses: Mapping[str, Guess], as_text: bool
    ) -> dict[str, str]:
        """Take whole numbers as DOUBLE where that changes nothing, so that a later 2.5 is not rejected."""

        def uses(types: Mapping[str, str]) -> int:
            formula, result = self._formula(expression, types)
            return plans.uses_of_doubles(formula) + (as_text and result.startswith("DOUBLE"))

        for column, guess in guesses.items():
            if types[column] == "BIGINT" and guess.may_get_fractions:
                with suppress(_Unfit):
                    types = min(types | {column: "DOUBLE"}, types, key=uses)
        return types

    def _formula(self, expression: Expression, types: Mapping[str, str]) -> tuple[Formula, str]:
        """Return the expression with these types for the source's columns, and the type of its result."""
        import duckdb

        operands = []
        for name, earlier in expression.uses.items():
            if earlier:
                formula, sql_type = self._formula(earlier, types)
                field = Field("", earlier.name, "cells", formula=formula).named_by_content()
            else:
                sql_type, guess = types[name], self._guess(name)
                is_whole = guess.has_values and guess.types[0] == "BIGINT"
                field = formulas.operand_field(name, sql_type, self._time_format(name), is_whole)
            is_lenient = not earlier and name in expression.casts and expression.casts[name].is_lenient
            operands.append(Operand(name, sql_type, field, is_lenient))
        formula = Formula(expression.sql, tuple(operands))
        try:
            result = plans.result_type(formula)
        except duckdb.Error as error:
            words = plain_words(error)
            if advice := next((advice for phrase, advice in _ADVICE.items() if phrase in words), None):
                raise SpecError(f"{expression.key}: {advice}.") from None
            taken = ", ".join(f"{each.name} as {each.type}" for each in operands)
            raise _Unfit(f"{expression.key}: {words}." + f" It takes {taken}." * bool(taken)) from None
        return formula, result


def _choices(guesses: Mapping[str, Guess]) -> Iterator[dict[str, str]]:
    """Yield a type for each column: first the likeliest of all, then with one other, then with two."""
    likeliest = {column: guess.types[0] for column, guess in guesses.items()}
    doubtful = [column for column, guess in guesses.items() if len(guess.types) > 1]
    for count in range(len(doubtful) + 1):
        for columns in itertools.combinations(doubtful, count):
            for others in itertools.product(*(guesses[column].types[1:] for column in columns)):
                yield likeliest | dict(zip(columns, others, strict=True))
