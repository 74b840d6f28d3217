"""Add up what the records of ingested partitions say."""

from collections import Counter
from collections.abc import Iterable


def sum_counts(parts: Iterable[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)


def merge_kept(parts: Iterable[dict[str, list[str]]]) -> dict[str, list[str]]:
    dtypes: dict[str, list[str]] = {}
    for part in parts:
        for name, seen in part.items():
            dtypes[name] = sorted({*seen, *dtypes.get(name, ())})
    return dtypes
