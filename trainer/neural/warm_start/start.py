"""Continue from a published model, and leave in each exported model what a later one needs for that."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import keras

from shardmill import progress
from shardmill.features.fitted import Fitted
from shardmill.serving.served import TRAINING, TRANSFORM_DIGEST, Served
from shardmill.storage.files import StorePath, local_copy

from ...base import Learner, TrainJob
from ..backends.choice import is_jax
from ..checkpoints import assign, read_arrays, values_of, write_arrays
from .carrying import Carrier, Weights
from .input_changes import NO_ID, Change, Changes, MisfitError, comparable, feature_changes, masks_among
from .layout import Layout, trace

if TYPE_CHECKING:
    from .graphs import PublishedGraphs

_LAYOUT, _WEIGHTS = "layout.json", "variables.npz"
_NAMED = 8


def leave_for_warm_starts(model: keras.Model, learner: Learner, folder: Path) -> None:
    """Write the model's layout into its SavedModel's folder for training."""
    (folder / _LAYOUT).write_text(trace(model, learner.task.label).model_dump_json(), encoding="utf-8")
    if learner.spec.train.backend == "jax":  # which cannot read a SavedModel, and so needs a second copy
        write_arrays(folder / _WEIGHTS, values_of(model.variables))


def embedding_widths(published: StorePath) -> dict[str, int]:
    """Return the widths of a published version's embeddings, by input. Another learner's model has none."""
    return _layout_of(published).embedding_widths() if (published / TRAINING / _LAYOUT).exists() else {}


def _layout_of(published: StorePath) -> Layout:
    return Layout.model_validate_json((published / TRAINING / _LAYOUT).read_bytes())


@contextmanager
def fetched(version: StorePath, learner: str) -> Iterator[tuple[Path, Path]]:
    """Yield a published version on a local disk, and its folder for warm starts.

    Raises MisfitError unless `learner` trained it.
    """
    if Served.load(version).learner != learner:
        raise MisfitError("it is another type of model")
    with local_copy(version) as published:
        yield published, published / TRAINING


def warm_start(model: keras.Model, fitted: Fitted, job: TrainJob) -> bool:
    """Give `model` the weights of `job.warm_from`, say what starts fresh, and return whether any fit."""
    assert job.warm_from is not None
    try:
        with fetched(job.warm_from, "neural") as (published, folder):
            old = Fitted.load(folder)
            graphs = _graphs(published, job)
            weights, changes = _weights(folder, graphs), changes_since(published, old, fitted, job, graphs)
        assert old.label is not None and fitted.label is not None
        layout, masks = trace(model, fitted.label), masks_among(fitted.columns)
        carrier = Carrier(_layout_of(job.warm_from), layout, (old.label, fitted.label), changes, masks)
        if not (carried := carrier.carry(weights, values_of(model.variables))):
            raise MisfitError("none of its weights can be matched with this model's")
    except MisfitError as reason:
        tell_of_misfit(job.warm_from.name, reason)
        return False
    variables = model.variables
    assign([variables[place] for place in carried], list(carried.values()))
    tell_of_start(job.warm_from.name, _fresh(layout, carrier, changes, masks), sorted(carrier.uncompensated))
    return True


def _graphs(published: Path, job: TrainJob) -> "PublishedGraphs | None":
    """Load the published SavedModel, or return None on JAX, which cannot."""
    if is_jax():
        return None
    from .graphs import PublishedGraphs

    return PublishedGraphs(published, job.feeds)


def _weights(folder: Path, graphs: "PublishedGraphs | None") -> Weights:
    if graphs:
        return values_of(graphs.module.weights)
    if not (folder / _WEIGHTS).exists():
        raise MisfitError("it was trained on TensorFlow, and JAX cannot read its weights")
    return read_arrays(folder / _WEIGHTS)


def changes_since(
    published: Path, old: Fitted, new: Fitted, job: TrainJob, graphs: "PublishedGraphs | None" = None
) -> Changes:
    """Return how each input has changed since a version was published. Pass its `graphs` if they are loaded.

    Raises MisfitError if the changes cannot be told.
    """
    folder = published / TRAINING
    if (folder / TRANSFORM_DIGEST).read_text() == job.analyzed.digest:
        return {each.name: Change() for each in comparable(old, new)}
    if not (old.user or new.user):
        return feature_changes(old, folder, new, job.analyzed.folder)
    if not (graphs := graphs or _graphs(published, job)):
        raise MisfitError("following a refitted `preprocessing_fn` needs `train.backend: tensorflow`")
    if old.user and new.user and job.feeds.keys() == graphs.fields.keys():
        return graphs.observe(old, new, job)
    raise MisfitError("its transform takes other raw inputs")


def _fresh(layout: Layout, carrier: Carrier, changes: Changes, masks: Mapping[str, str]) -> list[str]:
    """Name the weights that start fresh."""
    fresh = [layer.title for name, layer in layout.layers.items() if name in carrier.fresh]
    # A mask goes with its list, so it is not named apart.
    fresh += [f"the weights of {name}" for name in sorted(carrier.unused.difference(masks.values()))]
    for name, layer in layout.layers.items():
        if layer.kind == "embedding" and name not in carrier.fresh:
            ids = changes[layer.takes[0].name].ids
            if ids is not None and (count := int((ids == NO_ID).sum())):
                fresh.append(f"{count:,} of the {len(ids):,} rows of {layer.title}")
    return fresh


def tell_of_misfit(version: str, reason: MisfitError) -> None:
    """Warn that a published version is of no use as a start."""
    text = f"Training starts from scratch: version {version} does not fit, because {reason}."
    progress.emit(progress.Note(text, warning=True))


def tell_of_start(version: str, fresh: Sequence[str], rescaled: Sequence[str] = ()) -> None:
    """Tell the user which weights start fresh, and which inputs have moved under weights that were kept."""
    text = f"Continuing from version {version}."
    if fresh:
        text += f" These start fresh: {_listed(fresh)}."
    if rescaled:
        text += f" Training must adapt to a new scale of {_listed(rescaled)}."
    progress.emit(progress.Note(text, warning=bool(fresh)))


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:_NAMED]) + (f" and {len(items) - _NAMED} more" if len(items) > _NAMED else "")
