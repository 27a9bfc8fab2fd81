"""Recognising runs of modules that the fused dense passes compute exactly, without calling them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.torch.dtypes import compute_dtype
from slimskip.backends.torch.guards import is_ordinary
from slimskip.backends.torch.internals import has_global_hooks
from slimskip.layers.dense_options import LayerModules, StageModules, shares_a_norm
from slimskip.layers.torch import stock
from slimskip.layers.torch.stock import Steps, is_named, is_stock, tensor_of

_TIMM_NORM_ACT = "timm.layers.norm_act.BatchNormAct2d"


class FunctionalDropout:
    """`F.dropout`, where a layer calls it in place of a module."""

    def __init__(self, p: float, training: bool) -> None:
        self.p, self.training = p, training

    def __call__(self, x: Tensor) -> Tensor:
        return nn.functional.dropout(x, self.p, self.training)


def as_layer(steps: Steps) -> LayerModules | None:
    """One or two stages and perhaps a dropout, if the fused passes compute exactly those."""
    first, rest = _take_stage(steps)
    if first is None:
        return None
    second, rest = _take_stage(rest)
    stages = (first,) if second is None else (first, second)
    if not rest:
        return LayerModules(stages)
    drops = isinstance(rest[0], FunctionalDropout) or is_stock(rest[0], *stock.DROPOUTS)
    return LayerModules(stages, rest[0]) if drops and len(rest) == 1 else None


def as_transition(steps: Steps) -> StageModules | None:
    stage, rest = _take_stage(steps)
    if stage is None or len(rest) != 1 or max(stage.convolution.kernel_size) > 1:
        return None
    same_rank = stock.rank_of(rest[0]) == len(stage.convolution.kernel_size)
    return stage if same_rank and _is_halving_pool(rest[0]) else None


def can_fuse(layers: Sequence[LayerModules], x: Tensor) -> bool:
    """Whether each stage reads all channels before it, no norm serves twice, and no hook waits."""
    if not layers or has_global_hooks() or not has_stock_ops(x):
        return False
    in_channels = x.shape[1]
    for layer in layers:
        channels = in_channels
        for stage in layer.stages:
            shape = tensor_of(stage.convolution, "weight").shape
            if shape[1] != channels:
                return False
            channels = shape[0]
        in_channels += channels
    return not shares_a_norm(layers)


def suits(convolution: Any, x: Tensor) -> bool:
    """Whether `convolution` takes `x` as a batch. If not, the modules raise their own error."""
    kernel = convolution.weight
    return bool(
        x.ndim == kernel.ndim
        and x.shape[1] == kernel.shape[1]
        and x.device == kernel.device
        and x.is_floating_point()
        and compute_dtype(x) == compute_dtype(kernel)
    )


def split_norm_act(steps: Steps) -> tuple[Any, Any, Steps]:
    """The norm and the activation that `steps` start with, and the rest. timm has both in one."""
    if len(steps) > 1 and type(steps[0]) in stock.NORMS:
        return steps[0], steps[1], steps[2:]
    if steps and is_named(steps[0], _TIMM_NORM_ACT) and is_stock(steps[0].drop, nn.Identity):
        return steps[0], steps[0].act, steps[1:]
    if steps and slope_of(steps[0]) is not None:
        return None, steps[0], steps[1:]
    norm, activation = [*steps[:2], None, None][:2]
    return norm, activation, steps[2:]


def is_batch_norm(norm: Any) -> bool:
    if is_stock(norm, *stock.NORMS):
        return True
    return is_named(norm, _TIMM_NORM_ACT) and is_stock(norm.drop, nn.Identity)


def slope_of(activation: Any) -> float | None:
    """The slope below zero of a stock ReLU or leaky ReLU; None for anything else."""
    if is_stock(activation, nn.ReLU):
        return 0.0
    if is_stock(activation, nn.LeakyReLU) and 0 <= activation.negative_slope <= 1:
        return float(activation.negative_slope)
    return None


def has_stock_ops(tensor: Tensor) -> bool:
    """Whether it is no quantised or sharded subclass. A compiler's fake tensors count as stock."""
    return torch.compiler.is_compiling() or is_ordinary(tensor)


def _take_stage(steps: Steps) -> tuple[StageModules | None, Steps]:
    norm, activation, rest = split_norm_act(steps)
    slope = slope_of(activation)
    if slope is None or not rest or not _is_same_convolution(rest[0]):
        return None, steps
    if norm is None or is_stock(norm, nn.Identity):
        return StageModules(None, slope, rest[0]), rest[1:]
    if is_batch_norm(norm) and norm.num_features == tensor_of(rest[0], "weight").shape[1]:
        return StageModules(norm, slope, rest[0]), rest[1:]
    return None, steps


def _is_same_convolution(convolution: Any) -> bool:
    """A stock convolution with stride 1, one group and "same" zero padding."""
    if not is_stock(convolution, *stock.CONVOLUTIONS):
        return False
    return bool(
        _keeps_size(convolution.kernel_size, convolution.dilation, convolution.padding)
        and max(convolution.stride) == 1
        and convolution.groups == 1
        and convolution.padding_mode == "zeros"
        and has_stock_ops(tensor_of(convolution, "weight"))
    )


def _is_halving_pool(pool: Any) -> bool:
    return (
        is_stock(pool, *stock.POOLS)
        and _all_equal(pool.kernel_size, 2)
        and _all_equal(pool.stride, 2)
        and _all_equal(pool.padding, 0)
        and not pool.ceil_mode
        and getattr(pool, "divisor_override", None) is None
    )


def _keeps_size(kernel_size: Sequence[int], dilation: Sequence[int], padding: Any) -> bool:
    if padding == "same":
        return True
    for axis, size in enumerate(kernel_size):
        if (size - 1) * dilation[axis] != (0 if padding == "valid" else 2 * padding[axis]):
            return False
    return True


def _all_equal(sizes: int | Sequence[int], size: int) -> bool:
    return sizes == size if isinstance(sizes, int) else all(each == size for each in sizes)
