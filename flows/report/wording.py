"""Numbers, times and users' text, as the page spells them."""

import re
from datetime import UTC, datetime, timedelta

METRIC_NAMES = {
    "auc": "ROC AUC",
    "pr_auc": "PR AUC",
    "accuracy": "Accuracy",
    "rmse": "RMSE",
    "mae": "MAE",
    "loss": "Loss",
}
LOWER_IS_BETTER = ("rmse", "mae", "loss")
# Controls, marks that reorder the text around them, and halves of surrogate pairs, which UTF-8 cannot hold.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DAY_SECONDS = 86400


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def clip(text: str, most: int = 80) -> str:
    """The middle goes, because paths and numbered names differ at their ends."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2 - 1) :]}"


def number(value: float) -> str:
    """Four significant digits, and every whole digit of all but the largest."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0.0:.4g}"


def brief(value: float) -> str:
    """For an axis, where room is short."""
    for unit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if max(unit, 1e4) <= abs(value) < 1000 * unit:
            return f"{value / unit:.4g}{suffix}"
    return number(value)


def score(value: float | None) -> str:
    """A metric, with a fixed number of decimals where that lines a column up."""
    if value is None:
        return "–"
    return f"{value:.4f}" if value == 0 or 0.001 <= abs(value) < 100 else number(value)


def percent(share: float | None) -> str:
    """Never 0% or 100% unless it is so."""
    if share is None:
        return "–"
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:.{0 if share in (0, 1) else 1}%}"


def moment(seconds: float, span: float, short: bool = False) -> str:
    """A time in UTC, as finely as a range of `span` seconds calls for. A `short` hour has no year."""
    earliest, latest = (each.replace(tzinfo=UTC) - _EPOCH for each in (datetime.min, datetime(9999, 12, 31)))
    time = _EPOCH + timedelta(seconds=min(max(seconds, earliest.total_seconds()), latest.total_seconds()))
    day = time.date().isoformat()
    return day if span > 3 * _DAY_SECONDS else f"{day[5:] if short else day} {time:%H:%M}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def run_time(run_name: str) -> datetime:
    return datetime.strptime(run_name, "%Y-%m-%dT%H%M%S.%f").replace(tzinfo=UTC)
