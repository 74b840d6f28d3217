"""The `tune` key, which says what `shardmill tune` may try, and the `tracking` key."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from shardmill.spec.base import Section


class Span(Section):
    """The numbers from `min` to `max`, which are whole if both are. With `log`, each ratio is as likely."""

    min: int | float
    max: int | float
    log: bool = False

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if self.min >= self.max:
            raise ValueError("`min` must be below `max`")
        if self.log and self.min <= 0:
            raise ValueError("`log` needs a `min` above 0")
        return self


def _shares_the_shards(space: dict[str, Any]) -> dict[str, Any]:
    if others := [key for key in space if not key.startswith(("model.", "train."))]:
        raise ValueError(f"only keys under `model` and `train` can be tuned, and {others[0]} is none")
    return space


# By dotted key, a span of numbers or a list of choices.
Space = Annotated[
    dict[str, Span | Annotated[list[Any], Field(min_length=1)]], AfterValidator(_shares_the_shards)
]


class TrackingSpec(Section):
    """Where runs are recorded, besides the store."""

    mlflow: str | None = Field(default=None, repr=False)
