"""Ask DuckDB what an expression would give and do with its operands' types, without any row."""

import json
from functools import lru_cache
from typing import Any

import pyarrow as pa

from shardmill import sql
from shardmill.derive.definitions import nodes_in
from shardmill.reading import formulas
from shardmill.reading.fields import Formula

Call = dict[str, Any]  # a function, an operator or a cast, as DuckDB's plan describes it

_SINGLE_TYPES = ("BIGINT", "DOUBLE", "BOOLEAN", "DATE", "TIMESTAMP", "TIMESTAMP WITH TIME ZONE")
_ORDERINGS = ("<", "<=", ">", ">=", "greatest", "least")
_CAST = "__cast"


def no_values(formula: Formula) -> pa.Array:
    """Return an empty column of the formula's type."""
    lists = sql.for_expressions().sql(formulas.select(formula)).limit(0).to_arrow_table()[0]
    return lists.combine_chunks().flatten()


@lru_cache(1024)
def result_type(formula: Formula) -> str:
    """Return the formula's SQL type. Raise DuckDB's error if it does not bind, or a constant does not fit."""
    connection, query = sql.for_expressions(), formulas.select(formula)
    relation = connection.sql(query)
    if relation.to_arrow_table()[0].null_count:
        connection.execute(query.replace("TRY", "", 1)).fetchall()  # to raise the error that TRY has hidden
    # Beside a NULL, DuckDB never converts the text in `code = 'x'`, so each such conversion is tried here.
    for cast in (each for each in _calls_in(formula) if _name(each) == _CAST):
        text, target = cast["children"][0].get("value", {}).get("value"), cast["return_type"]["id"]
        if isinstance(text, str) and target in _SINGLE_TYPES and not cast["function_data"]["try_cast"]:
            connection.execute(f"SELECT ?::{target} IS NULL", [text]).fetchall()
    return str(relation.types[0].child).replace("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ")


def uses_of_doubles(formula: Formula) -> int:
    """Count the places where a DOUBLE acts otherwise than a whole number: in `//`, and when it is spelt."""
    calls = (each for each in _calls_in(formula) if _gives_text(each) or _name(each) in ("//", "divide"))
    return sum(_argument_types(each).count("DOUBLE") for each in calls)


def spellings(formula: Formula) -> int:
    """Count the places where a number, a time or a boolean is turned into text."""
    casts = (each for each in _calls_in(formula) if _name(each) == _CAST and _gives_text(each))
    return sum(kind in _SINGLE_TYPES for each in casts for kind in _argument_types(each))


def orderings_of_text(formula: Formula) -> int:
    """Count the places where texts are put in order."""
    return sum(
        _name(each) in _ORDERINGS and "VARCHAR" in _argument_types(each) for each in _calls_in(formula)
    )


@lru_cache(256)
def _calls_in(formula: Formula) -> list[Call]:
    """List the calls in the formula, and in those of its operands."""
    query = "SELECT json_serialize_plan(?::VARCHAR, optimize := false)"
    plan = json.loads(sql.for_expressions().execute(query, [formulas.select(formula)]).fetchall()[0][0])
    own = [node for node in nodes_in(plan) if node.get("expression_class") == "BOUND_FUNCTION"]
    inner = (each.field.formula for each in formula.operands if each.field.formula)
    return own + [call for each in inner for call in _calls_in(each)]


def _name(call: Call) -> str:
    return call["qname"]["path"][-1]


def _gives_text(call: Call) -> bool:
    return call["return_type"]["id"] == "VARCHAR"


def _argument_types(call: Call) -> list[str]:
    """List the types of the call's arguments, except those of constants."""
    return [each["return_type"]["id"] for each in call["children"] if "return_type" in each]
