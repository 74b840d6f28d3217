"""For each form of schema, a function gets what TFX's own readers make of the records, also when served."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from tfx_bsl.coders.sequence_example_coder import SequenceExamplesToRecordBatchDecoder
from tfx_bsl.tfxio.tf_sequence_example_record import TFSequenceExampleBeamRecord

from shardmill._beam_jobs.user_fn.outputs import as_examples, example_reader
from shardmill._trainer.export.user_inputs import UserInputs
from shardmill.errors import DataError, SpecError
from shardmill.reading.fields import Reading
from shardmill.reading.tfx_schema import input_fields, parse_schema, schema_text
from shardmill.reading.typed_rows import PartitionReader
from shardmill.sources.registry import open_source
from shardmill.spec.load import make_spec
from shardmill.storage.fingerprints import Fingerprints
from tests.support.data.tf_examples import feature, write_examples

CONTEXTS = [
    {"age": 30, "town": "Oslo", "at": [1, 4], "count": [0.5, 2.0], "xy": [1, 2, 3, 4], "cuts": [1, 1]},
    {"age": 41, "at": [], "count": [], "xy": [], "cuts": []},
    {"age": 7, "town": "Lima", "at": [2], "count": [3.0], "xy": [5, 6, 7, 8, 9, 0], "cuts": [0, 3]},
]
LISTS = [
    {"words": [["a", "b"], [], ["c"]], "age": [[1], [2]]},
    {},
    {"words": [["d"]], "age": [[3, 4, 5]]},
]
PLAIN = """
feature { name: "age" type: INT presence { min_fraction: 1 } shape { dim { size: 1 } } int_domain { min: 0 } }
feature { name: "town" type: BYTES domain: "towns" value_count { min: 1 max: 1 } }
feature { name: "at" type: INT int_domain { min: 0 max: 5 } }
feature { name: "count" type: FLOAT }
feature { name: "xy" type: INT }
feature { name: "cuts" type: INT }
string_domain { name: "towns" value: "Oslo" }
"""
SEQUENCE = """
feature { name: "##SEQUENCE##" type: STRUCT struct_domain {
  feature { name: "words" type: BYTES value_counts { value_count { min: 1 } value_count {} } }
  feature { name: "age" type: INT }
} }
"""


def stating(**tensors):
    entries = (
        f'tensor_representation {{ key: "{key}" value {{ {each} }} }}' for key, each in tensors.items()
    )
    return f'tensor_representation_group {{ key: "" value {{ {" ".join(entries)} }} }}'


def ragged(*steps, more=""):
    return f"ragged_tensor {{ feature_path {{ step: {list(steps)} }} {more} }}"


SCHEMAS = {
    "domains": PLAIN,
    "ragged": PLAIN + "represent_variable_length_as_ragged: true",
    "sparse feature": PLAIN
    + 'sparse_feature { name: "bag" index_feature { name: "at" } value_feature { name: "count" } }',
    "unused features": PLAIN
    + 'feature { name: "old" type: INT deprecated: true } '
    + 'feature { name: "new" type: INT lifecycle_stage: PLANNED }',
    "representations": PLAIN
    + stating(
        place='dense_tensor { column_name: "town" shape {} default_value { bytes_value: "?" } }',
        years='varlen_sparse_tensor { column_name: "age" }',
        points=ragged("xy", more="partition { uniform_row_length: 2 } row_partition_dtype: INT32"),
        paths=ragged("xy", more='partition { row_length: "cuts" } partition { uniform_row_length: 2 }'),
    ),
    "feature lists": PLAIN + SEQUENCE,
    "named feature lists": PLAIN + SEQUENCE + stating(said=ragged("##SEQUENCE##", "words")),
}


def record(context, lists):
    steps = {name: {"feature": [feature(step) for step in each]} for name, each in lists.items()}
    features = {name: feature(each) for name, each in context.items()}
    return tf.train.SequenceExample(context={"feature": features}, feature_lists={"feature_list": steps})


RECORDS = list(map(record, CONTEXTS, LISTS))


def read(folder, schema, records=RECORDS):
    """Return the stored schema and the typed rows. The schema lies in a folder, as SchemaGen's does."""
    write_examples(folder, records)
    (folder / "schema").mkdir()
    (folder / "schema/schema.pbtxt").write_text(schema)
    transform = {"preprocessing_fn": "f.py:f", "schema": "schema"}
    spec = make_spec({"name": "t", "sources": {"path": "t.tfrecord"}, "transform": transform}, folder)
    text = schema_text(spec, Fingerprints())
    reading = Reading(tuple(input_fields(text)), "train")
    source = open_source(spec.sources[0], folder, reading.columns)
    (partition,) = source.partitions(Fingerprints())
    (typed,) = PartitionReader(source, partition, reading).read(source.pieces(partition)[0])
    assert typed.rejects == []
    return text, typed.rows


