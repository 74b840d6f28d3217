"""Run a Beam pipeline, and get small results and errors back from its workers through the store."""

import logging
import pickle
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from shardmill import progress
from shardmill.errors import explain
from shardmill.files import atomically
from shardmill.resources import worker_count
from shardmill.spec.pipeline import Spec
from shardmill.store import Store


@dataclass(frozen=True)
class Guarded:
    """`work`, leaving any error as a record: Beam wraps workers' exceptions and loses their kind."""

    work: Callable[..., Any]
    scratch: Path

    def __call__(self, *arguments: Any) -> Any:
        if self.scratch in _FAILURES:
            raise RuntimeError("stopped, because another worker failed")
        try:
            return self.work(*arguments)
        except Exception as error:
            logging.getLogger(__name__).exception("A Beam worker failed")
            _FAILURES.setdefault(self.scratch, explain(error))
            _save(self.scratch / f"{uuid.uuid4().hex}.error", explain(error))
            raise


# The first error of each job in this process, which outlives a disk too full to hold its record.
_FAILURES: dict[Path, Exception] = {}


def _save(path: Path, value: Any) -> None:
    with atomically(path) as scratch:
        scratch.write_bytes(pickle.dumps(value))


@dataclass(frozen=True)
class Job:
    pipeline: beam.Pipeline
    scratch: Path

    def guarded(self, work: Callable[..., Any]) -> Callable[..., Any]:
        guard = Guarded(work, self.scratch)
        return lambda *arguments: guard(*arguments)  # Beam inspects a function's signature, not an object's


@contextmanager
def scratch_folder(spec: Spec) -> Iterator[Path]:
    parent = Store(spec).scratch
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextmanager
def beam_job(spec: Spec, workers: int | None = None) -> Iterator[Job]:
    """A pipeline that runs when the block ends.

    The runner is named because `DirectRunner` would first try to download Prism. Its `in_memory` mode runs
    on threads and opens no socket; Arrow and TensorFlow release the GIL.
    """
    options = PipelineOptions(
        [],
        direct_num_workers=workers or worker_count(spec),
        direct_running_mode="in_memory",
        save_main_session=False,
    )
    progress.emit(progress.Advance(0, 0.0))  # rates count from here, not from the imports before
    with scratch_folder(spec) as scratch:
        try:
            with beam.Pipeline(FnApiRunner(), options) as pipeline:
                yield Job(pipeline, scratch)
        except Exception:
            recorded = (pickle.loads(path.read_bytes()) for path in scratch.glob("*.error"))
            if failure := _FAILURES.pop(scratch, None) or next(recorded, None):
                raise failure from None
            raise


class Spread(beam.PTransform):
    """Deal (key, value) pairs out to all workers, as values."""

    def expand(self, pairs: beam.PCollection) -> beam.PCollection:
        return pairs | beam.GroupByKey() | beam.FlatMapTuple(lambda _, values: values)


def map_in_beam(spec: Spec, name: str, work: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
    """`work` of each task, in order. Tasks and results must be small."""
    if not tasks:
        return []
    with scratch_folder(spec) as results:
        with beam_job(spec) as job:
            run = job.guarded(lambda task: _save(results / str(task[0]), work(task[1])))
            pairs = [(number, (number, task)) for number, task in enumerate(tasks)]
            (
                job.pipeline
                | beam.Create(pairs, reshuffle=False).with_output_types(tuple[int, Any])
                | Spread()
                | name >> beam.Map(run)
            )
        return [pickle.loads((results / str(number)).read_bytes()) for number in range(len(tasks))]
