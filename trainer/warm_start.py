"""Continue from a published model, although a refit has moved ids, scales and classes since."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from shardmill import progress
from shardmill.features.fitted import Fitted, vocabulary_path
from shardmill.features.served import EXTRA
from shardmill.store import Artifact

from .carrying import Carrier
from .checkpoints import values_of
from .export import as_stored
from .ingested_rows import Exported, Truth, read_rows
from .input_changes import NO_ID, Arrays, Change, comparable, feature_changes, observed_changes
from .layout import Layout, trace

# In an exported model, so that a published version needs nothing else in the store.
_FOLDER = f"{EXTRA}/training"
_LAYOUT, _TRANSFORM = "layout.json", "transform.digest"
_OBSERVED_ROWS = 2_000_000
_NAMED = 8


def leave_for_warm_starts(model: keras.Model, fitted: Fitted, analyzed: Artifact, saved: Path) -> None:
    assert fitted.label is not None
    (folder := saved / _FOLDER).mkdir(parents=True)
    fitted.save(folder)
    (folder / _LAYOUT).write_text(trace(model, fitted.label).model_dump_json(), encoding="utf-8")
    (folder / _TRANSFORM).write_text(analyzed.digest)
    for name in (name for name, feature in fitted.features.items() if feature.vocabulary_size):
        vocabulary_path(folder, name).parent.mkdir(exist_ok=True)
        shutil.copyfile(vocabulary_path(analyzed.folder, name), vocabulary_path(folder, name))


def layout_of(published: Path) -> Layout:
    return Layout.model_validate_json((published / _FOLDER / _LAYOUT).read_bytes())


def warm_start(
    model: keras.Model,
    fitted: Fitted,
    analyzed: Artifact,
    warm_from: Path,
    columns: Mapping[str, str],
    chunks: Sequence[Path],
) -> bool:
    """Give `model` the published model's weights, say what starts fresh, and return whether any were taken.

    `chunks` hold the train rows, and `columns` names those of their columns that feed the published model.
    """
    old, published = Fitted.load(warm_from / _FOLDER), Exported(warm_from, columns)
    assert old.label is not None and fitted.label is not None
    changes: dict[str, Change] | str
    if (warm_from / _FOLDER / _TRANSFORM).read_text() == analyzed.digest:
        changes = {each.name: Change() for each in comparable(old, fitted)}
    elif not (old.user or fitted.user):
        changes = feature_changes(old, warm_from / _FOLDER, fitted, analyzed.folder)
    elif old.user and fitted.user and columns.keys() == published.fields.keys():
        try:
            pairs = _both_transforms(published, fitted, analyzed.folder, chunks)
            changes = observed_changes(comparable(old, fitted), pairs)
        except tf.errors.InvalidArgumentError:
            changes = "its transform refuses the train rows"
    else:
        changes = "its transform takes other raw inputs"
    carried: dict[int, np.ndarray] = {}
    if not isinstance(changes, str):
        layout = trace(model, fitted.label)
        carrier = Carrier(layout_of(warm_from), layout, (old.label, fitted.label), changes)
        carried = carrier.carry(values_of(published.module.weights), values_of(model.variables))
    if isinstance(changes, str) or not carried:
        reason = (
            changes if isinstance(changes, str) else "none of its weights can be matched with this model's"
        )
        text = f"Training starts from scratch: version {warm_from.name} does not fit, because {reason}."
        progress.emit(progress.Note(text, warning=True))
        return False
    variables = model.variables
    for place, values in carried.items():
        variables[place].assign(values.astype(variables[place].dtype))
    _tell(warm_from.name, layout, carrier, changes)
    return True


def _both_transforms(
    published: Exported, fitted: Fitted, analyzed: Path, chunks: Sequence[Path]
) -> Iterator[tuple[Arrays, Arrays]]:
    truth = Truth(analyzed)
    for chunk in chunks:
        wanted = _OBSERVED_ROWS / len(chunks)
        for rows in read_rows([chunk]):
            stored = as_stored(truth.outputs(rows), fitted.columns)
            yield published.features(rows), {name: each.numpy() for name, each in stored.items()}
            if (wanted := wanted - rows.num_rows) <= 0:
                break


def _tell(version: str, layout: Layout, carrier: Carrier, changes: Mapping[str, Change]) -> None:
    fresh = [layer.title for name, layer in layout.layers.items() if name in carrier.fresh]
    fresh += [f"the weights of {name}" for name in sorted(carrier.unused) if not name.endswith("_mask")]
    for name, layer in layout.layers.items():
        if layer.kind == "embedding" and name not in carrier.fresh:
            ids = changes[layer.takes[0].name].ids
            if ids is not None and (count := int((ids == NO_ID).sum())):
                fresh.append(f"{count:,} of the {len(ids):,} rows of {layer.title}")
    text = f"Continuing from version {version}."
    if fresh:
        text += f" These start fresh: {_listed(fresh)}."
    if carrier.uncompensated:
        text += f" Training must adapt to a new scale of {_listed(sorted(carrier.uncompensated))}."
    progress.emit(progress.Note(text, warning=bool(fresh)))


def _listed(texts: Iterable[str]) -> str:
    items = list(texts)
    return ", ".join(items[:_NAMED]) + (f" and {len(items) - _NAMED} more" if len(items) > _NAMED else "")
