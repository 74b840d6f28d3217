"""Give one spelling to a category that programs write in several, as `7` and `7.0`, or `true` and `TRUE`.

Rows keep their own spelling until they are counted or looked up. Each model therefore reads them as it was
trained to.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrays import bytes_and_offsets

# Arrow and TensorFlow both run these with RE2. pandas writes exactly one zero after the point of a whole
# number, so `250.00` and `007.0` are codes of their own.
_REWRITES = {r"^(0|-?[1-9][0-9]*)[.,]0$": r"\1", "^T(?:RUE|rue)$": "true", "^F(?:ALSE|alse)$": "false"}
# Which pairs of bytes end a token that may have another spelling.
_IS_ENDING = np.zeros(2**16, bool)
_IS_ENDING[np.frombuffer(b".0,0UEueSEse", np.uint16)] = True


def one_spelling(tokens: pa.Array) -> pa.Array:
    """Return tokens, which are bytes, each in its one spelling."""
    data, offsets = bytes_and_offsets(tokens)
    if len(data) < 2:
        return tokens
    pairs = np.ndarray(len(data) - 1, np.uint16, data, strides=1)  # one starts at every byte
    if not _IS_ENDING.take(pairs[np.maximum(offsets[1:] - 2, 0)]).any():
        return tokens
    for pattern, rewrite in _REWRITES.items():
        tokens = pc.replace_substring_regex(tokens, pattern, rewrite)
    return tokens


def one_spelling_in_graph(tokens: Any) -> Any:
    """Do the same for a tensor of strings."""
    import tensorflow as tf

    for pattern, rewrite in _REWRITES.items():
        tokens = tf.strings.regex_replace(tokens, pattern, rewrite)
    return tokens
