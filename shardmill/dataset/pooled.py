"""Arrays from Arrow's memory pool.

A fresh NumPy array of some MiB comes straight from the kernel, and faulting its pages in costs more than
filling it. The pool reuses pages, and aligns them so that TensorFlow takes an array without a copy.
"""

import math

import numpy as np
import numpy.typing as npt
import pyarrow as pa


def empty(shape: tuple[int, ...], dtype: npt.DTypeLike) -> np.ndarray:
    kind = np.dtype(dtype)
    if kind.hasobject or not math.prod(shape):
        return np.empty(shape, kind)
    return np.frombuffer(pa.allocate_buffer(math.prod(shape) * kind.itemsize), kind).reshape(shape)


def copy(array: np.ndarray, dtype: npt.DTypeLike | None = None) -> np.ndarray:
    result = empty(array.shape, dtype or array.dtype)
    np.copyto(result, array, "unsafe")
    return result
