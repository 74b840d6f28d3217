"""Run a stage's tasks as a Beam pipeline, on this machine or on a cluster.

Most stages need only `map_in_beam` or `run_in_beam`. Tasks travel as parcels of plain bytes, which Beam moves
cheaply and which a worker can receive before it has our code. Results and errors come back through files.
The driver is the process that builds the pipeline and waits for it.
"""

import functools
import io
import pickle
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from shardmill import progress
from shardmill.errors import TransientError
from shardmill.resources import beam_worker_count
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import StorePath, for_each, remove
from shardmill.store.artifacts import Store

from .forks import InAnyProcess, wait_for_imports
from .shipping import shipped
from .worker_reports import FAILURES, Parcel, load, run_on_cluster, run_on_driver, save

Step = Callable[[Any], Sequence[Any]]  # turns one task into a list of tasks for the next step

_PARCEL_FILE_BYTES = 2**20
# Handing a task over can cost as much as doing it, so many tasks travel in lots. Enough lots are left for the
# workers to end at about the same time.
_LEAST_LOTS_PER_WORKER, _LARGEST_LOT = 32, 64


class Packer:
    """Pickles tasks without the `shared` objects in them, which reach a worker once, inside the packer.

    That keeps a source out of every task, and its database address out of every file.
    """

    def __init__(self, shared: Iterable[Any] = ()) -> None:
        self._shared = list({id(each): each for each in shared}.values())

    def pack(self, task: Any) -> bytes:
        """Return the pickled task, with a number in place of each shared object."""
        places = {id(each): place for place, each in enumerate(self._shared)}
        pickler = pickle.Pickler(packed := io.BytesIO())
        pickler.persistent_id = lambda value: places.get(id(value))  # type: ignore[method-assign]
        pickler.dump(task)
        return packed.getvalue()

    def unpack(self, packed: bytes) -> Any:
        """Return the task that this packer, or a copy of it in another process, has packed."""
        unpickler = pickle.Unpickler(io.BytesIO(packed))
        unpickler.persistent_load = self._shared.__getitem__  # type: ignore[method-assign]
        return unpickler.load()


def write_parcels(folder: StorePath, packed: Iterable[bytes]) -> list[str]:
    """Write packed tasks into a few files of about 1 MiB, and return the files' names.

    Given the tasks themselves, `beam.Create` would put every one of them into the job's graph.
    """
    files: dict[str, list[Parcel]] = {}
    size = 0
    for number, task in enumerate(packed):
        files.setdefault(f"{size // _PARCEL_FILE_BYTES}.parcels", []).append((str(number), task))
        size += len(task)
    for name, parcels in files.items():
        save(folder / name, parcels)
    return list(files)


def read_parcels(folder: StorePath, file: Parcel) -> Sequence[Parcel]:
    """Return the parcels in one file of `write_parcels`. The file's name arrives as an empty parcel."""
    return load(folder / file[0])


@dataclass(frozen=True)
class Job:
    """A pipeline that is being built, and a `scratch` folder that its workers share with the driver."""

    pipeline: beam.Pipeline
    scratch: StorePath
    on_cluster: bool = False

    def deal(self, tasks: Sequence[Any], packer: Packer) -> beam.PCollection:
        """Begin the pipeline with these tasks, as parcels that are spread over all workers."""
        names = write_parcels(self.scratch, map(packer.pack, tasks))
        files = self.pipeline | beam.Create([(name, b"") for name in names], reshuffle=False)
        read = self.step(functools.partial(read_parcels, self.scratch)).with_output_types(Parcel)
        return files | "ReadTasks" >> read | "SpreadTasks" >> _Spread()

    def step(self, work: Callable[[Parcel], Sequence[Any]]) -> beam.PTransform:
        """Return a `FlatMap` of `work` over parcels, which reports errors and progress to the driver.

        `work` must return a list. A generator would raise its errors later, where they are not caught.
        """
        bound = functools.partial(run_on_cluster if self.on_cluster else run_on_driver, work, self.scratch)
        run = shipped(bound) if self.on_cluster else bound
        return beam.FlatMap(lambda parcel: run(parcel))  # Beam inspects a function, not an object


class _Spread(beam.PTransform):
    """Deals parcels out to all workers. A parcel that a retry produced twice goes on only once."""

    def expand(self, parcels: beam.PCollection) -> beam.PCollection:
        first = beam.MapTuple(lambda name, copies: (name, next(iter(copies))))
        return parcels | beam.GroupByKey() | first.with_output_types(Parcel)


def scratch_folder(spec: Spec) -> AbstractContextManager[Path]:
    """Yield a temporary folder on this machine, inside the spec's store unless that is a bucket."""
    return local_folder(Store(spec).scratch)


