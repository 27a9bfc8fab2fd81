"""The order of a tensor's dimensions in memory, and giving it to another tensor."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor


def order_of(strides: Sequence[int]) -> list[int]:
    """The dimensions, the outermost in memory first."""
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


@functools.lru_cache(maxsize=1024)
def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements leave no gaps and share no memory, in whichever order they lie."""
    span = 1
    for step, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and step != span:
            return 0 in shape
        span *= size
    return True


def order_in(array: Any) -> list[int]:
    """For a tensor or any array. Dimensions of size one, whose strides say nothing, stay put."""
    strides = array.stride() if isinstance(array, Tensor) else getattr(array, "strides", None)
    if not strides:
        return list(range(len(array.shape)))
    long = (dim for dim in order_of(list(map(abs, strides))) if array.shape[dim] > 1)
    return [next(long) if size > 1 else dim for dim, size in enumerate(array.shape)]


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def dense_in(order: Sequence[int], tensor: Tensor) -> Tensor:
    """It copies only if it must."""
    return tensor.permute(tuple(order)).contiguous().permute(inverse(order))
