"""The main program of a `Worker`'s child process.

Its arguments are the number of the pipe to the parent, its `Needs.preparation`, and the modules to import at
once. It makes each call that arrives on the pipe, and answers with progress events and then with an error or
None. What Shardmill's and the user's code log or print is sent as events too, so that it shows in Prefect.
"""

import importlib
import logging
import os
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any, TextIO

from shardmill import progress
from shardmill.errors import ShardmillError, explain

from .processes import collect_seldom, die_with_parent, importing
from .worker import call_by_name

_MOST_LINES = 1000  # of one call, so that a print in a loop cannot flood Prefect's database
_LONGEST_LINE = 10_000


def main() -> None:
    """Make the parent's calls, one at a time, until this process is killed."""
    die_with_parent()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    connection = Connection(int(sys.argv[1]))
    progress.listen(send := progress.Sender(connection.send))
    preparation, first, *others = sys.argv[2:]
    collect_seldom()
    _load([first])
    loading = _Loading(others)
    if preparation:
        call_by_name(preparation, loading)
    loading.start()
    forwarder = _Forwarder()
    logging.getLogger().addHandler(forwarder)
    sys.stdout = _Tee(sys.stdout, forwarder)
    while True:
        function, arguments = connection.recv()
        forwarder.sent = 0
        try:
            if not preparation or function.partition(":")[0] != first:
                loading.finish()
            call_by_name(function, *arguments)
        except Exception as error:
            logging.exception("%s failed", function)
            send(explain(error))
        else:
            send(None)


def _load(modules: list[str]) -> None:
    with importing():
        for module in modules:
            importlib.import_module(f"shardmill.{module}")


class _Loading(threading.Thread):
    """Imports modules beside the main thread."""

    def __init__(self, modules: list[str]) -> None:
        super().__init__(daemon=True)
        self._modules = modules
        self._error: Exception | None = None

    def run(self) -> None:
        try:
            _load(self._modules)
        except Exception as error:
            self._error = error

    def finish(self) -> None:
        """Wait for the imports, and raise their error. Importing again would hide its cause."""
        self.join()
        if self._error:
            raise self._error


class _Forwarder(logging.Handler):
    """Turns log records into progress events, except libraries' records. `sent` counts this call's lines."""

    def __init__(self) -> None:
        super().__init__()
        self.sent, self._process = 0, os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        is_refusal = isinstance(error, ShardmillError) and error.outcome != "failed"  # its text says all
        if not is_refusal and not _is_library(record.pathname):
            try:
                self.send(self.format(record), record.levelno)
            except Exception:
                self.handleError(record)

    def send(self, text: str, level: int) -> None:
        """Emit a line, or the end of a very long one, unless this call has sent too many."""
        if os.getpid() != self._process:  # a fork would write into the middle of this process's messages
            return
        self.sent += 1
        if self.sent <= _MOST_LINES:
            progress.emit(progress.Log(text[-_LONGEST_LINE:], level))
        elif self.sent == _MOST_LINES + 1:
            progress.emit(progress.Log("The rest of this output is only in the log file.", logging.WARNING))


def _is_library(file: str) -> bool:
    """Tell whether a source file belongs to an installed package other than Shardmill."""
    _, found, within = file.replace("/dist-packages/", "/site-packages/").rpartition("/site-packages/")
    return bool(found) and not within.startswith("shardmill/")


class _Tee:
    """Stands in for standard output, and also gives each whole line that is not blank to the forwarder."""

    def __init__(self, stream: TextIO, forwarder: _Forwarder) -> None:
        self._stream, self._forwarder, self._line = stream, forwarder, ""

    def write(self, text: str) -> int:
        *lines, rest = (self._line + text).split("\n")
        self._line = rest[-_LONGEST_LINE:]
        for line in filter(str.strip, lines):
            self._forwarder.send(line, logging.INFO)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


if __name__ == "__main__":
    main()
