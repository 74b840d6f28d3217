"""The ingest stage: a typed copy of each partition, looked up in the tables and cut at the edges of time."""

import itertools
import re
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace

from shardmill import progress
from shardmill.checks.findings import percent
from shardmill.errors import listing
from shardmill.reading.jobs import Ingested, count_filtered, count_rows
from shardmill.sources.paths import named_splits
from shardmill.sources.registry import traits_of
from shardmill.storage.files import for_each, read_json, write_json
from shardmill.storage.fingerprints import Fingerprints, NotHashedYet, Remembered
from shardmill.store.artifacts import RECORD, Artifact, Slot
from shardmill.store.records import IngestInfo, Matches, RowCounts
from shardmill.wording import plural

from ..plan.baseline import Baseline
from ..plan.context import Context
from ..plan.ingest_plan import LastIngest, planning
from ..plan.summary import TableSummary
from ..plan.windows import check_time_split, check_windows, place_in_time, usable_rows
from .ingest_steps import cutting_step, lookup_step, reading_step, table_steps
from .stage import Stage, StageResult, Step, Steps, Table, changes, per_partition


class Ingest(Stage):
    """Lists the sources, and has Beam read the partitions that are new."""

    name = "ingest"
    kinds = ("ingest", "unique", "lookup", "cut")
    done_word, done_headline = "Ingested", "The data is read"

    def steps(self) -> Steps:
        context = self.context
        with ExitStack() as sources:
            self._list_sources(sources)
            tasks = context.plan.tasks
            self._tables = yield from table_steps(context, context.plan.tables, self._why_unread)
            self._reading = reading_step(context, tasks)
            self._reading.explain = self._why_unread
            yield self._reading
        if not context.is_forecast:
            if self._reading.made and context.is_build:  # as always in the first run after an upgrade
                Baseline(context).upgrade()
            context.plan.save(self.store)
        self._wholes = (yield from self._look_up()) if self._tables else self._reading.artifacts
        placed = place_in_time(self.spec, self.store, tasks, self._wholes)
        yield (cutting := cutting_step(context, [each.cut for each in placed if each.cut]))
        cuts = iter(cutting.artifacts)
        context.partitions = [
            Ingested(each.task, each.whole, next(cuts) if each.cut else each.whole) for each in placed
        ]

    def _look_up(self) -> Generator[Step, None, list[Artifact]]:
        """Look the partitions up, and return them all. One that has left its window stays as it was read."""
        tasks, read, label = self.context.plan.tasks, self._reading.artifacts, self.spec.label
        wanted = list(zip(tasks, read, strict=True))
        if not (label and label.table):  # else it is not yet known which is the newest labelled row
            wanted = [(each.task, each.whole) for each in place_in_time(self.spec, self.store, tasks, read)]
        step = self._lookups = lookup_step(self.context, wanted, self._tables)
        slots = {task.partition.name: slot for (task, _), slot in zip(wanted, step.slots, strict=True)}
        step.explain = lambda empty: self._why_not_looked_up(slots, empty)
        yield step
        if not self.context.is_forecast:
            write_json(self.store.lookups, {name: slot.inputs for name, slot in slots.items()})
        looked_up = dict(zip(slots, step.artifacts, strict=True))
        return [looked_up.get(task.partition.name, each) for task, each in zip(tasks, read, strict=True)]

    def _list_sources(self, sources: ExitStack) -> None:
        fingerprints, listed_all = Fingerprints(self.store.fingerprints), False
        try:
            self.context.plan = sources.enter_context(planning(self.spec, self.store, fingerprints))
            listed_all = True
        finally:
            # Also after a time-out, so that a retry goes on hashing where this attempt stopped.
            if self.context.is_build:
                fingerprints.save(listed_all)

    def finish(self) -> StageResult:
        context, wholes = self.context, self._wholes
        check_windows(context.plan.tasks, wholes, context.partitions)
        check_time_split(self.spec, context.partitions)
        if self._reading.made:
            self._warn_of_held_out_files()
        if self.store.accepted.exists():
            self._warn_of_late_files()
        rows = context.summary.rows = count_rows(context.partitions)
        what = f"{rows.read:,} rows"
        if any(source.window for source in self.spec.sources):
            outside = context.summary.rows_outside_window = usable_rows(wholes) - rows.usable
            what += f" in the window, and {outside:,} before it,"
        result = per_partition(self._reading, what, self.ran)
        details = [result.detail]
        if self.spec.where:
            context.summary.rows_filtered = count_filtered(context.partitions)
            details.append(f"`where` left out {context.summary.rows_filtered:,} more")
        if self._tables:
            # A partition that was only looked up again has run too.
            lookups = self._lookups
            done = self._reading.made | {
                slot.inputs["data"] for slot in lookups.slots if slot.key in lookups.made
            }
            ran = sum(slot.key in done for slot in self._reading.slots)
            result = replace(result, counts={"partitions_ran": ran, "partitions_cached": len(wholes) - ran})
            context.summary.tables = self._describe_tables()
            shares = (f"{name} {percent(each.matched)}" for name, each in context.summary.tables.items())
            details.append(f"{len(lookups.made):,} looked up; matched {', '.join(shares)}")
        return replace(result, detail="; ".join(details))

    def _describe_tables(self) -> dict[str, TableSummary]:
        """Sum up each table, and warn of its rejected rows if anything was read or looked up."""
        summaries, infos = {}, [each.whole.info_as(IngestInfo) for each in self.context.partitions]
        for table in self._tables:
            name, parts = (
                table.use.join.table,
                [(each.folder, each.info_as(IngestInfo)) for each in table.partitions],
            )
            rows = RowCounts.total(info.rows for _, info in parts)
            matches = Matches.total([each.matches[name] for each in infos])
            summaries[name] = TableSummary(rows=rows.usable, rejected=rows.rejected, matched=matches.share)
            if rows.rejected and self.ran:
                file = next(folder / file for folder, info in parts for file in info.rejects)
                text = (
                    f"tables.{name}: {plural(rows.rejected, 'row')} cannot be read. The first are in {file}"
                )
                progress.emit(progress.Note(text, warning=True))
        return summaries

    def _warn_of_held_out_files(self) -> None:
        """Warn if one source mixes files that are named as train files with test or validation files."""
        for _, tasks in itertools.groupby(self.context.plan.tasks, lambda task: id(task.source)):
            trained_on = [task.partition.name for task in tasks if task.reading.split in (None, "train")]
            groups = named_splits(trained_on)
            if held_out := [*groups.get("eval", ()), *groups.get("test", ())]:
                text = (
                    f"Named as held-out data, but trained on like the rest: {listing(held_out, 3)}. To hold "
                    "such files out, give them a source of their own with `split: test` or `split: eval`."
                )
                progress.emit(progress.Note(text, warning=True))

    def _warn_of_late_files(self) -> None:
        """Warn of new files that fall outside the window, whose wrong dates would let the model go stale."""
        tasks, kept = self.context.plan.tasks, {each.name for each in self.context.partitions}
        new = [task.partition.name for task in tasks if task.slot.key in self._reading.made]
        late = [name for name in new if name not in kept]
        if late and len(new) < len(tasks):  # where all was read again, nothing is known to be new
            progress.emit(progress.Note(f"New, but wholly before the window: {listing(late)}.", warning=True))

    def _why_unread(self, slots: list[Slot]) -> list[str]:
        """Explain all unread partitions, because `status` ends at the tables' step if that has any."""
        plan, last = self.context.plan, LastIngest.load(self.store)
        unread, counts, reasons = {slot.key for slot in slots}, Counter[tuple[str, str]](), []
        for name, task in plan.all_tasks.items():
            if task.slot.key not in unread and not (plan.tables and task.slot.find() is None):
                continue
            before, now, join = last.partitions.get(name), task.slot.inputs, task.reading.of_table
            whose = f" in tables.{join.table}, for the rows that can see it" if join else ""
            if before is None:
                counts["new", whose] += 1
            elif before["reading"] == now["reading"]:
                counts["changed" if before != now else "unfinished", whose] += 1
            elif join:
                reasons.append(f"what is read of tables.{join.table} changed")
            else:
                reasons += map(
                    _in_spec_words, changes(last.readings[before["reading"]], plan.readings[now["reading"]])
                )
        return [
            *(plural(count, f"{kind} {plan.noun}") + whose for (kind, whose), count in counts.items()),
            *reasons,
        ]

    def _why_not_looked_up(self, slots: dict[str, Slot], empty: list[Slot]) -> list[str]:
        last, unmade, counts = (
            read_json(self.store.lookups) or {},
            {slot.key for slot in empty},
            Counter[str](),
        )
        for name, slot in slots.items():
            if slot.key in unmade:
                reasons = changes(last.get(name, slot.inputs), slot.inputs) or ["not done yet"]
                counts.update([each for each in reasons if each.startswith("features.")] or reasons)
        noun = self.context.plan.noun
        return [f"{plural(count, noun)} to look up: {reason}" for reason, count in counts.items()]

    def tables(self) -> Iterator[Table]:
        if rows := self.context.summary.rows:
            # The last in name order are usually the newest.
            parts = reversed(self.context.partitions)
            lines = [{"partition": part.name, **dict(count_rows([part]))} for part in parts]
            counts = ", ".join(f"{count:,} {kind}" for kind, count in rows if count or kind == "read")
            yield Table("rows", [{"partition": "(all)", **dict(rows)}, *lines], counts)


def _in_spec_words(change: str) -> str:
    """Reword a change in a reading, where it names what only the store knows."""
    change = re.sub(r"^features\..*@\w{8}\b.*", "the key or the time of a lookup changed", change)
    change = re.sub(r"^(features\..*)\.formula\b.*", r"the expression behind \1 changed", change)
    return re.sub(r"^where\..*", "where changed", change)


def expects_new_data(context: Context) -> bool:
    """Guess cheaply whether ingest will have work. A source that is slow to list is new only at first."""
    spec, store = context.spec, context.store
    if not all(traits_of(source).cheap_to_list for source in spec.all_sources.values()):
        return store.latest("validate") is None
    try:
        with planning(spec, store, Remembered(store.fingerprints)) as plan:
            records = [task.slot.folder / RECORD for task in plan.all_tasks.values()]
            is_cached = all(for_each(store.root, lambda record: record.is_file(), records))
            return "ingest" in context.forced or not is_cached
    except NotHashedYet:
        return True
