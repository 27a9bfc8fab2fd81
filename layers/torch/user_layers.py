"""What can be known about a user's module without running it. Only stock types are trusted."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.protocols.skips import Fold, FoldWeights, UserLayer
from slimskip.backends.torch.guards import exporting, is_ordinary
from slimskip.backends.torch.internals import has_global_hooks
from slimskip.backends.torch.skips.fold_ops import float64_of
from slimskip.backends.torch.skips.layout import in_format, memory_format_of
from slimskip.layers.torch.stock import (
    CONVOLUTIONS,
    NORMS,
    POOLS,
    is_stock,
    run_steps,
    steps_of,
    update_statistics,
)

_ADAPTIVE_POOLS = (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)
_COSTLY = (*CONVOLUTIONS, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.Linear)
_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SiLU, nn.GELU, nn.Tanh)
# These read their input and return a new tensor, unless they are set to work in place.
_FRESH_OUTPUT = (
    *(*_COSTLY, *NORMS, *POOLS, *_ADAPTIVE_POOLS, *_ACTIVATIONS),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.GroupNorm, nn.LayerNorm, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d, nn.Sigmoid, nn.Embedding),
)


def describe_optional(module: nn.Module | None, mode: str) -> UserLayer | None:
    return None if module is None else describe(module, mode)


def describe(module: nn.Module, mode: str = "lean") -> UserLayer:
    if has_global_hooks():
        return UserLayer(module, module, module.modules, may_write_input=True)
    steps = steps_of(module)
    harmless = not steps or (
        is_stock(steps[0], *_FRESH_OUTPUT) and not getattr(steps[0], "inplace", False)
    )
    if mode == "plain" or exporting():
        return UserLayer(module, module, module.modules, not harmless)
    run = partial(_run_channels_last, module) if _prefers_channels_last(steps) else module
    return UserLayer(module, run, module.modules, not harmless, _fold(steps), _halves(steps))


def guess_width(module: nn.Module | None) -> int | None:
    """The width of the last convolution or linear layer inside. A wrong guess costs one copy."""
    for part in reversed([] if module is None else list(module.modules())):
        if isinstance(part, _COSTLY):
            return part.out_features if isinstance(part, nn.Linear) else part.out_channels
    return None


def _prefers_channels_last(steps: Sequence[Any]) -> bool:
    """Whether the steps pool by maximum, and give the same numbers in either memory format."""
    return any(type(step) is nn.MaxPool2d and not step.return_indices for step in steps) and all(
        is_stock(step, nn.MaxPool2d, nn.BatchNorm2d, nn.ReLU)
        or (is_stock(step, nn.Conv2d) and memory_format_of(step.weight) == torch.contiguous_format)
        for step in steps
    )


def _run_channels_last(module: nn.Module, x: Tensor) -> Tensor:
    """A CPU pools ten times as fast in channels-last, which pays for the recomputation."""
    if x.device.type != "cpu" or x.dim() != 4 or memory_format_of(x) != torch.contiguous_format:
        return module(x)  # type: ignore[no-any-return]
    return in_format(module(in_format(x, torch.channels_last)), torch.contiguous_format)


def _halves(steps: Sequence[nn.Module]) -> Any:
    for index, step in enumerate(steps):
        if isinstance(step, _COSTLY):
            return partial(run_steps, steps[: index + 1]), partial(run_steps, steps[index + 1 :])
    return None


def _fold(steps: Sequence[Any]) -> Fold | None:
    conv = next((step for step in steps if is_stock(step, *CONVOLUTIONS)), None)
    if conv is None or not _is_pointwise(conv):
        return None
    dims = len(conv.kernel_size) - 1
    norm = next((step for step in steps if is_stock(step, NORMS[dims])), None)
    pool = next((step for step in steps if _pool_key(step, dims)), None)
    if len(steps) != sum(step is not None for step in (conv, norm, pool)):
        return None
    if norm is not None and (
        steps.index(norm) < steps.index(conv) or norm.num_features != conv.out_channels
    ):
        return None
    uses_batch = norm is not None and (norm.training or norm.running_mean is None)
    weight = conv.weight
    return Fold(
        rank=dims + 3,
        axis=1,
        in_channels=conv.in_channels,
        out_channels=conv.out_channels,
        read=partial(_read, conv, norm),
        norm=norm,
        epsilon=None if norm is None else norm.eps,
        update=(lambda found, count: update_statistics([norm], [found], count))
        if uses_batch
        else None,
        pool=pool,
        pool_key=None if pool is None else _pool_key(pool, dims),
        norm_follows_pool=None not in (norm, pool) and steps.index(pool) < steps.index(norm),
        channels_last=memory_format_of(weight) != torch.contiguous_format,
        float64=float64_of(weight.device),
    )


def _is_pointwise(conv: Any) -> bool:
    return (
        {*conv.kernel_size, *conv.stride, conv.groups} == {1}
        and (isinstance(conv.padding, str) or not any(conv.padding))
        and is_ordinary(conv.weight)
        and conv.weight.is_floating_point()
    )


def _pool_key(pool: Any, dims: int) -> str | None:
    """None unless the pool takes true averages, which commute with adding a constant."""
    if is_stock(pool, _ADAPTIVE_POOLS[dims]):
        return f"adaptive {pool.output_size}"
    if not is_stock(pool, POOLS[dims]) or getattr(pool, "divisor_override", None):
        return None
    padded = any(pool.padding) if isinstance(pool.padding, Sequence) else pool.padding
    return None if padded or pool.ceil_mode else f"{pool.kernel_size} by {pool.stride}"


def _read(conv: Any, norm: Any) -> FoldWeights:
    matrix = conv.weight.flatten(1)
    if norm is None:
        return FoldWeights(matrix, conv.bias)
    return FoldWeights(
        matrix, conv.bias, norm.weight, norm.bias, norm.running_mean, norm.running_var
    )
