"""Read a spec file, apply overrides, and word what is wrong with it."""

import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from shardmill.errors import SpecError, shown, suggest
from shardmill.spec.pipeline import Spec


class _Constructor(SafeConstructor):
    """YAML 1.2's core schema has no dates: `2024-01-01` is text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        return yaml.load(text)
    except YAMLError as error:
        # The library's own text quotes the line, which may hold a password.
        mark = getattr(error, "problem_mark", None)
        place = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or "the file is not UTF-8 or UTF-16 text"
        raise SpecError(f"{place}: not valid YAML: {problem.split(' with value')[0]}.") from None


def load_spec(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Spec:
    file = Path(path)
    try:
        document = parse_yaml(file.read_bytes(), str(file))
    except OSError as error:
        raise SpecError(f"Cannot read the spec {file}: {error.strerror}.") from None
    if not isinstance(document, dict):
        raise SpecError(f"{file}: a spec is a YAML mapping with `name`, `sources` and `features`.")
    for key, value in (overrides or {}).items():
        document = _overridden(document, key.split("."), value, key)
    return make_spec(document, file.absolute().parent, str(file))


def make_spec(document: dict[str, Any], folder: Path, origin: str = "spec") -> Spec:
    try:
        spec = Spec.model_validate(document)
    except ValidationError as error:
        raise SpecError(_describe(error.errors(), document, origin)) from None
    spec._folder = folder.resolve()
    return spec


def _overridden(node: Any, steps: list[str], value: Any, key: str) -> Any:
    """A copy of `node` with `value` set; a copy, because YAML aliases share their nodes."""
    if not steps:
        return value
    step, rest = steps[0], steps[1:]
    if isinstance(node, list):
        if not step.isdecimal() or int(step) >= len(node):
            raise SpecError(f"Cannot set {key}: {step!r} is not a position from 0 to {len(node) - 1}.")
        return [
            _overridden(item, rest, value, key) if n == int(step) else item for n, item in enumerate(node)
        ]
    if isinstance(node, str) and key.startswith("features."):
        node = {"type": node}
    if not isinstance(node, dict | None):
        raise SpecError(f"Cannot set {key}: there is a plain value above {step!r}, not a mapping.")
    node = node or {}
    return {**node, step: _overridden(node.get(step), rest, value, key)}


def _describe(errors: list[ErrorDetails], document: Any, origin: str) -> str:
    problems: dict[str, list[str]] = {}
    values = {}
    for error in errors:
        key = ".".join(_key_path(error, document))
        if error["type"] == "extra_forbidden":
            text = f"unknown key. {suggest(str(error['loc'][-1]), _keys_beside(error['loc']))}"
        elif error["type"] == "missing":
            text = "this key is required."
        elif error["type"] == "union_tag_invalid":
            tags = error["ctx"]["expected_tags"].replace("'", "").split(", ")
            text = f"unknown type {error['ctx']['tag']!r}. {suggest(error['ctx']['tag'], tags)}"
        elif error["type"] == "union_tag_not_found":
            text = "needs a `type`, such as number or category."
        elif error["type"] in ("model_type", "model_attributes_type", "dict_type"):
            text = "should be a mapping of keys to values"
            values[key] = error["input"]
        else:
            text = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
            values[key] = error["input"]
        problems.setdefault(key, []).append(text)
    lines = []
    for key, texts in problems.items():
        value = values.get(key, {})
        hidden = isinstance(value, dict | list) or "://" in str(value) or key.endswith("database")
        got = "" if hidden else f" (got {shown(value)})"
        text = ", or ".join(dict.fromkeys(texts)) + got
        lines.append(": ".join(filter(None, (origin, key, text if text[-1] in ".?" else text + "."))))
    return "\n".join(lines)


def _key_path(error: ErrorDetails, node: Any) -> list[str]:
    """The error's location without the steps that pydantic adds for unions."""
    path = []
    for position, step in enumerate(error["loc"], 1):
        if isinstance(node, list) and isinstance(step, int):
            node = node[step]
        elif isinstance(node, dict) and step in node:
            node = node[step]
        elif not (error["type"] == "missing" and position == len(error["loc"])):
            continue
        path.append(str(step))
    return path


def _keys_beside(location: tuple[int | str, ...]) -> list[str]:
    sections: list[type[BaseModel]] = [Spec]
    for step in location[:-1]:
        tagged = [each for each in sections if len(sections) > 1 and step in _tags(each)]
        field = sections[0].model_fields.get(str(step)) if len(sections) == 1 else None
        sections = tagged or (_sections_in(field.annotation) if field else sections)
    return [field.alias or name for name, field in sections[0].model_fields.items()]


def _tags(section: type[BaseModel]) -> tuple[str, ...]:
    return typing.get_args(section.model_fields["type"].annotation)


def _sections_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for part in typing.get_args(annotation) for section in _sections_in(part)]
