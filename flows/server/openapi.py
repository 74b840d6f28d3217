"""Describe one version's routes in OpenAPI, with a schema and an example for each column that it reads."""

import base64
import io
import math
from datetime import datetime
from typing import TYPE_CHECKING, Any

from PIL import Image

from shardmill import limits
from shardmill.arrays import is_list, is_text
from shardmill.reading.fields import Field

from .protocol import most_rows

if TYPE_CHECKING:
    from shardmill.serving.row_scorer import RowScorer

Json = dict[str, Any]

_SINGLE = ["number", "string", "boolean", "null"]
# What a single cell of each kind is, and an example.
_CELLS: dict[str, tuple[str, Any]] = {
    "number": ("A number, or text that spells one", 1),
    "integer": ("A whole number, or text that spells one", 1),
    "token": ("A category", "a"),
    "text": ("Text", "a"),
    "timestamp": ("A time", "2026-01-31T00:00:00"),
}
_REFUSALS = {
    400: "The body or one of its rows cannot be read.",
    401: "The bearer token is absent or wrong.",
    408: "The body came too slowly.",
    413: f"The body is above {limits.REQUEST_BYTES // limits.MIB} MiB, or has too many rows.",
    429: "Too many requests are waiting.",
    503: "The model is being loaded again after a crash.",
}


def example_row(scorer: "RowScorer") -> Json:
    """Return a row of the right form, as a request's JSON would hold it."""
    return {name: _column(scorer, fields)["examples"][0] for name, fields in scorer.columns.items()}


def describe(scorer: "RowScorer", name: str, version: int) -> Json:
    """Return the OpenAPI document of a server whose live version this is."""
    served, wanted = scorer.model.served, scorer.wanted
    columns = {column: _column(scorer, fields) for column, fields in scorer.columns.items()}
    row = _object(columns) | {"required": [each for each in columns if each not in wanted.defaults]}
    rows = {"type": "array", "items": row, "maxItems": most_rows(served.classes)}
    request = _object({"instances": rows}) | {"examples": [{"instances": [example_row(scorer)]}]}
    outputs = _object({each.name: _output(each.type) for each in scorer.no_scores.schema})
    answer = _object({"predictions": {"type": "array", "items": outputs}, "version": {"type": "integer"}})
    state = _object(
        {"name": {"type": "string"}, "ready": {"type": "boolean"}, "version": {"type": "integer"}}
    )
    error = _object({"error": {"type": "string"}})
    refusals = {str(status): _response(text, error) for status, text in _REFUSALS.items()}
    predict = {
        "summary": f"Predict {served.label.column}",
        "requestBody": {"required": True, "content": {"application/json": {"schema": request}}},
        "responses": {"200": _response("One prediction for each row, in order.", answer), **refusals},
    }
    states = {"200": _response("It is ready.", state), "503": _response(_REFUSALS[503], state)}
    counters = {"200": {"description": "Prometheus's text format.", "content": {"text/plain": {}}}}
    unknown = {"401": refusals["401"]}
    return {
        "openapi": "3.1.0",
        "info": {"title": name, "version": str(version)},
        "paths": {
            f"/v1/models/{name}:predict": {"post": predict},
            f"/v1/models/{name}": {
                "get": {"summary": "Say which version is live", "responses": states | unknown}
            },
            "/metrics": {"get": {"summary": "Give counters and latencies", "responses": counters | unknown}},
        },
    }


def _column(scorer: "RowScorer", fields: list[Field]) -> Json:
    """Return the schema of a column, going by the field that asks the most of its cells."""
    field = min(fields, key=lambda each: each.kind in ("token", "text", "cells"))
    if field.kind == "image":
        return _image(field, as_pixels=scorer.model.takes_pixels(field.name))
    if field.kind not in _CELLS:
        return {"description": "A value as the source holds it", "examples": [None]}
    what, example = _CELLS[field.kind]
    if field.kind == "timestamp":
        what, example = _time(field, example)
    if field.is_list:
        schema = {"type": ["array", "string", "null"], "description": f"A list. Each value is {what.lower()}"}
        return schema | {"examples": [[example] * (field.size or 1)]}
    return {"type": _SINGLE, "description": what, "examples": [example]}


def _time(field: Field, iso: str) -> tuple[str, Any]:
    """Return how a time is to be spelt, and an example."""
    if field.unit:
        return f"A time, in {field.unit} since 1970", 0
    if field.format:
        return f"A time in the format {field.format}", datetime.fromisoformat(f"{iso}Z").strftime(
            field.format
        )
    zone = {True: ", with its zone", False: ", without a zone", None: ""}[field.zoned]
    return f"A time in ISO 8601 or spelt as in training{zone}", iso + "Z" * bool(field.zoned)


def _image(field: Field, as_pixels: bool) -> Json:
    if as_pixels:
        text = f"Pixels from 0 to 255, flat or in the shape {list(field.shape)}"
        return {"type": "array", "description": text, "examples": [[0] * math.prod(field.shape)]}
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    example = {"b64": base64.b64encode(file.getvalue()).decode()}
    text = "A JPEG, PNG, GIF or WebP file in base64"
    return _object({"b64": {"type": "string"}}) | {"description": text, "examples": [example]}


def _output(kind: Any) -> Json:
    if is_list(kind):
        return {"type": "array", "items": _output(kind.value_type)}
    return {"type": "string" if is_text(kind) else "number"}


def _object(properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _response(text: str, schema: Json) -> Json:
    return {"description": text, "content": {"application/json": {"schema": schema}}}
