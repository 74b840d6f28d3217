"""Copies of the driver's process, to which Beam's threads hand their tasks so that each has its own GIL.

Threads alone keep two cores only partly busy, and are slower than one thread on many small tasks. Beam's own
`multi_processing` mode is no alternative, because it listens on every interface.
"""

import functools
import logging
import multiprocessing
import os
import queue
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import pyarrow as pa

from shardmill import progress
from shardmill.errors import ShardmillError, TransientError, explain
from shardmill.resources import core_count


@dataclass
class _Fork:
    connection: Connection
    work_name: str | None = None  # of the work that it holds, so that a step's is sent only once


@dataclass(frozen=True)
class _Done:
    result: Any


# The last one to be used is used next, so that a job with few workers fills the memory of only as many.
_idle = queue.LifoQueue[_Fork]()
_importing = threading.Thread()
_MAKING_TURNS = threading.Lock()
_POLL_SECONDS = 0.01
# A fork waits for its next task until the thread that serves it gets the GIL, by default for 5 ms each time.
_SWITCH_SECONDS = 0.0005


def start_forks(importing: threading.Thread) -> None:
    """Fork this process once for each of its cores but one. Call this before any library has been put to use.

    The forks last as long as the process does. Where this is never called, all tasks run in its own threads.
    This process does no task while the thread `importing` runs. That holds the GIL anyway, and two threads
    that import parts of one package at once can fail.
    """
    global _importing
    _importing = importing
    forks: list[_Fork] = []
    sys.setswitchinterval(_SWITCH_SECONDS)
    for _ in range(core_count() - 1):
        ours, theirs = multiprocessing.Pipe()
        forks.append(_Fork(ours))
        if not os.fork():
            for each in forks:  # so that each fork sees its connection end when the driver does
                each.connection.close()
            _serve(theirs)
        theirs.close()
        _idle.put(forks[-1])


def wait_for_imports() -> None:
    """Return once this process may do tasks of its own."""
    if _importing.is_alive():
        _importing.join()


def _serve(connection: Connection) -> NoReturn:
    """Do the driver's tasks, and answer each with its progress events and then a result or an error."""
    send, work = progress.Sender(connection.send), None
    # Arrow would set them up for each file, and only the driver is signalled.
    pa.enable_signal_handlers(False)
    try:
        progress.listen(send)
        while True:
            new_work, task = connection.recv()
            work = new_work or work
            try:
                send(_Done(work(task)))  # type: ignore[misc]
            except Exception as error:
                logging.getLogger(__name__).exception("A task failed")
                send(explain(error))
    finally:
        os._exit(0)


@dataclass(frozen=True)
class InAnyProcess:
    """Does `work` on tasks, in idle forks or else in this process, and on no more than `workers` at once.

    Callers take turns. Beam deals all tasks out to its threads beforehand, so with more threads than
    `workers`, all advance evenly, and a slow process leaves no other idle at the end.
    """

    work: Callable[[Any], Any]
    workers: int
    name: str = field(default_factory=lambda: uuid.uuid4().hex)  # the same in each thread's copy

    def __call__(self, task: Any) -> Any:
        (result,) = self.start([task])
        return result

    def start(self, tasks: Iterable[Any]) -> Iterator[Any]:
        """Hand all the tasks over without waiting, and return an iterator of their results, in order."""
        with _MAKING_TURNS:
            turns = _turns(self.workers)
        return turns.map(functools.partial(_in_any_process, self.work, self.name), tasks)


@functools.cache
def _turns(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, "shardmill-task")


def _idle_fork() -> _Fork | None:
    """Take a fork, or return None if all are busy and this process may do the task."""
    while True:
        must_wait = _importing.is_alive()
        try:
            return _idle.get(must_wait, _POLL_SECONDS)
        except queue.Empty:
            if not must_wait:
                return None


def _in_any_process(work: Callable[[Any], Any], name: str, task: Any) -> Any:
    if not (fork := _idle_fork()):
        return work(task)
    try:
        fork.connection.send((None if fork.work_name == name else work, task))
        fork.work_name = name
        while not isinstance(message := fork.connection.recv(), _Done | ShardmillError):
            progress.emit(message)
    except (EOFError, ConnectionError):
        raise TransientError(
            "A worker process has died. If memory ran out, lower `memory` in the spec."
        ) from None
    _idle.put(fork)
    if isinstance(message, ShardmillError):
        raise message
    return message.result
