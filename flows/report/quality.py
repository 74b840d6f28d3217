"""How good the model is: its scores beside the live model's, how it learnt, and where it goes wrong."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardmill.labels.base import Details
from shardmill.serving.publishing import Blocked, Compared, Published
from shardmill.spec.label import METRICS, Metric, metrics_of
from shardmill.storage.files import read_json
from shardmill.store.records import EvaluationInfo, TrainInfo

from ..plan import keys
from ..plan.context import Context
from ..stages.comparison import known_comparison
from .charts import BLUE, GREY, VERMILION, Chart, Series, spaced
from .formatting import score
from .insights import Input, Slice, WeakSpot, possible_leak, ranked_inputs, weak_spots

_DOTTED_EPOCHS = 30  # a longer curve is a bare line
_CLOUD_POINTS = 500
_SHOWN_SLICES = 40  # of each feature
_CHOSEN_TABLES = 3  # of slices, where the spec names none


def headline_metric(context: Context) -> Metric | None:
    """Return the metric that the gate looks at first, or else the task's usual one. It needs a label."""
    if (label := context.spec.label) is None:
        return None
    return METRICS[context.spec.gate[0].metric] if context.spec.gate else metrics_of(label.task)[0]


def find_comparison(context: Context) -> Compared | Blocked | None:
    """Return how the run's model compared with the one that was live, or None if nobody compared them."""
    if "publish" not in context.summary.stages or (live := Published(context.store).live) is None:
        return None
    model = keys.model(context.artifacts["train"], context.spec.label)
    return live.record.comparison if live.model == model else known_comparison(context.store, model, live)


def describe_change(metric: Metric, new: float, old: float | None) -> tuple[str, str]:
    """Return a score's signed change, and "better", "worse" or "same". Without `old`, both are empty."""
    if old is None:
        return "", ""
    if score(new) == score(old):
        return "", "same"
    size = f"{abs(new - old):.4f}" if 1e-3 <= abs(new) < 100 else score(abs(new - old))
    size = "<0.0001" if size == "0.0000" else size
    is_better = (new < old) == metric.lower_is_better
    return f"{'+' if new > old else '−'}{size}", "better" if is_better else "worse"


@dataclass(frozen=True)
class SliceTable:
    """One feature's first slices, and how many `more` it has."""

    feature: str
    shown: list[Slice]
    more: int

    def has(self, metric: Metric) -> bool:
        """Tell whether any slice that is shown has a score for the metric."""
        return any(metric.name in each.metrics for each in self.shown)

    def full_bar(self, metric: Metric) -> float:
        """Return the score that fills a bar: the largest error, or 1 for a score that should be high."""
        largest = max(each.metrics.get(metric.name, 0.0) for each in self.shown)
        return (largest or 1.0) if metric.lower_is_better else max(largest, 1.0)


@dataclass(frozen=True)
class TrainedModel:
    """What the page's sections on the model show. Without an evaluation, there are only training's charts."""

    training: TrainInfo
    charts: dict[str, Chart]  # by the names of their captions in `quality.html`
    details: Details  # as the task stored them, of which the template shows the confusion matrix
    slices: list[SliceTable]
    against_constant: str | None
    weak_spots: list[WeakSpot]
    inputs: list[Input]
    has_skill: bool  # without it, the inputs' shares are shares of noise

    @property
    def possible_leak(self) -> Input | None:
        """The feature that has nearly all the importance, if one does."""
        return possible_leak(self.inputs) if self.has_skill else None


