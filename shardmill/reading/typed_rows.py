"""Turn a source's batches into typed columns, setting aside the rows that cannot be read."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import arrays, limits
from shardmill.errors import DataError, SpecError, suggest
from shardmill.reading import formulas, numbers, spark_vectors
from shardmill.reading.alike import convert_alike
from shardmill.reading.cells import EITHER_MARK, LIKELY_POINT, Habits, Unreadable, decoded
from shardmill.reading.conversion import convert, too_long
from shardmill.reading.fields import Field, Reading
from shardmill.reading.images import image_folders, in_decodable_parts
from shardmill.reading.splits import assign_splits
from shardmill.reading.swelling import in_small_parts, without_overlong
from shardmill.sources.base import (
    CLASS_IDS,
    EXACT_DIGITS,
    NO_CLASS,
    Batch,
    Partition,
    Reject,
    Source,
    match_columns,
    too_many_rejected,
)
from shardmill.spec.checks import ChecksSpec
from shardmill.spec.sources import SPLITS
from shardmill.store.records import Settled

_REJECT_VALUE_CHARACTERS = 200
_HOPELESS_ROWS = 10_000


class MissingColumnError(DataError):
    """A partition lacks a column. That is bad data if only some partitions do, and a bad spec if all do."""


class UnusableColumn(DataError):
    """A column cannot be read as asked, for the `reason`. If that `is_of_type`, none of its values can."""

    column, reason, is_of_type = "", "", False

    def about(self, column: str, reason: str, is_of_type: bool) -> Self:
        """Set the attributes, which are no arguments so that the error can be pickled."""
        self.column, self.reason, self.is_of_type = column, reason, is_of_type
        return self


@dataclass(frozen=True)
class TypedRows:
    """One batch of a source, typed, with the split of each row and the reasons why any were rejected."""

    rows: pa.RecordBatch  # one column for each field, with the rejected rows still in it
    usable: np.ndarray  # which rows were not rejected
    splits: np.ndarray  # each row's position in `SPLITS`
    rejects: list[Reject]
    read: int  # also counts the rows that the source itself rejected, which are not in `rows`
    filtered: int = 0  # the rows that `where` left out. They are not usable, and do not count as read.
    settled: Settled | None = None  # by this batch and those before it in its piece


@dataclass(frozen=True)
class Fault:
    """The rows of a batch that have one fault, and the `cells` of the `column` that a message shows."""

    rows: np.ndarray
    reason: str
    column: str
    cells: pa.Array


def set_aside(faults: Iterable[Fault], usable: np.ndarray, place: Callable[[int], str]) -> list[Reject]:
    """Take the faulty rows out of `usable`, and return them. One with several faults counts for its first."""
    rejects = []
    for fault in faults:
        if (rows := np.flatnonzero(fault.rows & usable)).size:
            usable[rows] = False
            for row, value in zip(rows.tolist(), spelt_cells(fault.cells, rows), strict=True):
                rejects.append(Reject(place(row), fault.reason, fault.column, value))
    return rejects


def refuse_if_hopeless(partition: str, first: TypedRows, max_rejected: float) -> None:
    """Raise DataError if most rows of a large first batch are rejected, rather than read all the rest.

    Someone who has raised `max_rejected` expects bad stretches, so then only the whole partition is judged.
    """
    rejected = len(first.rejects)
    if rejected >= max(_HOPELESS_ROWS, first.read / 2) and max_rejected <= ChecksSpec().max_rejected:
        refusal = too_many_rejected(partition, rejected, first.read, max_rejected, first.rejects[0])
        raise DataError(f"{refusal} The rest was not read.")


def habits_of(source: Source) -> Habits:
    """Return how a source spells things, as far as its kind and its options say."""
    return Habits(source.hand_typed, source.spec.missing, source.spec.trim, source.spec.decimal)


class PartitionReader:
    """Reads the pieces of one partition as typed rows.

    Making one checks that the partition has the columns in use, and that their types can serve.
    """

    def __init__(self, source: Source, partition: Partition, reading: Reading) -> None:
        self._source, self._partition, self._reading = source, partition, reading
        self._schema = source.schema(partition)
        stored = self._schema.names
        if len(stored) > limits.COLUMNS:
            raise DataError(f"{partition.name} has {len(stored):,} columns; the limit is {limits.COLUMNS:,}.")
        # A column in the file wins over a folder of the same name: it has its true type.
        in_file = match_columns(partition.values, stored, partition.name)
        self._constants = {name: value for name, value in partition.values.items() if name not in in_file}
        if clash := sorted(in_file.keys() & source.spec.constants.keys()):
            raise DataError(f"{partition.name} has a column {clash[0]!r} already; rename the constant.")
        vectors = [name for name in spark_vectors.vectors_among(stored) if name not in stored]
        present = [*stored, *vectors, *self._constants]
        wanted = [*reading.columns, *(name for field in reading.fields for name in field.source_columns)]
        self._names = match_columns(wanted, present, partition.name)
        self.is_empty = not stored
        for name in reading.columns:
            if name not in self._names and not self.is_empty:
                hint = source.missing_column_hint(partition, name) or suggest(name, present)
                raise MissingColumnError(f"{partition.name} has no column {name!r}. {hint}")
        # What `read` gives. An optional field is left out if the partition lacks a column for it.
        self.fields = [each for each in reading.own_fields if self._names.keys() >= {*each.source_columns}]
        wholes = [] if self.is_empty else [*filter(None, [reading.where]), *reading.derived_key]
        parts = {part.name: part for each in (*wholes, *self.fields) for part in each.with_operands()}
        self._fields = [each for each in parts.values() if not each.formula]  # those that the source holds
        self._derived = [each for each in parts.values() if each.formula]
        self._exact = {column.name for column in self._schema if column.metadata == EXACT_DIGITS}
        self._class_ids = {column.name for column in self._schema if column.metadata == CLASS_IDS}
        units = match_columns(source.spec.units, present, partition.name)
        self._units = {column: source.spec.units[name] for name, column in units.items()}
        used = set(self._names.values())
        # By the name in use. Without their indices, a vector's values need their zeros put back.
        self._vectors = {name: name for name in vectors if name in used}
        self._vectors |= {
            f"{name}.values": name
            for name in vectors
            if f"{name}.values" in used and f"{name}.indices" not in used
        }
        self._check_label_is_no_input()
        self._check_types()

    def _check_label_is_no_input(self) -> None:
        """Refuse a feature that reads the label's column by another spelling, which the spec hides."""
        labels = {self._names[field.column] for field in self._fields if field.name == "label"}
        for field in self._fields:
            is_input = field.name.isidentifier() and field.name not in ("label", "weight")
            if is_input and field.kind != "keep" and self._names[field.column] in labels:
                raise SpecError(f"features.{field.name} is the label column; remove it, or make it `keep`.")

    def _check_types(self) -> None:
        """Convert an empty column of each stored type, so that an unusable one is refused before any row."""
        types = {field.name: field.type for field in self._schema}
        for field in self._fields:
            kind = types.get(self._names[field.column], pa.string())
            if not arrays.is_text(kind):
                with self._explained(field):
                    convert(pa.nulls(0, kind), field, Habits())

    def read(self, piece: Any, habits: Habits | None = None) -> Iterator[TypedRows]:
        """Yield the typed batches of one piece. Raise DataError if a whole column is unusable.

        `habits` take the place of the source's own, and are not changed.
        """
        habits = replace(habits or habits_of(self._source), date_formats={})
        if not habits.is_fixed:
            habits.folders = image_folders(self._source, self._partition)
        used = set(self._names.values()).union(*map(spark_vectors.parts_of, self._vectors.values()))
        stored = [name for name in self._schema.names if self._reading.hashes_whole_rows or name in used]
        images = {self._names[field.column] for field in self._fields if field.kind == "image"}
        batches = in_small_parts(
            self._source.read(self._partition, piece, stored), self._vectors.values(), images
        )
        for batch in in_decodable_parts(batches, self.fields):
            yield self._type(batch, habits)

    def _type(self, batch: Batch, habits: Habits) -> TypedRows:
        """Type one batch, compute its derived columns, and apply `where`."""
        count = batch.rows.num_rows
        cells = _by_name(batch.rows)
        for name, value in self._constants.items():
            entry = pa.array([value], pa.string())
            cells[name] = pa.DictionaryArray.from_arrays(np.zeros(count, np.int8), entry)
        overlong = {}
        for name, column in cells.items():  # first, since even hashing such a list takes gigabytes
            cells[name], overlong[name] = without_overlong(column)
        inputs = {}
        for field in self._fields:
            with self._explained(field, batch):
                inputs[field.name] = self._input(field, cells)
        inputs |= self._parse_plain_numbers(inputs, habits, batch)
        typed: dict[str, pa.Array] = {}
        faults: dict[str, list[Fault]] = {}
        usual = (each for each in self._fields if self._names[each.column] not in self._class_ids)
        alike = (
            convert_alike(((each, inputs[each.name]) for each in usual), habits) if habits.is_fixed else {}
        )
        for field in self._fields:
            name = self._names[field.column]
            raw = cells.get(name, inputs[field.name])
            if field.kind == "token" and self._reading.split is None and arrays.is_text(raw.type):
                # Once, for both the tokens and the split hash.
                inputs[field.name] = raw = cells[name] = arrays.plain(raw).dictionary_encode()
            if field.name in alike:
                typed[field.name], found = alike[field.name]
            else:
                with self._explained(field, batch):
                    typed[field.name], found = convert(
                        inputs[field.name], field, self._habits_of(name, habits)
                    )
            if (long_rows := overlong.get(name)) is not None:
                found.insert(0, (long_rows, too_long()))
            faults[field.name] = [Fault(rows, reason, name, raw) for rows, reason in found]
        for field in self._derived:
            with self._explained(field, batch):
                typed[field.name], faults[field.name] = _derive(field, typed, faults, habits, count)

        reading, usable, rejects, filtered = self._reading, np.ones(count, bool), list(batch.rejects), 0
        if reading.where:  # first, so that a row which is not wanted need not be readable
            rejects += set_aside(faults[reading.where.name], usable, batch.place)
            filtered = int((unwanted := usable & ~arrays.flags(typed[reading.where.name])).sum())
            usable &= ~unwanted
        for field in (*self.fields, *reading.derived_key):
            rejects += set_aside(faults[field.name], usable, batch.place)
        rows = pa.record_batch({field.name: typed[field.name] for field in self.fields})
        splits, read = self._splits(cells, typed, habits, count), count + len(batch.rejects) - filtered
        settled = Settled(
            decimals=[habits.decimal] if habits.decimal else [LIKELY_POINT] * habits.has_points,
            date_formats={name: formats for name, formats in habits.date_formats.items() if formats},
            class_ids=[*self._class_ids.intersection(self._names.values())],
        )
        return TypedRows(rows, usable, splits, rejects, read, filtered, settled)

    def _input(self, field: Field, cells: Mapping[str, pa.Array]) -> pa.Array:
        """Return the cells that a field is to parse. The split hash goes by the stored ones."""
        name = self._names[field.column]
        if name in self._vectors:
            return spark_vectors.dense(cells, self._vectors[name])
        _check_cell_sizes(cells[name])
        has_unit = name in self._units and field.kind in ("number", "integer", "cells")
        return numbers.without_unit(cells[name], self._units[name]) if has_unit else cells[name]

    def _habits_of(self, column: str, habits: Habits) -> Habits:
        """Return the source's habits, with what its schema says of one column."""
        if column in self._class_ids:
            return replace(habits, missing=[*(habits.missing or ()), NO_CLASS])
        return replace(habits, decimal=".") if column in self._exact else habits

    def _parse_plain_numbers(
        self, inputs: Mapping[str, pa.Array], habits: Habits, batch: Batch
    ) -> dict[str, pa.Array]:
        """Return, already parsed, the number fields whose text needs no interpreting.

        If any field's text may have a decimal comma, this first settles the mark in `habits`.
        """
        text = {}
        for field in self._fields:
            name = self._names[field.column]
            if field.kind in ("number", "integer") and not field.is_list and name not in self._exact:
                column = arrays.plain(inputs[field.name])
                if arrays.is_text(column.type):
                    with self._explained(field):
                        text[field] = decoded(column)
        quick = {field: numbers.quick_numbers(column, habits) for field, column in text.items()}
        if habits.decimal is None:
            slow = [column for field, column in text.items() if quick[field] is None]
            hints = (pc.any(pc.match_substring_regex(each, r",|\.\d{3}\.")).as_py() for each in slow)
            if batch.may_use_decimal_comma or any(hints):
                with self._explained(None, batch):
                    numbers.settle_decimal(((field.column, column) for field, column in text.items()), habits)
        if habits.decimal == ",":
            return {}
        parsed = {field: found for field, found in quick.items() if found is not None}
        if habits.decimal is None and not habits.has_points:
            habits.has_points = any((found > np.floor(found)).any() for found in parsed.values())
        return {field.name: pa.array(found) for field, found in parsed.items() if field.kind == "number"}

    def _splits(
        self, cells: Mapping[str, pa.Array], typed: Mapping[str, pa.Array], habits: Habits, count: int
    ) -> np.ndarray:
        """Return each row's position in `SPLITS`. A derived column counts only if `split.key` names it."""
        reading = self._reading
        if reading.split:
            return np.full(count, SPLITS.index(reading.split), np.int8)
        if reading.key:
            derived = {field.column: typed[field.name] for field in reading.derived_key}
            key = (derived[name] if name in derived else cells[self._names[name]] for name in reading.key)
            cells = {f"key {n}": each for n, each in enumerate(key)}
        return assign_splits(cells, habits, reading.eval_share, reading.test_share)

    @contextmanager
    def _explained(self, field: Field | None, batch: Batch | None = None) -> Iterator[None]:
        """Turn Unreadable into a DataError that names the partition, and the row and column if known."""
        try:
            yield
        except Unreadable as error:
            place = f", {batch.place(error.row)}" if batch and error.row is not None else ""
            if field is None:
                raise DataError(f"{self._partition.name}{place}: {error}.") from None
            text = f"{self._partition.name}{place}: cannot use column {field.column!r}: {error}."
            raise UnusableColumn(text).about(field.column, str(error), is_of_type=batch is None) from None


