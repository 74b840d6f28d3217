"""Run the first two steps of a lookup in Beam. Ingested partitions and `predict` each add their own third."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from shardmill.reading.jobs import IngestedTable
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import StorePath
from shardmill.tables.buckets import DealTask, Found, JoinTask, deal, join
from shardmill.tables.reach import Lot, chunk_files, in_groups

from .runner.pipelines import local_folder, run_in_beam, shared_folder


@contextmanager
def searching(
    spec: Spec, lots: Sequence[Lot], tables: Sequence[IngestedTable]
) -> Iterator[list[list[Found]]]:
    """Look the lots up in all tables. Yield where each lot's values lie, which is until the block ends."""
    found: list[list[Found]] = [[] for _ in lots]
    deals: list[DealTask] = []
    joins: list[JoinTask] = []
    with shared_folder(spec) as scratch:
        for table in tables:
            for group in in_groups(use := table.use, lots, chunk_files(table.partitions)):
                sides = []
                for is_table, side in ((False, [lots[each] for each in group.lots]), (True, group.table)):
                    sides.append([scratch / f"{len(deals) + number}.dealt" for number in range(len(side))])
                    for number, (lot, file) in enumerate(zip(side, sides[-1], strict=True)):
                        deals.append(DealTask(use, lot, number, is_table, group.buckets, file))
                files = [scratch / f"{len(joins) + bucket}.found" for bucket in range(group.buckets)]
                joins += [
                    JoinTask(use, sides[0], sides[1], n, len(files), file) for n, file in enumerate(files)
                ]
                for place, number in enumerate(group.lots):
                    found[number].append(Found(use, files, place, len(group.lots)))
        if deals:
            shared: list[object] = [table.use for table in tables]
            run_in_beam(spec, {"Deal": _deal}, deals, shared)
            shared += [side for each in joins for side in (each.rows, each.table)]
            run_in_beam(spec, {"Join": partial(_join, scratch)}, joins, shared)
        yield found


def _deal(task: DealTask) -> list[Any]:
    deal(task)
    return []


def _join(scratch: StorePath, task: JoinTask) -> list[Any]:
    with local_folder(scratch) as spill:
        join(task, spill)
    return []
