"""The temporaries of ops that have no formula of their own in `costs`, in sizes of their tensors.

Most come from the op's backward, which is a formula of other ops. The ops named here have been
measured. No such table is ever complete, so any other op also gets an allowance, which only a
budget counts, and only until `measuring` has found the op's own figures.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from slimskip.backends.algorithms.planning.graph import GradientLayout

SUNDRIES = 1 << 14  # bytes that a budget allows beside any op, for generators' states and checksums

# Their backward hands on the gradient that it gets, or slices of it.
SHARING = {"add", "add_", "clone", "cat", "stack", "_Accumulate"}
_NORMS = {"native_batch_norm", "native_layer_norm", "native_group_norm"}
# Their kernels take dense tensors, and copy any other.
_DENSE = {
    *(*_NORMS, "cudnn_batch_norm"),
    *("_softmax", "_safe_softmax", "_log_softmax", "avg_pool2d", "avg_pool3d"),
    *("upsample_nearest2d", "upsample_nearest3d", "upsample_bilinear2d"),
}
# Their backward allocates its results and nothing else of note.
_FRUGAL = {
    *("relu", "leaky_relu", "gelu", "silu", "sigmoid", "tanh", "hardtanh", "hardswish", "elu"),
    *("celu", "mish", "softplus", "hardsigmoid", "glu", "mul", "sub", "rsub", "neg", "exp", "log"),
    *("_to_copy", "embedding", "constant_pad_nd", "nll_loss_forward", "nll_loss2d_forward"),
    *("gather", "mean", "sum", "masked_fill", "flip", "tril", "triu"),
    *("pixel_shuffle", "pixel_unshuffle", *SHARING, *_DENSE),
}
# Their backward takes up to two more tensors of the largest size.
_MODEST = {
    *("abs", "sin", "cos", "sqrt", "rsqrt", "reciprocal", "log1p", "expm1", "div", "pow", "where"),
    *("clamp", "clamp_min", "clamp_max", "maximum", "minimum", "addcmul", "lerp", "nan_to_num"),
    *("var", "std", "var_mean", "amax", "amin", "logsumexp", "cumsum", "roll", "repeat", "copy"),
    *("index_select", "index_add", "scatter", "scatter_add", "native_dropout", "fill"),
    *("_prelu_kernel", "log_sigmoid_forward", "_fused_rms_norm", "_weight_norm_interface", "zero"),
    *("reflection_pad1d", "reflection_pad2d", "replication_pad2d", "im2col", "grid_sampler_2d"),
    *("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "upsample_trilinear3d", "upsample_linear1d"),
    *("upsample_nearest1d", "upsample_bicubic2d", "mse_loss", "smooth_l1_loss", "_ctc_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "select_backward"),
}
# These have no backward, and so are frugal too.
_WITHOUT_BACKWARD = re.compile("empty|zeros|ones|full|new_|rand_|randn|bernoulli|argm")
_NEVER_CAST = {"where", "masked_fill", "_to_copy", "copy", "clone"}
_ALLOWANCE = 6  # with the two of a modest op, it covers every elementwise op that torch has
_LARGER_ALLOWANCES = {"linalg_matrix_exp": 48, "cumprod": 12, "isin": 12}
_ALLOWANCE_FOR_LINEAR_ALGEBRA = 14


class Temporaries(NamedTuple):
    forward: int
    backward: int
    allowance: int = 0


def temporaries(name: str, read: Sequence[Tensor], made: Sequence[Tensor]) -> Temporaries:
    """`read` and `made` are not empty."""
    name, result = name.removesuffix("_"), made[0]
    largest = max(each.nbytes for each in (*read, *made))
    copies, broadcast, widened = 0, 0, 0
    if _is_elementwise(name):
        copies = 0 if name in _NEVER_CAST or not result.is_cpu else _casts(read, result)
        smaller = [x for x in read if x.requires_grad and x.numel() < result.numel()]
        # An operand that was broadcast gets a whole gradient first.
        broadcast = len(smaller) * result.nbytes * (name != "add")
        widened = 4 * result.numel() * any(_is_summed_in_a_copy(x, result) for x in smaller)
    elif name in _DENSE and not _is_dense(read[0]):
        copies = read[0].nbytes
    elif name in ("sum", "mean") and result.is_cpu and read[0].itemsize < max(4, result.itemsize):
        copies = read[0].numel() * max(4, result.itemsize)
    backward = copies + broadcast + expanded_gradients(read)
    if name in _NORMS and result.is_cpu:
        twice = read[0].nbytes * (name == "native_batch_norm")  # its gradient is allocated twice
        return Temporaries(copies, backward + twice, _sums_of_threads(name, read[0]))
    if name == "_trilinear":  # for each row, backward holds the products of two factors
        widths = sorted(each.shape[-1] for each in (*read, result))
        backward += max(each.nbytes for each in (read[0], read[-1], result)) * widths[-1]
    if name == "_safe_softmax":  # it makes a mask of its scores
        return Temporaries(copies, backward, result.numel())
    if is_frugal(name):  # a complex one also makes conjugates
        return Temporaries(copies, backward, 2 * largest * result.is_complex() + widened)
    is_tracked = any(each.requires_grad for each in read)
    # In half precision on a CPU, temporaries may still be in float32, or counts in int64.
    widest = max(each.numel() * max(each.itemsize, 4 * each.is_cpu) for each in (*read, *made))
    allowance = _allowance(name, read, made) * widest + 3 * (widest - largest) * is_tracked
    if name in ("index", "index_put", "_index_put_impl"):
        allowance += _indices_of_masks(read, result)
    return Temporaries(copies, backward + 2 * largest, allowance)


def is_frugal(name: str) -> bool:
    return name.removesuffix("_") in _FRUGAL or bool(_WITHOUT_BACKWARD.match(name))


def _allowance(name: str, read: Sequence[Tensor], made: Sequence[Tensor]) -> int:
    if name in _MODEST and not (name == "pow" and len(read) > 1):
        return 0
    if name in ("max", "min", "topk") and len(made) > 1:  # the indices say where gradients go
        return 0
    if name == "index" and all(each.dtype != torch.bool for each in read):
        return 0
    has_backward = made[0].dtype != torch.bool and any(each.requires_grad for each in read)
    if _is_elementwise(name) and not has_backward:
        return 0
    if "linalg" in name and "norm" not in name:
        return _LARGER_ALLOWANCES.get(name, _ALLOWANCE_FOR_LINEAR_ALGEBRA)
    return _LARGER_ALLOWANCES.get(name, _ALLOWANCE)


def _is_summed_in_a_copy(operand: Tensor, result: Tensor) -> bool:
    """A CPU widens half precision first, unless it only has to add up whole rows."""
    is_row = result.is_contiguous() and operand.numel() == math.prod(operand.shape[-1:]) > 1
    return result.is_cpu and result.itemsize < 4 and not is_row


def _sums_of_threads(name: str, x: Tensor) -> int:
    """Each thread of a norm may have two sums of its own for each channel, in float32 at least."""
    channels = x.shape[-1 if name == "native_layer_norm" else 1]
    return 2 * torch.get_num_threads() * channels * max(4, x.itemsize)


def _indices_of_masks(read: Sequence[Tensor], result: Tensor) -> int:
    """Indexing turns a mask into an int64 for each axis of each element that it picks."""
    masks = (each for each in read[1:] if each.dtype == torch.bool)
    return sum(8 * mask.ndim * min(mask.numel(), result.numel()) for mask in masks)


def gradient_layout(
    read: Sequence[Tensor], made: Sequence[Tensor], usual: GradientLayout
) -> GradientLayout:
    """`usual` is what the op gives if all its tensors are contiguous."""
    if all(each.is_contiguous() for each in (*read, *made)):
        return usual
    tracked = (x for x in read if x.requires_grad and not _is_dense(x))
    steps = ([s for s, n in zip(x.stride(), x.shape, strict=True) if s and n > 1] for x in tracked)
    return "permuted" if any(each != sorted(each, reverse=True) for each in steps) else "unknown"


def dense_copies(name: str, result: Tensor) -> int:
    """What backward takes to give a transposed gradient the layout of the result."""
    return result.nbytes * (2 if name == "gelu" and result.is_cpu else name in _DENSE)


def expanded_gradients(read: Sequence[Tensor]) -> int:
    """By how much an op's gradients exceed the storages that it reads, for which a plan allows.

    An expanded tensor, such as attention's bias, gets a whole gradient before that is summed.
    """
    return max(0, sum(x.nbytes - x.untyped_storage().nbytes() for x in read if x.requires_grad))


def _casts(read: Sequence[Tensor], result: Tensor) -> int:
    """A CPU's elementwise kernels first copy their operands to the widest dtype."""
    widest = max((result, *(x for x in read if x.ndim)), key=lambda each: each.itemsize)
    return sum(x.numel() * widest.itemsize for x in read if x.dtype != widest.dtype)


def _is_dense(tensor: Tensor) -> bool:
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim)
    return tensor.is_contiguous() or (last is not None and tensor.is_contiguous(memory_format=last))


@functools.cache
def _is_elementwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return name not in ("max", "min") and any(torch.Tag.pointwise in x.tags for x in overloads)
