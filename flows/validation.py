"""Validate: account for every row, gather the rejected ones, and say whether the data may go on."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from shardmill.sources.base import too_many_rejected
from shardmill.spec.pipeline import Spec
from shardmill.store import Artifact, Slot

from .partitions import Ingested, count_rows

REJECTS = "rejected.jsonl"


def validate(spec: Spec, slot: Slot, partitions: Sequence[Ingested], baseline: Artifact | None) -> None:
    """`baseline` is this stage's artifact in the last accepted build."""
    folder = slot.fresh_folder()
    with (folder / REJECTS).open("w", encoding="utf-8") as file:
        for partition in partitions:
            file.writelines(
                json.dumps({"partition": partition.name, **each}, ensure_ascii=False) + "\n"
                for each in _rejects(partition.whole)
            )
    refusals = [_too_many(spec, each.name, each.whole) for each in partitions]
    refusal = _joined([each for each in refusals if each]) or _nothing_to_fit(count_rows(partitions))
    slot.commit({"refusal": refusal, "findings": []})


def _rejects(artifact: Artifact) -> Iterator[dict[str, Any]]:
    for name in artifact.info["rejects"]:
        with (artifact.folder / name).open() as file:
            yield from map(json.loads, file)


def _too_many(spec: Spec, name: str, artifact: Artifact) -> str | None:
    rows = artifact.info["rows"]
    if not rows["rejected"]:
        return None
    return too_many_rejected(
        name, rows["rejected"], rows["read"], spec.checks.max_rejected, next(_rejects(artifact))
    )


def _joined(refusals: list[str]) -> str | None:
    more = f" {len(refusals) - 1} more partitions are over the limit too." if len(refusals) > 1 else ""
    return refusals[0] + more if refusals else None


def _nothing_to_fit(rows: dict[str, int]) -> str | None:
    if rows["train"]:
        return None
    if not rows["read"]:
        return "The sources hold no rows."
    others = ", ".join(f"{count:,} {kind}" for kind, count in rows.items() if count and kind != "read")
    return f"No row is left to train on: of {rows['read']:,} read, {others}. Check `split` and `label`."
