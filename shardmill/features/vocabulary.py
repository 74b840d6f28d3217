"""Find tokens in a vocabulary, at a cost that does not grow with its size.

Arrow's `index_in` would build a hash table, or go through the whole vocabulary, for every batch.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrays import flags, offsets_of
from shardmill.token_keys import ODD, keys_of

# With so many slots for each token, about one token in ten is not the first in its own.
_SLOTS_PER_TOKEN, _MOST_SLOT_BITS = 4, 24


class Vocabulary:
    """A feature's `tokens`, which are bytes, with their spread keys in order.

    A key's first bits are its slot, and a table says where each slot starts among the keys.
    """

    def __init__(self, tokens: pa.Array) -> None:
        self.tokens = tokens
        keys, firsts = np.unique(keys_of(tokens)[0] * ODD, return_index=True)
        # A last entry that is no token ends every search.
        self._keys = np.append(keys, np.uint64(2**64 - 1))
        self._positions = np.append(firsts, -1).astype(np.int32)
        bits = min((len(tokens) * _SLOTS_PER_TOKEN).bit_length(), _MOST_SLOT_BITS)
        self._shift = np.uint64(64 - bits)
        self._starts = offsets_of(np.bincount(self._slots(keys), minlength=2**bits)).astype(np.int32)
        self._hidden = np.delete(np.arange(len(tokens)), firsts)  # behind an earlier token with their key
        self._hidden_tokens = tokens.take(self._hidden)

    def positions(self, tokens: pa.Array) -> np.ndarray:
        """Return the first position of each of `tokens` in the vocabulary, or -1 where it is not there."""
        keys, hashed = keys_of(tokens)
        keys *= ODD
        places = self._starts.take(self._slots(keys))
        known = self._keys.take(places)
        (later,) = (known < keys).nonzero()
        places[later] = searched = self._keys.searchsorted(keys[later])
        known[later] = self._keys.take(searched)
        found = self._positions.take(places) | -(known != keys).astype(np.int32)
        if hashed.size:
            self._correct(found, hashed[found[hashed] >= 0], tokens)
        return found

    def _correct(self, found: np.ndarray, unsure: np.ndarray, tokens: pa.Array) -> None:
        """Compare the `unsure` tokens with those `found` by a hash, and look again where they differ."""
        wrong = unsure[flags(pc.not_equal(self.tokens.take(found[unsure]), tokens.take(unsure)))]
        if wrong.size:
            places = pc.index_in(tokens.take(wrong), self._hidden_tokens).fill_null(-1).to_numpy()
            found[wrong] = np.append(self._hidden, -1)[places]

    def _slots(self, keys: np.ndarray) -> np.ndarray:
        return (keys >> self._shift).view(np.int64)
