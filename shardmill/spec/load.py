"""Read a spec from its file, or a source from the command line, and say plainly what is wrong with it."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, to_jsonable_python
from ruamel.yaml import YAML, ScalarNode, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError

from shardmill.errors import SpecError, listing, shown, suggest
from shardmill.spec.base import types_in
from shardmill.spec.pipeline import Spec
from shardmill.spec.sources import SourceSpec
from shardmill.storage.objects.names import is_url

GivenSpec = str | os.PathLike[str] | Mapping[str, Any]

_QUOTE_IT = "Put the value in single quotes."
# The advice for each phrase that the YAML library's complaint may hold. The first that matches is used.
_YAML_FIXES = {
    r"character '\t'": "Indent with spaces, not tabs.",
    **dict.fromkeys(["cannot start any token", "undefined alias", "indentation indicator"], _QUOTE_IT),
    **dict.fromkeys(["alphabetic or numeric character", "escape character", "escape sequence"], _QUOTE_IT),
    "duplicate key": "Give each key once.",
    "mapping values": "Check the indentation and the space after each ':'. Quote a value that has ': '.",
}
# What to say in place of pydantic's message, by its type of error.
_PLAIN_WORDING = {
    **dict.fromkeys(["model_attributes_type", "dict_type"], "should be a mapping of keys to values"),
    "list_type": "should be a list, in [brackets]",
    "too_short": "should not be empty",
    "string_type": "should be text; put it in quotes",
    **dict.fromkeys(["int_parsing", "int_from_float", "int_type"], "should be a whole number"),
    **dict.fromkeys(["float_parsing", "float_type"], "should be a number, such as 0.1"),
    **dict.fromkeys(["bool_parsing", "bool_type"], "should be true or false"),
    "union_tag_not_found": "needs a `type`, such as number or category",
}


class _Constructor(SafeConstructor):
    """Builds YAML's values without losing how they were spelt.

    `007`, `1.50`, `True` and `2024-01-01` stay text until a key asks for a type.
    """

    def construct_spelt(self, node: ScalarNode) -> Any:
        """Return a scalar as a number or boolean if JSON would spell it the same, and otherwise as text."""
        try:
            value = json.loads(node.value)
        except ValueError:
            return node.value
        return value if json.dumps(value) == node.value else node.value


for _tag in ("int", "float", "bool", "timestamp", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.construct_spelt)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parse YAML, or raise a `SpecError` that gives `origin`, the line and a likely fix."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        return yaml.load(text)
    except MarkedYAMLError as error:
        # The library's own text quotes the line, which may hold a password.
        place = f"{origin}, line {error.problem_mark.line + 1}" if error.problem_mark else origin
        problem = str(error.problem).split(" with value")[0].removeprefix("but ")
        fix = next((fix for phrase, fix in _YAML_FIXES.items() if phrase in problem), "")
        raise SpecError(f"{place}: not valid YAML: {problem}. {fix}".strip()) from None
    except YAMLError:
        raise SpecError(f"{origin}: not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None


def pairs(settings: Sequence[str], usage: str) -> dict[str, str]:
    """Split each KEY=VALUE, and raise `usage` as a `SpecError` if one has another form."""
    parts = [setting.partition("=") for setting in settings]
    if not all(key and equals for key, equals, _ in parts):
        raise SpecError(usage)
    return {key.strip(): value for key, _, value in parts}


def parse_overrides(settings: Sequence[str]) -> dict[str, Any]:
    """Return the overrides that are written as KEY=VALUE, as `--set` takes them."""
    written = pairs(settings, "--set takes KEY=VALUE, as in `--set train.epochs=5`.")
    # A glob, a cron or a time format may start with a character that YAML allows only in quotes, and the
    # shell has already removed those.
    return {
        key: value if value.startswith(("*", "@", "%")) else parse_yaml(value, f"--set {key}")
        for key, value in written.items()
    }


def load_spec(given: GivenSpec, overrides: Mapping[str, Any] | None = None) -> Spec:
    """Check a spec from its file, or from a dictionary. Raise a `SpecError` with a line for each mistake.

    A dictionary's paths start from the working folder. `overrides` maps dotted keys, such as `train.epochs`
    or `sources.0.path`, to values that replace the spec's.
    """
    file = None if isinstance(given, Mapping) else Path(given)
    document = _read(file) if file else _as_json(given)
    for key, value in (overrides or {}).items():
        document = _overridden(document, key.split("."), value, key)
    if file is None:
        spec = make_spec(document, Path.cwd())
        if spec.train.launch:
            raise SpecError("train.launch: the other machine must read the spec, so save it as a file.")
        return spec
    spec = make_spec(document, file.absolute().parent, str(file))
    spec._name = file.name
    return spec


def _as_json(spec: object) -> Any:
    """Return a copy of a dictionary in which paths, tuples and NumPy's values are as YAML would give them."""

    def plain(value: Any) -> Any:
        if not (isinstance(value, Mapping) or hasattr(value, "tolist")):
            raise SpecError(f"spec: a {type(value).__name__} cannot be a value. Give text, numbers or lists.")
        return dict(value) if isinstance(value, Mapping) else value.tolist()

    return to_jsonable_python(spec, fallback=plain)


