"""The validate stage: gather the rejected rows, run the checks, and say whether the data may go on."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shardmill.checks.drift import News, compare
from shardmill.checks.findings import Finding, folded
from shardmill.checks.histograms import Histograms, histogram
from shardmill.checks.matches import check_matches
from shardmill.checks.outliers import find_outliers
from shardmill.checks.profiles import ColumnProfile
from shardmill.checks.rules import check_rules
from shardmill.checks.snapshot import Snapshot, take_snapshot
from shardmill.checks.watched import Watched, watched_columns
from shardmill.reading.jobs import Ingested, count_filtered, count_rows
from shardmill.sources.base import Reject, too_many_rejected
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import hash_json
from shardmill.store.artifacts import Artifact, Slot
from shardmill.store.records import IngestInfo, RowCounts, ValidationInfo

# The file that lists the rejected rows of all partitions.
REJECTS = "rejected.jsonl"
_NAMED_PARTITIONS = 50
_NAMED_FAILURES = 5


def validate(spec: Spec, slot: Slot, partitions: Sequence[Ingested], baseline: Artifact | None) -> None:
    """Check a build's partitions, and commit the verdict to `slot` as a `ValidationInfo`.

    `baseline` is this stage's artifact in the last accepted build; without one, no drift is looked for.
    Bad data raises nothing: the verdict's `refusal` says what is wrong with it.
    """
    columns = watched_columns(spec, partitions[0].task.reading.fields) if partitions else []
    folder = slot.fresh_folder()
    with (folder / REJECTS).open("w", encoding="utf-8") as file:
        for partition in partitions:
            for reject in _rejects(partition.whole):
                file.write(json.dumps({"partition": partition.name, **reject}, ensure_ascii=False) + "\n")
    before = Snapshot.load(baseline.folder) if baseline else None
    now = take_snapshot(spec, folder, partitions, [each.field for each in columns], before)
    news = compare(spec, columns, partitions, before, now) if before else News([], {}, [], now)
    broken, kept_rules = _apply_rules(spec, columns, partitions, before)
    news.snapshot.model_copy(update={"kept_rules": kept_rules}).save()
    _histograms(spec, columns, news, before).save(folder)
    # Values in another unit are far outliers too, and one finding of them is enough.
    rescaled = {each.column for each in news.findings if each.check == "scale"}
    outliers = find_outliers(
        spec, [each for each in columns if each.name not in rescaled], partitions, now.merged
    )
    matches = check_matches(spec.checks.drift.limit("missing"), now, before)
    findings = folded([*broken, *matches, *news.findings, *outliers])
    rows = count_rows(partitions)
    refusal = too_many_rejects(spec, ((each.name, each.whole) for each in partitions))
    refusal = refusal or _nothing_to_fit(rows, count_filtered(partitions)) or _failures(findings)
    slot.commit(ValidationInfo(refusal=refusal, findings=[each.reported() for each in findings]))


def _apply_rules(
    spec: Spec, columns: Sequence[Watched], partitions: Sequence[Ingested], before: Snapshot | None
) -> tuple[list[Finding], dict[str, list[str]]]:
    """Return the broken rules, and the new snapshot's `kept_rules`.

    A partition that kept the same rules in the baseline is not looked at again.
    """
    if not (rules := spec.checks.rules):
        return [], {}
    key = hash_json({name: rule.model_dump(mode="json") for name, rule in rules.items()})
    cleared, findings, kept = set(before.kept_rules.get(key, ()) if before else ()), [], []
    for each in partitions:
        if each.used.digest not in cleared and (found := list(check_rules(rules, columns, each))):
            findings += found
        else:
            kept.append(each.used.digest)
    return findings, {key: kept}


def _histograms(spec: Spec, columns: Sequence[Watched], news: News, before: Snapshot | None) -> Histograms:
    """Bin each column of the new partitions beside its baseline, or of all the data if none is new."""
    profile = news.profile if news.names else news.snapshot.merged
    comparable = set(before.fields if before else ())  # a column that is now read otherwise has no baseline
    types = {name: feature.type for name, feature in spec.features.items()} | {"label": "label"}
    entries = {}
    for column in columns:
        if (name := column.field.name) != "weight":
            old = before.merged.get(name) if before and column.field in comparable else None
            entries[column.name] = histogram(column, types.get(name), profile.get(name, ColumnProfile()), old)
    names = news.names if before else [each.name for each in news.snapshot.parts]
    return Histograms(new_partitions=names[:_NAMED_PARTITIONS], has_baseline=bool(before), columns=entries)


def _rejects(ingested: Artifact) -> Iterator[dict[str, Any]]:
    """Yield a partition's rejected rows, as they stand in its rejects files."""
    for name in ingested.info_as(IngestInfo).rejects:
        with (ingested.folder / name).open() as file:
            yield from map(json.loads, file)


def too_many_rejects(spec: Spec, partitions: Iterable[tuple[str, Artifact]]) -> str | None:
    """Word the refusal for those of the named partitions that are over `checks.max_rejected`, if any are."""
    refusals, limit = [], spec.checks.max_rejected
    for name, ingested in partitions:
        if (rows := ingested.info_as(IngestInfo).rows).rejected:
            first = Reject(**next(_rejects(ingested)))
            if refusal := too_many_rejected(name, rows.rejected, rows.read, limit, first):
                refusals.append(refusal)
    more = f" {len(refusals) - 1} more partitions are over the limit too." if len(refusals) > 1 else ""
    return refusals[0] + more if refusals else None


def _nothing_to_fit(rows: RowCounts, filtered: int) -> str | None:
    """Word the refusal for data without a train row, or return None if it has one."""
    if rows.train:
        return None
    if not rows.read:
        return f"`where` leaves out all {filtered:,} rows." if filtered else "The sources hold no rows."
    others = ", ".join(f"{count:,} {kind}" for kind, count in rows if count and kind != "read")
    return f"No row is left to train on: of {rows.read:,} read, {others}. Check `split` and `label`."


def _failures(findings: Sequence[Finding]) -> str | None:
    """Word the refusal for the findings that fail, with what to do about them, if there are any."""
    if not (failures := [each for each in findings if each.level == "fail"]):
        return None
    lines = [each.text for each in failures[:_NAMED_FAILURES]]
    if len(failures) > len(lines):
        lines.append(f"And {len(failures) - len(lines):,} more, which the report lists.")
    if rule := next((each for each in failures if each.check == "rule"), None):
        lines.append(
            "Mend the data or the rule. To let such rows pass with a warning, set "
            f"`checks.rules.{rule.column}.level` to `warn`."
        )
    if any(each.check != "rule" for each in failures):
        lines.append(
            "If the data is right, accept it by running once with `--set checks.drift=warn`; "
            "it is then part of the baseline."
        )
    return "\n".join(lines)
