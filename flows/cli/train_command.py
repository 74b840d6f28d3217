"""`shardmill train`: the train stage alone, for a user or for a flow's `train.launch`."""

import contextlib
import os
import sys
import time
from pathlib import Path
from urllib.parse import unquote_to_bytes

from shardmill import progress
from shardmill.errors import ShardmillError, SpecError, TransientError, explain
from shardmill.hooks.user_code import ELSEWHERE
from shardmill.resources import is_chief, training_worker_count
from shardmill.serving.publishing import Published
from shardmill.spec.load import make_spec
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import StorePath, as_path, hash_json, read_json
from shardmill.storage.locks import holding

from ..plan import keys
from ..plan.cache import usable
from ..plan.context import Context
from ..plan.summary import RunSummary
from ..run.display import Display
from ..run.log_file import log_path, open_log
from ..run.run import holding_spec
from ..stages.remote_training import JOB, JOB_VERSION, PULSE, PULSE_SECONDS, RemoteJob, tell
from ..stages.stage import StageResult
from ..stages.train import Train, TrainingData
from ..workers.worker import Worker

_ABANDONED_SECONDS = 60


def train(spec: Spec, display: Display) -> RunSummary:
    """Train on the spec's latest dataset, and return a summary like a run's."""
    os.environ[ELSEWHERE] = "1"
    if not spec.label:
        raise SpecError("Training needs a `label`.")
    worker, started = Worker(train=spec.train), time.monotonic()
    context = Context(spec, worker)
    store, summary = context.store, context.summary
    TrainingData.load(spec, store)  # fails before anything is made in a store that is not there
    display.begin("train")
    with contextlib.ExitStack() as stack:
        stack.callback(worker.stop)
        if is_chief():
            stack.enter_context(holding_spec(store, f"Another run of {spec.name}"))
            worker.log = stack.enter_context(open_log(store, context.cache.run_name))
            summary.log = str(log_path(store, context.cache.run_name))
        stage = Train(context, TrainingData.load(spec, store))
        result = stage.run() if is_chief() else _assist(stage)
    summary.stages["train"] = result.record(time.monotonic() - started)
    summary.outcome = "done" if result.ran else "unchanged"
    display.end("train", summary.stages["train"], result.detail)
    if is_chief():
        display.show(progress.Note("`shardmill run` will evaluate and publish this model."))
    return summary


def _assist(stage: Train) -> StageResult:
    """Train as a worker other than the chief, which comes to the same decision and writes nothing."""
    start = stage.choose_start()
    if usable(stage.spec, [start.slot])[0]:
        return StageResult(False)
    stage.train_here(start.slot, start.version)
    return StageResult(True, "as one of several workers")


def train_job(spec_word: str, job_word: str) -> None:
    """Do the job of a flow that holds the locks and waits for the result. `as_word` has spelt both paths."""
    spec_file, folder = (os.fsdecode(unquote_to_bytes(word)) for word in (spec_word, job_word))
    os.environ[ELSEWHERE] = "1"
    progress.listen(tell if is_chief() else None)
    try:
        _train_job(Path(spec_file), as_path(folder))
    except Exception as error:
        tell(explain(error))
        raise
    tell(None)


def _train_job(spec_file: Path, folder: StorePath) -> None:
    if not (written := read_json(folder / JOB)):
        raise ShardmillError(
            f"The training machine does not see {folder}. It needs the store at the same path as the flow."
        )
    if written["version"] != JOB_VERSION or written["inputs"]["code"]["shardmill"] != keys.VERSIONS["train"]:
        raise ShardmillError("The training machine has another version of Shardmill than the flow.")
    job = RemoteJob.model_validate(written)
    spec = make_spec(job.spec, spec_file.parent).as_trial(job.trial)
    worker = Worker(sys.stderr, spec.train)
    worker.check = _FlowWatch(folder)
    context = Context(spec, worker)
    store = context.store
    data = TrainingData.load(spec, store, check_settings=False)
    if hash_json(keys.train_settings(spec, data.code)["model"]) != hash_json(job.inputs["model"]):
        raise ShardmillError(f"The training machine has another version of {spec.model.build} than the flow.")
    start = Published(store).versions[job.start] if job.start else None
    with contextlib.ExitStack() as stack:
        if is_chief():
            stack.enter_context(holding(store.home / "train.lock", "Waiting for an earlier attempt to end."))
        stack.callback(worker.stop)
        # An earlier attempt, or a copy that `srun --ntasks` started, may have finished meanwhile.
        slot = store.slot("train", job.inputs)
        if training_worker_count() > 1 or not slot.find():
            Train(context, data).train_here(slot, start)


class _FlowWatch:
    """Raises once the flow has ended the job or died. Many launchers would leave their command running."""

    def __init__(self, folder: StorePath) -> None:
        self._folder, self._pulse = folder, None
        self._looked = self._heard = time.monotonic()

    def __call__(self) -> None:
        if (now := time.monotonic()) - self._looked < PULSE_SECONDS:
            return
        self._looked = now
        if not (self._folder / JOB).exists():
            raise ShardmillError("The flow has ended this job.")
        if (pulse := read_json(self._folder / PULSE)) != self._pulse:
            self._pulse, self._heard = pulse, now
        elif now - self._heard > _ABANDONED_SECONDS:
            raise TransientError("The flow that started this job has stopped answering.")
