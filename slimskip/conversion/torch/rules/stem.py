"""The modules before a network's first block."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from slimskip.backends.protocols.dense import Moments
from slimskip.backends.torch.dense.stem import StemSpec, grouped_stem
from slimskip.backends.torch.guards import uncompiled
from slimskip.backends.torch.internals import has_global_hooks
from slimskip.backends.torch.replay.regions import recompute
from slimskip.conversion.findings import Path
from slimskip.conversion.torch.rules import obstacles
from slimskip.conversion.torch.rules.rule import Converted, OneTensorRule
from slimskip.layers.checks import Mode
from slimskip.layers.torch import stages, stock
from slimskip.layers.torch.stock import Steps, is_stock

_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_MAX_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)
_CONV_NORM_ACT = "timm.layers.conv_bn_act.ConvNormAct"
_TIMM_CONVOLUTIONS = (_CONV_NORM_ACT, "timm.layers.separable_conv.SeparableConvNormAct")


class StemModules(NamedTuple):
    convolution: Any
    norm: Any
    slope: float
    pool: Any


class StemRule(OneTensorRule):
    """A `Sequential` that holds a stem: its children up to the first converted one."""

    kind = "stem"
    runs_all_children = False

    def split(self, module: Any) -> tuple[list[list[Any]], list[Any]]:
        """The stem's segments, and the children after them."""
        steps = stock.children_of(module)
        end = next((at for at, step in enumerate(steps) if isinstance(step, Converted)), len(steps))
        return segments(steps[:end]), steps[end:]

    def run_lean(self, module: Any, mode: Mode, x: Tensor) -> Tensor:
        found, rest = self.split(module)
        for segment in found:
            x = _run_segment(segment, mode, x)
        return stock.run_steps(rest, x)

    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        if mode == "fast":
            return "replay", 'mode="fast" keeps the result of the convolution'
        for segment in filter(holds_activations, self.split(module)[0]):
            if recognise(segment) is None:
                owner = nn.ModuleDict({n: m for n, m in module.named_children() if m in segment})
                return "replay", obstacles.why_not_fused(owner, segment)
        return "grouped", ""


def starts_segment(module: Any) -> bool:
    return (
        isinstance(module, stock.CONVOLUTIONS)
        or stock.class_name(type(module)) in _TIMM_CONVOLUTIONS
    )


def segments(steps: Steps) -> list[list[Any]]:
    """Cut before each convolution, so that backward holds one of their results at a time."""
    found: list[list[Any]] = []
    for step in steps:
        if not found or starts_segment(step):
            found.append([])
        found[-1].append(step)
    return found


def holds_activations(segment: Steps) -> bool:
    """Whether recomputing would save anything. A convolution alone keeps only its input anyway."""
    return starts_segment(segment[0]) and (len(segment) > 1 or bool(stock.children_of(segment[0])))


def recognise(segment: Steps) -> StemModules | None:
    """Convolution, norm, activation and perhaps a pool, of kinds that never mix channels."""
    convolution, *rest = segment
    if stock.is_named(convolution, _CONV_NORM_ACT) and getattr(convolution, "aa", None) is None:
        convolution, rest = convolution.conv, [convolution.bn, *rest]
    norm, activation, pools = stages.split_norm_act(rest)
    slope = stages.slope_of(activation)
    known = (
        not has_global_hooks()
        and is_stock(convolution, *stock.CONVOLUTIONS)
        and convolution.groups == 1
        and convolution.padding_mode == "zeros"
        and not isinstance(convolution.padding, str)
        and stages.has_stock_ops(convolution.weight)
        and (
            stages.is_batch_norm(norm)
            or (is_stock(norm, *_INSTANCE_NORMS) and not norm.track_running_stats)
        )
        and norm.num_features == convolution.out_channels
        and len(pools) <= 1
        and all(stock.rank_of(each) == len(convolution.kernel_size) for each in (norm, *pools))
        and all(is_stock(pool, *_MAX_POOLS, *stock.POOLS) for pool in pools)
        and not any(getattr(pool, "return_indices", False) for pool in pools)
    )
    if not known or slope is None:
        return None
    return StemModules(convolution, norm, slope, pools[0] if pools else None)


def _run_segment(segment: Steps, mode: Mode, x: Any) -> Any:
    usable = isinstance(x, Tensor) and not x.is_meta and x.numel() > 0
    if not usable or not torch.is_grad_enabled() or not holds_activations(segment):
        return stock.run_steps(segment, x)
    if mode == "fast":  # the convolution's result is kept
        return _recomputed(segment[1:], segment[0](x))
    stem = recognise(segment)
    if stem is None or not stages.suits(stem.convolution, x):
        return _recomputed(segment, x)
    return _run_grouped(stem, x)


def _recomputed(steps: Steps, x: Tensor) -> Tensor:
    """As one region, which keeps only `x`. A plan for so few ops would find no lower peak."""
    return uncompiled(recompute)(functools.partial(stock.run_steps, steps), steps, x)


def _run_grouped(stem: StemModules, x: Tensor) -> Tensor:
    convolution, norm, slope, pool = stem
    weights = {
        "kernel": convolution.weight,
        "bias": convolution.bias,
        "gamma": norm.weight,
        "beta": norm.bias,
    }
    per_sample = isinstance(norm, _INSTANCE_NORMS)
    if not (per_sample or norm.training or norm.running_mean is None):
        # Copied, since a training call or DDP's broadcast may change them before backward.
        weights |= {"mean": norm.running_mean.clone(), "variance": norm.running_var.clone()}
    geometry = (convolution.stride, convolution.padding, convolution.dilation)
    spec = StemSpec(*geometry, norm.eps, per_sample, slope, _as_function(pool))
    present = {name: tensor for name, tensor in weights.items() if tensor is not None}
    output, *measured = grouped_stem(x, spec, present)
    stock.update_statistics([norm], [Moments(*measured) if measured else None], None)
    return output


def _as_function(pool: Any) -> Any:
    """The pool with its present settings, and beyond the reach of hooks added before backward."""
    if pool is None:
        return None
    names = ["kernel_size", "stride", "padding", "ceil_mode"]
    if isinstance(pool, _MAX_POOLS):
        kind, names = "max", [*names, "dilation"]
    else:
        kind, names = "avg", [*names, "count_include_pad", "divisor_override"]
    function = getattr(nn.functional, f"{kind}_pool{stock.rank_of(pool)}d")
    return functools.partial(function, **{n: getattr(pool, n) for n in names if hasattr(pool, n)})
