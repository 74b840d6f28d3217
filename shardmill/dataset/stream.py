"""Read a split's blocks in an epoch's order, ahead of need, and hand their rows over in runs of batches.

Both readers cut their batches from these runs, which is why they give the same order.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardmill.arrays import offsets_of
from shardmill.dataset.columns import Packed, join, row_count
from shardmill.dataset.fetching import Block, Fetcher
from shardmill.dataset.layouts import Layout, make_layout
from shardmill.dataset.order import EpochOrder, Window
from shardmill.dataset.shards import Manifest, read_indexes
from shardmill.errors import ShardmillError
from shardmill.limits import MIB
from shardmill.storage.files import StorePath

# Handing over this much at a time makes Python's cost per batch vanish.
_RUN_BYTES = 8 * MIB
# The lowest value of each number in a `Request`.
_LEAST = {"batch_size": 1, "workers": 1, "lanes": 1, "seed": 0, "start_step": 0, "worker": 0, "epochs": 0}

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True)
class Request:
    """The arguments that both readers take, checked. `Dataset.batches` explains them."""

    batch_size: int
    shuffle: bool = False
    seed: int = 0
    epochs: int | None = 1
    start_step: int = 0
    worker: int = 0
    workers: int = 1
    lanes: int = 1

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            is_endless = name == "epochs" and value is None
            if not is_endless and (not isinstance(value, int | np.integer) or value < least):
                raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
        if self.worker >= self.workers:
            raise ValueError(f"worker must be below workers ({self.workers}), not {self.worker}")
        if self.lanes % self.workers:
            raise ValueError(f"workers ({self.workers}) must divide lanes ({self.lanes})")
        if self.batch_size % self.lanes:
            raise ValueError(f"lanes ({self.lanes}) must divide batch_size ({self.batch_size})")

    @property
    def worker_batch_size(self) -> int:
        """The rows that each worker gets of a batch."""
        return self.batch_size // self.workers

    @property
    def lane_batch_size(self) -> int:
        """The rows that each lane gives to a batch."""
        return self.batch_size // self.lanes

    @property
    def own_lanes(self) -> range:
        """The numbers of the lanes that this worker reads."""
        count = self.lanes // self.workers
        return range(self.worker * count, (self.worker + 1) * count)

    def steps(self, rows: int) -> int:
        """Return the number of batches in an epoch of so many rows, counting a last short one."""
        return -(-rows // self.batch_size)


@dataclass(frozen=True)
class Run:
    """The rows of `steps` batches, one after another. Only an epoch's last batch is short."""

    packed: Packed
    steps: int


def ahead(pool: Executor, work: Callable[[In], Out], items: Iterable[In], depth: int) -> Iterator[Out]:
    """Yield `work(item)` for each item, while `pool` works on up to `depth` of the next results."""
    pending: deque[Future[Out]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) > depth:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


class _Lane:
    """Hands out the rows of a lane's windows, any number at a time."""

    def __init__(self, windows: Iterator[Packed]) -> None:
        self._windows = windows
        self._rest: Packed = {}  # what is left of the present window

    def rows_at_hand(self) -> int:
        """Return how many rows are left of the present window, or 0 between windows."""
        return row_count(self._rest) if self._rest else 0

    def take(self, count: int) -> Iterator[Packed]:
        """Yield the lane's next `count` rows, as views of its windows."""
        while count:
            rows = self._rest or next(self._windows)
            taken = min(count, row_count(rows))
            # A window that is used up is let go, so that it is freed before the next one is loaded.
            self._rest = {name: array[:, taken:] for name, array in rows.items() if taken < array.shape[1]}
            count -= taken
            yield {name: array[:, :taken] for name, array in rows.items()}


