"""Compute a derived column with DuckDB. Cells reach it as typed Arrow arrays, and so never become SQL."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import sql
from shardmill.arrays import flags, floats, is_text, plain
from shardmill.reading.cells import Unreadable, decoded
from shardmill.reading.fields import Field, Formula, Kind, Operand
from shardmill.spellings import one_spelling

# The SQL types that Shardmill's own parsers read, and the kind of field that gives each. A column of any
# other type is taken as its source holds it.
_KINDS: dict[str, Kind] = {
    "BIGINT": "integer",
    "DOUBLE": "number",
    "BOOLEAN": "number",
    "DATE": "timestamp",
    "TIMESTAMP": "timestamp",
    "TIMESTAMPTZ": "timestamp",
    "VARCHAR": "text",
}
_DAY_SECONDS = 86_400
# No column can be called this, so it is also a name for the rows that no expression can refer to.
_ROWS = "\x01rows"


def operand_field(column: str, sql_type: str, time_format: str | None, is_whole: bool) -> Field:
    """Return the field that reads a source's column for use as `sql_type`.

    As text, a column of whole numbers is spelt as a category is, so that `7.0` is `7`.
    """
    kind = "token" if is_whole and sql_type == "VARCHAR" else _KINDS.get(sql_type, "cells")
    if kind == "timestamp":
        return Field("", column, kind, format=time_format, zoned=sql_type == "TIMESTAMPTZ").named_by_content()
    return Field("", column, kind, raw=kind == "text").named_by_content()


def as_operand(typed: pa.Array, operand: Operand) -> tuple[pa.Array, np.ndarray]:
    """Return what an operand's field has read in the operand's SQL type, and which cells do not fit that."""
    kind, fits = operand.field.kind, np.ones(len(typed), bool)
    if kind in ("text", "token"):
        text = typed if kind == "text" else decoded(one_spelling(plain(typed)))
        return pc.if_else(pc.equal(text, ""), None, text), ~fits
    if kind == "cells" and not operand.field.formula and typed.null_count < len(typed):
        given = "cell <> ''" if is_text(typed.type) else "cell IS NOT NULL"
        misfit = f"{given} AND TRY_CAST(cell AS {operand.type}) IS NULL"
        return typed, flags(_evaluated(f"SELECT {misfit} FROM batch", {"cell": typed}))
    if kind not in ("number", "timestamp"):
        return typed, ~fits
    values = floats(typed)
    missing = np.isnan(values)
    if operand.type == "BOOLEAN":
        fits = (values == 0) | (values == 1)
    elif operand.type == "DATE":
        fits = values % _DAY_SECONDS == 0
    if kind == "timestamp":
        unit = pa.timestamp("us", "UTC" if operand.field.zoned else None)
        return pa.array(microseconds(values), unit, mask=missing), ~fits & ~missing
    return pa.array(values, mask=missing), ~fits & ~missing


def microseconds(seconds: np.ndarray) -> np.ndarray:
    """Return times as whole microseconds, with 0 for a missing one."""
    return np.rint(np.nan_to_num(seconds).clip(-1e12, 1e12) * 1e6).astype(np.int64)


def select(formula: Formula, origin: str | None = None) -> str:
    """Return the query that gives each row's value in a list of one, or NULL where it cannot be computed.

    Its rows are those of `origin`, or else a single one whose operands are all NULL.
    """
    cells = [sql.quoted(each.name) if origin else "NULL" for each in formula.operands]
    typed = [
        f"TRY_CAST({cell} AS {each.type}) AS {sql.quoted(each.name)}"
        for cell, each in zip(cells, formula.operands, strict=True)
    ]
    rows = f"SELECT {', '.join(typed) or 'NULL'} FROM {origin or 'range(1)'}"
    # The line break ends any comment in the expression.
    return f"SELECT TRY([({formula.sql}\n)]) FROM ({rows}) AS {sql.quoted(_ROWS)}"


def compute(formula: Formula, operands: Mapping[str, pa.Array], count: int) -> tuple[pa.Array, np.ndarray]:
    """Return the formula's value for each of `count` rows, and the rows for which DuckDB has an error.

    A number that is not finite becomes missing.
    """
    lists = _evaluated(select(formula, "batch"), {**operands, _ROWS: pa.nulls(count)})
    failed = flags(lists.is_null())
    cells = lists.flatten()
    cells = cells.take(pa.array(np.cumsum(~failed) - 1, mask=failed)) if failed.any() else cells
    return (
        pc.if_else(pc.is_finite(cells), cells, None) if pa.types.is_floating(cells.type) else cells
    ), failed


def _evaluated(query: str, columns: Mapping[str, pa.Array]) -> pa.Array:
    """Return the one column of a query over `batch`, which has these columns."""
    import duckdb

    connection = sql.for_expressions()
    try:
        connection.register("batch", pa.table(columns))
        return connection.sql(query).to_arrow_table().column(0).combine_chunks()
    except duckdb.Error as error:
        raise Unreadable(str(error).splitlines()[0].rstrip(".")) from None
    finally:
        connection.unregister("batch")
