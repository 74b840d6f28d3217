"""A spec as it may be stored: in a version's record, and in the history of runs."""

from collections.abc import Iterator
from typing import Any

from shardmill.sources.registry import traits_of
from shardmill.spec.pipeline import Spec

from . import keys


def recordable(spec: Spec) -> dict[str, Any]:
    """Return the spec as JSON, without the keys at their defaults and those that can hold a secret."""
    # A server's address, a runner's options and a launcher's arguments can hold passwords.
    written = keys.section(spec, "sources", "runner", "tracking", "tune")
    written.get("train", {}).pop("launch", None)
    owners = [
        (written, spec.sources),
        *((written["tables"][name], each.sources) for name, each in spec.tables.items()),
    ]
    for owner, sources in owners:
        owner["sources"] = [keys.section(each, *traits_of(each).secret_keys) for each in sources]
    return written


def dotted(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a spec's values under the keys that `--set` takes."""
    is_sources = isinstance(node, list) and path.endswith("sources.")
    if not (is_sources or isinstance(node, dict)):
        yield path.removesuffix("."), node
        return
    for key, value in enumerate(node) if is_sources else node.items():
        yield from dotted(value, f"{path}{key}.")
