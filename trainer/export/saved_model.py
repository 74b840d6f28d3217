"""Write the SavedModel, which takes raw values through the transform and the model to predictions."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from shardmill.dataset.columns import Column
from shardmill.dataset.tf_input import tensor_dtype
from shardmill.features.fitted import Fitted, vocabulary_path
from shardmill.features.registry import feature_type
from shardmill.labels.base import Task
from shardmill.serving.served import TRAINING, TRANSFORM_DIGEST
from shardmill.storage.files import StorePath, atomically, plainly_named
from shardmill.store.artifacts import Artifact

from ..base import Predictor
from .assertions import checked
from .serving_inputs import load_transform, padded_signature_of, read_input, signature_of, unpadded

_Tensors = dict[str, tf.Tensor]


def export(predictor: Predictor, fitted: Fitted, source: StorePath, target: Path) -> None:
    """Write the SavedModel of a predictor to `target`. `source` is its tf.Transform folder."""
    transform = load_transform(fitted, source)
    traced = tf.function(input_signature=[signature_of(transform.inputs)])

    @traced
    def features(request: _Tensors) -> _Tensors:
        raw = {name: read_input(name, each, request) for name, each in transform.inputs.items()}
        return as_stored(transform(*_with_row_count(raw)), fitted.columns)

    @tf.function(input_signature=[{each.name: _spec(each) for each in fitted.columns if each.is_input}])
    def network(inputs: _Tensors) -> tf.Tensor:
        scores, offset = predictor.scores_in_graph(inputs), predictor.task.label.offset
        return tf.cast(scores, tf.float64) + tf.constant(offset, tf.float64) if offset else scores

    @traced
    def scored(request: _Tensors) -> tf.Tensor:
        return network(features(request))

    @traced
    def serve(request: _Tensors) -> _Tensors:
        return predictor.task.predictions(tf, scored(request))

    signatures = {"serving_default": serve}
    if any(each.is_list for each in transform.inputs.values()):
        # TensorFlow Serving's `instances` and its batching need every input to have one entry for each row.
        @tf.function(input_signature=[padded_signature_of(transform.inputs)])
        def serve_padded(request: _Tensors) -> _Tensors:
            return serve(unpadded(transform.inputs, request))

        signatures["serving_padded"] = serve_padded

    module = tf.Module()
    # For warm starts and the gate, which needs logits because a float32 probability soon rounds to 1.
    module._features, module._scores = features, scored
    if not _needs_its_graph(fitted):
        module._from_transformed = _from_transformed(network, predictor.task, fitted)
    module.transform = transform.saved
    for name, trackables in predictor.trackables().items():
        setattr(module, name, trackables)
    tf.saved_model.save(module, plainly_named(target), signatures=signatures)


def leave_transform(fitted: Fitted, analyzed: Artifact, saved: Path) -> Path:
    """Write the fitted statistics and vocabularies into a SavedModel's folder, and return where they are."""
    (folder := saved / TRAINING).mkdir(parents=True)
    fitted.save(folder)
    (folder / TRANSFORM_DIGEST).write_text(analyzed.digest)
    for name in fitted.with_vocabulary:
        with atomically(vocabulary_path(folder, name)) as copy:
            copy.write_bytes(vocabulary_path(analyzed.folder, name).read_bytes())
    return folder


def _spec(column: Column, *before: int) -> tf.TensorSpec:
    return tf.TensorSpec([*before, None, *column.shape], tensor_dtype(column))


def _needs_its_graph(fitted: Fitted) -> bool:
    """Tell whether a transform runs a `preprocessing_fn` or an encoder, or decodes images."""
    fits = fitted.features.values()
    return bool(fitted.user) or any(fit.encoder or feature_type(fit.type).kind == "image" for fit in fits)


def _from_transformed(
    network: Callable[[_Tensors], tf.Tensor], task: Task, fitted: Fitted
) -> Callable[..., _Tensors]:
    """Return the function that `BulkModel` calls. It takes an array for each group of the model's inputs."""
    groups = fitted.input_groups

    @tf.function(input_signature=[_spec(each.first, len(each.members)) for each in groups], autograph=False)
    def from_transformed(*stacks: tf.Tensor) -> _Tensors:
        outputs: _Tensors = {}
        for group, stack in zip(groups, stacks, strict=True):
            outputs.update(zip(group.names, tf.unstack(stack), strict=True))
        return task.predictions(tf, network(as_stored(outputs, fitted.columns)))

    return from_transformed


def _with_row_count(raw: dict[str, Any]) -> tuple[dict[str, Any], tf.Tensor]:
    """Return the raw inputs and their number of rows, after a check that they all agree on it."""
    counts = tf.stack([_row_count(each) for each in raw.values()])
    message = f"Every input must have the same number of rows. For {', '.join(raw)} they are"
    return checked((raw, counts[0]), counts == counts[0], message, counts)


def _row_count(values: Any) -> tf.Tensor:
    return values.nrows() if isinstance(values, tf.RaggedTensor) else tf.shape(values, tf.int64)[0]


def as_stored(outputs: Mapping[str, Any], columns: Sequence[Column]) -> _Tensors:
    """Return the model's inputs among a transform's outputs, exactly as the shards held them."""
    tensors, features = dict(outputs), {}
    inputs = [column for column in columns if column.is_input]
    for column in inputs:
        if column.sparse:
            tensors[column.name], tensors[Column.mask_of(column).name] = _padded(outputs[column.name], column)
    for column in inputs:
        values = tf.reshape(tensors[column.name], [-1, *column.shape])
        values = _rounded_to_half(values) if column.stored == "float16" else values
        features[column.name] = tf.cast(values, tensor_dtype(column))
    return features


def _rounded_to_half(values: tf.Tensor) -> tf.Tensor:
    # Clipping keeps an outlier finite, and stops the graph optimizer from cancelling the two casts.
    halves = tf.cast(tf.clip_by_value(values, tf.float16.min, tf.float16.max), tf.float16)
    return tf.cast(halves, tf.float32)


def _padded(lists: Any, column: Column) -> tuple[tf.Tensor, tf.Tensor]:
    """Return each row's values, moved left and padded or cut to the column, and the mask of the real ones."""
    if isinstance(lists, tf.SparseTensor):
        lists = tf.sparse.reorder(lists)
        lists = tf.RaggedTensor.from_value_rowids(lists.values, lists.indices[:, 0], lists.dense_shape[0])
    (width,), filler = column.shape, tf.cast(column.first_id, lists.dtype)
    return lists.to_tensor(filler, shape=[None, width]), tf.sequence_mask(lists.row_lengths(), width)
