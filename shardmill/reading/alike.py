"""Type many short columns in one go. With few rows, nearly all the time goes to calling Arrow for each."""

from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa

from shardmill.reading.cells import Faults, Habits, Unreadable
from shardmill.reading.conversion import convert
from shardmill.reading.fields import Field

# Tokens that are typed together share one dictionary, which costs more than it saves in a longer column.
_MOST_ROWS = 256


def convert_alike(
    columns: Iterable[tuple[Field, pa.Array]], habits: Habits
) -> dict[str, tuple[pa.Array, Faults]]:
    """Return what `convert` gives for some of the fields, by name. The others must be typed one by one.

    The habits must be fixed, and the fields must be no label or weight.
    """
    groups: dict[object, list[tuple[Field, pa.Array]]] = {}
    for field, cells in columns:
        is_plain = field.kind in ("number", "token") and not (field.is_list or field.wrap or field.required)
        if is_plain and len(cells) <= _MOST_ROWS and cells.type in (pa.float64(), pa.int64(), pa.string()):
            groups.setdefault((field.kind, cells.type), []).append((field, cells))
    typed = {}
    for group in groups.values():
        with suppress(Unreadable):  # alone, the column will be named
            values, faults = convert(pa.concat_arrays([cells for _, cells in group]), group[0][0], habits)
            faults = [(rows, reason) for rows, reason in faults if rows.any()]
            for place, (field, cells) in enumerate(group):
                own = slice(place * len(cells), (place + 1) * len(cells))
                typed[field.name] = (
                    values.slice(own.start, len(cells)),
                    [(rows[own], why) for rows, why in faults],
                )
    return typed
