"""Optuna's study, rebuilt for each try from a small file in the store.

Each draw thus depends only on the tries before it. A killed search draws its last try again, whose training
then resumes from its checkpoint.
"""

from typing import Any, Literal

import optuna
from optuna.trial import TrialState

from shardmill.storage.files import StorePath, read_json, write_json
from shardmill.store.records import Record

from .space import Space

_VERSION = 1
_RANDOM_TRIES = 6
# A try is pruned only once so many have ended, and it has had so many epochs.
_UNPRUNED_TRIES, _UNPRUNED_EPOCHS = 4, 3


class Try(Record):
    """One finished try. `loss` is on the eval rows, as are `losses`, which are by epoch."""

    drawn: dict[str, Any]
    state: Literal["complete", "pruned", "fail"]
    loss: float | None
    losses: dict[int, float]


class Attempt:
    """A try that is under way."""

    def __init__(self, trial: optuna.Trial) -> None:
        self._trial, self.drawn, self.losses = trial, trial.params, dict[int, float]()

    def is_hopeless(self, epoch: int, loss: float) -> bool:
        """Take note of an epoch's loss, and tell whether the try is so far behind that it should end."""
        if epoch not in self.losses:  # a retry may repeat one
            self.losses[epoch] = loss
            self._trial.report(loss, epoch)
        return self._trial.should_prune()


class Search:
    """The `tries` so far over a space, which are kept in `file`."""

    def __init__(self, file: StorePath, space: Space) -> None:
        self._file, self._space = file, space
        self.tries = [Try.model_validate(each) for each in (read_json(file) or {}).get("tries", ())]

    def begin(self) -> Attempt:
        """Draw the next settings."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        distributions = self._space.distributions
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIES, seed=len(self.tries)),
            # Only the worst quarter, because a long schedule starts more slowly than a short one.
            pruner=optuna.pruners.PercentilePruner(
                75, n_startup_trials=_UNPRUNED_TRIES, n_warmup_steps=_UNPRUNED_EPOCHS
            ),
        )
        for each in self.tries:
            known = {"params": each.drawn, "value": each.loss, "intermediate_values": each.losses}
            state = TrialState[each.state.upper()]
            study.add_trial(optuna.trial.create_trial(state=state, distributions=distributions, **known))  # type: ignore[arg-type]
        return Attempt(study.ask(distributions))

    def end(self, finished: Try) -> None:
        """Record how a try ended."""
        self.tries.append(finished)
        write_json(self._file, {"version": _VERSION, "tries": [each.as_json() for each in self.tries]})

    @property
    def best(self) -> int | None:
        """The place of the complete try with the lowest loss, or None if there is none."""
        losses = {place: each.loss for place, each in enumerate(self.tries) if each.loss is not None}
        return min(losses, key=losses.__getitem__, default=None)
