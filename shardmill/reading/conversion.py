"""Type one column as a field asks, by handing it to the parser for the field's kind."""

import numpy as np
import pyarrow as pa

from shardmill import arrays, limits
from shardmill.reading import lists, numbers
from shardmill.reading.cells import EITHER_MARK, LIKELY_POINT, Faults, Habits
from shardmill.reading.fields import Field
from shardmill.reading.images import to_images
from shardmill.reading.text import to_text, to_words
from shardmill.reading.timestamps import has_zone, to_seconds
from shardmill.reading.tokens import to_kept, to_tokens


def too_long() -> str:
    """Return the reason to reject a row whose list is over the limit."""
    return f"is longer than the limit of {limits.LIST_LENGTH:,} values"


def convert(cells: pa.Array, field: Field, habits: Habits) -> tuple[pa.Array, Faults]:
    """Type a column as `field` asks, whether its cells are single values or lists, and find its faults."""
    if field.kind == "cells":
        return arrays.plain(cells), []
    if lists.stands_for_single_values(cells.type, field):
        values, faults = convert(arrays.first_values(cells), field, habits)
        return values, [(arrays.lengths_of(cells) > 1, "holds several values, not one"), *faults]
    if not (field.is_list or field.wrap):
        values, faults = _convert_values(cells, field, habits)
        if field.required:
            faults.append((arrays.is_missing(values), "is missing"))
        if field.name == "weight":
            faults.append((values.to_numpy() < 0, "is negative"))
        return values, faults

    kind = arrays.plain_type(cells)
    if field.wrap and not arrays.is_list(kind) and not (field.is_list and arrays.is_text(kind)):
        values, faults = _convert_values(cells, field, habits)
        present = ~arrays.is_missing(values)
        values, lengths, misshapen = values.filter(present), present.astype(np.int64), np.zeros_like(present)
    else:
        flat = lists.flatten(cells, field, habits)
        # The commas of a list separate its values, so they are never decimal marks.
        values, inner = _convert_values(flat.values, field, Habits(missing=habits.missing, trim=habits.trim))
        if field.wrap and field.kind == "integer":
            inner.append((arrays.is_missing(values), "is missing"))
        lengths, misshapen = flat.lengths, flat.misshapen
        faults = [(flat.unparsed, "is not a list such as [1, 2]")]
        inner = [(bad, why) for bad, why in inner if bad.any()]
        faults += [(arrays.sum_by_row(bad, lengths) > 0, f"holds a value that {why}") for bad, why in inner]
    faults.append((lengths > limits.LIST_LENGTH, too_long()))
    if field.required:
        faults.append((lengths == 0, "is missing, and the schema requires it"))
    if field.size:
        other_size = (lengths != field.size) & (lengths > 0)
        faults.append((other_size, f"does not have the {field.size} values of its shape"))
        faults.append((misshapen, f"has other axes than its shape, {list(field.shape)}; none are transposed"))
    return arrays.nest(values, lengths), faults


def _convert_values(cells: pa.Array, field: Field, habits: Habits) -> tuple[pa.Array, Faults]:
    """Type single values with the parser for the field's kind, and find their faults."""
    match field.kind:
        case "number":
            values, bad = numbers.to_numbers(cells, habits)
            doubt = ", or leaves its decimal mark in doubt" * (habits.decimal in (EITHER_MARK, LIKELY_POINT))
            return pa.array(values), [(bad, f"is not a finite number{doubt}")]
        case "integer":
            whole, bad = numbers.to_integers(cells, habits)
            return whole, [(bad, "is not a whole number")]
        case "timestamp":
            values, bad = to_seconds(cells, field, habits)
            doubt = ", or leaves its day and month in doubt" * (habits.is_fixed and not field.unit)
            reason = (
                f"is not a time in the format {field.format}" if field.format else f"is not a time{doubt}"
            )
            faults = [(bad, reason)]
            if field.zoned is not None:
                other = f"has {'no' if field.zoned else 'a'} time zone, unlike the column's first rows"
                faults.append(((has_zone(cells) != field.zoned) & ~np.isnan(values), other))
            return pa.array(values), faults
        case "token":
            return to_tokens(cells, habits, as_class=field.name == "label"), []
        case "text":
            text = to_text(cells, habits)
            return text if field.raw else to_words(text), []
        case "image":
            return to_images(cells, field, habits)
        case _:
            return to_kept(cells, habits), []
