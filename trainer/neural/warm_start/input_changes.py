"""Work out how a model's inputs differ between two fits of the transform."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from shardmill.dataset.columns import Column
from shardmill.features.category import token_ids
from shardmill.features.fitted import FIRST_TOKEN_ID, UNSEEN_ID, Fitted, FittedFeature, read_vocabulary
from shardmill.features.vocabulary import Vocabulary
from shardmill.spellings import one_spelling
from shardmill.storage.files import StorePath

# Stands for the old id of a token that had none.
NO_ID = -(2**31)
# How much of an output the other fit's must explain, for the two to count as the same quantity.
_LEAST_EXPLAINED, _LEAST_AGREEMENT = 0.8, 0.5
# An output is constant if its variance is at most this share of its mean square.
_CONSTANT = 1e-9
# How many values have each pair of a new and an old id.
_ID_PAIRS = pa.schema(dict.fromkeys(("new", "old", "n"), pa.int64()))
Arrays = Mapping[str, np.ndarray]


class MisfitError(Exception):
    """The published model is of no use as a start. The message is a clause that follows "because"."""


@dataclass(frozen=True)
class Change:
    """How to turn an input's new values into those that the old fit gave for the same cells.

    A number was `new * scale + shift`. An id was `ids[new - first_id]`, which may be `NO_ID`. `Change()` says
    that the input is as it was.
    """

    scale: np.ndarray | float = 1.0
    shift: np.ndarray | float = 0.0
    ids: np.ndarray | None = None
    first_id: int = 0

    @property
    def moves_ids(self) -> bool:
        """Whether any token has another id than it had."""
        return self.ids is not None and bool((self.ids != np.arange(len(self.ids)) + self.first_id).any())

    @property
    def rescales(self) -> bool:
        """Whether the numbers have another scale or origin, beyond rounding."""
        return not (np.allclose(self.scale, 1, atol=1e-5) and np.allclose(self.shift, 0, atol=1e-5))


Changes = dict[str, Change]  # by input. One that has no counterpart in the old fit is left out.


def masks_among(columns: Sequence[Column]) -> dict[str, str]:
    """Return the name of each padded list's mask, by the list's name.

    The role decides, because an ordinary feature may have the name that another's mask would have.
    """
    masks = {each.name for each in columns if each.role == "mask"}
    return {each.name: mask for each in columns if (mask := Column.mask_of(each).name) in masks}


def comparable(old: Fitted, new: Fitted) -> list[Column]:
    """List the inputs that both fits have in the same role and shape. A padded list may differ in length."""
    before = {each.name: each for each in old.columns if each.is_input}
    alike = [each for each in new.columns if each.name in before and before[each.name].role == each.role]
    padded = masks_among(old.columns).keys() & masks_among(new.columns).keys()
    resizable = padded | {each.name for each in alike if each.role == "mask"}
    return [each for each in alike if each.name in resizable or before[each.name].shape == each.shape]


def feature_changes(old: Fitted, old_folder: Path, new: Fitted, new_folder: StorePath) -> Changes:
    """Return the change of each built-in input, from the two fits' statistics and vocabularies."""
    changes: Changes = {}
    for column in comparable(old, new):
        name = column.name
        then, now = old.features.get(name), new.features.get(name)
        if then and now and (then.encoder or now.encoder):
            # Another encoder's numbers mean other things, even if there are as many.
            changes |= {name: Change()} if then.encoder == now.encoder else {}
        elif not (then and now and then.type == now.type) or column.role == "image":
            changes |= {name: Change()} if column.role in ("mask", "image") else {}
        elif column.ids == now.first_bucket_id + now.hash_buckets:  # the ids of a vocabulary and buckets
            changes[name] = Change(ids=_old_ids(name, then, old_folder, now, new_folder))
        elif change := _rescaling(then, now, column):
            changes[name] = change
    return changes


def _old_ids(
    name: str, old: FittedFeature, old_folder: Path, new: FittedFeature, new_folder: StorePath
) -> np.ndarray:
    """Return the old id for each new one. A token that has joined the vocabulary had an unseen one's id."""
    ids = [np.arange(FIRST_TOKEN_ID)]
    if new.vocabulary_size:
        tokens = one_spelling(read_vocabulary(new_folder, name))
        vocabulary = (
            Vocabulary(one_spelling(read_vocabulary(old_folder, name))) if old.vocabulary_size else None
        )
        each_once = pa.DictionaryArray.from_arrays(np.arange(len(tokens)), tokens)
        ids.append(token_ids(each_once, vocabulary, old))
    if not old.hash_buckets:
        ids.append(np.full(new.hash_buckets, UNSEEN_ID))
    elif new.hash_buckets % old.hash_buckets == 0:  # each new bucket then lies within one old bucket
        ids.append(old.first_bucket_id + np.arange(new.hash_buckets) % old.hash_buckets)
    else:
        ids.append(np.full(new.hash_buckets, NO_ID))
    return np.concatenate(ids)


