"""How a stage tells whoever runs it what is happening. Without a listener, events are dropped."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Advance:
    """`rows` more rows are done, which is `share` more of the stage."""

    rows: int
    share: float


@dataclass(frozen=True)
class Note:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Log:
    """A line that a child process logged or printed: for Prefect, not for the terminal."""

    text: str
    level: int


Event = Advance | Note | Log
Listener = Callable[[Event], None]
_listener: Listener | None = None


def listen(listener: Listener | None) -> Listener | None:
    """Returns the listener that this one replaces."""
    global _listener
    before, _listener = _listener, listener
    return before


def emit(event: Event) -> None:
    if _listener:
        _listener(event)
