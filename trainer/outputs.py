"""What a model's output means for each task, in a TensorFlow graph."""

from collections.abc import Mapping

import keras
import tensorflow as tf

from shardmill.features.fitted import FittedLabel

_SHAPING_OPS = ("Identity", "Reshape", "Squeeze", "ExpandDims", "Cast")
_PROBABILITY_OPS = ("Sigmoid", "Softmax")


def output_width(label: FittedLabel) -> int:
    return len(label.classes) if label.task == "multiclass" else 1


def in_label_units(output: keras.KerasTensor, label: FittedLabel) -> keras.KerasTensor:
    """A regression learns standard scores, so that one learning rate suits labels of any size."""
    return keras.layers.Rescaling(label.std, label.mean)(output) if label.task == "regression" else output


def input_signature(model: keras.Model) -> dict[str, tf.TensorSpec]:
    return {name: tf.TensorSpec(each.shape, each.dtype) for name, each in model.input.items()}


def last_operation(output: tf.Tensor) -> tf.Operation:
    """The last operation that changed the values."""
    operation = output.op
    while operation.type in _SHAPING_OPS:
        operation = operation.inputs[0].op
    return operation


def scores(
    model: keras.Model, label: FittedLabel, features: Mapping[str, tf.Tensor], training: bool = False
) -> tf.Tensor:
    """Logits, or a regression's predictions: [batch, classes] for multiclass, and else [batch]."""
    output = model({name: features[name] for name in model.input}, training=training)
    operation = last_operation(output)
    if label.classes and operation.type in _PROBABILITY_OPS:
        output = operation.inputs[0]
    shape = [-1, len(label.classes)] if label.task == "multiclass" else [-1]
    return tf.reshape(tf.cast(output, tf.float32), shape)


def row_losses(label: FittedLabel, targets: tf.Tensor, scored: tf.Tensor) -> tf.Tensor:
    if label.task == "binary":
        return tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(targets, tf.float32), scored)
    if label.task == "multiclass":
        return tf.nn.sparse_softmax_cross_entropy_with_logits(targets, scored)
    return tf.square((scored - targets) / label.std)


def predictions(label: FittedLabel, scored: tf.Tensor) -> dict[str, tf.Tensor]:
    if label.task == "regression":
        return {"prediction": scored}
    if label.task == "binary":
        chosen, probability = tf.cast(scored > 0, tf.int32), tf.sigmoid(scored)
    else:
        chosen, probability = tf.argmax(scored, axis=1), tf.nn.softmax(scored)
    return {"prediction": tf.gather(tf.constant(label.classes), chosen), "probability": probability}
