"""The training loop: epochs, checkpoints and early stopping.

The chief makes every decision, scores and writes. Other workers take the steps that it calls for.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import keras

from shardmill import progress
from shardmill.dataset.reader import Dataset
from shardmill.errors import ShardmillError
from shardmill.storage.files import StorePath
from shardmill.store.records import TrainInfo

from ..base import CHECKPOINTS
from ..evaluation.scoring import Scorer
from .backends.base import Devices, naming_the_batch_size
from .checkpoints import Checkpoints, State, values_of
from .plan import Plan
from .predictor import KerasPredictor
from .tensorboard_logs import Logs

_CHECKPOINT_SECONDS = 60.0
# How long one call into the backend should last. It sets how often progress shows, and changes no result.
_CALL_SECONDS = 0.25
_CALL_GROWTH = 8
_WARM_STEPS = 8
_HIGH_INPUT_WAIT = 0.25
# A shorter run gets no warning of its wait, much of which is the start of the readers.
_TELLING_SECONDS = 10.0


class Training:
    """Trains the predictor's model in place, going on from the checkpoints in `folder`.

    The steps run `stepped`, which must share that model's variables, and by default is it.
    `best` holds the model's variables as they were after the epoch with the lowest eval loss so far.
    """

    def __init__(
        self,
        predictor: KerasPredictor,
        data: Dataset,
        plan: Plan,
        folder: StorePath,
        devices: Devices,
        stepped: keras.Model | None = None,
    ) -> None:
        self._predictor, self._data, self._plan, self._devices = predictor, data, plan, devices
        self._stepper = devices.stepper(stepped or predictor.model, plan)
        self._scorer, self._logs = Scorer(predictor, data), Logs(folder / "tensorboard")
        self._checkpoints = Checkpoints(folder / CHECKPOINTS, self._stepper.variables)
        self._state, self.best = self._checkpoints.restore() if devices.is_chief else (State(), [])
        if (step := devices.from_chief(self._state.step)) != self._state.step:
            self._state = self._checkpoints.restore_step(step)
        self._saved_at = time.monotonic()
        self._steps_per_call = 1
        self._to_profile = plan.train.profile

    def run(self) -> TrainInfo:
        """Train as the chief, to the plan's last step or until patience runs out, and say how it went."""
        state, plan = self._state, self._plan
        self._logs.write(state.history)
        with self._reading():
            while state.step < plan.steps and not self._out_of_patience():
                self._train_epoch()
                with self._stepper.averaged():
                    self._judge_epoch()
                self._logs.write(state.history)
                self._save()
            self._devices.from_chief(0)  # no more steps, which releases the other workers
        return self._report()

    def follow(self) -> None:
        """Take the steps that the chief calls for. Every other worker calls this in place of `run`."""
        with self._reading():
            while steps := self._devices.from_chief():
                self._take(steps)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Have the stepper ready at the current step."""
        if step := self._state.step:
            progress.emit(progress.Note(f"Resuming at step {step:,} of {self._plan.steps:,}."))
            progress.emit(progress.Advance(0, step / self._plan.steps))
        with self._stepper.reading(self._data, step):
            with self._predictor.running():
                self._stepper.take(0, 0.0)  # traces TensorFlow's graph, which is not to count as training
            yield

    def _out_of_patience(self) -> bool:
        patience = self._plan.patience
        return patience is not None and len(self._state.history) - self._state.best_epoch >= patience

    def _train_epoch(self) -> None:
        """Take the rest of the epoch's steps, with checkpoints on the way but none at its end."""
        state, every = self._state, self._plan.train.checkpoint_every
        end = min(_next_multiple(state.step, self._plan.steps_per_epoch), self._plan.steps)
        while state.step < end:
            stop = min(end, _next_multiple(state.step, every)) if every else end
            with self._profiled():
                self._take(self._devices.from_chief(min(self._steps_per_call, stop - state.step)))
            due = state.step == stop if every else time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS
            if due and state.step < end:
                self._save()

    @contextmanager
    def _profiled(self) -> Iterator[None]:
        """With `train.profile`, trace one call: late enough to be warmed up, if the run is long enough."""
        step, last_call = self._state.step, self._plan.steps - self._steps_per_call
        if self._to_profile and step >= min(_WARM_STEPS, last_call):
            self._to_profile = False
            with self._logs.profile_folder() as folder, self._stepper.profiling(folder, step):
                yield
        else:
            yield

    def _take(self, steps: int) -> None:
        """Take steps in one call of the backend, and size the next call by how long this one took."""
        state, plan, started = self._state, self._plan, time.perf_counter()
        with self._predictor.running():
            state.epoch_loss, waited = self._stepper.take(steps, state.epoch_loss)
        seconds = time.perf_counter() - started
        if not math.isfinite(state.epoch_loss):
            hint = " float16 also overflows above 65,504." if plan.train.precision == "mixed_float16" else ""
            raise ShardmillError(
                f"The training loss became NaN or infinite by step {state.step + steps:,}. Lower "
                f"`train.learning_rate` (it is {plan.learning_rate:.3g}), and check that no input is left "
                f"unscaled or NaN.{hint}"
            )
        rows = plan.rows_before(state.step + steps) - plan.rows_before(state.step)
        state.step += steps
        state.seconds += seconds
        state.input_seconds += waited
        fitting = int(steps * _CALL_SECONDS / seconds)
        self._steps_per_call = max(1, min(fitting, self._steps_per_call * _CALL_GROWTH))
        progress.emit(progress.Advance(rows, steps / plan.steps))

    def _judge_epoch(self) -> None:
        """Score the eval split, add the epoch to the history, and keep its weights if they are the best."""
        state, plan = self._state, self._plan
        with naming_the_batch_size(plan.batch_size):
            epoch, tally = len(state.history) + 1, self._scorer.tally("eval")
        rows = plan.rows_before(state.step) - (epoch - 1) * plan.rows
        train_loss = state.epoch_loss / rows * plan.task.loss_unit
        metrics, objective = tally.metrics(), tally.objective(plan.class_weights)
        state.history.append({"epoch": epoch, "step": state.step, "train_loss": train_loss, **metrics})
        progress.emit(progress.Epoch(epoch, metrics["loss"]))
        state.epoch_loss = 0.0
        if state.best_loss is None or objective < state.best_loss:
            state.best_epoch, state.best_loss = epoch, objective
            self.best = values_of(self._predictor.model.variables)

    def _save(self) -> None:
        self._checkpoints.save(self._state, self.best)
        self._saved_at = time.monotonic()

    def _report(self) -> TrainInfo:
        """Sum the run up, with a warning if it waited much for its input."""
        state, plan = self._state, self._plan
        wait_share = min(state.input_seconds / state.seconds, 1.0)
        if wait_share > _HIGH_INPUT_WAIT and state.seconds > _TELLING_SECONDS:
            blocks = " `dataset.layout: blocks`," * (self._data._manifest.layout != "blocks")
            text = (
                f"Training waited for input {wait_share:.0%} of the time. Try a larger `train.batch_size`,"
                f"{blocks} more cores, or a store on a faster disk."
            )
            progress.emit(progress.Note(text, warning=True))
        return TrainInfo(
            device=self._devices.name,
            epochs=len(state.history),
            steps=state.step,
            batch_size=plan.batch_size,
            learning_rate=plan.learning_rate,
            best_epoch=state.best_epoch,
            stopped_early=state.step < plan.steps,
            rows_per_second=plan.rows_before(state.step) / state.seconds,
            input_wait_share=wait_share,
            history=state.history,
        )


def _next_multiple(step: int, period: int) -> int:
    return (step // period + 1) * period
