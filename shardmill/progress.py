"""Events by which a stage tells whoever runs it what is happening.

A process has at most one listener. Without one, events are dropped.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Advance:
    """Says that `rows` more rows are done, which are the fraction `share` of the stage's work."""

    rows: int
    share: float


@dataclass(frozen=True)
class Note:
    """A line of news or a warning, for the user to read."""

    text: str
    warning: bool = False
    once: bool = False  # it is shown once in a job, although each of the job's processes may emit it


@dataclass(frozen=True)
class Log:
    """A line that a child process logged or printed. It goes to Prefect, and not to the terminal."""

    text: str
    level: int


@dataclass(frozen=True)
class Epoch:
    """Says that training has finished the epoch of this `number`, with this `loss` on the eval rows."""

    number: int
    loss: float


Event = Advance | Note | Log | Epoch
Listener = Callable[[Event], None]
_listener: Listener | None = None


def listen(listener: Listener | None) -> Listener | None:
    """Send this process's events to `listener`, or drop them if it is None. Return the previous listener."""
    global _listener
    before, _listener = _listener, listener
    return before


def emit(event: Event) -> None:
    """Pass an event to the listener, if there is one."""
    if _listener:
        _listener(event)


@contextmanager
def portion(share: float) -> Iterator[None]:
    """Count all the work that is reported inside as the fraction `share` of the stage's."""

    def scaled(event: Event) -> None:
        if outer:
            outer(Advance(event.rows, event.share * share) if isinstance(event, Advance) else event)

    outer = listen(scaled)
    try:
        yield
    finally:
        listen(outer)