def _read(file: Path) -> dict[str, Any]:
    try:
        document = parse_yaml(file.read_bytes(), str(file))
    except OSError as error:
        raise SpecError(f"Cannot read the spec {file}: {error.strerror}.") from None
    if not isinstance(document, dict):
        raise SpecError(f"{file}: a spec is a YAML mapping with `name`, `sources` and `features`.")
    return document


def make_spec(document: dict[str, Any], folder: Path, origin: str = "spec") -> Spec:
    """Check a parsed spec, whose paths are relative to `folder`. `origin` names it in any `SpecError`."""
    try:
        spec = Spec.model_validate(document)
    except ValidationError as error:
        raise SpecError(_describe(error.errors(), document, origin)) from None
    spec._folder = folder.resolve()
    return spec


def _overridden(node: Any, steps: list[str], value: Any, key: str) -> Any:
    """Return a copy of `node` with `value` set at the end of `steps`, which are the last parts of `key`.

    The node is not changed in place, because YAML aliases share their nodes.
    """
    if not steps:
        return value
    step, rest, above = steps[0], steps[1:], ["", *key.split(".")][-len(steps) - 1]
    if isinstance(node, dict) and step == "0" and above in ("sources", "gate"):
        node = [node]  # a list of one may be written without its brackets
    if isinstance(node, list):
        if not step.isdecimal() or int(step) >= len(node):
            raise SpecError(f"Cannot set {key}: {step!r} is not a position from 0 to {len(node) - 1}.")
        place = int(step)
        return [*node[:place], _overridden(node[place], rest, value, key), *node[place + 1 :]]
    if isinstance(node, str) and key.startswith("features."):
        node = {"type": node}  # a feature may be written as its type alone
    if not isinstance(node, dict | None):
        raise SpecError(f"Cannot set {key}: there is a plain value above {step!r}, not a mapping.")
    node = {str(name): item for name, item in (node or {}).items()}
    return {**node, step: _overridden(node.get(step), rest, value, key)}


def _describe(errors: list[ErrorDetails], document: Any, origin: str) -> str:
    """Word pydantic's errors as one line for each key at fault."""
    by_key: dict[str, list[ErrorDetails]] = {}
    for error in errors:
        by_key.setdefault(".".join(_key_path(error, document)), []).append(error)
    lines = []
    for key, faults in by_key.items():
        if faults[0]["type"] == "literal_error" and any(other.startswith(f"{key}.") for other in by_key):
            continue  # the side of a union that was not meant
        text = ", or ".join(dict.fromkeys(map(_wording, faults)))
        if text[-1] not in ".?":
            value = faults[0]["input"]
            may_be_secret = is_url(str(value)) or key.endswith(("database", "launch", "mlflow", "tracking"))
            hidden = may_be_secret or isinstance(value, dict | list)
            text += "." if hidden else f" (got {'null' if value is None else shown(value)})."
        lines.append(": ".join(filter(None, (origin, key, text))))
    return "\n".join(lines)


