"""Run SQL on an in-process DuckDB: its parsers that Arrow lacks, a spec's expressions, and lookups."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

_local = threading.local()
_STREAMED_ROWS = 32
# For each connection that computes what a spec asks for. Past this, a lookup spills to disk.
_MEMORY = "512MiB"


def _connect() -> Any:
    import duckdb  # takes a third of a second, which a cached run need not pay

    connection = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})
    return connection.execute("SET enable_progress_bar = false")  # it would be drawn on standard output


def _connection() -> Any:
    """Return this thread's connection, opening it on first use."""
    if not hasattr(_local, "connection"):
        _local.connection = _connect()
    return _local.connection


def confined(spill_folder: Path | None = None, memory: str = _MEMORY) -> Any:
    """Open a connection that has a memory limit, and can read no file and reach no network.

    Its results do not depend on the machine's time zone, and it takes no time without a zone for one with.
    """
    settings = {
        "memory_limit": memory,
        "temp_directory": str(spill_folder or ""),
        "TimeZone": "UTC",
        "Calendar": "gregorian",
        "disable_timestamptz_casts": "true",
        "python_enable_replacements": "false",
        "autoload_known_extensions": "false",
        "enable_external_access": "false",
        "lock_configuration": "true",
    }
    connection = _connect()
    for name, value in settings.items():
        connection.execute(f"SET {name} = " + quoted(value, "'"))
    return connection


def for_expressions() -> Any:
    """Return this thread's `confined` connection, on which a division by zero gives NULL."""
    if not hasattr(_local, "confined"):
        _local.confined = confined()
        # DuckDB's own 0 / 0 is NaN, which it takes to be greater than any number.
        for sign in ("/", "//", "%"):
            _local.confined.execute(f'CREATE MACRO "{sign}"(a, b) AS system.main."{sign}"(a, nullif(b, 0))')
    return _local.confined


def for_held_tables() -> Any:
    """Return this thread's `confined` connection for tables in memory, which has nowhere to spill."""
    if not hasattr(_local, "held"):
        _local.held = confined(memory="-1")
    return _local.held


def quoted(name: str, mark: str = '"') -> str:
    """Return a name as a SQL identifier, or with a single quote for `mark`, as a string."""
    return mark + name.replace(mark, 2 * mark) + mark


def first_value(query: str, parameters: Sequence[Any]) -> Any:
    """Run a query and return its first cell, or None if DuckDB cannot make sense of the input."""
    import duckdb

    try:
        return _connection().execute(query, parameters).fetchall()[0][0]
    except duckdb.InvalidInputException:
        return None


def stream(query: str) -> Iterator[pa.Array]:
    """Run a query, and yield its first column in parts. Raise ValueError if the input makes it fail.

    It takes no parameters, because with them DuckDB would hold the whole result.
    """
    import duckdb

    try:
        with _connect() as own:  # another query on the thread's connection would end this one
            yield from (batch[0] for batch in own.sql(query).to_arrow_reader(_STREAMED_ROWS))
    except (duckdb.Error, OSError) as error:
        raise ValueError(str(error)) from None


def evaluate(expression: str, cells: pa.Array) -> pa.Array:
    """Compute a SQL expression for each of `cells`, in order. The expression calls its input `cell`."""
    result = _connection().from_arrow(pa.table({"cell": cells})).project(expression).to_arrow_table()
    return result.column(0).combine_chunks()