def _derive(
    field: Field, typed: Mapping[str, pa.Array], faults: Mapping[str, list[Fault]], habits: Habits, count: int
) -> tuple[pa.Array, list[Fault]]:
    """Compute and type a derived field. Its faults are its operands', and then its own."""
    assert field.formula is not None
    operands, found = {}, []
    for operand in field.formula.operands:
        name, unfit = operand.field.name, np.zeros(count, bool)
        cells, misfits = formulas.as_operand(typed[name], operand)
        raw = faults[name][-1].cells if faults[name] else typed[name]
        for fault in (*faults[name], Fault(misfits, "does not fit", operand.field.column, raw)):
            unfit |= fault.rows
            use = "" if operand.field.formula else f", and {field.column!r} takes it as {operand.type}"
            found += [] if operand.is_lenient else [replace(fault, reason=fault.reason + use)]
        operands[operand.name] = cells.take(pa.array(np.arange(count), mask=unfit)) if unfit.any() else cells
    cells, failed = formulas.compute(field.formula, operands, count)
    shown = pa.StructArray.from_arrays(list(operands.values()), list(operands)) if operands else cells
    found.append(Fault(failed, "cannot be computed", field.column, shown))
    # Text that an expression gives may keep the source's decimal comma, or have a point in its place.
    mark = {".": ".", ",": EITHER_MARK}.get(habits.decimal or "", LIKELY_POINT)
    habits = replace(habits, hand_typed=False, missing=None, trim=None, decimal=mark)
    values, own = convert(cells, field, habits)
    return values, found + [Fault(rows, reason, field.column, cells) for rows, reason in own]


