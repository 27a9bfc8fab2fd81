"""Memory formats. They decide speed, and which element gets which random number."""

from typing import Any

import torch
from torch import Tensor

from slimskip.backends.torch import internals
from slimskip.backends.torch.replay import functions

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """The format that torch's ops take `tensor` to have, which they pass on to their results."""
    rank = tensor.dim()
    if rank not in CHANNELS_LAST:
        return torch.contiguous_format
    shape, strides = tensor.shape, tensor.stride()
    least = strides[1]
    if not least or 0 in shape:
        return torch.contiguous_format
    for axis in (1, *range(rank - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return torch.contiguous_format
        least = strides[axis] * shape[axis]
    return CHANNELS_LAST[rank]


def in_format(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    """`tensor.contiguous(memory_format)`, whose gradient goes back in the tensor's own format."""
    return functions.apply(_Reformat, tensor, memory_format)  # type: ignore[no-any-return]


class _Reformat(internals.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
        ctx.original = memory_format_of(tensor)
        return tensor.clone(memory_format=memory_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.contiguous(memory_format=ctx.original), None
