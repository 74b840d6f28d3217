"""Validate: account for every row, gather the rejected ones, and say whether the data may go on."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from shardmill.sources.base import too_many_rejected
from shardmill.spec.pipeline import Spec
from shardmill.store import Artifact, Slot

REJECTS = "rejected.jsonl"


def count_rows(artifacts: Sequence[Artifact]) -> dict[str, int]:
    total = Counter({"read": 0, "train": 0, "eval": 0, "test": 0, "rejected": 0, "unlabelled": 0})
    for artifact in artifacts:
        total.update(artifact.info["rows"])
    return dict(total)


def validate(spec: Spec, slot: Slot, partitions: Sequence[tuple[str, Artifact]]) -> None:
    folder = slot.fresh_folder()
    with (folder / REJECTS).open("w", encoding="utf-8") as file:
        for name, artifact in partitions:
            file.writelines(
                json.dumps({"partition": name, **each}, ensure_ascii=False) + "\n"
                for each in _rejects(artifact)
            )
    refusals = [_too_many(spec, name, artifact) for name, artifact in partitions]
    rows = count_rows([artifact for _, artifact in partitions])
    slot.commit({"refusal": _joined([each for each in refusals if each]) or _nothing_to_fit(rows)})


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