def _by_name(rows: pa.RecordBatch) -> dict[str, pa.Array]:
    """Return the columns by name, with a prime added to a name that repeats.

    Names can repeat only among unused columns, which still count towards the split hash.
    """
    cells: dict[str, pa.Array] = {}
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        while name in cells:
            name += "'"
        cells[name] = column
    return cells


def _check_cell_sizes(cells: pa.Array) -> None:
    """Raise Unreadable if a cell of text or bytes is larger than the limit."""
    if cells.get_total_buffer_size() <= limits.CELL_BYTES:
        return
    cells = arrays.first_values(cells) if arrays.is_feature(cells.type) else arrays.plain(cells)
    if arrays.is_text(cells.type) or arrays.is_bytes(cells.type):
        sizes = pc.binary_length(cells).fill_null(0).to_numpy()
        if sizes.max(initial=0) > limits.CELL_BYTES:
            row, limit = int(sizes.argmax()), limits.CELL_BYTES // limits.MIB
            raise Unreadable(f"a cell has {sizes[row]:,} bytes, and the limit is {limit} MiB", row)


def spelt_cells(cells: pa.Array, rows: np.ndarray) -> list[str | None]:
    """Return the cells of the given rows as short text, for the rejects file."""
    chosen = arrays.plain(cells).take(rows)
    if arrays.is_list(chosen.type):
        chosen = pc.list_slice(chosen, 0, _REJECT_VALUE_CHARACTERS, return_fixed_size_list=False)
    if pa.types.is_temporal(chosen.type):  # Python's own times end with the year 9999
        chosen = chosen.cast(pa.string())
    return [None if value is None else str(value)[:_REJECT_VALUE_CHARACTERS] for value in chosen.to_pylist()]
