"""Tell that a device's memory has run out, in whichever way the backend says it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from shardmill.errors import ShardmillError

# The type is no guide. On a GPU it is "unknown" while a convolution is tuned, "internal" while a batch is
# copied, and a ValueError from a step that JAX has run before.
_SIGNS = re.compile(
    r"ResourceExhaustedError|RESOURCE_EXHAUSTED|Out of memory|OOM when allocating|OUT_OF_MEMORY"
    r"|_ALLOC_FAILED|Dst tensor is not initialized"
)


@contextmanager
def naming_the_batch_size(batch_size: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not _SIGNS.search(f"{type(error).__name__}: {error}"):
            raise
        raise ShardmillError(
            f"Training ran out of memory with batches of {batch_size:,} rows. "
            "Lower `train.batch_size`, or make the model smaller."
        ) from error
