"""Give one spelling to a category that programs write in several, as `7` and `7.0`, or `true` and `TRUE`.

Rows keep their own spelling until they are counted or looked up. Each model therefore reads them as it was
trained to.
"""

import functools
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

# Arrow and TensorFlow both run these with RE2. pandas writes exactly one zero after the point of a whole
# number, so `250.00` and `007.0` are codes of their own.
_REWRITES = {r"^(0|-?[1-9][0-9]*)[.,]0$": r"\1", "^T(?:RUE|rue)$": "true", "^F(?:ALSE|alse)$": "false"}


@functools.cache
def _endings() -> pc.SetLookupOptions:
    """Return the last two bytes of all tokens that have another spelling. Making an array imports pandas."""
    return pc.SetLookupOptions(pa.array([b".0", b",0", b"UE", b"ue", b"SE", b"se"], pa.large_binary()))


def one_spelling(tokens: pa.Array) -> pa.Array:
    """Return tokens, which are bytes, each in its one spelling."""
    if not pc.is_in(pc.binary_slice(tokens, -2), options=_endings()).true_count:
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