def describe_model(context: Context, headline: Metric) -> TrainedModel | None:
    """Read and chart what training and evaluation stored, or return None if no model was trained."""
    if not (trained := context.artifacts.get("train")):
        return None
    training, evaluated = trained.info_as(TrainInfo), context.artifacts.get("evaluate")
    details = (evaluated and read_json(evaluated.folder / "details.json")) or {}
    info = evaluated.info_as(EvaluationInfo) if evaluated else None
    slices = {name: [Slice(**each) for each in own] for name, own in details.get("slices", {}).items() if own}
    spots = weak_spots(slices, info.metrics["loss"]) if info else []
    chosen = list(dict.fromkeys([*(each.feature for each in spots), *slices]))[:_CHOSEN_TABLES]
    tables = [
        SliceTable(name, slices[name][:_SHOWN_SLICES], len(slices[name][_SHOWN_SLICES:]))
        for name in (slices if context.spec.report.slices else chosen)
    ]
    charts = _learning_charts(training, headline) | _error_charts(details, context.summary.threshold)
    inputs = ranked_inputs(context.summary.importance or {})
    against_constant, has_skill = (info.against_constant, info.beats_constant) if info else (None, False)
    return TrainedModel(training, charts, details, tables, against_constant, spots, inputs, has_skill)


def _learning_charts(training: TrainInfo, headline: Metric) -> dict[str, Chart]:
    """Chart the loss by epoch, and the headline metric too if the epochs recorded it."""
    history, best, unit = training.history, training.best_epoch, training.unit.title()
    ticks = [(history[at]["epoch"], str(history[at]["epoch"])) for at in spaced(len(history), 6)]

    def curve(name: str, is_eval: bool = True) -> list[Series]:
        known = [each for each in history if name in each]
        x, y = [each["epoch"] for each in known], [each[name] for each in known]
        colour = BLUE if is_eval else GREY
        series = [Series("line" if is_eval else "dashes", colour, x, y)]
        series += [Series("dots", colour, x, y)] * (len(x) <= _DOTTED_EPOCHS)
        if is_eval and best in x:
            series.append(Series("rings", colour, [best], [y[x.index(best)]]))
        return series

    charts = {"loss": Chart([*curve("train_loss", False), *curve("loss")], unit, "Loss", ticks)}
    if headline.name != "loss" and headline.name in history[-1]:
        charts["metric"] = Chart(curve(headline.name), unit, headline.title, ticks)
    return charts


def _error_charts(details: Details, threshold: float | None) -> dict[str, Chart]:
    """Chart the model's errors on the eval rows, in whichever ways its task has stored them."""
    charts = {}
    if roc := details.get("roc"):
        series = [_diagonal([0, 1]), Series("line", BLUE, roc["fpr"], roc["tpr"])]
        charts["roc"] = Chart(series, "False positive rate", "True positive rate")
    if (cuts := details.get("thresholds")) and threshold:
        series = [
            Series("dashes", GREY, [threshold] * 2, [0, 1]),
            Series("line", BLUE, cuts["threshold"], cuts["precision"]),
            Series("line", VERMILION, cuts["threshold"], cuts["recall"]),
        ]
        charts["thresholds"] = Chart(series, "Threshold", "Precision, recall")
    if calibration := details.get("calibration"):
        x, y = calibration["predicted"], calibration["observed"]
        series = [_diagonal([0, *x, *y]), Series("line", BLUE, x, y), Series("dots", BLUE, x, y)]
        charts["calibration"] = Chart(series, "Predicted probability", "Observed rate")
    if residuals := details.get("residuals"):
        edges, rows = residuals["edges"], residuals["rows"]
        series = [Series("area", BLUE, edges, rows), Series("dashes", GREY, [0, 0], [0, max(rows)])]
        charts["residuals"] = Chart(series, "Actual minus predicted", "Rows", y_scale="counts")
    if fit := details.get("fit"):
        kept = spaced(len(fit["actual"]), _CLOUD_POINTS)
        x, y = ([fit[name][at] for at in kept] for name in ("predicted", "actual"))
        charts["fit"] = Chart([Series("cloud", BLUE, x, y), _diagonal([*x, *y])], "Predicted", "Actual")
    return charts


def _diagonal(values: Sequence[float]) -> Series:
    """Return the dashed line on which x equals y, across the range of the values."""
    ends = [min(values), max(values)]
    return Series("dashes", GREY, ends, ends)
