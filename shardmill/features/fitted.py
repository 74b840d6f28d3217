"""What was learnt from the train split, and where it is stored. Shards and graph are made from this alone."""

import math
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pydantic import ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from shardmill.dataset.columns import Column, Group, group_columns
from shardmill.labels.fitted import FittedLabel
from shardmill.labels.registry import task_of
from shardmill.storage.files import StorePath, atomically, read_arrow
from shardmill.store.records import Record

MISSING_ID, UNSEEN_ID, FIRST_TOKEN_ID = 0, 1, 2
_FILE = "fitted.json"


@dataclass(frozen=True)
class RawInput:
    """The form in which the exported model takes one input.

    A list is served as two tensors: the values of all rows in `NAME`, and their counts in `NAME_lengths`.
    """

    dtype: str  # "float64", "string", or "uint8", which reaches a graph as int64 because of tf.Transform
    is_list: bool = False
    shape: tuple[int, ...] = ()  # of each row's value, where that is an array
    length: int | None = None  # of a list that must have exactly so many values, or none


class _Stored(Record):
    """A part of `fitted.json`, whose bytes go into the transform's digest and so into every later key.

    An alias spells out each key that is always written, so an attribute may be renamed. Give a new field no
    alias: it is then written only where it differs from its default, and changes no existing transform.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    @model_serializer(mode="wrap")
    def _without_unused_fields(self, write: SerializerFunctionWrapHandler) -> dict[str, Any]:
        defaults = {name: each.default for name, each in type(self).model_fields.items() if not each.alias}
        unused = [name for name, default in defaults.items() if getattr(self, name) == default]
        return {key: value for key, value in write(self).items() if key not in unused}


class FittedEncoder(Record):
    """A feature's pretrained encoder: the hash of its files, and how many numbers it gives for a row."""

    digest: str
    width: int


class FittedFeature(_Stored):
    """What `FeatureType.fit` learnt about one feature. A type leaves alone the fields that it does not use.

    The statistics from `mean` to `boundaries` are those of the logarithm where `log` is set. A warm start
    takes them for the scaling of the feature's columns, so set them only if they are that.
    """

    type: str = Field(alias="type")
    shape: tuple[int, ...] = Field(default=(), alias="shape")  # of a list or an image
    padded: bool = Field(default=False, alias="padded")  # lists vary in length, and so have a mask
    log: bool = Field(default=False, alias="log")
    scale: str = Field(default="z_score", alias="scale")
    mean: float = Field(default=0.0, alias="mean")
    std: float = Field(default=0.0, alias="std")
    low: float = Field(default=0.0, alias="low")
    high: float = Field(default=0.0, alias="high")
    boundaries: tuple[float, ...] = Field(default=(), alias="boundaries")  # the quantiles, from low to high
    vocabulary_size: int = Field(default=0, alias="vocabulary_size")
    hash_buckets: int = Field(default=0, alias="hash_buckets")
    takes_arrays: bool = Field(default=False, alias="takes_arrays")  # an image is served as pixels
    encoder: FittedEncoder | None = None
    # Whether `7.0` is looked up as `7`. A transform of an earlier release knows each spelling by itself.
    merges_spellings: bool = False
    own: Any = None  # whatever else its type must remember, as plain JSON values

    @property
    def length(self) -> int:
        """The number of values in a row of `shape`."""
        return math.prod(self.shape)

    @property
    def first_bucket_id(self) -> int:
        """The id of the first hash bucket, which follows those of the vocabulary."""
        return FIRST_TOKEN_ID + self.vocabulary_size

    @property
    def origin_and_unit(self) -> tuple[float, float] | None:
        """What the scaling subtracts and divides by. Quantiles and `min_max` of a constant have neither."""
        if self.scale == "min_max":
            return (self.low, self.high - self.low) if self.low < self.high else None
        return {"z_score": (self.mean, self.std or 1.0), "none": (0.0, 1.0)}.get(self.scale)


class UserTransform(_Stored):
    """How a user's `preprocessing_fn` is fed, and which of its outputs are the label and the weight."""

    raw_schema: str = Field(alias="raw_schema")  # a TFX schema, as text
    list_inputs: tuple[str, ...] = Field(alias="list_inputs")
    serving_inputs: tuple[str, ...] = Field(alias="serving_inputs")  # those that the model's inputs need
    label_output: str | None = Field(alias="label_output")
    weight_output: str | None = Field(alias="weight_output")


class Fitted(_Stored):
    """A whole fitted transform. With a `preprocessing_fn` it has `user`, and no `features`."""

    features: dict[str, FittedFeature] = Field(alias="features")  # without the `keep` ones
    label: FittedLabel | None = Field(alias="label")
    columns: tuple[Column, ...] = Field(alias="columns")
    user: UserTransform | None = Field(default=None, alias="user")

    @property
    def with_vocabulary(self) -> list[str]:
        """The names of the features whose vocabulary has any token."""
        return [name for name, fit in self.features.items() if fit.vocabulary_size]

    @property
    def input_groups(self) -> list[Group]:
        """The model's inputs in groups. An exported model's `_from_transformed` takes an array for each."""
        return group_columns([each for each in self.columns if each.is_input])

    @property
    def target_inputs(self) -> dict[str, RawInput]:
        """The label and the weight, if any, which the transform's graph takes beside the features."""
        inputs = {}
        if label := self.label:
            inputs["label"] = RawInput("float64" if task_of(label).takes_numbers else "string")
        return inputs | {each.name: RawInput("float64") for each in self.columns if each.role == "weight"}

    def save(self, folder: StorePath) -> None:
        """Write `fitted.json` into the folder."""
        (folder / _FILE).write_text(self.model_dump_json(indent=1))

    @classmethod
    def load(cls, folder: StorePath) -> "Fitted":
        """Read the `fitted.json` in the folder."""
        return cls.model_validate_json((folder / _FILE).read_bytes())


def transform_folder(folder: StorePath) -> StorePath:
    """Return where the standard tf.Transform output lies inside an analyze artifact."""
    return folder / "transform"


def vocabulary_path(folder: StorePath, name: str) -> StorePath:
    """Return the file of a feature's vocabulary inside an analyze artifact."""
    return folder / "vocabularies" / f"{name}.arrow"


def write_vocabulary(folder: StorePath, name: str, counts: pa.Table) -> None:
    """Write a feature's table of `token` and `count`, whose rows are in the order of their ids."""
    with atomically(vocabulary_path(folder, name)) as path, pa.ipc.new_file(path, counts.schema) as writer:
        writer.write_table(counts.combine_chunks())


def read_vocabulary(folder: StorePath, name: str) -> pa.Array:
    """Return a feature's tokens. The first has the id `FIRST_TOKEN_ID`."""
    return read_arrow(vocabulary_path(folder, name)).read_all()["token"].combine_chunks()
