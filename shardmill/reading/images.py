"""Read cells as images, whether they hold encoded files, paths to files, or arrays of pixels.

Typed, each image is one fixed-size cell of uint8 pixels: binary if it was decoded, and a list if it came as
an array. That difference tells later stages what the exported model must take.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrays import floats, is_bytes, is_list, is_text, lengths_of, plain, plain_type, sum_by_row
from shardmill.reading.cells import Faults, Habits, Unreadable, decoded
from shardmill.reading.fields import Field
from shardmill.reading.lists import tensor_axes
from shardmill.sources.base import PIECE_BYTES, Batch, Partition, Source
from shardmill.storage.files import StorePath
from shardmill.storage.objects.path import ObjectPath

# The files that a table names are of unknown size, so few are held at once where their bytes are the result.
_RAW_FILE_ROWS = 32


def image_folders(source: Source, partition: Partition) -> tuple[StorePath, ...]:
    """Return the folders that a table's paths may be relative to: its own, and then the spec's."""
    location = partition.location
    beside: list[Any] = [location.parent] if isinstance(location, Path | ObjectPath) else []
    return *beside, source.folder


def in_decodable_parts(batches: Iterator[Batch], fields: Sequence[Field]) -> Iterator[Batch]:
    """Cut batches into parts whose images take no more than `PIECE_BYTES` once they are decoded."""
    images = [field for field in fields if field.kind == "image"]
    if not images:
        yield from batches
        return
    most = max(1, PIECE_BYTES // sum(math.prod(field.shape) for field in images))
    for batch in batches:
        has_text = any(is_text(plain_type(cells)) for cells in batch.rows.columns)
        step = min(most, _RAW_FILE_ROWS) if has_text and any(field.raw for field in images) else most
        for start in range(0, max(batch.rows.num_rows, 1), step):
            yield batch.part(start, step)


def to_images(cells: pa.Array, field: Field, habits: Habits) -> tuple[pa.Array, Faults]:
    """Return cells as typed images, and their faults. A missing image is a fault.

    A `raw` field gets its files' bytes in place of their pixels.
    """
    _check_axes(tensor_axes(cells.type), field.shape)
    cells = plain(cells)
    if is_list(cells.type) and is_bytes(cells.type.value_type):  # as a tf.Example holds a file
        cells = pc.if_else(lengths_of(cells) == 1, cells, None)
        cells = pc.list_element(cells, 0)
    if is_list(cells.type):
        return _from_arrays(cells, field.shape)
    if is_text(cells.type):
        return _from_files(written_paths(cells, habits), field, habits.folders)
    if is_bytes(cells.type) or pa.types.is_null(cells.type):
        return _from_files(cells, field, ())
    raise Unreadable(f"it holds {cells.type}, not image files, their paths or arrays of pixels")


def written_paths(cells: pa.Array, habits: Habits) -> pa.Array:
    """Return a text column's cells as paths, with "" for missing."""
    return habits.as_tokens(decoded(plain(cells)))


def _from_files(cells: pa.Array, field: Field, folders: Sequence[StorePath]) -> tuple[pa.Array, Faults]:
    """Decode files, given as bytes or as paths relative to `folders`. A bad one leaves a black image."""
    from shardmill.reading.image_files import BadImage, decode, locate, read_file

    count, size = len(cells), math.prod(field.shape)
    pixels, files = np.zeros((count, size), np.uint8), [b""] * count
    reasons = np.full(count, "", object)
    for row, cell in enumerate(cells):
        content = cell.as_py()
        try:
            if content is None or content == "":
                raise BadImage("is missing")
            if isinstance(content, str):
                if not folders:
                    raise BadImage(
                        'is text, and here an image must come as its bytes, or in JSON as {"b64": …}'
                    )
                if (path := locate(content, folders)) is None:
                    raise BadImage("names no file beside the table or the spec")
                content = read_file(path)
            pixels[row] = decode(content, field.shape).ravel()
            files[row] = content if field.raw else b""
        except BadImage as error:
            reasons[row] = str(error)
    faults = [(reasons == reason, reason) for reason in dict.fromkeys(reasons) if reason]
    if field.raw:
        return pa.array(files, pa.large_binary()), faults
    return pa.FixedSizeBinaryArray.from_buffers(pa.binary(size), count, [None, pa.py_buffer(pixels)]), faults


