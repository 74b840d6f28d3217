"""The `sources` and `split` keys."""

import codecs
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from shardmill.spec.base import Section, Share, Text, Texts

SPLITS = ("train", "eval", "test")


class SourceSpec(Section):
    path: Text
    format: Literal["csv", "parquet"] | None = None
    split: Literal["train", "eval", "test"] | None = None
    constants: dict[Text, Text] = Field(default_factory=dict)
    missing: Texts | None = None
    trim: bool | None = None
    decimal: Literal[".", ","] | None = None
    skip_rows: NonNegativeInt | None = None
    column_names: Annotated[Texts, Field(min_length=1)] | None = None
    delimiter: str | None = None
    encoding: str | None = None

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        value = "\t" if value in ("\\t", "tab") else value
        if value is not None and (len(value.encode()) != 1 or value in '"\r\n'):
            raise ValueError("a delimiter is one ASCII character, such as ';' or 'tab'")
        return value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            return value and codecs.lookup(value).name
        except LookupError:
            raise ValueError("unknown encoding; try utf-8, cp1252 or utf-16") from None


class SplitSpec(Section):
    eval: Share = 0.1
    test: Share = 0.0
    key: Texts | None = None

    @model_validator(mode="after")
    def _leaves_train_rows(self) -> Self:
        if self.eval + self.test >= 1:
            raise ValueError("eval and test together must be below 1, to leave rows to train on")
        return self
