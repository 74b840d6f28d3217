"""Errors that users see as one message. They pickle, and say whether a retry can help."""

import difflib
import errno
from collections.abc import Iterable
from typing import Any

_SHOWN_CHARACTERS = 60


class ShardmillError(Exception):
    """A failure whose text is meant for the user. After `shardmill.run`, `summary` is the run's summary."""

    outcome = "failed"
    transient = False
    summary: dict[str, Any] | None = None


class SpecError(ShardmillError):
    outcome = "bad_spec"


class DataError(ShardmillError):
    outcome = "data_refused"


class GateError(ShardmillError):
    outcome = "not_published"


class TransientError(ShardmillError):
    transient = True


def changed_while_read(name: object) -> TransientError:
    return TransientError(f"{name} changed while it was being read. Run again once it is complete.")


def explain(error: BaseException) -> ShardmillError:
    """Any exception as a user-facing one. Only lost connections and time-outs count as transient."""
    if isinstance(error, ShardmillError):
        return error
    no_space = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    if no_space or "No space left on device" in str(error):
        return ShardmillError(
            f"The disk is full ({error}). Free some space and run again; finished work is kept."
        )
    kind = TransientError if isinstance(error, ConnectionError | TimeoutError) else ShardmillError
    return kind(f"{type(error).__name__}: {error}")


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest of `known`, or else listing them."""
    names = list(known)
    by_folded = {candidate.casefold(): candidate for candidate in names}
    if near := difflib.get_close_matches(name.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[near[0]]!r}?"
    return f"There are: {listing(names, 20)}."


def listing(values: Iterable[object], most: int = 8) -> str:
    items = list(values)
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(shown, items[:most])) + more


def shown(value: object) -> str:
    """A value as it may appear in a message: quoted, escaped and short."""
    text = repr(value)
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"
