"""The main program of a `Scorer`'s child process, whose argument is the number of its socket.

It is sent a spec and a version, and says `Ready` or sends the error that prevents that. It then answers each
list of request bodies with a list of `Answer`s. Nothing that it reports of itself quotes a row.
"""

import gc
import json
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from shardmill import progress
from shardmill.errors import explain
from shardmill.serving.given_rows import from_records
from shardmill.serving.opening import open_scorer
from shardmill.tables.held import HeldTable

from ..workers.processes import die_with_parent
from .messages import LENGTH_BYTES, Answer, Ready, StaleTables
from .openapi import describe, example_row
from .protocol import answer_all, parse

if TYPE_CHECKING:
    from shardmill.serving.row_scorer import RowScorer

Send = Callable[[object], None]
_REFRESH_SECONDS = 1


def main() -> None:
    """Load the version and answer requests, until this process is killed."""
    die_with_parent()
    # A service manager signals every process, and the server needs this one until it has drained.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection, sending = socket.socket(fileno=int(sys.argv[1])), threading.Lock()
    connection.setblocking(True)
    incoming = connection.makefile("rb")

    def send(message: object) -> None:
        data = pickle.dumps(message)
        with sending:
            connection.sendall(len(data).to_bytes(LENGTH_BYTES) + data)

    spec, version = pickle.load(incoming)
    gc.disable()  # loading makes millions of objects that stay
    try:
        scorer = open_scorer(version, spec, folders=())
        scorer.warm_up(from_records([parse(json.dumps(example_row(scorer)).encode())], scorer.wanted))
        ready = Ready(scorer.model.served.classes, describe(scorer, spec.name, version.number))
    except Exception as error:
        return send(explain(error))
    gc.collect()
    gc.freeze()
    gc.enable()
    send(ready)
    if scorer.tables:
        threading.Thread(target=_keep_fresh, args=(scorer.tables, send), daemon=True).start()
    while True:
        send(_answer_surely(scorer, version.number, pickle.load(incoming), send))


def _answer_surely(scorer: "RowScorer", version: int, bodies: list[bytes], send: Send) -> list[Answer]:
    """Answer the requests, so that a fault in Shardmill fails only the one that met it."""
    try:
        return answer_all(scorer, version, bodies)
    except Exception as error:
        if len(bodies) > 1:
            return [_answer_surely(scorer, version, [body], send)[0] for body in bodies]
        # Without the error's own text, which may quote a cell.
        frames = "".join(traceback.format_tb(error.__traceback__))
        send(progress.Note(f"A request failed with {type(error).__name__}:\n{frames}", warning=True))
        return [
            Answer.of(
                500, error=f"The request could not be scored ({type(error).__name__}).", version=version
            )
        ]


def _keep_fresh(tables: Sequence[HeldTable], send: Send) -> NoReturn:
    """Refresh the tables, using at most a tenth of the time, and tell of each change in which ones fail."""
    told: dict[str, str] = {}
    while True:
        started, faults = time.monotonic(), {}
        for table in tables:
            try:
                table.refresh()
            except Exception as error:
                faults[table.name] = type(error).__name__
        if faults != told:
            send(StaleTables(told := faults))
        time.sleep(max(_REFRESH_SECONDS, 9 * (time.monotonic() - started)))


if __name__ == "__main__":
    main()
