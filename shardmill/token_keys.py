"""A 64-bit key for each token, by which NumPy compares and sorts tokens far faster than Arrow does.

A short token's key is its bytes, with its length in the last byte if there is room. That key is *exact*: no
other token has it. A longer token's key is a hash of its length and its first and last eight bytes.
"""

import numpy as np
import pyarrow as pa

from shardmill.arrays import bytes_and_offsets, offsets_of

_BYTES = 8
_LAST_BYTE = np.uint64(56)
# In a key's last byte, anything lower is a length, and anything higher is the token's own eighth byte.
_HASHED = 8
_MASKS = np.array([2 ** (8 * count) - 1 for count in range(_BYTES + 1)], np.uint64)
_ENDS = np.array([count << 56 for count in range(_BYTES)] + [0], np.uint64)
ODD = np.uint64(0x9E3779B97F4A7C15)  # multiplying by it spreads keys evenly, and keeps them distinct


def keys_of(tokens: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's key, and the positions of those whose key is not exact."""
    data, offsets = bytes_and_offsets(tokens)
    starts, lengths = offsets[:-1], offsets[1:] - offsets[:-1]
    padded = np.concatenate([data, np.zeros(_BYTES, np.uint8)])
    words = np.ndarray(len(data) + 1, "<u8", padded, strides=1)  # one starts at every byte
    keys = words[starts]
    keys &= _MASKS.take(lengths, mode="clip")
    # A token of eight bytes needs a hash too if its last byte would be taken for a mark.
    (hashed,) = (lengths + (keys >> _LAST_BYTE <= _HASHED) > _BYTES).nonzero()
    keys |= _ENDS.take(lengths, mode="clip")
    if hashed.size:
        mixed = (keys[hashed] * ODD ^ words[offsets[hashed + 1] - _BYTES]) + lengths[hashed].view(np.uint64)
        keys[hashed] = mixed * ODD >> np.uint64(8) | np.uint64(_HASHED) << _LAST_BYTE
    return keys, hashed


def tokens_of(keys: np.ndarray) -> pa.Array:
    """Return the tokens that have these exact keys."""
    lengths = np.minimum(keys >> _LAST_BYTE, _BYTES).view(np.int64)
    data = keys.astype("<u8", copy=False).view(np.uint8)
    if lengths.min(initial=_BYTES) < _BYTES:
        data = data[_MASKS.take(lengths).view(np.uint8) > 0]
    buffers = [None, pa.py_buffer(offsets_of(lengths)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(keys), buffers)
