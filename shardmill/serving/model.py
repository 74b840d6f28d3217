"""`shardmill.load`, and the `Model` that it returns."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from shardmill.errors import ShardmillError, SpecError
from shardmill.serving import served
from shardmill.serving.given_rows import GivenRows, Wanted, from_arrow, from_frame, from_records
from shardmill.serving.opening import find_version, open_scorer
from shardmill.serving.publishing import RECORD, Version
from shardmill.spec.load import load_spec
from shardmill.storage.files import as_path

if TYPE_CHECKING:
    from shardmill.serving.row_scorer import RowScorer


def load(spec: str | os.PathLike[str] | Mapping[str, Any], *, version: int | None = None) -> "Model":
    """Load a published model, to score raw rows in this process.

        model = shardmill.load("pipeline.yaml")              # the live version
        model = shardmill.load("pipeline.yaml", version=3)
        model = shardmill.load(summary["published_model"])   # a version's folder, which may be in a bucket

    `spec` may also be a spec as a dictionary. The training sources are not needed. Any tables are read into
    memory. Raise `ShardmillError` if there is no such version, or if it is damaged.
    """
    place = None if isinstance(spec, Mapping) else as_path(spec).absolute()
    if place is None or (isinstance(place, Path) and not place.is_dir()):
        own = load_spec(spec)
        found = find_version(own, version)
        return Model(open_scorer(found, own, [Path.cwd(), own.folder]), found.number)
    if version is not None:
        raise SpecError(f"`version` goes with a spec, and {place} is a folder.")
    if not any((place / name).is_file() for name in (served.RECORD, RECORD)):
        raise ShardmillError(f"{place} holds no model. Give a local spec file, or a version's folder.")
    number = int(place.name) if place.name.isdecimal() else None
    return Model(open_scorer(Version(place), None, [Path.cwd()]), number)


class Model:
    """One version of a model, as `shardmill.load` returns it. Several threads may use it at once.

    - `version` is its number, or None if it was loaded from a folder that has another name.
    - `classes` are the label's classes, in the order of a multiclass `probability`.
    """

    def __init__(self, scorer: "RowScorer", version: int | None) -> None:
        self._scorer = scorer
        self.version, self.classes = version, scorer.model.served.classes

    def predict(self, rows: Any) -> pd.DataFrame:
        """Score rows that have the source's columns, as raw as they were in training.

            model.predict([{"plan": "basic ", "monthly_spend": "NA", "signed_up": "03/04/2024"}])

        `rows` is a pandas, Polars or Arrow table, or a list of dictionaries. The result has the input's
        index, the columns of `shardmill predict`, and `error`. That says why a row cannot be read, and is
        missing for all others. Raise `ShardmillError` if a table of rows lacks a column.
        """
        for table in self._scorer.tables:
            table.refresh()
        outputs, positions, errors = [self._scorer.no_scores], [np.zeros(0, int)], list[str | None]()
        for given in _given(rows, self._scorer.wanted):
            for scores in self._scorer.score(given):
                outputs.append(scores.outputs)
                positions.append(len(errors) + scores.positions)
            own: list[str | None] = [None] * given.count
            for row, fault in given.faults.items():
                own[row] = fault.clause
            errors += own
        places, scored = np.full(len(errors), -1), np.concatenate(positions)
        places[scored] = np.arange(len(scored))
        in_order = pa.concat_batches(outputs).take(pa.array(places, mask=places < 0))
        frame = in_order.append_column("error", pa.array(errors, pa.string())).to_pandas()
        if isinstance(rows, pd.DataFrame):
            frame.index = rows.index
        return frame

    def __repr__(self) -> str:
        label = self._scorer.model.served.label
        return f"<Model of {label.column!r} ({label.task}), version {self.version}>"


def _given(rows: Any, wanted: Wanted) -> Iterator[GivenRows]:
    """Yield the rows in consecutive parts, whichever form they came in."""
    if isinstance(rows, pd.DataFrame):
        yield from_frame(rows, wanted)
    elif hasattr(rows, "__arrow_c_stream__"):
        batches = pa.table(rows).combine_chunks().to_batches()
        yield from (from_arrow(each, wanted) for each in batches if len(each))
    elif isinstance(rows, Iterable) and not isinstance(rows, Mapping | str | bytes | pd.Series):
        yield from_records(list(rows), wanted)
    else:
        kind = type(rows).__name__
        raise TypeError(f"`rows` must be a pandas, Polars or Arrow table, or a list of dicts, not a {kind}.")
