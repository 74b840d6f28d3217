"""The `features` key: the options of each feature type. What a type does is in `shardmill.features`."""

import math
import zoneinfo
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from shardmill import limits
from shardmill.spec.base import Period, Section, Text
from shardmill.spec.tables import AGGREGATE_OPTIONS, AggregateName, unless_set
from shardmill.storage.objects.names import is_url

Length = Annotated[int, Field(gt=0, le=limits.LIST_LENGTH)]
Holds = Literal["numbers", "times", "categories"] | None
# Each type's options, by the type's name. A class enters itself here by declaring its `type`.
OPTIONS: dict[str, type["FeatureSpec"]] = {}


def _as_options(value: Any) -> Any:
    """Take a type's name alone, as in `price: number`, for a mapping with only that `type`."""
    return {"type": value} if isinstance(value, str) else value


TypeAlone = BeforeValidator(_as_options)


class FeatureSpec(Section):
    """The options that every feature has. `column` is the source's name for it, where that differs.

    With `from`, the column is that table's. `aggregate` then sums up the table's rows of the last `over`.
    """

    # What the cells hold, which settles the `checks.rules` that fit. With None, only `not_null` does.
    holds: ClassVar[Holds] = None
    # The suffixes of the tensors that are stored or served beside the feature's own. Their names are taken.
    companions: ClassVar[tuple[str, ...]] = ()
    # Whether the model takes the feature. Each such type is also listed in `features/registry.py`.
    is_input: ClassVar[bool] = True

    column: Text | None = None
    table: Text | None = unless_set("from")
    aggregate: AggregateName | None = unless_set()  # type: ignore[valid-type]
    over: Period | None = unless_set()
    if TYPE_CHECKING:  # as a field here, it would change the order of the keys in stored JSON
        type: str

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        if field := cls.model_fields.get("type"):
            OPTIONS[get_args(field.annotation)[0]] = cls

    @model_validator(mode="after")
    def _can_be_looked_up(self) -> Self:
        if self.over and not self.aggregate:
            raise ValueError("`over` needs an `aggregate`. To limit a plain lookup, give the table `within`")
        if not self.aggregate:
            return self
        if not self.table:
            raise ValueError("an `aggregate` needs `from`, the table whose rows it covers")
        if self.type not in (types := AGGREGATE_OPTIONS[self.aggregate].feature_types):
            raise ValueError(f"`aggregate: {self.aggregate}` needs the type {' or '.join(types)}")
        if not getattr(self, "max_length", True):
            raise ValueError(f"`aggregate: {self.aggregate}` needs `max_length`, the most values to take")
        return self


class Encodable(FeatureSpec):
    """The options of the types that a pretrained `encoder` can turn into a vector."""

    # Stored JSON leaves it out unless it is set, so that an earlier release can read a model without one.
    encoder: Text | None = unless_set()

    @field_validator("encoder")
    @classmethod
    def _name_or_folder(cls, encoder: str | None) -> str | None:
        if encoder is not None and (not encoder.strip() or is_url(encoder)):
            raise ValueError("write a name on Hugging Face as OWNER/MODEL, or a folder on this machine")
        return encoder


class Scaled(FeatureSpec):
    """The options of the types that hold numbers. `log` is applied before `scale`."""

    holds = "numbers"
    log: bool = False
    scale: Literal["z_score", "min_max", "quantiles", "none"] = "z_score"


class Counted(FeatureSpec):
    """The options of the types that turn tokens into ids."""

    holds: ClassVar[Holds] = "categories"
    top_k: Annotated[int, Field(gt=0, le=limits.VOCABULARY_TOKENS)] | None = None
    min_count: PositiveInt | None = None
    hash_buckets: Annotated[int, Field(gt=0, le=10**9)] | None = None

    @property
    def has_vocabulary(self) -> bool:
        """Whether a vocabulary is fitted. With `hash_buckets` alone, every token is hashed."""
        return bool(self.top_k or self.min_count or not self.hash_buckets)


class Number(Scaled):
    """One number."""

    type: Literal["number"]


class NumberList(Scaled):
    """A list of numbers, of one fixed `shape` or else padded to `max_length`, by default the longest."""

    companions = ("_mask", "_lengths")
    type: Literal["number_list"]
    shape: Annotated[list[Length], Field(min_length=1)] | None = None
    max_length: Length | None = None

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if self.shape and self.max_length:
            raise ValueError("give `shape` or `max_length`, not both")
        return self


class Category(Counted):
    """One token."""

    type: Literal["category"]


class CategoryList(Counted):
    """A list of tokens, padded to `max_length`, by default the longest."""

    companions = ("_mask", "_lengths")
    type: Literal["category_list"]
    max_length: Length | None = None


class Words(Counted, Encodable):
    """Free text, of which the first `max_length` words are used, unless it has an `encoder`."""

    holds = None
    companions = ("_mask",)
    type: Literal["text"]
    max_length: Length | None = None

    @model_validator(mode="after")
    def _one_tokenizer(self) -> Self:
        for key in ("top_k", "min_count", "hash_buckets", "max_length"):
            if self.encoder and getattr(self, key):
                raise ValueError(f"an `encoder` has its own vocabulary and length, so remove `{key}`")
        return self


class Image(Encodable):
    """An image of a `shape`: height, width and optionally channels. Files are resized to it."""

    type: Literal["image"]
    shape: list[Length]

    @field_validator("shape")
    @classmethod
    def _height_width_channels(cls, shape: list[int]) -> list[int]:
        if len(shape) < 2 or shape[2:] not in ([], [1], [3], [4]):
            raise ValueError("write [height, width, channels], with 1 (grey), 3 (RGB) or 4 (RGBA) channels")
        if math.prod(shape) > limits.LIST_LENGTH:
            raise ValueError(f"the limit for a stored image is {limits.LIST_LENGTH:,} values")
        return shape

    @model_validator(mode="after")
    def _encoder_gets_colour(self) -> Self:
        if self.encoder and self.shape[2:] != [3]:
            raise ValueError("an `encoder` takes RGB, so write a `shape` such as [224, 224, 3]")
        return self

    @model_validator(mode="after")
    def _is_the_rows_own(self) -> Self:
        if self.table:
            raise ValueError("an image cannot come `from` a table. Derive its file's path from the row")
        return self


class Timestamp(FeatureSpec):
    """A time, as text in `format` or a number of `unit` since 1970. `timezone` is for times without one."""

    holds = "times"
    type: Literal["timestamp"]
    format: str | None = None
    unit: Literal["s", "ms", "us", "ns"] | None = None
    timezone: str = "UTC"

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, value: str) -> str:
        try:
            zoneinfo.ZoneInfo(value)
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError("unknown time zone; write a name such as Europe/Paris") from None
        return value

    @model_validator(mode="after")
    def _one_spelling(self) -> Self:
        if self.format and self.unit:
            raise ValueError("give `format` for text or `unit` for numbers, not both")
        if self.format and "%" not in self.format:
            raise ValueError("`format` takes strptime codes, such as '%d/%m/%Y %H:%M'")
        return self


class Keep(FeatureSpec):
    """A column that is carried unchanged into the shards and the predictions. The model never sees it."""

    holds = "categories"
    companions = ("_missing",)
    is_input = False
    type: Literal["keep"]
