"""Ingest and cut in this process, with the real readers and writers but without Beam."""

from unittest import mock

from shardmill._beam_jobs import ingest


def each_in_turn(spec, steps, tasks, shared=(), may_fork=False):
    """Stands in for `run_in_beam`."""
    for work in steps.values():
        tasks = [made for task in tasks for made in work(task)]


def _map_in_turn(spec, name, work, tasks):
    return list(map(work, tasks))


def in_turn(function, spec, tasks):
    """Call the job that `function` names, as a worker would."""
    with mock.patch.multiple(ingest, run_in_beam=each_in_turn, map_in_beam=_map_in_turn):
        getattr(ingest, function.partition(":")[2])(spec, tasks)
