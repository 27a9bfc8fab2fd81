"""Running stock norm, activation and convolution modules through the fused dense passes.

The modules only supply their weights and settings, which are read afresh on every call.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from slimskip.backends.algorithms.dense import Layer
from slimskip.backends.protocols.dense import Moments, Stage, StageSpec, StageWeights
from slimskip.backends.torch.dense.bridge import keep_mask, run_dense
from slimskip.backends.torch.dtypes import statistics_dtype
from slimskip.backends.torch.guards import has_global_hooks, is_stock

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
POOLS = (nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class StageModules(NamedTuple):
    norm: Any  # a batch norm, or None
    slope: float
    convolution: Any


class LayerModules(NamedTuple):
    stages: tuple[StageModules, ...]
    dropout: Any = None


def slope_of(activation: Any) -> float | None:
    """The slope below zero of a stock ReLU or leaky ReLU; None for anything else."""
    if is_stock(activation, nn.ReLU):
        return 0.0
    if is_stock(activation, nn.LeakyReLU) and 0 <= activation.negative_slope <= 1:
        return float(activation.negative_slope)
    return None


def is_same_convolution(convolution: Any) -> bool:
    """A stock convolution with stride 1, one group and "same" zero padding."""
    if not is_stock(convolution, *CONVOLUTIONS):
        return False
    return bool(
        _keeps_size(convolution.kernel_size, convolution.dilation, convolution.padding)
        and max(convolution.stride) == 1
        and convolution.groups == 1
        and convolution.padding_mode == "zeros"
        and _is_ordinary(tensor_of(convolution, "weight"))
    )


def is_halving_pool(pool: Any) -> bool:
    return (
        is_stock(pool, *POOLS)
        and _all_equal(pool.kernel_size, 2)
        and _all_equal(pool.stride, 2)
        and _all_equal(pool.padding, 0)
        and not pool.ceil_mode
        and getattr(pool, "divisor_override", None) is None
    )


def recognise_stage(norm: Any, activation: Any, convolution: Any) -> StageModules | None:
    """The three as a stage, if the fused passes compute exactly what calling them would."""
    slope = slope_of(activation)
    if slope is None or not is_same_convolution(convolution):
        return None
    if is_stock(norm, nn.Identity):
        return StageModules(None, slope, convolution)
    if is_stock(norm, *NORMS) and norm.num_features == inputs_of(convolution):
        return StageModules(norm, slope, convolution)
    return None


def recognise_layer(children: Sequence[Any], dropout: Any = None) -> LayerModules | None:
    """Three or six modules (norm, activation, convolution; once or twice), and their dropout."""
    stages = [recognise_stage(*children[at : at + 3]) for at in range(0, len(children), 3)]
    known = tuple(stage for stage in stages if stage is not None)
    if len(known) < len(stages) or not (dropout is None or is_stock(dropout, *DROPOUTS)):
        return None
    return LayerModules(known, dropout)


def recognise_transition(
    norm: Any, activation: Any, convolution: Any, pool: Any
) -> StageModules | None:
    stage = recognise_stage(norm, activation, convolution)
    if stage is None or max(convolution.kernel_size) > 1 or not is_halving_pool(pool):
        return None
    # A pool of one more axis takes the batch for a single sample, and halves the channels too.
    return stage if type(pool) is POOLS[len(convolution.kernel_size) - 1] else None


def can_fuse(layers: Sequence[LayerModules], x: Tensor) -> bool:
    """Whether each stage reads all channels before it, no norm serves twice, and no hook waits."""
    if not layers or has_global_hooks() or not _is_ordinary(x):
        return False
    norms = []
    in_channels = x.shape[1]
    for layer in layers:
        channels = in_channels
        for stage in layer.stages:
            shape = tensor_of(stage.convolution, "weight").shape
            if shape[1] != channels:
                return False
            channels = shape[0]
            norms += [] if stage.norm is None else [stage.norm]
        in_channels += channels
    return len(set(norms)) == len(norms)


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
    _update_statistics([stage.norm for layer in layers for stage in layer.stages], moments, x)
    return output


def fused_transition(x: Tensor, stage: StageModules) -> Tensor:
    """The stage, whose convolution is 1x1, and then a 2x average pool."""
    output, moments = run_dense(x, [Layer((_read_stage(x, stage, pool=True),))], channel_axis=1)
    _update_statistics([stage.norm], moments, x)
    return output


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The dtype that a convolution with this weight runs in."""
    dtype, device = weight.dtype, "cuda" if weight.is_cuda else weight.device.type
    castable = dtype.is_floating_point and dtype != torch.float64
    if not castable or device == "meta" or not torch.is_autocast_enabled(device):
        return dtype
    return torch.get_autocast_dtype(device)


def inputs_of(convolution: Any) -> int:
    return tensor_of(convolution, "weight").shape[1]  # type: ignore[no-any-return]


def tensor_of(module: Any, name: str) -> Any:
    """`getattr` for a stock module, which finds a parameter only after a slow, failed search."""
    parameters = module._parameters
    return (
        parameters[name]
        if name in parameters and name not in module.__dict__
        else getattr(module, name)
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


def _is_ordinary(tensor: Tensor) -> bool:
    """Quantised and sharded tensor subclasses define their own convolution."""
    return torch.compiler.is_compiling() or type(tensor) in (nn.Parameter, Tensor)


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


@torch.no_grad()
def _update_statistics(norms: Sequence[Any], moments: Sequence[Moments | None], x: Tensor) -> None:
    """As `nn.BatchNorm` does it, but in a few launches for the whole block."""
    counters, means, variances, buffers, momenta = [], [], [], [], []
    for norm, measured in zip(norms, moments, strict=True):
        held = norm._buffers if measured and norm.training and norm.track_running_stats else {}
        if measured and held.get("running_mean") is not None:
            counters.append(held["num_batches_tracked"])
            means.append(measured.mean)
            variances.append(measured.variance)
            buffers.append((held["running_mean"], held["running_var"]))
            momenta.append(norm.momentum)
    if not counters:
        return
    rows = x.numel() // x.shape[1]
    # As tensors, since torch would otherwise make one of a number for each member of a list.
    torch._foreach_add_(counters, [counters[0].new_ones(())] * len(counters))
    values = [*means, *torch._foreach_mul(variances, variances[0].new_full((), rows / (rows - 1)))]
    running = [pair[at] for at in range(2) for pair in buffers]
    # Like torch's own update, this must not invalidate a call that saved the buffer.
    running = running if torch.compiler.is_compiling() else [each.data for each in running]
    dtype = values[0].dtype
    if len(set(momenta)) == 1 and momenta[0] is not None and all(b.dtype == dtype for b in running):
        torch._foreach_lerp_(running, values, momenta[0])
        return
    # In half precision a batch's variance may overflow where the running one would not.
    for buffer, value, momentum, counter in zip(
        running, values, momenta * 2, counters * 2, strict=True
    ):
        change = value - buffer
        buffer += change / counter if momentum is None else change * momentum
