"""The child process in which heavy stages run."""

import gc
import importlib
import logging
import sys
import threading
from multiprocessing.connection import Connection

from shardmill import progress
from shardmill.errors import explain

from .calling import call_by_name
from .child_logs import Forwarder
from .processes import die_with_parent


def main() -> None:
    die_with_parent()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    connection, sending = Connection(int(sys.argv[1])), threading.Lock()

    def send(message: object) -> None:
        with sending:
            connection.send(message)

    progress.listen(send)
    # Imports make millions of objects and no garbage, so collecting during them is wasted time.
    gc.disable()
    for module in sys.argv[2:]:
        importlib.import_module(f"shardmill.{module}")
    gc.freeze()
    gc.enable()
    gc.set_threshold(50_000, 20, 20)
    forwarder = Forwarder()
    forwarder.install()
    while True:
        function, arguments = connection.recv()
        forwarder.sent = 0
        try:
            call_by_name(function, *arguments)
        except Exception as error:
            logging.exception("%s failed", function)
            send(explain(error))
        else:
            send(None)


if __name__ == "__main__":
    main()