def _from_arrays(cells: pa.Array, shape: tuple[int, ...]) -> tuple[pa.Array, Faults]:
    """Take flat or nested lists as pixels, which must have the shape and be whole numbers from 0 to 255."""
    _check_axes(_fixed_axes(cells.type), shape)
    values, lengths = cells.flatten(), lengths_of(cells)
    misshapen = np.zeros(len(cells), bool)
    if is_list(values.type) and not pa.types.is_fixed_size_list(cells.type):
        misshapen = lengths != shape[0]
    axis = 1
    while is_list(values.type):
        inner = lengths_of(values)
        if not pa.types.is_fixed_size_list(values.type):
            misshapen |= sum_by_row(inner != (*shape[axis:], 1)[0], lengths) > 0
        values, lengths, axis = values.flatten(), sum_by_row(inner, lengths), axis + 1
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        raise Unreadable(f"it holds lists of {values.type}, and pixels are whole numbers from 0 to 255")

    unfit = np.zeros(len(cells), bool)
    if values.type == pa.uint8() and not values.null_count:
        flat = values.to_numpy()
    else:
        numbers = floats(plain(values))
        flat = np.nan_to_num(numbers).clip(0, 255).astype(np.uint8)
        unfit = sum_by_row(flat != numbers, lengths) > 0
    size = math.prod(shape)
    if not (whole := lengths == size).all():
        pixels = np.zeros((len(cells), size), np.uint8)
        pixels[whole] = flat[np.repeat(whole, lengths)].reshape(-1, size)
        flat = pixels.ravel()
    return pa.FixedSizeListArray.from_arrays(pa.array(flat), size), [
        (lengths == 0, "is missing"),
        (misshapen | ~whole, f"does not have the shape {list(shape)}"),
        (unfit, "holds a value that is not a whole number from 0 to 255 (for those, use a number_list)"),
    ]


def _fixed_axes(kind: pa.DataType) -> list[int]:
    """Return the sizes of a nested list type's axes, or none unless the type fixes them all."""
    axes = []
    while pa.types.is_fixed_size_list(kind):
        axes.append(kind.list_size)
        kind = kind.value_type
    return [] if is_list(kind) else axes


def _check_axes(axes: Sequence[int], shape: tuple[int, ...]) -> None:
    """Raise Unreadable unless `axes` are unknown, flat, or those of `shape`. Axes of size 1 are ignored.

    Pixels in another order, such as channels first, would fill the shape and make a scrambled image.
    """
    found, wanted = ([size for size in each if size > 1] for each in (axes, shape))
    if axes and found not in (wanted, [math.prod(shape)]):
        raise Unreadable(
            f"it holds arrays of shape {list(axes)}, and the feature's is {list(shape)} (height, width, "
            "channels). Arrays are neither resized nor transposed"
        )


def image_form(images: pa.Array) -> str:
    """Return how the source held a column of typed images: "array" or "file"."""
    return "array" if is_list(images.type) else "file"


def decoded_images(images: pa.Array, field: Field) -> pa.Array:
    """Return typed images as a field that is not `raw` would have them."""
    if not field.raw or is_list(images.type):
        return images
    return _from_files(images, replace(field, raw=False), ())[0]


def pixels_of(images: pa.Array, shape: tuple[int, ...]) -> np.ndarray:
    """Return typed images as one uint8 array with a row for each, without copying them."""
    if is_list(images.type):
        return images.flatten().to_numpy().reshape(-1, *shape)
    size = math.prod(shape)
    pixels = np.frombuffer(images.buffers()[1], np.uint8, len(images) * size, images.offset * size)
    return pixels.reshape(-1, *shape)
