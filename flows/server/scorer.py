"""The server's handle on the process that scores with one version. It gathers requests into batches.

A process of its own lets a version load while another answers at full speed, gives all its memory back when
it is replaced, and keeps a crash of TensorFlow from ending the server.
"""

import asyncio
import os
import pickle
import socket
from collections import deque
from contextlib import suppress
from typing import Any

from shardmill import limits, progress
from shardmill.errors import ShardmillError
from shardmill.serving.publishing import Version
from shardmill.spec.pipeline import Spec

from ..workers.processes import Child
from ..workers.worker import tuning_variables
from .messages import LENGTH_BYTES, Answer, Ready, StaleTables

NOT_READY = Answer.of(503, error="The model's process has ended, and is being started again.")
_BATCH_BYTES = limits.MIB // 4


class Scorer:
    """One version's process. It has `ready` once `start` has returned."""

    ready: Ready

    def __init__(self, version: Version) -> None:
        self.version, self.is_alive, self.stale_tables = version, False, 0
        self._waiting: deque[tuple[bytes | bytearray, asyncio.Future[Answer]]] = deque()
        self._in_work: list[asyncio.Future[Answer]] = []
        self._socket, theirs = socket.socketpair()
        # Its output is dropped, because TensorFlow logs the values that an operation refuses.
        with theirs, open(os.devnull, "w") as nowhere:  # noqa: PTH123
            self._child = Child(
                f"{__package__}.scorer_main", theirs.fileno(), nowhere, tuning_variables(), ()
            )

    async def start(self, spec: Spec) -> None:
        """Wait until the version is loaded and warm. Raise ShardmillError if it cannot be."""
        try:
            self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
            self._writer.write(pickle.dumps((spec, self.version)))
            if not isinstance(message := await self._receive(), Ready):
                raise message or ShardmillError("The process that was loading it has died.")
        except BaseException:
            self.kill()
            raise
        self.ready, self.is_alive = message, True
        self._listening = asyncio.create_task(self._listen())

    async def answer(self, body: bytes | bytearray) -> Answer:
        """Have a request scored: at once if the process is idle, and else with all that arrive meanwhile."""
        if not self.is_alive:
            return NOT_READY
        self._waiting.append((body, answer := asyncio.get_running_loop().create_future()))
        if not self._in_work:
            self._send_batch()
        return await answer

    async def retire(self) -> None:
        """End the process once it has answered every request that it was given."""
        try:
            while self._in_work:
                await asyncio.wait(self._in_work, timeout=1)
                await asyncio.sleep(0)
        finally:
            self.kill()

    def kill(self) -> None:
        """End the process now."""
        self._child.end()

    def _send_batch(self) -> None:
        bodies, size = [], 0
        while self._waiting and size < _BATCH_BYTES:
            body, answer = self._waiting.popleft()
            bodies.append(body)
            self._in_work.append(answer)
            size += len(body)
        if bodies:
            self._writer.write(pickle.dumps(bodies))

    async def _listen(self) -> None:
        """Pass on what the process sends, until it ends."""
        while (message := await self._receive()) is not None:
            if isinstance(message, list):
                self._settle(message)
                self._send_batch()
            elif isinstance(message, StaleTables):
                self.stale_tables = len(message.faults)
                for name, kind in message.faults.items():
                    text = f"tables.{name} cannot be read ({kind}), so its earlier rows stay in use."
                    progress.emit(progress.Note(f"{text} `shardmill run` would say why.", warning=True))
            else:
                progress.emit(message)
        self.is_alive = False
        self._in_work += [answer for _, answer in self._waiting]
        self._waiting.clear()
        self._settle([NOT_READY] * len(self._in_work))
        self._writer.close()

    def _settle(self, answers: list[Answer]) -> None:
        for future, answer in zip(self._in_work, answers, strict=True):
            if not future.cancelled():
                future.set_result(answer)
        self._in_work = []

    async def _receive(self) -> Any:
        """Return the process's next message, or None if it has ended."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            size = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
            return pickle.loads(await self._reader.readexactly(size))
        return None
