"""Read, derive, look up and score rows that are in memory. Each row fares as it would alone."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from shardmill.arrays import flags, floats, is_list, lengths_of, sum_by_row
from shardmill.errors import DataError
from shardmill.reading.fields import Field, Reading
from shardmill.reading.typed_rows import PartitionReader, UnusableColumn, set_aside, spelt_cells
from shardmill.serving.dialect import Dialect
from shardmill.serving.given_rows import GivenRows, Wanted
from shardmill.serving.loaded_model import LoadedModel
from shardmill.serving.scoring import score_rows
from shardmill.sources.base import CLASS_IDS, Batch, Partition, Reject, Source, match_columns
from shardmill.spec.sources import SourceSpec
from shardmill.storage.files import StorePath
from shardmill.storage.fingerprints import Fingerprints
from shardmill.tables.finding import with_values
from shardmill.tables.held import HeldTable

# At once, so that neither the typed cells nor the rows of a table that they reach take much memory.
_BATCH_ROWS = 65_536


@dataclass(frozen=True)
class Scores:
    """The outputs for some of the given rows, with those rows' positions."""

    positions: np.ndarray
    outputs: pa.RecordBatch


class _InMemory(Source):
    """Stands in for a source, so that `PartitionReader` serves. A partition's location is its schema."""

    def partitions(self, fingerprints: Fingerprints) -> list[Partition]:
        return []

    def schema(self, partition: Partition) -> pa.Schema:
        return partition.location

    def pieces(self, partition: Partition) -> list[Any]:
        return []

    def read(self, partition: Partition, piece: pa.RecordBatch, columns: Sequence[str]) -> Iterator[Batch]:
        yield Batch(piece, str)