def _wording(error: ErrorDetails) -> str:
    """Word one error as a whole sentence, or else as a clause that the faulty value will follow."""
    kind, location = error["type"], error["loc"]
    if kind in ("extra_forbidden", "invalid_key"):
        return f"unknown key. {_key_advice(location)}"
    if kind == "missing":
        choices = _choices(_section_at(location[:-1]), str(location[-1]))
        return f"this key is required. Use one of {listing(choices)}." if choices else "this key is required."
    if kind == "union_tag_invalid":
        tags = error["ctx"]["expected_tags"].replace("'", "").split(", ")
        return f"unknown type {error['ctx']['tag']!r}. {suggest(error['ctx']['tag'], tags)}"
    if kind == "model_type":
        keys = _keys(_section_at(location))
        return f"should be a mapping, such as {{{keys[0]}: …}}"
    if kind == "model_attributes_type" and location[0] == "features":
        return _PLAIN_WORDING["union_tag_not_found"]
    return _PLAIN_WORDING.get(kind) or error["msg"].removeprefix("Value error, ").removeprefix("Input ")


def _key_advice(location: tuple[int | str, ...]) -> str:
    """Return advice for an unknown key: to indent it differently, or the name that was likely meant."""
    key, section = str(location[-1]), _section_at(location[:-1])
    below = {name: _sections_in(field.annotation) for name, field in Spec.model_fields.items()}
    homes = [name for name, sections in below.items() if any(key in _keys(each) for each in sections)]
    if section is Spec and len(homes) == 1:
        return f"Indent it under `{homes[0]}`."
    if section is not Spec and key in _keys(Spec) and not homes:
        return "It is a top-level key, so do not indent it."
    return suggest(key, _keys(section))


def _key_path(error: ErrorDetails, node: Any) -> list[str]:
    """Return the keys that lead to an error, without the steps that pydantic adds for unions."""
    path = []
    for position, step in enumerate(error["loc"], 1):
        if (isinstance(node, list) and isinstance(step, int)) or (isinstance(node, dict) and step in node):
            node = node[step]  # type: ignore[index]
        elif not (error["type"] == "missing" and position == len(error["loc"])):
            continue
        path.append(str(step))
    return path


def _section_at(location: tuple[int | str, ...]) -> type[BaseModel]:
    """Return the class of the section that a location of pydantic's points into."""
    sections: list[type[BaseModel]] = [Spec]
    steps = iter(location)
    for step in steps:
        if len(sections) > 1:
            sections = [each for each in sections if step in _choices(each, "type")] or sections
        elif field := sections[0].model_fields.get(str(step)):
            sections = _sections_in(field.annotation)
            if get_origin(field.annotation) is dict:
                next(steps, None)  # a name of the user's choosing
    return sections[0]


def _keys(section: type[BaseModel]) -> list[str]:
    """Return a section's keys, as a spec spells them."""
    return [field.alias or name for name, field in section.model_fields.items()]


def _choices(section: type[BaseModel], key: str) -> list[str]:
    """Return the words that a key may be set to. There are none if it takes any value."""
    field = section.model_fields.get(key)
    return [kind for kind in types_in(field.annotation) if isinstance(kind, str)] if field else []


def _sections_in(annotation: Any) -> list[type[BaseModel]]:
    """Return the classes of the sections that a field of this type may hold."""
    return [kind for kind in types_in(annotation) if isinstance(kind, type) and issubclass(kind, BaseModel)]


def source_keys(argument: str) -> dict[str, Any]:
    """Return the keys of a source given on the command line, as a path or as a YAML mapping."""
    return parse_yaml(argument, "DATA") if argument.lstrip().startswith("{") else {"path": argument}


def as_source(keys: dict[str, Any]) -> SourceSpec:
    """Check the keys of a source given on the command line, and raise a `SpecError` for the first fault."""
    try:
        return SourceSpec.model_validate(keys)
    except ValidationError as error:
        first = error.errors()[0]
        key = "".join(f"{step}: " for step in first["loc"][:1])
        raise SpecError(f"DATA: {key}{first['msg'].removeprefix('Value error, ')}.") from None