def _rescaling(old: FittedFeature, new: FittedFeature, column: Column) -> Change | None:
    """Return the change of a number, or None if no straight line leads from one scaling to the other."""
    then, now = old.origin_and_unit, new.origin_and_unit
    if old.log != new.log:
        return None
    if not (then and now):
        return Change() if old.scale == new.scale else None  # a rank is a rank, whatever the boundaries
    scale, shift = now[1] / then[1], (now[0] - then[0]) / then[1]
    if column.shape != new.shape:  # one cell gives several values, as a time does; only the first is scaled
        first = np.arange(column.shape[-1]) == 0
        return Change(np.where(first, scale, 1.0), np.where(first, shift, 0.0))
    return Change(scale, shift)


def observed_changes(columns: Sequence[Column], pairs: Iterable[tuple[Arrays, Arrays]]) -> Changes:
    """Return the change of each of a `preprocessing_fn`'s outputs, as far as rows show it.

    `pairs` are what the old and the new transform make of the same rows. An output is left out if the old
    fit's says too little about the new one's.
    """
    masks = masks_among(columns)
    watched = {each.name: each for each in columns if each.role in ("id", "number")}
    id_pairs = dict.fromkeys(watched, _ID_PAIRS.empty_table())
    moments: dict[str, np.ndarray | float] = dict.fromkeys(watched, 0.0)
    for old, new in pairs:
        for name, column in watched.items():
            then, now = old[name], new[name]
            if mask := masks.get(name):
                width = min(then.shape[1], now.shape[1])
                real = old[mask][:, :width] & new[mask][:, :width]
                then, now = then[:, :width][real], now[:, :width][real]
            if column.role == "id":
                seen = {"new": now.ravel(), "old": then.ravel(), "n": np.ones(now.size, np.int64)}
                both = pa.concat_tables([id_pairs[name], pa.table(seen, _ID_PAIRS)])
                counts = both.group_by(["new", "old"], use_threads=False).aggregate([("n", "sum")])
                id_pairs[name] = counts.rename_columns({"n_sum": "n"})
            else:
                x, y = now.astype(np.float64), then.astype(np.float64)
                moments[name] += np.stack([each.sum(axis=0) for each in (x**0, x, y, x * x, x * y, y * y)])
    changes = {
        name: _commonest(id_pairs[name], column) if column.role == "id" else _regressed(moments[name])
        for name, column in watched.items()
    }
    return {each.name: change for each in columns if (change := changes.get(each.name, Change()))}


def _commonest(counts: pa.Table, column: Column) -> Change | None:
    """Map each new id to the old id that it most often was, or return None if too few values agree."""
    ordered = counts.sort_by([("n", "descending"), ("old", "ascending")])
    new, old, rows = (ordered[key].to_numpy() for key in ("new", "old", "n"))
    _, best = np.unique(new, return_index=True)
    if rows[best].sum() <= _LEAST_AGREEMENT * rows.sum():
        return None
    ids = np.full(column.ids or 0, NO_ID)
    if column.first_id:  # this id stands for all unseen tokens, so train rows seldom show it
        ids[0] = column.first_id
    ids[new[best] - column.first_id] = old[best]
    return Change(ids=ids, first_id=column.first_id)


def _regressed(sums: np.ndarray | float) -> Change | None:
    """Fit a line from the new values to the old, or return None if it explains too little.

    `sums` are those of 1, x, y, xx, xy and yy over the rows, where x is the new value and y the old.
    """
    rows, *totals = np.asarray(sums)
    x, y, xx, xy, yy = np.divide(totals, np.maximum(rows, 1))
    spread_x, spread_y, joint = xx - x * x, yy - y * y, xy - x * y
    constant = (spread_x <= _CONSTANT * xx) & (spread_y <= _CONSTANT * yy)
    if not (constant | (joint**2 > _LEAST_EXPLAINED * spread_x * spread_y) & (spread_x > 0)).all():
        return None
    scale = np.where(constant, 1.0, joint / np.where(constant, 1.0, spread_x))
    return Change(scale, y - scale * x)