@contextmanager
def local_folder(parent: StorePath) -> Iterator[Path]:
    """Yield a temporary folder on a disk.

    It may grow large, so it goes under `parent`. If `parent` is in a bucket, the system's own place is used.
    """
    parent.mkdir(parents=True, exist_ok=True)
    place = parent if isinstance(parent, Path) else None
    with tempfile.TemporaryDirectory(dir=place, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextmanager
def folder_under(parent: StorePath) -> Iterator[StorePath]:
    """Yield a temporary folder under `parent`, which is on a shared disk or in a bucket.

    A failure to remove it is ignored, because a lost worker may still be writing there.
    """
    folder = parent / uuid.uuid4().hex
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        with suppress(OSError, TransientError):
            remove(folder)


def shared_folder(spec: Spec) -> AbstractContextManager[StorePath]:
    """Yield a temporary folder that the workers of the spec's runner can see."""
    return folder_under(Store(spec).scratch) if spec.runner.is_cluster else scratch_folder(spec)


@contextmanager
def local_job(spec: Spec, workers: int | None = None) -> Iterator[Job]:
    """Yield a job to build, and run it on this machine when the block ends, whatever `runner.type` says.

    `workers` replaces the spec's number of threads. A task's error is raised as it is, not as Beam wraps it.
    """
    # This mode runs on threads and opens no socket.
    settings = {"direct_running_mode": "in_memory", "save_main_session": False}
    options = PipelineOptions([], direct_num_workers=workers or beam_worker_count(spec), **settings)
    progress.emit(progress.Advance(0, 0.0))  # rates count from here, not from the imports before
    with scratch_folder(spec) as scratch:
        try:
            # The runner is named because `DirectRunner` would first try to download Prism.
            with beam.Pipeline(FnApiRunner(), options) as pipeline:
                yield Job(pipeline, scratch)
        except Exception:
            if failure := FAILURES.pop(scratch, None):
                raise failure from None
            raise


@contextmanager
def runner_job(spec: Spec, local_workers: int | None = None) -> Iterator[Job]:
    """Yield a job to build, and run it on the spec's runner when the block ends.

    `local_workers` is the number of threads if that runner is this machine.
    """
    if not spec.runner.is_cluster:
        with local_job(spec, local_workers) as job:
            yield job
        return
    from .cluster import cluster_pipeline

    with shared_folder(spec) as scratch, cluster_pipeline(spec, scratch) as pipeline:
        progress.emit(progress.Advance(0, 0.0))
        yield Job(pipeline, scratch, on_cluster=True)


def run_in_beam(
    spec: Spec,
    steps: Mapping[str, Step],
    tasks: Sequence[Any],
    shared: Iterable[Any] = (),
    may_fork: bool = False,
) -> None:
    """Pass the tasks through the named steps, on the spec's runner.

    On a cluster, a step may run twice on a task, even at the same time. Tasks must be small, apart from the
    `shared` objects in them, which each worker gets once. On this machine, `may_fork` lets other processes do
    some of the tasks. It is for work without TensorFlow, of which each would need its own copy.
    """
    packer, lot_size, workers = Packer(shared), _lot_size(spec, len(tasks)), beam_worker_count(spec)
    is_forked = may_fork and not spec.runner.is_cluster
    if not is_forked:
        wait_for_imports()
    threads = workers + 1 if is_forked and workers > 1 else workers  # `InAnyProcess` says why one more
    with runner_job(spec, threads) as job:
        parcels = job.deal(_in_lots(tasks, lot_size), packer)
        for position, (name, work) in enumerate(steps.items()):
            if position:
                parcels |= f"SpreadFor{name}" >> _Spread()
            on_parcel = functools.partial(_on_parcel, work, packer, lot_size)
            step = job.step(InAnyProcess(on_parcel, workers) if is_forked else on_parcel)
            parcels |= name >> step.with_output_types(Parcel)


def _lot_size(spec: Spec, tasks: int) -> int:
    """Return how many tasks are to share a parcel. A cluster's size is unknown, so there each has its own."""
    if spec.runner.is_cluster:
        return 1
    return min(max(1, tasks // (beam_worker_count(spec) * _LEAST_LOTS_PER_WORKER)), _LARGEST_LOT)


def _in_lots(tasks: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [tasks[start : start + size] for start in range(0, len(tasks), size)]


def _on_parcel(work: Step, packer: Packer, lot_size: int, parcel: Parcel) -> list[Parcel]:
    """Run `work` on the parcel's tasks, and pack the tasks that it returns under names of their own."""
    name, lot = parcel
    made = [each for task in packer.unpack(lot) for each in work(task)]
    return [(f"{name}-{number}", packer.pack(each)) for number, each in enumerate(_in_lots(made, lot_size))]


def map_in_beam(
    spec: Spec, name: str, work: Callable[[Any], Any], tasks: Sequence[Any], may_fork: bool = False
) -> list[Any]:
    """Return `work(task)` for each task, in order, computed on the spec's runner.

    Tasks and results must be small. With no tasks, no job is started. `run_in_beam` explains `may_fork`.
    """
    if not tasks:
        return []
    lots = _in_lots(tasks, _lot_size(spec, len(tasks)))
    with shared_folder(spec) as folder:
        steps = {name: functools.partial(_keep_results, work, folder)}
        run_in_beam(spec, steps, list(enumerate(lots)), may_fork=may_fork)
        kept = for_each(folder, lambda number: load(folder / str(number)), range(len(lots)))
    return [result for results in kept for result in results]


def _keep_results(work: Callable[[Any], Any], folder: StorePath, numbered: tuple[int, Any]) -> list[Any]:
    number, lot = numbered
    save(folder / str(number), [work(task) for task in lot])
    return []


def map_locally(spec: Spec, work: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterable[Any]:
    """Give `work(task)` for each task, in order, computed exactly once by the driver or its forks."""
    if isinstance(root := Store(spec).root, Path):
        return InAnyProcess(work, beam_worker_count(spec)).start(tasks)
    return for_each(root, work, tasks)
