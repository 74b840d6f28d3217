"""Plan the order of an epoch's rows, which depends only on the blocks, the seed, the epoch and the lanes.

A lane is one of the equal parts that an epoch is cut into. Each batch takes the same number of rows from
every lane, so workers that share out the lanes see the same batches as one worker would.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.limits import MIB

# With 1,024 blocks in a window, data sorted by label gives batches within two points of its true balance.
_WINDOW_BLOCKS = 1024
_WINDOW_BYTES = 64 * MIB
_LEAST_WINDOW_BLOCKS = 32


@dataclass(frozen=True)
class Window:
    """Rows that are shuffled together in memory.

    The reader reads the blocks numbered `blocks`, joins them, and takes the positions `rows` of the result.
    """

    blocks: np.ndarray
    rows: np.ndarray


class EpochOrder:
    """The order of one epoch, given the `rows` of each block and their `sizes` in bytes.

    The blocks are permuted, their rows are cut into equal lanes, and each lane is shuffled window by window.
    With a `seed` of None, the rows keep their stored order.
    """

    def __init__(self, rows: np.ndarray, sizes: np.ndarray, lanes: int, seed: int | None, epoch: int) -> None:
        self._lanes, self._seed, self._epoch = lanes, seed, epoch
        count = len(rows)
        self._blocks = self._permutation(count, 0, 0)
        self._edges = np.concatenate([[0], np.cumsum(rows[self._blocks], dtype=np.int64)])
        self._rows = int(self._edges[-1])
        blocks = min(_WINDOW_BLOCKS, _WINDOW_BYTES * count // max(1, int(sizes.sum())))
        blocks = max(blocks // lanes, min(blocks, _LEAST_WINDOW_BLOCKS), 1)
        self._window_rows = max(1, blocks * self._rows // max(1, count))

    def _permutation(self, count: int, *place: int) -> np.ndarray:
        """Return a permutation of `range(count)` that the seed, the epoch and `place` determine."""
        if self._seed is None:
            return np.arange(count)
        # RandomState, unlike Generator, is promised to give the same stream in every NumPy version.
        return np.random.RandomState(np.random.PCG64([self._seed, self._epoch, *place])).permutation(count)

    def lane_rows(self, lane: int) -> int:
        """Return how many rows a lane has. Where they do not divide evenly, the first lanes have one more."""
        return (self._rows + self._lanes - 1 - lane) // self._lanes

    def windows(self, lane: int, skip: int = 0) -> Iterator[Window]:
        """Yield a lane's windows, leaving out its first `skip` rows. Skipped windows cost nothing."""
        size, lane_start = self.lane_rows(lane), sum(map(self.lane_rows, range(lane)))
        # The windows are equal, because a short last one would hold too few blocks to mix well.
        count = max(1, round(size / self._window_rows))
        for number in range(count):
            begin, end = size * number // count, size * (number + 1) // count
            if end > skip:
                first = np.searchsorted(self._edges, lane_start + begin, "right") - 1
                last = np.searchsorted(self._edges, lane_start + end)
                rows = self._permutation(end - begin, lane + 1, number)[max(0, skip - begin) :]
                rows += lane_start + begin - self._edges[first]
                yield Window(self._blocks[first:last], rows)
