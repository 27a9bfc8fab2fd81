"""What an op costs, from its shapes: time to run it, and memory that it takes while it runs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slimskip.backends.algorithms.planning.graph import GradientLayout, prices
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops import product_buffers, scratch
from slimskip.backends.torch.ops.convolution_costs import ConvolutionCosts
from slimskip.backends.torch.ops.onednn_buffers import WORKSPACE, for_further_threads
from slimskip.backends.torch.ops.reach import per_axis
from slimskip.backends.torch.ops.scratch import SHARING, expanded_gradients
from slimskip.backends.torch.ops.traits import Traits

# cuBLAS and cuBLASLt take up to 33 MiB from torch's allocator at a thread's first product, and
# backward has a thread of its own.
CUBLAS_WORKSPACES = 2 * 33 * 2**20

_SPARE_MATRICES = 4  # that a budget allows a kernel, for the indices of a table lookup

_SLOW = {"max_pool2d_with_indices": 4, "max_pool3d_with_indices": 4, "bernoulli_": 8}

# Where the left factor stands.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "linear", "matmul", "_int_mm", "_grouped_mm"), 0),
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm"), 0),
    **dict.fromkeys(("_weight_int4pack_mm", "_weight_int8pack_mm", "_linear_pointwise"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "_addmm_activation"), 1),
}


class OpCost(NamedTuple):
    """The planner's `Op` has the same fields, and describes them."""

    time: int
    scratch: int
    backward_scratch: int
    is_fused: bool = False
    allowance: int = 0
    gradient_layout: GradientLayout = "unknown"
    dense_copies: int = 0
    strided_copies: int = 0


def cost_of(traits: Traits, args: Sequence[Any], read: Sequence[Tensor], made: Any) -> OpCost:
    name, inputs, outputs = traits.name, [x.nbytes for x in read], [x.nbytes for x in made]
    largest = max((*inputs, *outputs), default=0)
    moved, first = sum(inputs) + sum(outputs), next(iter(made or read), None)
    on_cpu = first is None or first.is_cpu
    time = prices(on_cpu).of(moved * _SLOW.get(name, 1) if on_cpu else moved)
    if not made or not read or not inputs[0] or (not all(inputs) and "rnn" not in name):
        return OpCost(time, 0, 0)
    if name in ("convolution", "_convolution"):
        layout = scratch.gradient_layout(read, made, "contiguous")
        return _convolution(args, made[0], time)._replace(gradient_layout=layout)
    if traits.is_foreign:
        return _kernel(read, made, time)
    if name in _PRODUCTS:
        left, right = args[_PRODUCTS[name] :][:2]
        time += 2 * made[0].numel() * left.shape[-1] * _per_flop(left)
        # A matrix gets its gradient in its own layout, but a batch of them does not.
        is_plain = all(each.ndim < 3 or each.is_contiguous() for each in read)
        layout = "contiguous" if is_plain else "unknown"
        buffers = product_buffers.for_product(left, right)
        cost = OpCost(time, 0, expanded_gradients(read), allowance=buffers, gradient_layout=layout)
        # The result may be viewed in more dimensions, and that view's backward copies too.
        return cost._replace(dense_copies=outputs[0])
    if "scaled_dot_product" in name:
        time += 4 * args[0].numel() * args[1].shape[-2] * _per_flop(args[0])
        if args[0].is_cpu:
            backward = max(outputs[0], expanded_gradients(read))
            return OpCost(time, 0, backward, allowance=product_buffers.for_attention(*args[:3]))
        # A GPU's backward also sums the queries' gradient in float32, and repeats shared keys.
        return OpCost(time, 0, 5 * outputs[0] + expanded_gradients(read))
    if "rnn" in name:
        return _recurrent(name, args, read, made, time)
    function: Any = getattr(traits.run, "function", None)
    if hasattr(function, "work"):
        time += function.work(*args) * _per_flop(made[0], is_convolution=True)
        return OpCost(time, 0, 2 * largest, True, function.allowance(*args))
    if name.startswith("max_pool"):
        layout = "contiguous" if read[0].is_contiguous() else "unknown"
        return OpCost(time, outputs[-1], 0, gradient_layout=layout)
    forward, backward, allowance = scratch.temporaries(name, read, made)
    gives_slices = name in ("cat", "stack")
    is_known = (not allowance or scratch.is_frugal(name)) and not gives_slices
    layout = scratch.gradient_layout(read, made, "given" if is_known else "unknown")
    copies = scratch.dense_copies(name, made[0])
    return OpCost(time, forward, backward, False, allowance, layout, copies)


