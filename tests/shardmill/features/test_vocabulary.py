"""`Vocabulary` finds what a dictionary of its tokens would."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from shardmill.features.vocabulary import Vocabulary

# Many of these differ only in their middle which their hash does not see, or by a NUL at their end.
TOKENS = st.binary(max_size=20) | st.builds(
    lambda start, middle, end: start + middle + end,
    st.sampled_from([b"", b"https://"]),
    st.sampled_from([b"", b"\0", b"a", b"b", b"a\0", b"ab"]),
    st.sampled_from([b"", b".example", b"/7bytes"]),
)


def positions(known, asked, skipped=0):
    known, asked = (pa.array([b"skipped"] * skipped + each, pa.large_binary()) for each in (known, asked))
    return Vocabulary(known[skipped:]).positions(asked[skipped:]).tolist()


@given(st.lists(TOKENS, min_size=1, max_size=40), st.lists(TOKENS), st.integers(0, 2))
def test_each_token_is_found_at_its_first_position_or_not_at_all(known, others, skipped):
    asked = others + known[::2]
    assert positions(known, asked, skipped) == [known.index(each) if each in known else -1 for each in asked]


def test_a_large_vocabulary_has_tokens_that_share_a_slot():
    tokens = [b"%d" % n for n in range(100_000)]
    assert positions(tokens[:50_000], tokens) == [*range(50_000), *[-1] * 50_000]


def test_no_tokens_give_no_positions():
    assert positions([b"a"], []) == []
