"""What an op costs, from its shapes: time to run it, and memory that it takes while it runs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slimskip.backends.torch.replay.traits import Traits

# Time is counted in floating-point operations of a matrix product.
_PER_BYTE = 8
_PER_OP = 500_000
_SLOW = {"max_pool2d_with_indices": 4, "max_pool3d_with_indices": 4, "bernoulli_": 8}

_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # where the left factor stands
# Their backward hands on the gradient that it gets, or slices of it.
_SHARING = {"add", "add_", "clone", "cat", "stack", "_Accumulate"}
# Their backward is one kernel, which allocates its results and nothing else of note.
_FRUGAL = {
    *("relu", "leaky_relu", "gelu", "silu", "sigmoid", "tanh", "hardtanh", "hardswish", "elu"),
    *("native_batch_norm", "cudnn_batch_norm", "native_layer_norm", "native_group_norm"),
    *("_softmax", "_log_softmax", "max_pool2d_with_indices", "max_pool3d_with_indices"),
    *("avg_pool2d", "avg_pool3d", "upsample_nearest2d", "upsample_nearest3d", "_to_copy"),
    *("upsample_bilinear2d", "embedding", "constant_pad_nd", "nll_loss_forward", "mean", "sum"),
    *_PRODUCTS,
    *_SHARING,
}


class Cost(NamedTuple):
    time: int
    scratch: int
    backward_scratch: int


def cost_of(traits: Traits, args: Sequence[Any], read: Sequence[Tensor], made: Any) -> Cost:
    name, inputs, outputs = traits.name, [x.nbytes for x in read], [x.nbytes for x in made]
    largest = max((*inputs, *outputs), default=0)
    time = _PER_OP + _PER_BYTE * _SLOW.get(name, 1) * (sum(inputs) + sum(outputs))
    if not made:
        return Cost(time, 0, 0)
    if name in ("convolution", "_convolution"):
        return _convolution(args[0], args[1], made[0], args[6], time)
    if name in _PRODUCTS:
        time += 2 * made[0].numel() * args[_PRODUCTS[name]].shape[-1]
    elif "scaled_dot_product" in name:
        return Cost(time + 4 * args[0].numel() * args[1].shape[-2], 0, outputs[0])
    elif "rnn" in name:
        weights = sum(x.numel() for x in read[1:] if x.ndim == 2)
        return Cost(time + 2 * math.prod(args[0].shape[:-1]) * weights, largest, largest)
    elif work := getattr(getattr(traits.run, "function", None), "work", None):
        time += work(*args)
    if name.removesuffix("_") in _FRUGAL:
        return Cost(time, 0, 0)
    if name in ("mul", "mul_", "sub"):  # a factor that was broadcast gets a whole gradient first
        return Cost(time, 0, largest * any(x.requires_grad and x.nbytes < largest for x in read))
    return Cost(time, 0, 2 * largest)


def _convolution(x: Tensor, kernel: Tensor, y: Tensor, transposed: bool, time: int) -> Cost:
    """Libraries convert the kernel to their own layout, and so the images if channels come first."""
    per_channel = math.prod(kernel.shape[1:])
    positions = x if transposed else y
    time += 2 * positions.numel() * per_channel
    scratch = kernel.nbytes + (0 if y.ndim > 2 and y.stride(1) == 1 else x.nbytes + y.nbytes)
    if x.is_cpu and x.dtype in (torch.float64, torch.float16):  # the image is unfolded
        scratch += positions.nbytes // positions.shape[1] * per_channel
    return Cost(time, scratch, scratch)


def shares_gradient(traits: Traits, tensor: Tensor, result: Tensor) -> bool:
    whole = tensor.shape == result.shape or traits.name in ("cat", "stack")
    return traits.name in _SHARING and whole and tensor.dtype == result.dtype
