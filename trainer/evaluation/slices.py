"""Measure a model by slice: the eval rows, grouped by the raw values of one feature at a time."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from shardmill import progress
from shardmill.arrays import floats, is_list, lengths_of, plain
from shardmill.errors import suggest
from shardmill.features.output_values import flat_values
from shardmill.features.registry import feature_field
from shardmill.labels.base import Chart, Task
from shardmill.labels.fitted import class_name
from shardmill.labels.tally import Differences, Scored, Tally
from shardmill.reading.cells import Habits
from shardmill.reading.chunks import read_chunk
from shardmill.reading.tfx_schema import INPUT_PREFIX
from shardmill.reading.tokens import to_tokens
from shardmill.spec.pipeline import Spec
from shardmill.spellings import one_spelling

from ..base import Chunks
from .ingested_rows import Truth

_MOST_VALUES, _RANGES = 20, 5
_COUNTED_VALUES, _SAMPLED_VALUES = 10_000, 100_000
_CHOSEN_FEATURES, _CHOSEN_ROWS, _SLICED_KINDS = 30, 200_000, ("number", "token", "timestamp")
_BATCH_ROWS = 4096
_OTHER, _MISSING = "(other)", "(missing)"


class _Slicer:
    """Cuts rows into slices by one feature. Call `survey` on all its values, then `settle`, then `members`.

    Numbers with many distinct values are cut into ranges of about equal rows. Otherwise each of the commonest
    values is a slice. `names` ends with the slices for all other values and for missing ones.
    """

    def __init__(self, is_time: bool, rows: int) -> None:
        self._is_time, self._stride = is_time, -(-rows // _SAMPLED_VALUES)
        self._counts: Counter[bytes] = Counter()
        self._numbers: list[np.ndarray] = []
        self._numeric = True
        self._edges: np.ndarray | None = None
        self._tokens: list[bytes] = []
        self.names: list[str] = []

    def survey(self, values: pa.Array) -> None:
        """Count a batch of values, and sample them if they are numbers, in bounded memory."""
        if pa.types.is_floating(values.type) or pa.types.is_integer(values.type):
            numbers = floats(values)
            self._numbers.append(numbers[np.isfinite(numbers)][:: self._stride].copy())
        elif values.null_count < len(values):
            self._numeric = False
        counted = pc.value_counts(_tokens(values))
        self._counts.update(dict(zip(*(each.to_pylist() for each in counted.flatten()), strict=True)))
        if len(self._counts) > 2 * _COUNTED_VALUES:
            self._counts = Counter(dict(self._counts.most_common(_COUNTED_VALUES)))

    def settle(self) -> None:
        """Choose and name the slices."""
        del self._counts[b""]
        if self._numeric and len(self._counts) > _MOST_VALUES:
            sample = np.concatenate(self._numbers)
            edges = np.quantile(sample, np.arange(1, _RANGES) / _RANGES, method="higher")
            # A range's name must say truly which rows it holds, so the edges are rounded as they are shown.
            digits = 2 - int(np.floor(np.log10(np.ptp(edges) or np.ptp(sample) or 1)))
            self._edges = np.unique(edges.round(0 if self._is_time else digits))
            shown = [self._spelt(each) for each in self._edges]
            between = (f"{low} to under {high}" for low, high in itertools.pairwise(shown))
            names = [f"under {shown[0]}", *between, f"{shown[-1]} and over"]
        else:
            self._tokens = [token for token, _ in self._counts.most_common(_MOST_VALUES)]
            if self._numeric:
                self._tokens.sort(key=float)
            names = [self._spelt(float(each)) if self._is_time else class_name(each) for each in self._tokens]
        self.names = [*names, _OTHER, _MISSING]

    def _spelt(self, number: float) -> str:
        if self._is_time:
            return f"{datetime.fromtimestamp(number, UTC):%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")
        return f"{number + 0.0:.15g}"

    def members(self, values: pa.Array, lengths: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each slice's place in `names`, and its rows. A row is in the slice of each of its values."""
        other, missing = len(self.names) - 2, len(self.names) - 1
        if self._edges is not None:
            numbers = floats(values)
            places = np.where(np.isnan(numbers), missing, np.searchsorted(self._edges, numbers, side="right"))
        else:
            found = pc.index_in(_tokens(values), pa.array([*self._tokens, b""], pa.large_binary()))
            places = np.array([*range(other), missing, other])[found.fill_null(missing).to_numpy()]
        rows = np.concatenate([np.repeat(np.arange(len(lengths)), lengths), np.flatnonzero(lengths == 0)])
        places = np.pad(places, (0, len(rows) - len(places)), constant_values=missing)
        for place in np.unique(places).tolist():
            yield place, np.unique(rows[places == place])


def _tokens(values: pa.Array) -> pa.Array:
    return one_spelling(plain(to_tokens(values, Habits())))


