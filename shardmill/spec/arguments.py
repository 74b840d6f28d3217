"""A source given on the command line."""

from typing import Any

from pydantic import ValidationError

from shardmill.errors import SpecError
from shardmill.spec.load import parse_yaml
from shardmill.spec.sources import SourceSpec


def source_keys(argument: str) -> dict[str, Any]:
    """A path, or a YAML mapping like an entry of `sources`."""
    return parse_yaml(argument, "DATA") if argument.lstrip().startswith("{") else {"path": argument}


def as_source(keys: dict[str, Any]) -> SourceSpec:
    try:
        return SourceSpec.model_validate(keys)
    except ValidationError as error:
        first = error.errors()[0]
        key = "".join(f"{step}: " for step in first["loc"][:1])
        raise SpecError(f"DATA: {key}{first['msg'].removeprefix('Value error, ')}.") from None
