"""Read or infer the TFX schema of a `preprocessing_fn`'s raw inputs, and turn it into fields."""

import math
from collections.abc import Callable, Collection
from contextlib import closing
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2

from shardmill import limits
from shardmill.arrays import is_bytes, is_list, is_missing, is_text, matches, plain
from shardmill.errors import DataError, SpecError
from shardmill.reading.cells import Habits
from shardmill.reading.fields import Field, Kind
from shardmill.reading.numbers import quick_numbers
from shardmill.reading.tokens import to_tokens
from shardmill.sources.base import Partition, Source, plain_name
from shardmill.sources.registry import open_source
from shardmill.sources.tfrecord.steps import step_columns
from shardmill.spec.pipeline import Spec
from shardmill.storage.fingerprints import Fingerprints

# Keeps raw inputs apart from `label` and the `keep` features in a typed batch.
INPUT_PREFIX = "input:"
_KINDS: dict[int, Kind] = {schema_pb2.INT: "integer", schema_pb2.FLOAT: "number", schema_pb2.BYTES: "token"}
_SEQUENCE = "##SEQUENCE##"  # the struct that holds a SequenceExample's feature lists
# TFX makes no tensor of a feature at one of these stages.
_UNUSED_STAGES = ("DEPRECATED", "DISABLED", "PLANNED", "ALPHA", "DEBUG_ONLY", "VALIDATION_DERIVED")
_Representation: TypeAlias = schema_pb2.TensorRepresentation
# Gives the derived columns of a partition's first rows, by name.
Derive = Callable[[Source, Partition], dict[str, pa.Array]]


def parse_schema(text: str | bytes) -> schema_pb2.Schema:
    """Parse a schema in protobuf's text format, skipping fields that this version of TFMD lacks."""
    return text_format.Parse(text, schema_pb2.Schema(), allow_unknown_field=True)


def schema_text(spec: Spec, fingerprints: Fingerprints, derive: Derive = lambda *_: {}) -> str:
    """Return `transform.schema` in a standard spelling, or else a schema inferred from the first source.

    It has no features that are kept out of training, and its feature lists have become plain features.
    """
    if not spec.transform.schema_file:
        with closing(open_source(spec.sources[0], spec.folder)) as source:
            if not (partitions := source.partitions(fingerprints)):
                raise DataError("The first source has no rows to infer a schema from.")
            return text_format.MessageToString(_infer(source, partitions[0], derive))
    try:
        path = spec.resolve(spec.transform.schema_file)
        inside = path / "schema.pbtxt"  # SchemaGen's output is a folder
        schema = parse_schema((inside if inside.is_file() else path).read_bytes())
    except (OSError, UnicodeError, text_format.ParseError) as error:
        raise SpecError(f"transform.schema: cannot read {spec.transform.schema_file}: {error}.") from None
    _drop_untrained(schema)
    _flatten_feature_lists(schema)
    return text_format.MessageToString(schema)


def schema_in_use(text: str) -> schema_pb2.Schema:
    """Parse a schema, without the features that no input of the function is made from."""
    schema = parse_schema(text)
    sources = {column for each in _stated(schema).values() for column in columns_of(each)}
    for sparse in filter(_is_active, schema.sparse_feature):
        sources |= {sparse.value_feature.name, *(each.name for each in sparse.index_feature)}
    if unknown := sorted(sources - {each.name for each in schema.feature}):
        raise SpecError(
            f"transform.schema: a sparse feature or a tensor representation is made from {unknown[0]!r}, "
            "which is no feature of the schema."
        )
    _keep_only(schema, {each.name for each in schema.feature if _is_active(each)} | sources)
    for feature in schema.feature:
        if feature.HasField("shape"):
            # TFX asks for this, and it is true, since rows that lack the feature are rejected.
            feature.presence.min_fraction = 1.0
    return schema


def columns_of(representation: _Representation) -> list[str]:
    """Return the features that a tensor is made from. The first holds its values."""
    match representation.WhichOneof("kind"):
        case "sparse_tensor":
            sparse = representation.sparse_tensor
            return [sparse.value_column_name, *sparse.index_column_names]
        case "ragged_tensor":
            ragged = representation.ragged_tensor
            lengths = [each.row_length for each in ragged.partition if each.row_length]
            return [".".join(ragged.feature_path.step), *lengths]
        case None:
            raise SpecError("transform.schema: a tensor representation is empty, or of an unknown kind.")
        case kind:
            return [getattr(representation, kind).column_name]


def input_fields(text: str) -> list[Field]:
    """Return a field for each feature of the schema that an input of the function is made from."""
    schema, fields = schema_in_use(text), []
    stated = [each.dense_tensor for each in _stated(schema).values() if each.HasField("dense_tensor")]
    as_dense = {each.column_name: each for each in stated}
    for feature in schema.feature:
        if feature.type not in _KINDS:
            raise SpecError(
                f"transform.schema: {feature.name!r} must have the type INT, FLOAT or BYTES. "
                f"The only STRUCT that can be read is {_SEQUENCE}, with features of those types."
            )
        dense = as_dense.get(feature.name)
        shape = dense.shape if dense else feature.shape if feature.HasField("shape") else None
        if shape and any(dim.size < 1 for dim in shape.dim):
            raise SpecError(
                f"transform.schema: every size in the shape of {feature.name!r} must be 1 or more."
            )
        size = math.prod(dim.size for dim in shape.dim) if shape else None
        required = bool(shape) and not (dense and dense.HasField("default_value"))
        many = (size or 0) > 1 or feature.value_count.max > 1
        name, kind = INPUT_PREFIX + feature.name, _KINDS[feature.type]
        fields.append(Field(name, feature.name, kind, is_list=many, size=size, required=required, wrap=True))
    if not fields:
        raise SpecError("transform.schema: the schema has no features.")
    return fields


