"""Fit the features on the train split's statistics, and list the dataset's columns."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from shardmill.dataset.columns import Column
from shardmill.features.base import Merged
from shardmill.features.fitted import FittedFeature
from shardmill.features.registry import feature_field, feature_type, transform_type
from shardmill.labels.fitted import FittedLabel
from shardmill.labels.registry import task_of
from shardmill.spec.features import FeatureSpec
from shardmill.statistics import Summary, read_partials
from shardmill.storage.files import StorePath

# By feature, how the sources held it: a `keep` column's dtypes, or an image's "file" and "array".
Forms = Mapping[str, Sequence[str]]


def fit_features(
    features: Mapping[str, FeatureSpec],
    partials: Iterable[StorePath],
    folder: StorePath,
    scratch: Path,
    forms: Forms | None = None,
    float_dtype: str = "float32",
) -> dict[str, FittedFeature]:
    """Merge the files of partial statistics in the order given, and fit each feature on the result.

    Vocabularies are written into `folder`, and counts that outgrow memory spill into `scratch`. `forms` says
    in which forms the sources held each image, and `float_dtype` is the spec's `dataset.float_dtype`.
    """
    kinds = {name: feature_type(options.type) for name, options in features.items()}
    merged = {}
    for name, options in features.items():
        merger = kinds[name].merger(options, scratch / name)
        merged[name] = Merged(folder, (forms or {}).get(name, ()), merger, Summary(), float_dtype)
    summarized = [name for name, each in features.items() if feature_field(name, each).has_statistics]
    for path in partials:
        for name, (summary, items, counts) in read_partials(path, summarized):
            merged[name].summary += summary
            if merger := merged[name].merger:
                merger.add(items, counts)
    # Each is popped, so that its counts are freed before the next vocabulary is sorted.
    return {name: kinds[name].fit(name, options, merged.pop(name)) for name, options in features.items()}


def feature_columns(name: str, fit: FittedFeature) -> list[Column]:
    """Return the dataset's columns for one fitted feature."""
    return transform_type(fit).columns(name, fit)


def other_columns(label: FittedLabel | None, weighted: bool, kept: Forms) -> list[Column]:
    """Return the columns that are no inputs of the model: the label, the weight and the `keep` features.

    `kept` has the dtypes that each `keep` feature had in the partitions. One that had several, or none, is
    stored as a string. Integers and booleans have no NaN, so they get a column `NAME_missing`.
    """
    columns = [task_of(label).column] if label else []
    if weighted:
        columns.append(Column.plain("weight", "weight", "float32"))
    for name, dtypes in kept.items():
        dtype = dtypes[0] if len(dtypes) == 1 else "bytes" if "bytes" in dtypes else "text"
        columns.append(Column.plain(name, "keep", dtype))
        if dtype in ("int64", "bool"):
            columns.append(Column.plain(f"{name}_missing", "keep", "bool"))
    return columns
