"""Struct columns as dotted ones."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa


def flatten_structs(rows: Any) -> Any:
    """A table or batch in which `a: {b, c}` has become `a.b` and `a.c`."""
    if not any(pa.types.is_struct(field.type) for field in rows.schema):
        return rows
    leaves = [
        leaf
        for name, column in zip(rows.schema.names, rows.columns, strict=True)
        for leaf in _leaves(name, column)
    ]
    return type(rows).from_arrays([column for _, column in leaves], [name for name, _ in leaves])


def _leaves(name: str, column: Any) -> Iterator[tuple[str, Any]]:
    if pa.types.is_struct(column.type):
        for field, child in zip(column.type, column.flatten(), strict=True):
            yield from _leaves(f"{name}.{field.name}", child)
    else:
        yield name, column