def _stated(schema: schema_pb2.Schema) -> dict[str, _Representation]:
    """Return the tensors that the schema's default group spells out, by name."""
    group = schema.tensor_representation_group.get("")
    return dict(group.tensor_representation) if group else {}


def _is_active(feature: schema_pb2.Feature | schema_pb2.SparseFeature) -> bool:
    stage = schema_pb2.LifecycleStage.Name(feature.lifecycle_stage)
    return not feature.deprecated and stage not in _UNUSED_STAGES


def _keep_only(schema: schema_pb2.Schema, names: Collection[str]) -> None:
    for place in reversed(range(len(schema.feature))):
        if schema.feature[place].name not in names:
            del schema.feature[place]


def _drop_untrained(schema: schema_pb2.Schema) -> None:
    """Remove the features that the schema keeps out of its training environment, if it has one."""
    named = {name for each in schema.feature for name in (*each.in_environment, *each.not_in_environment)}
    training = {name for name in (*named, *schema.default_environment) if name.upper().startswith("TRAIN")}

    def is_trained(feature: schema_pb2.Feature) -> bool:
        return bool(
            training.intersection(feature.in_environment or training).difference(feature.not_in_environment)
        )

    if training:
        _keep_only(schema, {each.name for each in schema.feature if is_trained(each)})


def _flatten_feature_lists(schema: schema_pb2.Schema) -> None:
    """Replace each feature list by two plain features, from which TFX makes the same ragged tensor."""
    if not (struct := next((each for each in schema.feature if each.name == _SEQUENCE), None)):
        return
    lists = {each.name: each for each in struct.struct_domain.feature}
    tensors = {}  # the feature list that each is made from
    for name, representation in _stated(schema).items():
        match list(representation.ragged_tensor.feature_path.step):
            case [first, step] if first == _SEQUENCE and step in lists:
                if representation.ragged_tensor.partition:
                    raise SpecError(
                        f"transform.schema: the tensor {name!r} partitions a feature list, which cannot be "
                        "read. Remove its `partition`, and reshape it in the function."
                    )
                tensors[name] = step
    active = (name for name, each in lists.items() if _is_active(struct) and _is_active(each))
    tensors |= {f"{_SEQUENCE}.{name}": name for name in active if name not in tensors.values()}
    for name in dict.fromkeys(tensors.values()):
        for column, kind in zip(step_columns(name), (lists[name].type, schema_pb2.INT), strict=True):
            schema.feature.add(name=column, type=kind).value_count.max = limits.LIST_LENGTH
    for tensor, name in tensors.items():
        ragged = schema.tensor_representation_group[""].tensor_representation[tensor].ragged_tensor
        values, sizes = step_columns(name)
        ragged.feature_path.step[:] = [values]
        ragged.partition.add(row_length=sizes)
    schema.feature.remove(struct)


def _infer(source: Source, partition: Partition, derive: Derive) -> schema_pb2.Schema:
    """Infer a schema from the first batch, as TFX's SchemaGen would: dense where no cell is missing."""
    pieces = source.pieces(partition)
    batch = next(source.read(partition, pieces[0], source.schema(partition).names), None) if pieces else None
    if batch is None or not batch.rows.num_rows:
        raise DataError(f"{partition.name} has no rows to infer a schema from. Give `transform.schema`.")
    habits = Habits(source.hand_typed, source.spec.missing, source.spec.trim)
    columns = dict(zip(batch.rows.schema.names, map(plain, batch.rows.columns), strict=True))
    schema = schema_pb2.Schema()
    constants = {name: pa.array([value]) for name, value in partition.values.items()}
    derived = derive(source, partition)
    replaced = set(map(plain_name, derived))
    stored = {
        name: cells for name, cells in (constants | columns).items() if plain_name(name) not in replaced
    }
    for name, cells in (stored | derived).items():
        values = cells.flatten() if is_list(cells.type) else cells
        if not name or pa.types.is_nested(values.type):
            continue
        feature = schema.feature.add(
            name=name, type=_type_of(values, Habits() if name in derived else habits)
        )
        if is_list(cells.type):
            sizes = np.unique(cells.value_lengths().fill_null(0)) if hasattr(cells, "value_lengths") else [0]
            size = int(sizes[0]) if len(sizes) == 1 else 0
        else:
            typed = to_tokens(cells, habits) if is_text(cells.type) or is_bytes(cells.type) else cells
            size = int(not is_missing(typed).any())
        if size:
            feature.shape.dim.add(size=size)
            feature.presence.min_fraction = 1.0
    return schema


def _type_of(values: pa.Array, habits: Habits) -> schema_pb2.FeatureType:
    """Return the schema's type for some values. Text is numeric only if it is hand-typed and all numbers."""
    kind = values.type
    if is_text(kind) and habits.hand_typed and quick_numbers(values, habits) is not None:
        whole = matches(habits.as_quantities(values).drop_null(), r"[-+]?\d{1,18}").all()
        return schema_pb2.INT if whole else schema_pb2.FLOAT
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return schema_pb2.INT
    return schema_pb2.FLOAT if pa.types.is_floating(kind) or pa.types.is_decimal(kind) else schema_pb2.BYTES
