"""Which objects a URL names: the same that its path would name on a disk."""

from collections.abc import Callable, Sequence

from shardmill.errors import SpecError, suggest
from shardmill.objects.path import ObjectPath
from shardmill.objects.patterns import fixed_prefix, matching_depths

# Given the names of a match and of all below it down to a file, whether that file counts.
Counts = Callable[[Sequence[str]], bool]


def find_objects(url: ObjectPath, counts: Counts) -> tuple[ObjectPath, dict[str, ObjectPath]]:
    """The folder before any wildcard, and the objects by their names in it, pinned to their versions."""
    # An empty object may only stand for the folder of its name.
    if (entry := url.head()) and (entry.size or not url.listing()):
        return url.parent, {url.name: url.pin(entry)}
    if listed := url.listing():
        # A folder that is named outright counts, whatever it is called.
        names = [name for name in listed if counts(["", *name.split("/")])]
        return url, {name: url.pinned_child(name, listed[name]) for name in names}
    if (fixed := fixed_prefix(url.location)) == url.location:
        return url, {}
    depth = fixed.count("/")
    root, steps = ObjectPath(url.scheme, url.parts[:depth]), url.parts[depth:]
    found = {}
    for name, entry in root.listing(fixed.rpartition("/")[2]).items():
        parts = ["", *name.split("/")]
        if any(counts(parts[each:]) for each in matching_depths(steps, parts[1:], dotted=False)):
            found[name] = root.pinned_child(name, entry)
    return root, found


def nothing_at(url: ObjectPath, what: str) -> SpecError:
    is_plain = len(url.parts) > 1 and fixed_prefix(url.location) == url.location
    # Only names that start alike: the folder may hold millions.
    alike = url.parent.listing(url.name[:3]) if is_plain else {}
    beside = sorted({name.partition("/")[0] for name in alike})
    hint = f" {suggest(url.name, beside)}" if beside and url.name not in beside else ""
    return SpecError(f"No {what} matches {str(url)!r}.{hint}")
