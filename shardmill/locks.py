"""File locks. The operating system frees one when its holder dies, so a dead run blocks nothing."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardmill import progress
from shardmill.errors import ShardmillError


@contextmanager
def holding(path: Path, busy: str, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """`busy` is what the user is told if another process has the lock."""
    path.parent.mkdir(exist_ok=True)
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with path.open("a+") as file:
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise ShardmillError(busy) from None
            progress.emit(progress.Note(busy, warning=True))
            fcntl.flock(file, kind)
        yield
