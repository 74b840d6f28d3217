"""Frame records as a TFRecord file holds them, and make `tf.train.Example` messages without TensorFlow."""

import functools
import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrays import bytes_and_offsets

HEADER_BYTES, FOOTER_BYTES = 12, 4

# Wire-compatible with tf.train.Example, for the one kind of feature that a block uses.
_EXAMPLE_DESCRIPTOR = """
name: "block.proto" package: "shardmill" syntax: "proto3"
message_type { name: "BytesList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Feature" field { name: "bytes_list" number: 1 type_name: "BytesList" } }
message_type { name: "Entry" field { name: "key" number: 1 type: TYPE_STRING }
                             field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


@functools.cache
def example_class() -> Any:
    """Return a protobuf class for Examples whose features are all lists of bytes.

    Its features are a list, not a map, so they keep their order and the bytes are reproducible.
    """
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_EXAMPLE_DESCRIPTOR, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("shardmill.Example"))


def masked_crc(data: bytes) -> bytes:
    """Return the four bytes of checksum that a TFRecord file stores for `data`."""
    return struct.pack("<I", _masked(google_crc32c.value(data)))


def _masked(crc: Any) -> Any:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(maxsize=4096)
def _header(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + masked_crc(packed)


def frame(payload: bytes) -> bytes:
    """Return a payload as one record: its length, its bytes, and a checksum after each."""
    return b"".join((_header(len(payload)), payload, masked_crc(payload)))


def frame_all(values: pa.Array) -> np.ndarray:
    """Return the bytes of one record for each of many short payloads of the type `large_binary`."""
    lengths, places = np.unique(pc.binary_length(values).to_numpy(), return_inverse=True)
    headers = pa.array(map(_header, lengths.tolist()), values.type).take(places)
    crcs = np.fromiter(map(google_crc32c.value, values.to_numpy(zero_copy_only=False)), "<u4", len(values))
    footers = pa.Array.from_buffers(pa.binary(FOOTER_BYTES), len(values), [None, pa.py_buffer(_masked(crcs))])
    parts = headers, values, footers.cast(values.type), pa.scalar(b"", values.type)
    return bytes_and_offsets(pc.binary_join_element_wise(*parts))[0]


def set_footers(records: np.ndarray) -> None:
    """Put its payload's checksum at the end of each row of bytes, which is otherwise a whole record."""
    crcs = np.fromiter(map(google_crc32c.value, records[:, HEADER_BYTES:-FOOTER_BYTES]), "<u4", len(records))
    records[:, -FOOTER_BYTES:] = _masked(crcs).view(np.uint8).reshape(-1, FOOTER_BYTES)


def payloads(framed: bytes) -> Iterator[bytes]:
    """Yield the payload of each record. The caller must have verified that the bytes are whole."""
    position = 0
    while position < len(framed):
        start = position + HEADER_BYTES
        end = start + struct.unpack_from("<Q", framed, position)[0]
        yield framed[start:end]
        position = end + FOOTER_BYTES
