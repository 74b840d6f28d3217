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


Event = Advance | Note
_listener: Callable[[Event], None] | None = None


def listen(listener: Callable[[Event], None] | None) -> None:
    global _listener
    _listener = listener


def emit(event: Event) -> None:
    if _listener:
        _listener(event)