def by_tfx(schema, records):
    parsed = parse_schema(schema)
    rows = SequenceExamplesToRecordBatchDecoder("##SEQUENCE##", parsed.SerializeToString()).DecodeBatch(
        [each.SerializeToString() for each in records]
    )
    return TFSequenceExampleBeamRecord("inmem", ["test"], parsed).TensorAdapter().ToBatchTensors(rows)


def contents(tensors):
    def parts(tensor):
        arrays = [part.numpy() for part in tf.nest.flatten(tensor, expand_composites=True)]
        return type(tensor), [(each.dtype, each.tolist()) for each in arrays]

    return {name: parts(each) for name, each in tensors.items()}


def as_served(cells, is_single):
    is_text = pa.types.is_dictionary(cells.type.value_type)
    dtype, lists = tf.string if is_text else tf.float64, cells.to_pylist()
    if is_single:
        return tf.constant([each[0] if each else "" if is_text else np.nan for each in lists], dtype)
    return tf.ragged.constant(lists, dtype, ragged_rank=1)


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_function_gets_the_tensors_of_tfx_in_training_and_in_serving(tmp_path, name):
    text, rows = read(tmp_path, SCHEMAS[name])
    reader, served = example_reader(text), UserInputs(text)
    trained = reader.TensorAdapter().ToBatchTensors(as_examples(rows[1:], reader.ArrowSchema()))
    assert contents(trained) == contents(by_tfx(SCHEMAS[name], RECORDS[1:]))
    raw = {each: as_served(rows[f"input:{each}"], each in ("age", "town")) for each in served.dtypes}
    assert contents(tf.function(served.__call__)(raw)) == contents(by_tfx(SCHEMAS[name], RECORDS))


def test_a_request_whose_lists_do_not_belong_together_is_refused(tmp_path):
    served = UserInputs(read(tmp_path, PLAIN + SEQUENCE)[0], ["##SEQUENCE##.age"])
    assert list(served.dtypes) == ["sequence.age.values", "sequence.age.sizes"]
    lists = (tf.ragged.constant(each, tf.float64) for each in ([[1, 2], [3]], [[1], [2]]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="must add up"):
        served(dict(zip(served.dtypes, lists, strict=True)))


def test_features_outside_the_training_environment_need_not_be_in_the_data(tmp_path):
    schema = """
    feature { name: "age" type: INT not_in_environment: "SERVING" }
    feature { name: "town" type: BYTES in_environment: "TRAINING" }
    feature { name: "request" type: BYTES in_environment: "SERVING" }
    feature { name: "device" type: BYTES not_in_environment: "TRAINING" }
    default_environment: ["TRAINING", "SERVING"]
    """
    assert read(tmp_path, schema)[1].schema.names == ["input:age", "input:town"]


@pytest.mark.parametrize(
    ("more", "kind", "words"),
    [
        ('feature { name: "car" type: STRUCT }', SpecError, "'car' must have the type"),
        ('feature { name: "n" type: INT shape { dim { size: -1 } } }', SpecError, "shape of 'n'"),
        (stating(x=ragged("nowhere")), SpecError, "made from 'nowhere', which is no feature"),
        (
            SEQUENCE + stating(x=ragged("##SEQUENCE##", "age", more="partition {}")),
            SpecError,
            "'x' partitions",
        ),
        (SEQUENCE.replace("words", "wards"), DataError, "No record in it has the feature list 'wards'"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, more, kind, words):
    with pytest.raises(kind, match=words):
        read(tmp_path, PLAIN + more)
