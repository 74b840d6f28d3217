"""Usage: python row_updates.py SPEC DATASET TRANSFORM

Train the spec's model for one epoch with its large tables updated by row, and as a plain network: with
every embedding at its full width, and all weights updated whole. Also time a step with a small and with a
huge vocabulary. What is compared takes turns.
"""

import json
import math
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
from train_device import WORKLOADS, id_column, write_dataset

from shardmill import Dataset
from shardmill._trainer.evaluation.scoring import Scorer
from shardmill._trainer.neural import networks
from shardmill._trainer.neural.backends import rows
from shardmill._trainer.neural.learner import NeuralLearner
from shardmill._trainer.neural.models import build_model
from shardmill._trainer.neural.plan import make_plan
from shardmill._trainer.neural.predictor import KerasPredictor
from shardmill.features.fitted import Fitted
from shardmill.labels.registry import task_of
from shardmill.spec.load import load_spec
from shardmill.spec.pipeline import Spec
from workloads.clicks import NUMBERS

_VOCABULARIES = (2_000, 2_000_000)
_VOCABULARY_ROWS = 2**19
_TURNS = 12


class _Run:
    """A model, and the steps of its plan."""

    def __init__(self, spec: Spec, fitted: Fitted, data: Dataset) -> None:
        learner = NeuralLearner(spec, fitted, task_of(fitted.label))
        self.data, self.plan, model = data, make_plan(spec, learner.task, data), build_model(spec, fitted)
        self.stepper = learner.team.stepper(model, self.plan)
        self._scorer = Scorer(KerasPredictor(learner, model, self.plan.batch_size), data)

    def rate(self, steps: int) -> float:
        started = time.perf_counter()
        self.stepper.take(steps, 0.0)
        return steps * self.plan.batch_size / (time.perf_counter() - started)

    def auc(self) -> float:
        return self._scorer.tally("eval").metrics()["auc"]


def _rates(runs: list[_Run]) -> list[float]:
    """Take all the steps of some runs in turns, and return the median rows per second of each."""
    turns = map(len, np.array_split(range(runs[0].plan.steps), _TURNS))
    with ExitStack() as stack:
        for run in runs:
            stack.enter_context(run.stepper.reading(run.data, 0))
        rates = [[run.rate(steps) for run in runs] for steps in turns]
    return list(map(statistics.median, zip(*rates, strict=True)))


def _with_vocabulary(spec: Spec, ids: int, folder: Path) -> _Run:
    """Return a run on the click log's numbers and one category, whose ids are all equally common."""
    _, label, _, columns = WORKLOADS["clicks"]
    columns = [*columns[: len(NUMBERS)], id_column("c0", ids), columns[-1]]
    (folder := folder / str(ids)).mkdir()
    data = write_dataset(folder, _VOCABULARY_ROWS, label, columns, even_ids=True)
    return _Run(spec, Fitted(features={}, label=label, columns=tuple(columns)), data)


def main(spec_file: str, dataset: str, transform: str) -> None:
    """Print pairs of figures as JSON: by row and then whole, or with the small vocabulary and the huge."""
    spec = load_spec(spec_file, {"train.epochs": 1, "train.batch_size": 1024})
    inputs = spec, Fitted.load(Path(transform).parent), Dataset.open(dataset)
    runs = [_Run(*inputs)]
    with (
        mock.patch.object(rows, "BY_ROW_FROM_WEIGHTS", math.inf),
        mock.patch.object(networks, "_EMBEDDED_VALUES", sys.maxsize),
    ):
        runs.append(_Run(*inputs))
    figures = {"rates": _rates(runs), "aucs": [run.auc() for run in runs]}
    with tempfile.TemporaryDirectory() as folder:
        figures["vocabularies"] = _rates([_with_vocabulary(spec, ids, Path(folder)) for ids in _VOCABULARIES])
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
