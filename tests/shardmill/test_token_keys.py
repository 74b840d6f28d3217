"""An exact key stands for one token, and no hash is taken for one."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from shardmill.token_keys import keys_of, tokens_of

# The eighth byte is where a key holds its length, so the small ones are those that could be confused.
TOKENS = st.binary(max_size=12) | st.builds(
    bytes.__add__,
    st.sampled_from([bytes(7), b"1234567"]),
    st.lists(st.integers(0, 10), max_size=2).map(bytes),
)


@given(st.lists(TOKENS, max_size=30), st.integers(0, 2))
def test_exact_keys_give_their_tokens_back(tokens, skipped):
    keys, hashed = keys_of(pa.array([b"skipped"] * skipped + tokens, pa.large_binary())[skipped:])
    is_short = [len(each) < 8 or (len(each) == 8 and each[-1] > 8) for each in tokens]
    assert hashed.tolist() == [n for n, short in enumerate(is_short) if not short]
    exact = np.delete(keys, hashed)
    assert tokens_of(exact).to_pylist() == [
        each for each, short in zip(tokens, is_short, strict=True) if short
    ]
    assert not set(exact.tolist()) & set(keys[hashed].tolist())


@given(st.lists(TOKENS, min_size=1, max_size=10))
def test_a_key_does_not_depend_on_the_tokens_beside_it(tokens):
    alone = [keys_of(pa.array([each], pa.large_binary()))[0][0] for each in tokens]
    assert keys_of(pa.array(tokens, pa.large_binary()))[0].tolist() == alone
