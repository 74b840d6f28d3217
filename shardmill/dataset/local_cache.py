"""Keep the blocks of remote shards on this machine's disk, up to a size.

A shard is one sparse file, filled in as its blocks arrive. Nothing records which have: the reader checks each
block's checksum anyway, so a hole or a torn write is just a miss, and processes can share the cache.
"""

import fcntl
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from shardmill.dataset.shards import Shard
from shardmill.errors import SpecError, shown
from shardmill.files import hash_json

SETTING = "SHARDMILL_CACHE_SIZE"


class LocalCache:
    """A dataset never evicts its own shards: an epoch reads each block once, so that would gain nothing."""

    def __init__(self, folder: Path, limit: int, shards: Sequence[Shard]) -> None:
        self._folder, self._limit = folder, limit
        self._own = set(map(_file_name, shards))
        self._places: dict[str, Path | None] = {}
        self._admitting = threading.Lock()

    @classmethod
    def from_environment(cls, shards: Sequence[Shard]) -> "LocalCache | None":
        written = os.environ.get(SETTING) or "0"
        try:
            limit = TypeAdapter(ByteSize).validate_python(written)
        except ValidationError:
            raise SpecError(f"{SETTING} must be a size such as 20GiB, not {shown(written)}.") from None
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        return cls(home / "shardmill" / "shards", limit, shards) if limit else None

    def read(self, shard: Shard, offset: int, size: int) -> bytes:
        """Unchecked."""
        if path := self._place(shard):
            with suppress(OSError), path.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        return b""

    def write(self, shard: Shard, offset: int, content: bytes) -> None:
        if path := self._place(shard):
            # The disk may be full, or another process may have evicted the file.
            with suppress(OSError), path.open("r+b", buffering=0) as file:
                os.pwrite(file.fileno(), content, offset)

    def _place(self, shard: Shard) -> Path | None:
        with self._admitting:
            if shard.xxh3_128 not in self._places:
                try:
                    self._places[shard.xxh3_128] = self._admit(shard)
                except OSError as error:
                    raise SpecError(
                        f"{SETTING}: cannot use {self._folder}: {error.strerror}. Set XDG_CACHE_HOME."
                    ) from None
            return self._places[shard.xxh3_128]

    def _admit(self, shard: Shard) -> Path | None:
        """Set the shard's whole size aside, evicting those of other datasets that were used longest ago."""
        path = self._folder / _file_name(shard)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self._folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            held = {each: each.stat() for each in self._folder.glob("*.shard") if each != path}
            others = sorted(
                (each for each in held if each.name not in self._own), key=lambda each: held[each].st_mtime
            )
            excess = sum(each.st_size for each in held.values()) + shard.bytes - self._limit
            fits = excess <= sum(held[each].st_size for each in others)
            if not fits:  # the limit may have been lowered, so the rest must still come under it
                path.unlink(missing_ok=True)
                excess -= shard.bytes
            while excess > 0 and others:
                excess -= held[others[0]].st_size
                others.pop(0).unlink()
            if not fits:
                return None
            path.touch()
            os.truncate(path, shard.bytes)
        return path


def _file_name(shard: Shard) -> str:
    """Hashed again, because a manifest's text must not choose a path."""
    return f"{hash_json(shard.xxh3_128)}.shard"
