"""What an op costs, from its shapes: time to run it, and memory that it takes while it runs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slimskip.backends.algorithms.planning.graph import PER_BYTE, PER_OP
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.traits import Traits

_FEW_CHANNELS = 4
_BLOCK = 16  # channels, in the layouts of oneDNN
_SLOW = {"max_pool2d_with_indices": 4, "max_pool3d_with_indices": 4, "bernoulli_": 8}

_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # where the left factor stands
# Their backward hands on the gradient that it gets, or slices of it.
_SHARING = {"add", "add_", "clone", "cat", "stack", "_Accumulate"}
# Their backward is one kernel, which allocates its results and nothing else of note.
_FRUGAL = {
    *("relu", "leaky_relu", "gelu", "silu", "sigmoid", "tanh", "hardtanh", "hardswish", "elu"),
    *("native_batch_norm", "cudnn_batch_norm", "native_layer_norm", "native_group_norm"),
    *("_softmax", "_log_softmax"),
    *("avg_pool2d", "avg_pool3d", "upsample_nearest2d", "upsample_nearest3d", "_to_copy"),
    *("upsample_bilinear2d", "embedding", "constant_pad_nd", "nll_loss_forward", "mean", "sum"),
    *_PRODUCTS,
    *_SHARING,
}


class Cost(NamedTuple):
    time: int
    scratch: int
    backward_scratch: int
    is_fused: bool = False


def cost_of(traits: Traits, args: Sequence[Any], read: Sequence[Tensor], made: Any) -> Cost:
    name, inputs, outputs = traits.name, [x.nbytes for x in read], [x.nbytes for x in made]
    largest = max((*inputs, *outputs), default=0)
    time = PER_OP + PER_BYTE * _SLOW.get(name, 1) * (sum(inputs) + sum(outputs))
    if not made or not read or not all(inputs):
        return Cost(time, 0, 0)
    if name in ("convolution", "_convolution"):
        return _convolution(args, made[0], time)
    if name in _PRODUCTS:
        time += 2 * made[0].numel() * args[_PRODUCTS[name]].shape[-1]
    elif "scaled_dot_product" in name:
        return Cost(time + 4 * args[0].numel() * args[1].shape[-2], 0, outputs[0])
    elif "rnn" in name:
        weights = sum(x.numel() for x in read[1:] if x.ndim == 2)
        return Cost(time + 2 * math.prod(args[0].shape[:-1]) * weights, largest, largest)
    elif work := getattr(getattr(traits.run, "function", None), "work", None):
        return Cost(time + work(*args), 0, 2 * largest, True)
    if name == "native_batch_norm" and args[0].is_cpu:  # its gradient is allocated twice
        return Cost(time, 0, inputs[0])
    if name.startswith("max_pool"):
        return Cost(time, outputs[-1], 0)
    if name.removesuffix("_") in _FRUGAL:
        return Cost(time, 0, 0)
    if name in ("mul", "mul_", "sub"):  # a factor that was broadcast gets a whole gradient first
        return Cost(time, 0, largest * any(x.requires_grad and x.nbytes < largest for x in read))
    return Cost(time, 0, 2 * largest)


def _convolution(args: Sequence[Any], y: Tensor, time: int) -> Cost:
    """Libraries copy the kernel into a layout of their own, and often the images too."""
    x, kernel, _, strides, _, dilations, transposed, _, groups = args[:9]
    per_channel = math.prod(kernel.shape[1:])
    positions = x if transposed else y
    time += 2 * positions.numel() * per_channel
    wide_x, wide_y = (each.nbytes // each.shape[1] * _blocks(each.shape[1]) for each in (x, y))
    if internals.convolution_backend(*args[:9]).name.startswith("Slow"):  # it unfolds the image
        forward = backward = positions.nbytes // positions.shape[1] * per_channel * groups
    elif x.shape[1] < _FEW_CHANNELS:
        forward = backward = (wide_x if y.shape[1] < _BLOCK else x.nbytes) + 2 * wide_y
    elif y.stride(1) == 1:
        # Where layouts are mixed, the gradient may arrive in the other one too.
        forward = x.nbytes * (x.stride(1) != 1)
        mixed = forward + y.nbytes + kernel.nbytes if forward or kernel.stride(1) != 1 else 0
        backward = max(mixed, (wide_x + wide_y) * (groups > 1))
    else:
        forward = max(wide_x + wide_y, 2 * wide_y * transposed)
        backward = max(forward, 2 * wide_x * (max(strides) > 1 or x.ndim > 4))
    kernels = 2 * kernel.nbytes
    if x.is_cpu and max(dilations) > 1:  # each thread sums the kernel's gradient on its own
        kernels *= 2 * torch.get_num_threads()
    if x.is_cpu and groups > 1 and kernel.shape[-1] > 3 and y.stride(1) == 1:
        # Each group is filled up to whole blocks.
        pairs = groups * _blocks(kernel.shape[0] // groups) * _blocks(kernel.shape[1])
        kernels += pairs * math.prod(kernel.shape[2:]) * kernel.itemsize
    return Cost(time, kernel.nbytes + forward, kernels + backward)


def _blocks(channels: int) -> int:
    return -(-channels // _BLOCK) * _BLOCK


def shares_gradient(traits: Traits, tensor: Tensor, result: Tensor) -> bool:
    whole = tensor.shape == result.shape or traits.name in ("cat", "stack")
    return traits.name in _SHARING and whole and tensor.dtype == result.dtype
