"""Bytes on the host that a framework can adopt without a copy, and where an array's bytes lie."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimskip.backends.frameworks import framework_of

Bytes = NDArray[np.uint8]

ALIGNMENT = 64


def aligned_bytes(size: int) -> Bytes:
    spare = np.empty(size + ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % ALIGNMENT
    return spare[start : start + size]


def extent_of(array: Any) -> tuple[int, int] | None:
    """The addresses that an array's elements lie between."""
    if isinstance(array, np.ndarray):
        start, itemsize, strides = array.ctypes.data, array.itemsize, array.strides
    elif framework_of(array) == "torch":
        start, itemsize = array.data_ptr(), array.element_size()
        strides = tuple(stride * itemsize for stride in array.stride())
    else:
        return None
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
    low, high = sum(min(0, each) for each in reaches), sum(max(0, each) for each in reaches)
    return start + low, start + high + itemsize
