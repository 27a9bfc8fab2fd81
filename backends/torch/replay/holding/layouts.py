"""How a tensor lies in its storage."""

import functools
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.torch.layouts import is_dense

Layout = tuple[Any, tuple[int, ...], int, torch.dtype]  # shape, strides, offset, dtype

# Equal tuples share one object, since the garbage collector's work grows with a tape's objects.
shared = functools.lru_cache(maxsize=4096)(lambda *parts: parts)

ALIGNMENT = 256  # bytes; no kernel is chosen by a coarser one


def layout_of(tensor: Tensor) -> Layout:
    return shared(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)


def view_of(storage: torch.UntypedStorage, layout: Layout) -> Tensor:
    shape, strides, offset, dtype = layout
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def viewed(tensor: Tensor, own: Layout, layout: Layout) -> Tensor:
    """Another view of the storage of `tensor`, whose layout is `own`."""
    if layout == own:
        return tensor
    if layout[3] is own[3]:
        return tensor.as_strided(layout[0], layout[1], layout[2])
    return view_of(tensor.untyped_storage(), layout)


def covers_storage(tensor: Tensor) -> bool:
    is_as_large = tensor.nbytes == tensor.untyped_storage().nbytes()
    return is_as_large and is_dense(tensor.shape, tensor.stride())


def span_of(layout: Layout) -> int:
    """The elements from its first to its last, with any gaps."""
    return 1 + sum((size - 1) * step for size, step in zip(layout[0], layout[1], strict=True))


def laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    """A copy with exactly this layout."""
    shape, strides, offset, dtype = layout
    memory = torch.empty(max(offset + span_of(layout), 0), dtype=dtype, device=tensor.device)
    copy = memory.as_strided(shape, strides, offset)
    once = tuple(slice(None if step else 1) for step in strides)  # an expanded axis repeats itself
    copy[once].copy_(tensor[once])
    return copy


def may_overlap(layout: Layout) -> bool:
    """Whether two of its elements may share memory, as with `unfold`. Expanding does not count."""
    span = 1
    for step, size in sorted(zip(layout[1], layout[0], strict=True)):
        if size > 1 and 0 < step < span:
            return True
        span += (size - 1) * step
    return False


def with_narrow_gaps(layout: Layout) -> Layout:
    """A layout that kernels treat alike, in less memory if this one skips over much.

    The order of the axes, which of them have gaps, and the alignment all stay. They decide how
    sums round, and which element gets which random number.
    """
    shape, strides, offset, dtype = layout
    unit, narrow = ALIGNMENT // dtype.itemsize, list(strides)
    end = narrow_end = 1
    for axis in sorted(range(len(shape)), key=strides.__getitem__):
        if shape[axis] > 1 and strides[axis]:
            is_dense = strides[axis] == end
            gap = 0 if is_dense else (strides[axis] - narrow_end - 1) % unit + 1
            narrow[axis] = narrow_end + gap
            end, narrow_end = strides[axis] * shape[axis], narrow[axis] * shape[axis]
    return shape, tuple(narrow), offset % unit, dtype
