"""Settle a draft's `sources`: each file's split, whether there is a header, and how cells are spelt."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrays import is_text, matches
from shardmill.drafting.sample import Sample
from shardmill.reading.cells import MISSING, MISSING_QUANTITY, Habits, Unreadable
from shardmill.reading.numbers import settle_decimal, to_numbers, without_unit
from shardmill.reading.typed_rows import habits_of
from shardmill.sources.base import Source, match_columns
from shardmill.sources.paths import display_name, find_files, named_splits, shared_start

_NUMERIC = r"[-+−(]?[\d.,' ]*\d[\d.,' ]*[)-]?"
_TIME = r"\d{4}-\d\d-\d\d.*|\d\d?[/.]\d\d?[/.]\d{2,4}.*"
_MEANS_MISSING = r"(?i:[?.\-–—*_:]+|missing|unknown|n\.?[ad]\.?|#?n/[ad]|nil|null|none|nan|#[\w/]+[!?])"
_MOST_MISSING_MARKS = 4
_YEARS = range(1900, 2100)
# Other units are not guessed, since `12B` is as likely a seat as a size.
_UNIT = r"(?P<unit>%|[A-Z]{0,2}[$€£¥₹₩₽₺₪]|\b(?:USD|EUR|GBP|CHF|kr|zł))"
# Amounts in these are written with a decimal point, so `$1,200` is not in doubt.
_UNITS_WITH_POINT = ("$", "US$", "£", "¥", "₹", "₩")


@dataclass(frozen=True)
class Settled:
    """A sample with its units taken off, how to read its cells, and the source's keys that say the same."""

    sample: Sample
    habits: Habits
    keys: dict[str, Any]
    doubts: dict[str, str]  # the columns to leave out, with the reason for each


def settle_cells(source: Source, sample: Sample) -> Settled:
    """Find the units, the decimal mark and the spellings of missing, where the user has not given them."""
    spec, habits = source.spec, habits_of(source)
    text = {name: cells for name, cells in sample.columns.items() if is_text(cells.type)}
    units = {name: unit for name, cells in text.items() if (unit := _unit(cells))}
    units |= {
        column: spec.units[name] for name, column in match_columns(spec.units, list(text), "DATA").items()
    }
    text |= {name: without_unit(text[name], unit) for name, unit in units.items()}
    numeric = {name: cells for name, cells in text.items() if _is_mostly(cells, _NUMERIC)}
    doubts = dict(sample.uneven)
    with_commas = any(matches(cells, r".*,.*").any() for cells in numeric.values())
    if habits.decimal is None and (with_commas or sample.may_use_decimal_comma):
        try:
            settle_decimal(numeric.items(), habits)
        except Unreadable as error:
            # In 1,234 the mark may part the thousands or the decimals.
            unclear = [name for name, cells in numeric.items() if matches(cells, r"[^.,]*[.,]\d{3}").any()]
            amounts = (text[name] for name in unclear if units.get(name) in _UNITS_WITH_POINT)
            if any(matches(cells, ".*,.*").any() for cells in amounts):
                habits.decimal = "."
            else:
                doubts |= dict.fromkeys(unclear, str(error))
    odd = sorted({each for cells in numeric.values() for each in _missing_marks(cells, habits)})
    if odd and habits.missing is None:
        # The list replaces the default one, so it must repeat those marks that only quantities have.
        quantities = [*numeric.values(), *(cells for cells in text.values() if _is_mostly(cells, _TIME))]
        seen = {
            each for cells in quantities for each in pc.unique(pc.utf8_trim_whitespace(cells)).to_pylist()
        }
        habits.missing = [*odd, *(each for each in MISSING_QUANTITY if each in seen or each in MISSING)]
    keys = {"missing": habits.missing, "decimal": habits.decimal, "units": units}
    plain = replace(sample, columns=sample.columns | text)
    return Settled(plain, habits, {key: value for key, value in keys.items() if value}, doubts)


def _is_mostly(cells: pa.Array, pattern: str) -> bool:
    """Return whether most of the cells that have a value match, however many have none."""
    cells = pc.utf8_trim_whitespace(cells).drop_null()
    return 2 * matches(cells, pattern).sum() > (~matches(cells, f"|{_MEANS_MISSING}")).sum()


def _unit(cells: pa.Array) -> str | None:
    """Return the percent or currency sign that a column's numbers have, if they have just one."""
    found = pc.unique(pc.struct_field(pc.extract_regex(cells, _UNIT), "unit").drop_null()).to_pylist()
    return found[0] if len(found) == 1 and _is_mostly(without_unit(cells, found[0]), _NUMERIC) else None


def _missing_marks(cells: pa.Array, habits: Habits) -> list[str]:
    """List the spellings of a missing value among a column's numbers, such as `?`, that `habits` lack."""
    values, bad = to_numbers(cells, habits)
    odd = pc.unique(pc.utf8_trim_whitespace(cells.filter(bad)))
    marks = odd.filter(matches(odd, _MEANS_MISSING))
    return marks.to_pylist() if len(marks) <= _MOST_MISSING_MARKS and np.isfinite(values).any() else []


def lacks_header(sample: Sample) -> bool:
    """Return whether the line that was taken for a header looks like one more of the sample's rows."""
    names = sample.header
    numbers = [int(name) for name in names if name.isdecimal()]
    if set(np.diff(numbers)) == {1} and (numbers[0] in _YEARS or len(numbers) == len(names)):
        return False  # years, or the numbers that pandas gives to columns
    votes = []
    for name in names:
        if not name or (cells := sample.columns.get(name)) is None or not is_text(cells.type):
            continue
        if pattern := next((each for each in (_NUMERIC, _TIME) if _is_mostly(cells, each)), None):
            votes.append(bool(re.fullmatch(f"{pattern}|{_MEANS_MISSING}", name)))
        elif 10 * len(values := pc.unique(pc.utf8_trim_whitespace(cells)).to_pylist()) <= len(cells):
            votes.append(name in values)
    # Numbers and common values repeat within a row of data, and the sample has no column for such a name.
    votes += [True for name in names if name in sample.uneven and re.fullmatch(_NUMERIC, name)]
    return 4 * sum(votes) > 3 * len(votes)


def split_paths(names: Sequence[str], folder: Path) -> dict[str, list[str]]:
    """Return paths that between them match each split's files, if the files' `names` tell their splits."""
    return {split: _patterns(group, folder) for split, group in named_splits(names).items()}


def _patterns(names: list[str], folder: Path) -> list[str]:
    """Return one glob that matches just these files, and would match more like them, or else their names."""
    start = re.sub(r"\d+$", "", shared_start(names))
    pattern = f"{glob.escape(start)}*"
    matched = {display_name(path, folder) for path in find_files(pattern, folder)}
    return [pattern] if len(names) > 1 and matched == set(names) else names
