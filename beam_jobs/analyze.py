"""The analyze job: merge the train split's partial statistics, and write the fitted transform."""

import functools
import math
from collections import ChainMap
from collections.abc import Callable, Sequence

from shardmill import progress
from shardmill.encoders.pretrained import find_encoders
from shardmill.features.fitted import Fitted, FittedEncoder, FittedFeature
from shardmill.features.fitting import Forms, feature_columns, fit_features, other_columns
from shardmill.hooks.user_code import record_use
from shardmill.labels.registry import fit_label
from shardmill.spec.features import FeatureSpec
from shardmill.spec.pipeline import Spec
from shardmill.spec.sources import SPLITS
from shardmill.statistics import Moments, read_partials
from shardmill.storage.files import StorePath, filling, hash_json
from shardmill.store.artifacts import Artifact, Slot, Store, describe_folder
from shardmill.store.records import IngestInfo, TransformInfo, merge_kept, sum_counts

from .runner.pipelines import local_folder, map_in_beam

# Each task opens every partial file once, and holds the counts of all its features together.
_FEATURES_PER_TASK = 4
_MOST_TASKS = 64
_Group = dict[str, FeatureSpec]
_Fits = dict[str, FittedFeature]


def analyze(spec: Spec, slot: Slot, ingested: Sequence[Artifact], raw_schema: str | None) -> None:
    """Fit the transform on the ingested partitions, and commit it to `slot`.

    `raw_schema` is that of the user's `preprocessing_fn`, or None for the built-in features.
    """
    folder, digest = slot.fresh_folder(), None
    seen = merge_kept(each.info_as(IngestInfo).kept for each in ingested)
    kept = {name: seen.get(name, []) for name, each in spec.features.items() if not each.is_input}
    if raw_schema is not None:
        from .user_fn.fitting import fit_user_transform  # imports TensorFlow, which the forks do without

        with filling(folder) as local:
            fitted = fit_user_transform(spec, local, ingested, raw_schema, kept)
        fitted.save(folder)
        record_use(spec, folder)
    else:
        from .preprocessing import write_transform  # as does this

        fitted = _fit(spec, slot, ingested, kept, seen)
        fitted.save(folder)
        # Taken before the graph is written: its bytes differ from run to run, and its meaning does not.
        digest = hash_json([slot.inputs["code"], describe_folder(folder)])
        write_transform(spec, fitted, folder)
    slot.commit(TransformInfo(columns=len(fitted.columns)), digest=digest)


def _fit(spec: Spec, slot: Slot, ingested: Sequence[Artifact], kept: Forms, forms: Forms) -> Fitted:
    """Fit the built-in features in groups on Beam's workers, and then the label."""
    chunks = [(each.folder, chunk) for each in ingested for chunk in each.info_as(IngestInfo).chunks]
    partials = [parent / chunk.partials for parent, chunk in chunks if chunk.partials]
    names = [name for name in spec.features if name not in kept]
    count = min(_MOST_TASKS, math.ceil(len(names) / _FEATURES_PER_TASK))
    groups = [{name: spec.features[name] for name in names[start::count]} for start in range(count)]
    folder, stored = slot.folder, spec.dataset.float_dtype
    fit = functools.partial(fit_features, partials=partials, folder=folder, forms=forms, float_dtype=stored)
    work = functools.partial(_fit_group, fit, Store(spec).scratch, 0.5 / count)
    fits = ChainMap(*map_in_beam(spec, "Merge", work, groups, may_fork=True))
    features = {name: fits[name] for name in names}
    for name, encoder in _keep_encoders(spec, slot).items():
        features[name] = features[name].model_copy(update={"encoder": encoder})

    label = None
    if spec.label:
        files = partials if spec.label.is_numeric else []
        moments = (each.summary.plain for path in files for _, each in read_partials(path, ["label"]))
        labels = [each.info_as(IngestInfo).labels for each in ingested]
        counts = {split: sum_counts(each[split] for each in labels) for split in SPLITS}
        label = fit_label(spec.label, counts, sum(moments, Moments()))
    columns = [column for name in names for column in feature_columns(name, features[name])]
    columns += other_columns(label, bool(spec.label and spec.label.weight), kept)
    return Fitted(features=features, label=label, columns=tuple(columns))


def _keep_encoders(spec: Spec, slot: Slot) -> dict[str, FittedEncoder]:
    """Copy the features' encoders into the artifact, where a cluster's workers and the export find them."""
    found, digests = find_encoders(spec), slot.inputs.get("encoders", {})
    for digest, pretrained in {digests[name]: each for name, each in found.items()}.items():
        pretrained.keep_in(slot.folder, digest)
    return {name: FittedEncoder(digest=digests[name], width=each.width) for name, each in found.items()}


def _fit_group(fit: Callable[..., _Fits], scratch: StorePath, share: float, group: _Group) -> _Fits:
    """Fit a group of features on a worker, and advance the stage's progress by `share`."""
    with local_folder(scratch) as spill:  # its own, because another attempt may be running
        fitted = fit(group, scratch=spill)
    progress.emit(progress.Advance(0, share))
    return fitted
