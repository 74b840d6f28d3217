"""Copies of the driver's process, to which Beam's threads hand their tasks so that each has its own GIL.

Threads alone keep two cores only partly busy, and are slower than one thread on many small tasks. Beam's own
`multi_processing` mode is no alternative, because it listens on every interface.
"""

import logging
import multiprocessing
import os
import queue
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import pyarrow as pa

from shardmill import progress
from shardmill.errors import ShardmillError, TransientError, explain
from shardmill.resources import core_count


@dataclass
class _Fork:
    connection: Connection
    work: Callable[[Any], Any] | None = None  # which it holds, so that a job's is sent only once


@dataclass(frozen=True)
class _Done:
    result: Any


# The last one to be used is used next, so that a job with few workers fills the memory of only as many.
_idle = queue.LifoQueue[_Fork]()


def start_forks() -> None:
    """Fork this process once for each of its cores but one. Call this before any library has been put to use.

    The forks last as long as the process does. Where this is never called, all tasks run in its own threads.
    """
    forks: list[_Fork] = []
    for _ in range(core_count() - 1):
        ours, theirs = multiprocessing.Pipe()
        forks.append(_Fork(ours))
        if not os.fork():
            for each in forks:  # so that each fork sees its connection end when the driver does
                each.connection.close()
            _serve(theirs)
        theirs.close()
        _idle.put(forks[-1])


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


def in_any_process(work: Callable[[Any], Any], task: Any) -> Any:
    """Return `work(task)`, computed by an idle fork if there is one, and else by this thread."""
    try:
        fork = _idle.get_nowait()
    except queue.Empty:
        return work(task)
    try:
        fork.connection.send((None if fork.work is work else work, task))
        fork.work = work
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