def is_guessed(traits: Traits) -> bool:
    """Whether the op is torch's own, and its scratch is not plain from what it computes."""
    name = traits.name
    is_plain = name in _PRODUCTS or name in SHARING or name.startswith("max_pool")
    is_layer = "scaled_dot_product" in name or "rnn" in name or hasattr(traits.run, "function")
    return not (traits.is_foreign or is_plain or is_layer)


def _kernel(read: Sequence[Tensor], made: Any, time: int) -> OpCost:
    """Of another library. It counts as a product if an operand could be the matrix, in four bits.

    Such a matrix may be unpacked whole, and the first call of a kernel runs twice.
    """
    inner, width = (x.shape[-1] if x.ndim else 1 for x in (read[0], made[0]))
    results, matrix = sum(each.nbytes for each in made), 0
    if any(2 * each.nbytes >= inner * width for each in read[1:]):
        time += 2 * made[0].numel() * inner * _per_flop(read[0])
        matrix = inner * width * 4
    backward = 2 * max(results, read[0].nbytes) + matrix
    return OpCost(time, results + matrix, backward, allowance=results + _SPARE_MATRICES * matrix)


def _per_flop(factor: Tensor, is_convolution: bool = False) -> int:
    """A GPU's tensor cores take TF32 at half the pace of half precision, and float32 not at all."""
    if factor.is_cpu or factor.itemsize <= 2:
        return 1
    library = torch.backends.cudnn.conv if is_convolution else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return 2 if factor.itemsize == 4 and library.fp32_precision == "tf32" else 16


def _recurrent(
    name: str, args: Sequence[Any], read: Sequence[Tensor], made: Any, time: int
) -> OpCost:
    x, weights = args[0], [each for each in read[1:] if each.ndim == 2]
    positions, largest = math.prod(x.shape[:-1]), max(each.nbytes for each in (*read, *made))
    time += (
        2 * positions * sum(each.numel() for each in weights) * _per_flop(x, is_convolution=True)
    )
    if name not in ("_cudnn_rnn", "miopen_rnn"):
        # oneDNN copies the kernels, and finds their gradient in two layouts, even if frozen.
        kernels = sum(each.numel() for each in weights) * max(4, x.itemsize)
        buffers = (WORKSPACE + for_further_threads(kernels) + 3 * kernels) * x.is_cpu
        return OpCost(time, largest, largest, allowance=buffers)
    # The reserve is a result, with each layer's gates and states. Both passes take a workspace of
    # up to its size, and backward copies it if the graph is retained.
    gates = positions * sum(each.shape[0] for each in weights) * x.itemsize
    reserve = max(made[3].nbytes, gates)
    return OpCost(time, reserve, 2 * reserve)


def _convolution(args: Sequence[Any], y: Tensor, time: int) -> OpCost:
    x, kernel, _, strides, padding, dilations, transposed, _, groups = args[:9]
    costs = ConvolutionCosts(x, kernel, y, strides, dilations, transposed, groups)
    unfolds = internals.convolution_backend(*args[:9]).name.startswith("Slow")
    time += costs.work * _per_flop(x, is_convolution=True)
    allowance = costs.allowance(unfolds, per_axis(padding, kernel.ndim - 2))
    return OpCost(time, *costs.scratch(unfolds), allowance=allowance)


def shares_gradient(traits: Traits, tensor: Tensor, result: Tensor) -> bool:
    whole = tensor.shape == result.shape or traits.name in ("cat", "stack")
    return traits.name in SHARING and whole and tensor.dtype == result.dtype
