"""Find tokens in a vocabulary, at a cost that does not grow with its size.

Arrow's `index_in` would build a hash table, or go through the whole vocabulary, for every batch.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrays import bytes_and_offsets, flags

# With so many slots for each token, about one token in twenty finds its own taken.
_SLOTS_PER_TOKEN, _MOST_SLOT_BITS = 8, 24
_ODD = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)
_FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)  # a mask for each count


class Vocabulary:
    """A feature's `tokens`, which are bytes, with a table of slots that a hash of each one leads to.

    A slot holds the first token that leads to it, which is the commonest. The others are searched by Arrow.
    """

    def __init__(self, tokens: pa.Array) -> None:
        self.tokens = tokens
        self._bits = min((len(tokens) * _SLOTS_PER_TOKEN).bit_length(), _MOST_SLOT_BITS)
        slots, positions = self._slots(tokens), np.arange(len(tokens), dtype=np.int32)
        self._holders = np.full(2**self._bits, len(tokens) - 1, np.int32)
        np.minimum.at(self._holders, slots, positions)
        self._homeless = np.flatnonzero(self._holders[slots] != positions)
        self._homeless_tokens = tokens.take(self._homeless)
        self._has_rival = np.zeros(len(tokens), bool)
        self._has_rival[self._holders[slots[self._homeless]]] = True

    def positions(self, tokens: pa.Array) -> np.ndarray:
        """Return the first position of each of `tokens` in the vocabulary, or -1 where it is not there."""
        found = self._holders.take(self._slots(tokens))
        missed = np.flatnonzero(flags(pc.not_equal(self.tokens.take(found), tokens)))
        doubtful = missed[self._has_rival[found[missed]]]
        found[missed] = -1
        if doubtful.size:
            places = pc.index_in(tokens.take(doubtful), self._homeless_tokens).fill_null(-1).to_numpy()
            found[doubtful] = np.where(places < 0, -1, self._homeless[places])
        return found

    def _slots(self, tokens: pa.Array) -> np.ndarray:
        """Hash each token by its length and by its first and its last eight bytes."""
        data, offsets = bytes_and_offsets(tokens)
        padded, starts, lengths = np.append(data, np.zeros(8, np.uint8)), offsets[:-1], np.diff(offsets)
        words = np.ndarray(len(data) + 1, np.uint64, padded, strides=1)  # one starts at every byte
        hashes = (words[starts] & _FIRST_BYTES.take(lengths, mode="clip")) * _ODD[0]
        if (long := np.flatnonzero(lengths > 8)).size:
            hashes[long] += words[offsets[long + 1] - 8] * _ODD[1] + lengths[long].astype(np.uint64)
        hashes ^= hashes >> np.uint64(32)
        return (hashes * _ODD[1] >> np.uint64(64 - self._bits)).view(np.int64)
