"""Parse the expressions under `derive` and `where`, and tell which columns each one uses."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardmill import sql
from shardmill.errors import SpecError
from shardmill.sources.base import plain_name

OF_OTHER_ROWS = "sees only its own row. For other rows, use `tables` with an `aggregate`"
_REFUSED_CLASSES = {
    "SUBQUERY": f"holds a query, and an expression {OF_OTHER_ROWS}",
    "WINDOW": f"holds a window function, and an expression {OF_OTHER_ROWS}",
    **dict.fromkeys(["STAR", "POSITIONAL_REFERENCE", "PARAMETER"], "must name each column that it uses"),
}
# DuckDB refuses its volatile functions by itself. These others are steady only for the length of a query.
_UNSTEADY = r"now|today|ago|version|transaction_timestamp|(get_current|current|txid|pg)_\w+"
# SQL writes these functions without brackets, so they parse as columns.
_CLOCK_WORDS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
NOT_REPEATABLE = "depends on the clock, the machine or chance, so another run would give other values"


@dataclass(frozen=True)
class Cast:
    """A cast that is written directly on a column. `type` is as it was spelt, in capitals."""

    type: str
    is_lenient: bool


@dataclass(frozen=True, eq=False)
class Expression:
    """One expression. `key` is its place in the spec, and `name` that of the column which it makes."""

    key: str
    name: str
    sql: str
    # For each name in it, the earlier expression of that name, or None for a column of the source.
    uses: dict[str, "Expression | None"] = field(default_factory=dict)
    casts: dict[str, Cast] = field(default_factory=dict)

    def with_parts(self) -> list["Expression"]:
        """List the expressions that this one is computed from, and then itself."""
        earlier = (part for each in self.uses.values() if each for part in each.with_parts())
        return [*dict.fromkeys(earlier), self]

    @property
    def source_columns(self) -> list[str]:
        """The source's columns that it is computed from, directly or not."""
        names = (name for part in self.with_parts() for name, earlier in part.uses.items() if not earlier)
        return list(dict.fromkeys(names))


class Definitions:
    """The `derive` and `where` of the rows or of one table, whose keys in the spec start with `prefix`."""

    def __init__(self, prefix: str, derive: Mapping[str, str], where: str | None = None) -> None:
        self.prefix, self._derived = prefix, dict[str, Expression]()
        for name, text in derive.items():
            if twin := self.find(name):
                raise SpecError(f"{prefix}derive.{name}: {twin.name!r} is the same name. Rename one of them.")
            self._derived[plain_name(name)] = self._parse(f"{prefix}derive.{name}", name, text)
        self.where = self._parse(f"{prefix}where", "where", where) if where else None

    def __iter__(self) -> Iterator[Expression]:
        return iter(self._derived.values())

    def find(self, column: str) -> Expression | None:
        """Return the expression that makes a column, or None if the column is not derived."""
        return self._derived.get(plain_name(column))

    def behind(self, columns: Iterable[str]) -> list[str]:
        """List the source's columns that these columns are, or are computed from."""
        lists = (each.source_columns if (each := self.find(name)) else [name] for name in columns)
        return list(dict.fromkeys(name for each in lists for name in each))

    @property
    def source_columns(self) -> list[str]:
        """The source's columns that any of the expressions uses."""
        return [name for each in (*self, self.where) if each for name in each.source_columns]

    def _parse(self, key: str, name: str, text: str) -> Expression:
        import duckdb

        try:
            duckdb.SQLExpression(text)
        except duckdb.Error as error:
            raise SpecError(f"{key}: this is not one SQL expression: {plain_words(error)}.") from None
        query = sql.for_expressions().execute("SELECT json_serialize_sql(?::VARCHAR)", [f"SELECT ({text}\n)"])
        if (tree := json.loads(query.fetchall()[0][0]))["error"]:
            raise SpecError(f"{key}: this is not one SQL expression: {tree['error_message']}.")
        nodes = list(nodes_in(tree["statements"][0]["node"]["select_list"]))
        if fault := next(filter(None, (_REFUSED_CLASSES.get(node.get("class", "")) for node in nodes)), None):
            raise SpecError(f"{key}: this {fault}.")
        for call in (node for node in nodes if "function_name" in node):
            function = call["function_name"].lower()
            if re.fullmatch(_UNSTEADY, function) or (function == "age" and len(call["arguments"]) == 1):
                raise SpecError(f"{key}: `{function}` {NOT_REPEATABLE}.")
        parameters = {each[0].lower() for node in nodes if "lhs" in node for each in _names_in(node["lhs"])}
        expression, spellings = Expression(key, name, text), dict[str, str]()
        for column, *inner in (each for each in _names_in(nodes) if each[0].lower() not in parameters):
            if inner:
                dotted = ".".join([column, *inner])
                raise SpecError(f"{key}: put a name that has a dot in double quotes: {sql.quoted(dotted)}.")
            if column.lower() in _CLOCK_WORDS:
                raise SpecError(f"{key}: `{column}` {NOT_REPEATABLE}.")
            expression.uses[spellings.setdefault(column.lower(), column)] = self.find(column)
        for node in (each for each in nodes if each.get("class") == "CAST"):
            if (column := node["child"].get("column_names", [""])[0].lower()) in spellings:
                cast = Cast(node["type_expr"]["type_name"].upper(), node["try_cast"])
                expression.casts[spellings[column]] = cast
        return expression


def nodes_in(tree: Any) -> Iterator[dict[str, Any]]:
    """Yield every object in the JSON by which DuckDB describes a query or its plan."""
    if isinstance(tree, dict):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from nodes_in(child)


def _names_in(tree: Any) -> list[list[str]]:
    return [node["column_names"] for node in nodes_in(tree) if node.get("class") == "COLUMN_REF"]


def plain_words(error: Exception) -> str:
    """Return what DuckDB says of a fault, without its kind and without the query that it quotes."""
    said = str(error).split("\n\nLINE")[0].split("\n\tCandidate")[0].split(" Error: ", 1)[-1]
    return " ".join(said.split()).rstrip(".")
