"""Tell whether data has moved away from earlier data.

`compare` judges a build's new partitions against the baseline, for the validate stage. `drift_since` judges
a build against the one that the transform was fitted on, for `refit: on_drift`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from shardmill.checks.column_changes import Arrival, ColumnJudge
from shardmill.checks.findings import Finding
from shardmill.checks.profiles import Profile, ProfileSum, profile_of
from shardmill.checks.row_counts import check_row_counts
from shardmill.checks.schemas import check_schemas
from shardmill.checks.snapshot import Part, Snapshot
from shardmill.checks.watched import Watched, watched_columns
from shardmill.reading.jobs import Ingested
from shardmill.sources.base import plain_name
from shardmill.spec.pipeline import Spec
from shardmill.store.artifacts import Artifact


@dataclass(frozen=True)
class News:
    """The partitions that the baseline lacks, and what the drift checks found in them."""

    names: list[str]
    profile: Profile  # of all of them together
    findings: list[Finding]
    snapshot: Snapshot  # the build's, completed with what `drift_since` will need


def compare(
    spec: Spec, columns: Sequence[Watched], partitions: Sequence[Ingested], baseline: Snapshot, now: Snapshot
) -> News:
    """Check the schema, row count and columns of each partition that `now` has and the baseline lacks."""
    drift, by_name = spec.checks.drift, {each.name: each for each in partitions}
    baseline = baseline.with_sources_of(now)
    new = [each for each in now.parts if each.identity not in baseline.identities]
    # Hive keys and constants are what tells partitions apart, so a new value in one is no drift.
    keys = {plain_name(key) for each in new for key in by_name[each.name].task.partition.values}
    keyed = {each.field.name for each in columns if plain_name(each.field.column) in keys}
    judge, total = ColumnJudge(drift, columns, baseline, keyed, len(new)), ProfileSum()

    def read(part: Part) -> Arrival:
        total.add(profile := profile_of(by_name[part.name].whole))
        return Arrival(part.name, part.source, profile)

    moved = judge.partitions(map(read, new))  # one at a time, because there may be 100,000
    # A table that has changed brings no new partition, and yet changes the old ones' values.
    digests = {each.digest for each in baseline.parts}
    if any(each.identity in baseline.identities and each.digest not in digests for each in now.parts):
        looked_up = [each for each in columns if each.field.lookup]
        moved += ColumnJudge(drift, looked_up, baseline, set(baseline.calendar), 1).whole(now.merged)
    findings = [
        *check_schemas(drift, columns, baseline, now, new),
        *check_row_counts(drift.limit("rows"), baseline.parts, now.parts, new),
        *(each for each in moved if each.level != "off"),
    ]
    now = now.model_copy(update={"calendar": tuple(sorted({*baseline.calendar, *keyed, *judge.calendar}))})
    if sudden := _largest(columns, moved):
        now = now.model_copy(update={"sudden": sudden, "compared": tuple(each.identity for each in new)})
    return News([each.name for each in new], total.total(), findings, now)


def drift_since(spec: Spec, then: Artifact, now: Artifact) -> str | None:
    """Describe how the data has drifted between two validate artifacts, or return None if it has not.

    The description is a clause that can follow "because". The checks' thresholds count, but not their
    levels, so a check that is off still reports here.
    """
    old, new = Snapshot.load(then.folder), Snapshot.load(now.folder)
    if not (old and new):
        return "the profile of its data is of another version"
    if old.identities == new.identities and not any(each.lookup for each in new.fields):
        return None
    if new.sudden and not old.identities.issuperset(new.compared):
        return new.sudden
    # Small steps pass each night's checks, so compare the latest partitions, and then the whole, with `then`.
    columns = watched_columns(spec, new.fields)
    latest = [each for each in new.parts if each.profile and each.identity not in old.identities]
    baseline = old.with_sources_of(new)
    judge = ColumnJudge(spec.checks.drift, columns, baseline, set(new.calendar), len(latest) + 1)
    findings = judge.partitions(Arrival(each.name, each.source, new.profile(each)) for each in latest)
    return _largest(columns, findings or judge.whole(new.merged))


def _largest(columns: Sequence[Watched], findings: Sequence[Finding]) -> str | None:
    """Describe the largest drift in a fitted column, or return None if there is none.

    Nothing is fitted on a `keep` column, so its drift is no reason to refit.
    """
    fitted = {each.name for each in columns if each.field.kind != "keep"}
    found = [each for each in findings if each.column in fitted]
    largest = max(found, key=lambda each: each.size, default=None)
    return f"in {largest.partition}, {largest.what}" if largest else None