class _HeldBlocks:
    """Holds blocks that have `sizes` rows, with each group's arrays one after another as they are stored.

    Every block has the room of the longest, so most need only be copied in, without being parsed.
    """

    def __init__(self, layout: Layout, sizes: np.ndarray) -> None:
        self._layout, self._sizes, self._longest = layout, sizes, int(sizes.max())
        self._arrays = {
            group.name: _pooled_empty((len(sizes), *group.shape(self._longest)), group.stored)
            for group in layout.groups
        }
        spans = layout.spans(self._longest) or ()
        self._copies = [
            (each.reshape(-1).view(np.uint8).data, span, span.stop - span.start)
            for each, span in zip(self._arrays.values(), spans, strict=False)
        ]

    def put(self, position: int, content: bytes) -> None:
        """Take in the block at a position, whose checksum has been verified."""
        rows = int(self._sizes[position])
        if self._copies and rows == self._longest:
            source = memoryview(content)
            for target, span, size in self._copies:
                target[position * size : (position + 1) * size] = source[span]
            return
        for name, array in self._layout.decode(content, rows).items():
            self._arrays[name][position, :, :rows] = array

    def take(self, rows: np.ndarray) -> Packed:
        """Return a copy of the rows at the given positions, counted through all the blocks."""
        places, taken = self._places(rows), {}
        for group in self._layout.groups:
            array = self._arrays[group.name]
            taken[group.name] = _pooled_empty(group.shape(len(rows)), group.stored)
            # Copied together first, a column lies in the processor's cache and is shuffled twice as fast.
            together = _pooled_empty(array[:, 0].shape, array.dtype) if group.members[1:] else array
            values = together.reshape(len(array) * self._longest, *group.first.shape)
            for member, column in enumerate(taken[group.name]):
                if together is not array:
                    np.copyto(together, array[:, member])
                values.take(places, axis=0, out=column, mode="wrap")
        return taken

    def _places(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows' positions if the room that short blocks leave unused is counted too."""
        gaps = offsets_of(self._longest - self._sizes)[:-1]
        if not gaps[-1]:
            return rows
        before = np.repeat(gaps.astype(np.min_scalar_type(gaps[-1])), self._sizes).take(rows, mode="wrap")
        return np.add(rows, before, out=_pooled_empty(rows.shape, np.intp), casting="unsafe")


class SplitStream:
    """Reads one split of a dataset as a `Request` asks.

    Making one checks the indexes, so a fault shows before the first batch is asked for. `total_steps` is the
    number of batches that it gives, or None if it repeats for ever.
    """

    def __init__(self, folder: StorePath, manifest: Manifest, split: str, request: Request) -> None:
        self._request, self._rows = request, manifest.splits[split].rows
        shards = manifest.splits[split].shards
        everything = [shard for each in manifest.splits.values() for shard in each.shards]
        self._fetcher = Fetcher(folder, shards, everything)
        self._index, self._shard_of = read_indexes(folder, shards)
        self._layout = make_layout(manifest.layout, manifest.columns)
        self.groups = self._layout.groups
        self._epoch_steps = request.steps(self._rows)
        self.total_steps: int | None = None
        if request.epochs is not None:
            self.total_steps = max(0, request.epochs * self._epoch_steps - request.start_step)
        elif not self._rows:
            raise ShardmillError(f"The {split} split has no rows, so it cannot be repeated for ever.")

    def runs(self, convert: Callable[[Run], Out]) -> Iterator[Out]:
        """Yield `convert(run)` for each run, as other threads prepare it. Closing the iterator ends those."""
        if self.total_steps == 0:
            return
        loaders, gatherer = ThreadPoolExecutor(2, "shardmill-load"), ThreadPoolExecutor(1, "shardmill-gather")
        try:
            plan = map(convert, self._runs(loaders))
            runs = ahead(gatherer, lambda _: next(plan, None), itertools.count(), 2)
            while (run := next(runs)) is not None:
                yield run
        finally:
            for pool in (gatherer, loaders):
                pool.shutdown(wait=False, cancel_futures=True)

    def _runs(self, loaders: Executor) -> Iterator[Run]:
        """Yield the runs from this worker's lanes, whose windows `loaders` read ahead."""
        request, share = self._request, self._request.lane_batch_size
        sizes = [self._order(0).lane_rows(lane) for lane in request.own_lanes]
        lanes = [_Lane(ahead(loaders, self._load, self._windows(lane), 1)) for lane in request.own_lanes]
        batch_bytes = request.worker_batch_size * int(self._index["bytes"].sum()) / self._rows
        stride = max(1, int(_RUN_BYTES // batch_bytes))
        for _, step in self._epochs():
            while step < self._epoch_steps:
                count = min(stride, self._epoch_steps - step)
                if len(lanes) == 1:  # a run within one window needs no copy
                    count = min(count, max(1, lanes[0].rows_at_hand() // share))
                wanted = [int(np.clip(size - step * share, 0, count * share)) for size in sizes]
                yield Run(self._gather(lanes, wanted), count)
                step += count

    def _epochs(self) -> Iterator[tuple[int, int]]:
        """Yield each epoch's number, and the step within it at which to begin."""
        first_epoch, first_step = divmod(self._request.start_step, self._epoch_steps)
        for epoch in itertools.islice(itertools.count(), first_epoch, self._request.epochs):
            yield epoch, first_step if epoch == first_epoch else 0

    def _windows(self, lane: int) -> Iterator[Window]:
        """Yield a lane's windows, through all the epochs."""
        for epoch, step in self._epochs():
            yield from self._order(epoch).windows(lane, step * self._request.lane_batch_size)

    def _order(self, epoch: int) -> EpochOrder:
        seed = self._request.seed if self._request.shuffle else None
        return EpochOrder(self._index["rows"], self._index["bytes"], self._request.lanes, seed, epoch)

    def _gather(self, lanes: list[_Lane], wanted: list[int]) -> Packed:
        """Take the `wanted` number of rows from each lane, and arrange them batch by batch."""
        parts = [part for lane, count in zip(lanes, wanted, strict=True) for part in lane.take(count)]
        if not parts:
            return {group.name: np.empty(group.shape(0), group.stored) for group in self._layout.groups}
        if len(lanes) == 1:
            return join(parts)
        steps = np.concatenate([np.arange(count) // self._request.lane_batch_size for count in wanted])
        return _take(join(parts), np.argsort(steps, kind="stable"))

    def _load(self, window: Window) -> Packed:
        """Fetch and decode a window's blocks, and return its rows in their order."""
        entries, shards = self._index[window.blocks], self._shard_of[window.blocks]
        sizes = entries["rows"].astype(np.intp)
        held = _HeldBlocks(self._layout, sizes)
        places = (each.tolist() for each in (shards, entries["offset"], entries["bytes"], entries["xxh3_64"]))
        for block, content in self._fetcher.fetch(sorted(map(Block, *places, itertools.count()))):
            held.put(block.position, content)
        return held.take(window.rows)


def _take(packed: Packed, rows: np.ndarray) -> Packed:
    """Return a copy of the rows at the given positions."""
    taken = {}
    for name, array in packed.items():
        taken[name] = _pooled_empty((len(array), len(rows), *array.shape[2:]), array.dtype)
        array.take(rows, axis=1, out=taken[name], mode="wrap")  # the default mode would buffer `out`
    return taken


def _pooled_empty(shape: tuple[int, ...], dtype: npt.DTypeLike) -> np.ndarray:
    """Return an unfilled array from Arrow's memory pool.

    A fresh NumPy array of some MiB comes straight from the kernel, and faulting its pages in costs more than
    filling it. The pool reuses pages, and aligns them so that TensorFlow takes an array without a copy.
    """
    kind = np.dtype(dtype)
    if kind.hasobject or not math.prod(shape):
        return np.empty(shape, kind)
    return np.frombuffer(pa.allocate_buffer(math.prod(shape) * kind.itemsize), kind).reshape(shape)


def pooled_copy(array: np.ndarray, dtype: npt.DTypeLike | None = None) -> np.ndarray:
    """Copy an array into Arrow's memory pool, and cast it to `dtype` if that is given."""
    result = _pooled_empty(array.shape, dtype or array.dtype)
    np.copyto(result, array, "unsafe")
    return result
