"""Text files as UTF-8 bytes, whatever they were saved in."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import charset_normalizer
import pyarrow as pa

from shardmill.errors import DataError
from shardmill.limits import MIB
from shardmill.sources.base import Partition
from shardmill.sources.paths import open_bytes

HEAD_BYTES = MIB
# Other code pages cannot be told apart reliably, so they must be named.
_DETECTED = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def encoding_of(partition: Partition) -> str:
    with open_bytes(partition.location) as stream:
        head = stream.read(HEAD_BYTES)
    if len(head) == HEAD_BYTES:
        head = _whole_characters(head)
    match = charset_normalizer.from_bytes(
        head, cp_isolation=_DETECTED, threshold=1.0, preemptive_behaviour=False
    ).best()
    if match is None:
        raise DataError(f"{partition.name} is not text in a known encoding. Name it with `encoding:`.")
    return codecs.lookup(match.encoding).name


def _whole_characters(head: bytes) -> bytes:
    """Cut after a line feed and to a multiple of four bytes, which splits no character of any UTF."""
    end = head.rfind(b"\n")
    while end > 0 and (end + 1) % 4 and b"\0" not in head[end - 1 : end + 2]:
        end = head.rfind(b"\n", 0, end)
    return head[: (end + 4) // 4 * 4] if end > 0 else head


@contextmanager
def open_utf8(partition: Partition, encoding: str) -> Iterator[IO[bytes]]:
    with open_bytes(partition.location) as stream:
        try:
            if encoding == "utf-8":
                yield stream
            else:
                yield pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8")
        except UnicodeError as error:
            raise not_text(partition.name, encoding, error) from None


def not_text(place: str, encoding: str, error: Exception) -> DataError:
    found = (
        f" (it holds the byte {error.object[error.start]:#x})"
        if isinstance(error, UnicodeDecodeError)
        else ""
    )
    return DataError(f"{place} is not {encoding} text{found}. Name its encoding, such as `encoding: cp1252`.")
