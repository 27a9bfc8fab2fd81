"""Running stock norm, activation and convolution modules through the fused dense passes.

The modules only supply their weights and settings, which are read afresh on every call.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from slimskip.backends.algorithms.dense import Layer
from slimskip.backends.protocols.dense import Stage, StageSpec, StageWeights
from slimskip.backends.torch.dense.bridge import keep_mask, run_dense
from slimskip.backends.torch.dtypes import compute_dtype, statistics_dtype
from slimskip.layers.dense_options import LayerModules, StageModules
from slimskip.layers.torch.stock import tensor_of, update_statistics


def fused_block(
    x: Tensor, layers: Sequence[LayerModules], *, keep_input: bool = True, fast: bool = False
) -> Tensor:
    """Each layer reads all features before it; the result is their concatenation."""
    described = [
        Layer(tuple(_read_stage(x, stage) for stage in layer.stages), *_draw_mask(x, layer))
        for layer in layers
    ]
    output, moments = run_dense(
        x, described, channel_axis=1, keep_input=keep_input, keep_bottlenecks=fast
    )
    norms = [stage.norm for layer in layers for stage in layer.stages]
    update_statistics(norms, moments, x.numel() // x.shape[1])
    return output


def fused_transition(x: Tensor, stage: StageModules) -> Tensor:
    """The stage, whose convolution is 1x1, and then a 2x average pool."""
    output, moments = run_dense(x, [Layer((_read_stage(x, stage, pool=True),))], channel_axis=1)
    update_statistics([stage.norm], moments, x.numel() // x.shape[1])
    return output


def _read_stage(x: Tensor, modules: StageModules, *, pool: bool = False) -> Stage:
    norm, slope, convolution = modules
    kernel = tensor_of(convolution, "weight")
    dtype = compute_dtype(kernel)
    tensors = _cast(dtype, kernel, tensor_of(convolution, "bias"))
    batch_statistics = norm is not None and (norm.training or norm.running_mean is None)
    if batch_statistics and x.numel() == x.shape[1]:
        raise ValueError(
            "Batch norm needs more than one value per channel in training. Use a larger batch, or "
            f"call `eval()`. Received: shape={tuple(x.shape)}"
        )
    if norm is not None:
        dtype = statistics_dtype(dtype)
        tensors += _cast(dtype, tensor_of(norm, "weight"), tensor_of(norm, "bias"))
        if not batch_statistics:
            # Copied, since a training call or DDP's broadcast may change them before backward.
            fixed = (norm.running_mean, norm.running_var)
            tensors += [each.to(dtype, copy=torch.is_grad_enabled()) for each in fixed]
    shape = tuple(kernel.shape)
    out_channels, in_channels, window = *shape[:2], (shape[2:], tuple(convolution.dilation))
    eps = None if norm is None else norm.eps
    spec = StageSpec(in_channels, out_channels, *window, slope, eps, batch_statistics, pool)
    return Stage(spec, StageWeights(*tensors))


def _cast(dtype: torch.dtype, *tensors: Tensor | None) -> list[Tensor | None]:
    return [each if each is None or each.dtype == dtype else each.to(dtype) for each in tensors]


def _draw_mask(x: Tensor, layer: LayerModules) -> tuple[Tensor | None, float]:
    """Let the dropout module itself draw, on a tensor like the one it would have been given."""
    dropout = layer.dropout
    if dropout is None or not dropout.training or dropout.p == 0:
        return None, 1.0
    kernel = layer.stages[-1].convolution.weight
    ones = torch.empty(
        (x.shape[0], kernel.shape[0], *x.shape[2:]),
        dtype=compute_dtype(kernel),
        device=x.device,
        memory_format=_convolution_format(x, kernel),
    ).fill_(1)
    return keep_mask(dropout(ones), 1), 1 / (1 - dropout.p) if dropout.p < 1 else 0.0


def _convolution_format(x: Tensor, kernel: Tensor) -> torch.memory_format:
    """The layout of a convolution's result. Dropout fills its mask in memory order."""
    channels_last = any(each.stride(1) == 1 and each.stride(-1) != 1 for each in (x, kernel))
    double = kernel.dtype == torch.float64
    if channels_last and x.ndim == 4 and not (double and x.is_cuda):
        return torch.channels_last
    if channels_last and x.ndim == 5 and not double:
        return torch.channels_last_3d
    return torch.contiguous_format
