"""Keep a scorer running for a spec's live version, through publications, rollbacks and crashes."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

from shardmill import progress
from shardmill.errors import ShardmillError, explain
from shardmill.serving.opening import live_version
from shardmill.serving.publishing import Published, Version
from shardmill.spec.pipeline import Spec
from shardmill.store.artifacts import Store

from .scorer import Scorer

_POLL_SECONDS = 1
_RETRY_SECONDS = 30


class Live:
    """Holds the `scorer` that requests go to, once `start` has returned.

    `read_spec` is called for each version, because a new one may come with other tables.
    """

    scorer: Scorer

    def __init__(self, spec: Spec, read_spec: Callable[[], Spec]) -> None:
        self.name, self._store, self._read_spec = spec.name, Store(spec), read_spec
        self.failed_loads = 0
        self._retry_at: dict[int, float] = {}  # by version

    async def start(self) -> None:
        """Load the live version, or if that fails the newest other one that no rollback has withdrawn."""
        published = await asyncio.to_thread(Published, self._store)
        live = live_version(published, self.name)
        for version in reversed(published.versions.values()):
            if (version is live or not live.holds_back(version.model)) and (
                scorer := await self._load(version)
            ):
                self.scorer = scorer
                return
        raise ShardmillError(f"No version of {self.name} can be loaded.")

    async def follow(self) -> NoReturn:
        """Switch to each new live version once it is warm, and start again a process that has ended."""
        told = None
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self._switch_if_due()
                told = None
            except Exception as error:  # such as a bucket that is away for a while
                if told != (text := f"The versions cannot be listed: {explain(error)}"):
                    progress.emit(progress.Note(told := text, warning=True))

    async def _switch_if_due(self) -> None:
        old = self.scorer
        if not old.is_alive:
            progress.emit(
                progress.Note(f"The process of version {old.version.number} has ended.", warning=True)
            )
            await self.start()
        elif (
            (live := (await asyncio.to_thread(Published, self._store)).live)
            and live.number != old.version.number
            and time.monotonic() >= self._retry_at.get(live.number, 0)
        ):
            self.scorer = await self._load(live) or old
        if self.scorer is not old:
            progress.emit(progress.Note(f"Version {self.scorer.version.number} is being served."))
            await old.retire()

    async def _load(self, version: Version) -> Scorer | None:
        """Return a warm scorer, or else warn, once for each version, and return None."""
        try:
            spec = self._read_spec()
            await (scorer := Scorer(version)).start(spec)
        except ShardmillError as error:
            if version.number not in self._retry_at:
                progress.emit(progress.Note(f"Version {version.number} is not served. {error}", warning=True))
            self.failed_loads += 1
            self._retry_at[version.number] = time.monotonic() + _RETRY_SECONDS
            return None
        return scorer