def _values(rows: pa.RecordBatch, name: str, truth: Truth) -> tuple[pa.Array, np.ndarray]:
    """Return the flat values that `name` has in the rows, and how many each row has.

    The name is that of a feature, or else of an input or an output of the `preprocessing_fn`.
    """
    for column in (name, INPUT_PREFIX + name):
        if column in rows.schema.names:
            cells = rows[column]
            if is_list(cells.type):
                return plain(cells.flatten()), lengths_of(cells)
            return plain(cells), np.ones(len(cells), np.int64)
    tensor = truth.outputs(rows)[name]
    if isinstance(tensor, tf.Tensor):
        flat = tensor.numpy().reshape(rows.num_rows, -1)
        return pa.array(flat.ravel()), np.full(len(flat), flat.shape[1])
    values, lengths = flat_values(tensor, name)
    return pa.array(values), lengths


def _usable(spec: Spec, first: pa.RecordBatch, truth: Truth) -> Iterator[tuple[str, bool]]:
    """Yield each usable name in `report.slices`, and whether its values are times.

    A name that cannot be used only warns, since no slice is worth a failed run.
    """
    kinds: dict[str, str] = {name: feature_field(name, each).kind for name, each in spec.features.items()}
    if truth.fitted.user:
        ingested = first.schema.names
        raw = (each.removeprefix(INPUT_PREFIX) for each in ingested if each.startswith(INPUT_PREFIX))
        kinds |= dict.fromkeys([*raw, *truth.outputs(first)], "")
    for name in dict.fromkeys(spec.report.slices):
        if name not in kinds:
            text = f"report.slices: the preprocessing_fn has no input or output {name!r}. "
            progress.emit(progress.Note(text + suggest(name, kinds), warning=True))
        elif kinds[name] == "image":
            progress.emit(progress.Note(f"report.slices: the image {name!r} has no slices.", warning=True))
        else:
            yield name, kinds[name] == "timestamp"


def _chosen(spec: Spec, first: pa.RecordBatch, by_importance: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Yield the features to slice by where the spec names none, and whether their values are times."""
    fields = {name: feature_field(name, each) for name, each in spec.features.items() if each.is_input}
    single = [name for name, each in fields.items() if each.kind in _SLICED_KINDS and not each.is_list]
    rank = {name: place for place, name in enumerate(by_importance)}
    raw = [each.removeprefix(INPUT_PREFIX) for each in first.schema.names if each.startswith(INPUT_PREFIX)]
    raw = [name for name in raw if lengths_of(first[INPUT_PREFIX + name]).max() <= 1]
    for name in sorted(single + raw, key=lambda name: rank.get(name, len(rank)))[:_CHOSEN_FEATURES]:
        yield name, name in fields and fields[name].kind == "timestamp"


@dataclass(frozen=True)
class SlicedRows:
    """The eval rows twice over, in one order: as they were ingested, and as the shards were scored."""

    task: Task
    truth: Truth
    chunks: Chunks
    count: int
    scored: Iterator[Scored]

    def raw(self, most: int) -> Iterator[pa.RecordBatch]:
        """Yield the first `most` ingested rows."""
        for chunk in map(read_chunk, self.chunks):
            for start in range(0, min(len(chunk), most), _BATCH_ROWS):
                yield chunk[start : min(start + _BATCH_ROWS, most)]
            if (most := most - len(chunk)) <= 0:
                return

    def paired(self, most: int) -> Iterator[tuple[pa.RecordBatch, Scored]]:
        """Yield the same batches, each with its rows' scores. This can be done once."""
        held: list[Scored] = []
        for rows in self.raw(most):
            while sum(len(each.labels) for each in held) < len(rows):
                held.append(next(self.scored))
            joined = Scored(*map(np.concatenate, zip(*(vars(each).values() for each in held), strict=True)))
            held = [joined.take(slice(len(rows), None))]
            yield rows, joined.take(slice(len(rows)))


def slice_metrics(spec: Spec, data: SlicedRows, by_importance: Sequence[str]) -> Chart:
    """Return, for each name in `report.slices`, the value, rows and metrics of each slice that has rows.

    Without any names, it takes the most important features, and only so many rows.
    """
    truth, first = data.truth, next(data.raw(_BATCH_ROWS))
    most = data.count if spec.report.slices else min(data.count, _CHOSEN_ROWS)
    usable = _usable(spec, first, truth) if spec.report.slices else _chosen(spec, first, by_importance)
    slicers = {name: _Slicer(is_time, most) for name, is_time in usable}
    for rows in data.raw(most) if slicers else ():
        for name, slicer in slicers.items():
            slicer.survey(_values(rows, name, truth)[0])
    for slicer in slicers.values():
        slicer.settle()

    tallies: dict[tuple[str, int], Tally] = defaultdict(data.task.tally)
    losses: dict[tuple[str, int], Differences] = defaultdict(Differences)
    counts: Counter[tuple[str, int]] = Counter()
    for rows, scored in data.paired(most) if slicers else ():
        row_losses = data.task.row_losses(scored)
        for name, slicer in slicers.items():
            for place, own in slicer.members(*_values(rows, name, truth)):
                tallies[name, place].add(scored.take(own))
                losses[name, place].add(row_losses[own], scored.weights[own])
                counts[name, place] += len(own)
    slices: Chart = {name: [] for name in slicers}
    for (name, place), tally in sorted(tallies.items()):
        value, metrics = slicers[name].names[place], tally.metrics() if tally.weight else {}
        chance = losses[name, place].margin if tally.weight else 0.0
        slices[name].append(
            {"value": value, "rows": counts[name, place], "metrics": metrics, "loss_by_chance": chance}
        )
    return slices