class RowScorer:
    """A model with all that it needs to score raw rows. Any number of threads may use it at once.

    An image's path is looked for in `folders`, so without any, no row can make it read a file.
    """

    def __init__(
        self, model: LoadedModel, dialect: Dialect, tables: Sequence[HeldTable], folders: Sequence[StorePath]
    ) -> None:
        self.model, self.tables, self._dialect = model, tables, dialect
        self._reading = Reading(tuple(model.fields.values()), "test")
        self._habits = replace(dialect.habits(), folders=tuple(folders))
        self._reader = lru_cache(64)(self._reader_for)
        # The fields that read each column of the rows.
        self.columns: dict[str, list[Field]] = {}
        for field in (part for each in self._reading.own_fields for part in each.with_operands()):
            if not field.formula:
                (name,) = match_columns([field.column], list(self.columns), "").values() or [field.column]
                self.columns.setdefault(name, []).append(field)
        constants = match_columns(self.columns, list(dialect.constants), "The model")
        defaults: dict[str, str | None] = dict.fromkeys(self.columns if dialect.omits_missing_cells else ())
        defaults |= {name: dialect.constants[own] for name, own in constants.items()}
        numbers = (name for name, own in self.columns.items() if all(map(_is_number, own)))
        self.wanted = Wanted(tuple(self.columns), frozenset(numbers), defaults)

    def score(self, given: GivenRows) -> list[Scores]:
        """Score the rows, and add to `given.faults` those that cannot be scored."""
        scores = []
        for positions, rows in given.batches(self.wanted):
            for start in range(0, len(rows), _BATCH_ROWS):
                part = slice(start, start + _BATCH_ROWS)
                scores += self._score_apart(rows[part], positions[part], given.faults)
        return scores

    @cached_property
    def no_scores(self) -> pa.RecordBatch:
        """The outputs for no rows, which tell their names and types."""
        nothing = pa.record_batch({each.name: pa.nulls(0) for each in self._reading.fields})
        return next(score_rows(self.model, nothing, np.zeros(0, bool), ()))

    def warm_up(self, example: GivenRows) -> None:
        """Have the libraries do the work of a first call now."""
        if not self.score(example):
            shapes = {name: [size or 0 for size in each.shape] for name, each in self.model.specs.items()}
            with suppress(tf.errors.OpError):  # the graph has been optimized by then
                self.model.outputs_for(
                    {
                        n: np.empty(shapes[n], each.dtype.as_numpy_dtype)
                        for n, each in self.model.specs.items()
                    }
                )

    def _score_apart(
        self, rows: pa.RecordBatch, positions: np.ndarray, faults: dict[int, Reject]
    ) -> list[Scores]:
        """Score a batch. If it fails as a whole, find the rows that are to blame, and score the rest."""
        try:
            scores, rejects = self._score(rows, positions)
        except (DataError, tf.errors.InvalidArgumentError) as error:
            unusable = error if isinstance(error, UnusableColumn) else None
            column = (
                next(iter(match_columns([unusable.column], rows.schema.names, "").values()), None)
                if unusable
                else None
            )
            if (
                unusable
                and column
                and (unusable.is_of_type or len(rows) == 1)
                and rows[column].type != pa.null()
            ):
                cells = rows[column]
                blamed = np.flatnonzero(flags(cells.is_valid()))
                for row, value in zip(blamed, spelt_cells(cells, blamed), strict=True):
                    faults[int(positions[row])] = Reject(
                        "", f"cannot be used, as {unusable.reason}", column, value
                    )
                rest = rows.set_column(rows.schema.get_field_index(column), column, pa.nulls(len(rows)))
                parts = [(rest.filter(others := flags(cells.is_null())), positions[others])]
            elif len(rows) > 1:
                half = len(rows) // 2
                parts = [(rows[:half], positions[:half]), (rows[half:], positions[half:])]
            else:
                why = str(error) if isinstance(error, DataError) else "its transform refuses a value"
                faults[int(positions[0])] = Reject("", f"cannot be scored by the model: {why.rstrip('.')}")
                parts = []
            return [each for part in parts if len(part[0]) for each in self._score_apart(*part, faults)]
        faults.update(rejects)
        return scores

    def _score(self, rows: pa.RecordBatch, positions: np.ndarray) -> tuple[list[Scores], dict[int, Reject]]:
        scores, rejects, start = [], [], 0
        for typed in self._reader(rows.schema).read(rows, self._habits):
            inputs, usable, first = typed.rows, typed.usable, start
            rejects += typed.rejects
            if self.tables and usable.any():
                looked_up = with_values(inputs, [each.find(inputs) for each in self.tables], self._reading)
                inputs = looked_up.rows
                rejects += set_aside(looked_up.faults, usable, lambda row: str(first + row))  # noqa: B023
            places, start = first + np.flatnonzero(usable), start + len(usable)
            if not len(places):
                continue
            inputs = inputs if usable.all() else inputs.filter(usable)
            for outputs in score_rows(self.model, inputs, np.ones(len(places), bool), ()):
                own, places, is_finite = places[: len(outputs)], places[len(outputs) :], _is_finite(outputs)
                if not is_finite.all():
                    reason = "has values so large that the model gives no finite answer"
                    rejects += [Reject(str(row), reason) for row in own[~is_finite]]
                    own, outputs = own[is_finite], outputs.filter(is_finite)
                scores.append(Scores(positions[own], outputs))
        return scores, {int(positions[int(each.place)]): each for each in rejects}

    def _reader_for(self, schema: pa.Schema) -> PartitionReader:
        dialect = self._dialect
        class_ids = match_columns(dialect.settled.class_ids, schema.names, "The rows").values()
        marked = pa.schema(
            each.with_metadata(CLASS_IDS) if each.name in class_ids else each for each in schema
        )
        source = _InMemory(SourceSpec(path="rows", units=dialect.units), Path())
        return PartitionReader(source, Partition("The rows", "", marked), self._reading)


def _is_number(field: Field) -> bool:
    return field.kind == "number" and not field.is_list


def _is_finite(outputs: pa.RecordBatch) -> np.ndarray:
    """Return which rows have only finite numbers among their outputs."""
    cells = outputs["probability" if "probability" in outputs.schema.names else "prediction"]
    if is_list(cells.type):
        return sum_by_row(~np.isfinite(floats(cells.flatten())), lengths_of(cells)) == 0
    return np.isfinite(floats(cells))
