"""The settings that a search tries, and how Optuna draws them."""

from collections.abc import Iterator, Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from shardmill.spec.pipeline import Spec
from shardmill.spec.tuning import Span

Choices = Span | list[Any]

_STEPS: dict[str, Choices] = {"train.learning_rate": Span(min=0.0005, max=0.03, log=True)}
_TREES: dict[str, Choices] = {
    "model.trees.depth": Span(min=3, max=10),
    "model.trees.learning_rate": Span(min=0.02, max=0.3, log=True),
}
_DROPOUT: dict[str, Choices] = {"model.dropout": Span(min=0.0, max=0.4)}
_LAYERS: dict[str, Choices] = {"model.hidden": [[64], [128, 64], [256, 128], [256, 256, 128]]}
_LENGTH: dict[str, Choices] = {"train.epochs": [10, 20, 40], "train.patience": [3, 10]}
_BY_MODEL = {
    "auto": _STEPS | _TREES,
    "trees": _TREES,
    "mlp": _STEPS | _DROPOUT | _LAYERS | _LENGTH,
    "linear": {"train.learning_rate": Span(min=0.003, max=0.3, log=True)} | _LENGTH,
    "cnn": _STEPS | _DROPOUT,
}


class Space:
    """The spec's `tune`, or else what suits its type of model."""

    def __init__(self, spec: Spec) -> None:
        usual = _STEPS if spec.model.build else _BY_MODEL.get(spec.model_type, _STEPS)
        usual = {key: each for key, each in usual.items() if not (key == "train.epochs" and spec.train.steps)}
        self.choices: Mapping[str, Choices] = spec.tune or usual
        self.distributions = {key: _distribution(each) for key, each in self.choices.items()}

    def settings(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        """Return the spec's values for what Optuna has drawn. A fraction keeps three digits, to be pasted."""
        settings = {}
        for key, choices in self.choices.items():
            value = drawn[key]
            if isinstance(choices, Span):
                rounded = float(f"{value:.3g}") if isinstance(value, float) else value
                settings[key] = min(max(rounded, choices.min), choices.max)
            else:
                settings[key] = choices[value]
        return settings

    def extremes(self) -> Iterator[dict[str, Any]]:
        """Yield each choice and each end of a span by itself, so that all can be checked beforehand."""
        for key, choices in self.choices.items():
            for value in (choices.min, choices.max) if isinstance(choices, Span) else choices:
                yield {key: value}


def _distribution(choices: Choices) -> BaseDistribution:
    """Return what Optuna draws from. Of a list that is a place, because a choice may be a list itself."""
    if not isinstance(choices, Span):
        return CategoricalDistribution(range(len(choices)))
    if isinstance(choices.min, int) and isinstance(choices.max, int):
        return IntDistribution(choices.min, choices.max, choices.log)
    return FloatDistribution(choices.min, choices.max, choices.log)
