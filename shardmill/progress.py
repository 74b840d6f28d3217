"""Events by which a stage tells whoever runs it what is happening.

A process has at most one listener. Without one, events are dropped.
"""

import threading
import time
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
_ADVANCE_SECONDS = 0.2


def listen(listener: Listener | None) -> Listener | None:
    """Send this process's events to `listener`, or drop them if it is None. Return the previous listener."""
    global _listener
    before, _listener = _listener, listener
    return before


def emit(event: Event) -> None:
    """Pass an event to the listener, if there is one."""
    if _listener:
        _listener(event)


class Sender:
    """Passes events and other messages from any thread to `send`, which reaches another process.

    Each message wakes that process, so advances that follow each other closely go as one. The next message of
    any other kind is preceded by what was held back.
    """

    def __init__(self, send: Callable[[object], None]) -> None:
        self._send, self._lock = send, threading.Lock()
        self._held: Advance | None = None
        self._due = 0.0

    def __call__(self, message: object) -> None:
        with self._lock:
            held, self._held = self._held, None
            if not isinstance(message, Advance):
                if held:
                    self._send(held)
                self._due = 0.0
                return self._send(message)
            total = Advance(held.rows + message.rows, held.share + message.share) if held else message
            if time.monotonic() < self._due:
                self._held = total
            else:
                self._due = time.monotonic() + _ADVANCE_SECONDS
                self._send(total)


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
