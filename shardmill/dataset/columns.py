"""A dataset's columns, and how they are grouped into arrays in a block."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

Role = Literal["number", "id", "image", "mask", "label", "weight", "keep"]
# Arrays by group name, each of shape (members, rows, *column shape).
Packed = dict[str, np.ndarray]


class Column(BaseModel):
    """`dtype` is what readers give; `stored` may be narrower. Both are NumPy names, `text` or `bytes`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    name: str
    role: Role
    dtype: str
    stored: str
    shape: tuple[int, ...] = ()
    ids: int | None = None  # how many ids there are, counting from `first_id`
    first_id: int = 0
    sparse: bool = False  # a user's sparse or ragged output, which the `rows` layout stores unpadded

    @classmethod
    def plain(cls, name: str, role: Role, dtype: str, shape: tuple[int, ...] = ()) -> "Column":
        return cls(name=name, role=role, dtype=dtype, stored=dtype, shape=shape)

    @classmethod
    def mask_of(cls, column: "Column") -> "Column":
        return cls.plain(f"{column.name}_mask", "mask", "bool", column.shape)

    @property
    def is_input(self) -> bool:
        return self.role not in ("label", "weight", "keep")

    @property
    def is_string(self) -> bool:
        return self.dtype in ("text", "bytes")

    @property
    def row_bytes(self) -> int:
        """Of a column that holds no strings."""
        return 0 if self.is_string else math.prod(self.shape) * np.dtype(self.stored).itemsize


def narrowest(low: int, high: int) -> str:
    kinds = ("uint8", "uint16", "int32") if low >= 0 else ("int8", "int16", "int32")
    return next((kind for kind in kinds if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max), "int64")


@dataclass(frozen=True)
class Group:
    """Columns that share one array: all single numbers of a type, or one column of any other kind."""

    name: str
    members: tuple[Column, ...]

    @property
    def first(self) -> Column:
        return self.members[0]

    @cached_property
    def stored(self) -> np.dtype:
        return np.dtype(object) if self.first.is_string else np.dtype(self.first.stored).newbyteorder("<")

    def shape(self, rows: int) -> tuple[int, ...]:
        return (len(self.members), rows, *self.first.shape)


def group_columns(columns: Sequence[Column]) -> list[Group]:
    members: dict[str, list[Column]] = {}
    for column in columns:
        alone = column.shape or column.is_string
        name = f"column/{column.name}" if alone else f"{column.dtype}/{column.stored}"
        members.setdefault(name, []).append(column)
    return [Group(name, tuple(each)) for name, each in members.items()]


def pack(groups: Sequence[Group], arrays: Mapping[str, np.ndarray]) -> Packed:
    return {
        group.name: np.stack(
            [arrays[each.name] for each in group.members], dtype=group.stored, casting="unsafe"
        )
        for group in groups
    }


def row_count(packed: Packed) -> int:
    return next(iter(packed.values())).shape[1]


def join(parts: Sequence[Packed]) -> Packed:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts], axis=1) for name in parts[0]}


def stored_columns(columns: Sequence[Column], float_dtype: str) -> list[Column]:
    """With `float_dtype` applied to the model's inputs. Labels, weights and kept values stay exact."""
    return [
        column.model_copy(update={"stored": float_dtype})
        if (column.role, column.dtype) == ("number", "float32")
        else column
        for column in columns
    ]
