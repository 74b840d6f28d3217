"""The `label` key, and what a spec, the gate and the report need to know of each task.

This module is cheap to import. What a task computes is in `shardmill.labels`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from shardmill.spec.base import Section, Text, Texts
from shardmill.spec.tables import unless_set


@dataclass(frozen=True)
class Metric:
    """A measure of a model. Specs and stored JSON use its `name`, and the report shows its `title`."""

    name: str
    title: str
    lower_is_better: bool = False


# In the order in which messages and stored JSON list them.
METRICS = {
    metric.name: metric
    for metric in (
        Metric("loss", "Loss", lower_is_better=True),
        Metric("accuracy", "Accuracy"),
        Metric("auc", "ROC AUC"),
        Metric("pr_auc", "PR AUC"),
        Metric("precision", "Precision"),
        Metric("recall", "Recall"),
        Metric("f1", "F1"),
        Metric("rmse", "RMSE", lower_is_better=True),
        Metric("mae", "MAE", lower_is_better=True),
    )
}


@dataclass(frozen=True)
class TaskOptions:
    """What a spec may ask of a task. `metrics` are in the report's order, with the headline first."""

    metrics: tuple[str, ...]
    has_classes: bool
    classes_may_change: bool = False  # a model with other classes can still be compared, or continued
    has_threshold: bool = False  # on the probability, above which the positive class is predicted


TaskName = Literal["binary", "multiclass", "regression"]
TASK_OPTIONS: dict[str, TaskOptions] = {
    "binary": TaskOptions(
        ("auc", "pr_auc", "precision", "recall", "f1", "accuracy", "loss"),
        has_classes=True,
        has_threshold=True,
    ),
    "multiclass": TaskOptions(("accuracy", "loss"), has_classes=True, classes_may_change=True),
    "regression": TaskOptions(("rmse", "mae", "loss"), has_classes=False),
}


def metrics_of(task: str) -> tuple[Metric, ...]:
    """Return a task's metrics in the order in which the report shows them, with the headline first."""
    return tuple(METRICS[name] for name in TASK_OPTIONS[task].metrics)


class Target(Section):
    """The least precision, or the least recall, that a threshold is to give on the eval rows."""

    precision: Annotated[float, Field(gt=0, le=1)] | None = None
    recall: Annotated[float, Field(gt=0, le=1)] | None = None

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if (self.precision is None) == (self.recall is None):
            raise ValueError("give either `precision` or `recall`")
        return self


Threshold = Annotated[float, Field(gt=0, lt=1)] | Target | Literal["best_f1"]


class LabelSpec(Section):
    """The column to predict, the task, and the column that weighs each row.

    `above` (a threshold) or `positive` (a list of values) makes a binary label out of any column. With
    `from`, the column is that table's. The weight is always the row's own.
    """

    column: Text
    task: TaskName
    above: float | None = None
    positive: Annotated[Texts, Field(min_length=1)] | None = None
    weight: Text | None = None
    table: Text | None = unless_set("from")
    threshold: Threshold | None = unless_set()

    @field_validator("threshold", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(
                "give a number between 0 and 1, `best_f1`, {precision: …} or {recall: …}"
            ) from None

    @model_validator(mode="before")
    @classmethod
    def _imply_binary(cls, value: Any) -> Any:
        if isinstance(value, dict) and any(value.get(key) is not None for key in ("above", "positive")):
            return {**value, "task": value.get("task") or "binary"}
        return value

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        rules = (self.above is not None) + (self.positive is not None)
        if rules > 1:
            raise ValueError("give `above` or `positive`, not both")
        if rules and self.task != "binary":
            raise ValueError("`above` and `positive` need `task: binary`")
        if self.threshold is not None and not TASK_OPTIONS[self.task].has_threshold:
            raise ValueError("`threshold` needs `task: binary`")
        return self

    def check_suits(self, gate_metrics: list[str], weighs_classes: bool) -> None:
        """Raise ValueError if the gate or `train.class_weight` asks for something that the task lacks."""
        known = [name for name in METRICS if name in TASK_OPTIONS[self.task].metrics]
        for metric in gate_metrics:
            if metric not in known:
                choices = ", ".join(known)
                raise ValueError(f"gate: a {self.task} model has no metric {metric!r}; use one of {choices}")
        if weighs_classes and not self.has_classes:
            raise ValueError(f"train.class_weight needs classes, and the task is {self.task}")

    @property
    def has_classes(self) -> bool:
        """Whether the model predicts a class, and not a quantity."""
        return TASK_OPTIONS[self.task].has_classes

    @property
    def is_numeric(self) -> bool:
        """Whether the column's cells are read as numbers, and not as the names of classes."""
        return not self.has_classes or self.above is not None
