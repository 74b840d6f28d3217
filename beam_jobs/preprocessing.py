"""Write the built-in features' graphs as a standard tf.Transform output, with their statistics bound in."""

import functools
import shutil
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

import tensorflow as tf
import tensorflow_transform as tft
from tensorflow_transform import impl_helper, schema_inference
from tensorflow_transform.tf_metadata import metadata_io

from shardmill.features.fitted import Fitted, RawInput, transform_folder
from shardmill.features.registry import transform_type
from shardmill.labels.registry import task_of
from shardmill.resources import beam_worker_count
from shardmill.spec.pipeline import Spec
from shardmill.storage.files import StorePath, filling, plainly_named, write_json

from .runner.forks import InAnyProcess
from .runner.pipelines import scratch_folder
from .vocabulary_files import write_asset
from .vocabulary_table import VocabularyTable

# Fewer like features than this keep operations of their own, so that each can be transformed by itself.
_LEAST_SHARING = 64
_LEAST_JOINED, _ALL_VOCABULARIES = 64, "vocabularies.gz"
_Tensors = dict[str, tf.Tensor]


def write_transform(spec: Spec, fitted: Fitted, folder: StorePath) -> None:
    """Write the transform's graph into the analyze artifact's `folder`, which holds the vocabularies."""
    inputs = {name: transform_type(fit).raw_input(fit) for name, fit in fitted.features.items()}
    specs = {name: _tensor_spec(each) for name, each in (inputs | fitted.target_inputs).items()}
    sizes = {name: fitted.features[name].vocabulary_size for name in fitted.with_vocabulary}
    file_names = {name: f"{name}.tfrecord.gz" for name in sizes}
    separate = {file: [name] for name, file in file_names.items()}
    # Each asset that the graph reads takes several milliseconds to save and to load.
    in_graph = separate if len(separate) < _LEAST_JOINED else {_ALL_VOCABULARIES: [*sizes]}
    with filling(folder) as local, scratch_folder(spec) as scratch, scratch_folder(spec) as aside:
        # Forks write the assets while the graph is traced, which is saved with empty files in their place.
        assets = {scratch / file: features for file, features in (in_graph | separate).items()}
        writer = InAnyProcess(functools.partial(write_asset, folder), max(1, beam_worker_count(spec) - 1))
        written = writer.start(assets.items())
        stand_ins = [Path(plainly_named(aside), file) for file in in_graph]
        for each in stand_ins:
            each.touch()

        def preprocess(raw: _Tensors) -> _Tensors:
            return _preprocess(fitted, VocabularyTable(sizes, stand_ins), raw)

        output, layout = transform_folder(local), tft.TFTransformOutput
        # AutoGraph would rewrite all the code that this calls, which takes longer than tracing it.
        _write_graph(tf.autograph.experimental.do_not_convert(preprocess), specs, Path(plainly_named(output)))
        for path, _ in zip(assets, written, strict=True):
            shutil.move(path, output / layout.TRANSFORM_FN_DIR / tf.saved_model.ASSETS_DIRECTORY / path.name)
        if file_names:  # for `vocabulary_by_name`
            write_json(output / layout.TRANSFORMED_METADATA_DIR / layout.ASSET_MAP, file_names)


def _write_graph(
    function: Callable[[_Tensors], _Tensors], specs: dict[str, tf.TypeSpec], output: Path
) -> None:
    """Write a function without analyzers as tf.Transform's `analyze_in_place` does, but trace it only once.

    A second trace would only look for annotations of the schema, which built-in features never make.
    """
    layout = tft.TFTransformOutput
    folder = str(output / layout.TRANSFORM_FN_DIR)
    traced = impl_helper._trace_and_write_transform_fn(folder, function, specs, None, None, None, None)
    impl_helper._assert_no_analyzers_in_graph(traced.graph)
    schema = schema_inference.infer_feature_schema_v2(traced.structured_outputs, dict, True)
    metadata_io.write_metadata(tft.DatasetMetadata(schema), str(output / layout.TRANSFORMED_METADATA_DIR))


def _tensor_spec(raw: RawInput) -> tf.TypeSpec:
    dtype = tf.int64 if raw.dtype == "uint8" else raw.dtype  # tf.Transform has no uint8
    if raw.is_list:
        return tf.RaggedTensorSpec([None, None], dtype, ragged_rank=1, row_splits_dtype=tf.int64)
    return tf.TensorSpec([None, *raw.shape], dtype)


def _preprocess(fitted: Fitted, table: VocabularyTable, inputs: _Tensors) -> _Tensors:
    """Act as a `preprocessing_fn` without analyzers, since everything has been fitted already."""
    outputs = _Tensors()
    for names in _sharing_operations(fitted):
        fits, lookup = [fitted.features[name] for name in names], table.lookup(names)
        kind = transform_type(fits[0])
        if len(names) > 1:
            tensors = tf.unstack(kind.graph_of_many(tf.stack([inputs[name] for name in names]), fits, lookup))
        else:
            tensors = kind.graph(inputs[names[0]], fits[0], lookup)
            names = [each.name for each in kind.columns(names[0], fits[0])]
        outputs.update(zip(names, tensors, strict=True))
    if fitted.label:
        outputs["label"] = task_of(fitted.label).encode_in_graph(tf, inputs["label"])
    if "weight" in inputs:
        outputs["weight"] = tf.cast(inputs["weight"], tf.float32)
    return outputs


def _sharing_operations(fitted: Fitted) -> Iterator[list[str]]:
    """Yield the features' names, with those together that are to share their operations."""
    alike: dict[tuple[type, Hashable], list[str]] = {}
    for name, fit in fitted.features.items():
        kind = transform_type(fit)
        alike.setdefault((type(kind), kind.shared_form(fit)), []).append(name)
    for (_, form), names in alike.items():
        is_shared = form is not None and len(names) >= _LEAST_SHARING
        yield from [names] if is_shared else ([name] for name in names)
