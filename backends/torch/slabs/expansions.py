"""Ops that need the whole image, written as a reduction and as ops that need no more of it."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from slimskip.backends.algorithms.slabs.program import Reduction, Scratch, SlabNode
from slimskip.backends.torch.dtypes import statistics_dtype
from slimskip.backends.torch.ops.operation import Operation, Traced
from slimskip.backends.torch.slabs.calls import blank_like
from slimskip.backends.torch.slabs.writer import ProgramWriter

Kind = Literal["sum", "max", "min", "moments"]

_NORMS = ("batch_norm", "instance_norm", "group_norm")
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("mean", "sum", "adaptive_avg_pool"), "sum"),
    **dict.fromkeys(("amax", "adaptive_max_pool"), "max"),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), "moments"),
    "amin": "min",
}
_DRAW_BYTES = 4  # a CPU draws integers first


def needs_statistics(call: Operation) -> bool:
    a = call.arguments
    if call.name == "group_norm" and a["input"].ndim == 2:  # it has no positions to reduce
        return False
    return call.name in _NORMS and bool(a.get("training", a.get("use_input_stats", True)))


def _reduce(target: ProgramWriter, x: SlabNode, kind: Kind, dims: list[int]) -> SlabNode:
    dtype = statistics_dtype(x.dtype) if kind in ("sum", "moments") else x.dtype

    def of_slab(slab: Tensor) -> Tensor:
        if kind == "sum":
            return slab.sum(dims, keepdim=True, dtype=dtype)
        if kind != "moments":
            return (slab.amax if kind == "max" else slab.amin)(dims, keepdim=True)
        mean = slab.mean(dims, keepdim=True, dtype=dtype)
        return torch.stack([mean, (slab - mean).square_().mean(dims, keepdim=True)])

    shape = [2] * (kind == "moments") + [1 if d in dims else n for d, n in enumerate(x.shape)]
    node = target.emit(of_slab, [x], shape, dtype, reduction=Reduction(kind, tuple(dims)))
    copies = 1 + (dtype != x.dtype)  # a CPU casts the slab before it subtracts
    node.scratch = Scratch(copies * dtype.itemsize / x.itemsize)
    return node


def norm(target: ProgramWriter, call: Operation) -> SlabNode:
    """The moments, then a scale and a shift for each channel, then one pass over the image."""
    a, x = call.arguments, target.node_of(call.arguments["input"])
    dims = [0] * (call.name == "batch_norm") + list(range(2, len(x.shape)))
    moments = _reduce(target, x, "moments", dims)
    groups, eps = a.get("num_groups"), a["eps"]
    names = [name for name in ("weight", "bias") if a[name] is not None]

    def scale_and_shift(both: Tensor, *given: Tensor) -> Tensor:
        mean, variance = both
        if groups:
            means, variances = (each.reshape(len(mean), groups, -1) for each in both)
            centre = means.mean(2, keepdim=True).expand_as(means)
            spread = (variances + (means - centre).square()).mean(2, keepdim=True).expand_as(means)
            mean, variance = centre.reshape(mean.shape), spread.reshape(mean.shape)
        own = {name: x.view(mean.shape[1:]) for name, x in zip(names, given, strict=True)}
        scale = (variance + eps).rsqrt() * own.get("weight", 1)
        return torch.stack([scale, own.get("bias", 0) - mean * scale])

    inputs = [moments, *(target.node_of(a[name]) for name in names)]
    affine = target.emit(scale_and_shift, inputs, moments.shape, moments.dtype)
    if a.get("running_mean") is not None:
        count = math.prod(x.shape[dim] for dim in dims)
        for row, name in enumerate(("running_mean", "running_var")):
            factor = count / max(count - 1, 1) if row else 1
            _move_average(target, a[name], moments, row, factor, a["momentum"])
    dtype = call.results[0].dtype

    def normalise(slab: Tensor, both: Tensor) -> Tensor:
        scale, shift = both
        return torch.addcmul(shift, slab, scale).to(dtype)

    result = target.emit(normalise, [x, affine], x.shape, dtype, is_local=True)
    result.scratch = Scratch(2 * (dtype != moments.dtype))
    return result


def _move_average(
    target: ProgramWriter,
    average: Traced,
    moments: SlabNode,
    row: int,
    factor: float,
    momentum: float,
) -> None:
    def moved(old: Tensor, both: Tensor) -> Tensor:
        new = both[row].mean(0).flatten() * factor
        return torch.lerp(old.to(new.dtype), new, momentum).to(old.dtype)

    inputs = [target.node_of(average), moments]
    node = target.emit(moved, inputs, average.shape, average.dtype, tracks=False)
    target.write(average, node)


def reduction(target: ProgramWriter, call: Operation, number: int) -> SlabNode | None:
    """None if result `number` of the op is no reduction that can be merged from slabs."""
    a, like = call.arguments, call.results[number]
    op = call.name[:-2] if call.name.startswith("adaptive") else call.name
    if (kind := _KINDS.get(op)) is None or not (x := target.node_of(a["self"])).shape:
        return None
    dims = a.get("dim") or range(len(x.shape))
    if op != call.name:
        dims = range(-int(call.name[-2]), 0)
        if number or any(like.shape[dim] > 1 for dim in dims):
            return None
    if not x.dtype.is_floating_point or (kind in ("max", "min") and x.needs_gradient):
        return None
    dims = sorted(dim % len(x.shape) for dim in dims)
    count, shape, dtype = math.prod(x.shape[dim] for dim in dims), tuple(like.shape), like.dtype
    correction = a.get("unbiased", 1) if a.get("correction") is None else a["correction"]

    def finish(total: Tensor) -> Tensor:
        if kind == "moments":
            total = total[0] if number else total[1] * count / max(count - correction, 0)
            if op.startswith("std") and not number:  # at 0 its gradient is taken to be 0
                total = torch.where(total == 0, 1, total).sqrt() * (total != 0)
        elif kind == "sum" and op != "sum":
            total = total / count
        return total.reshape(shape).to(dtype)

    if dtype.itemsize > statistics_dtype(x.dtype).itemsize:
        return None
    return target.emit(finish, [_reduce(target, x, kind, dims)], shape, dtype)


def dropout(target: ProgramWriter, call: Operation) -> SlabNode | None:
    """The mask is drawn whole, just as the op would draw it, and is kept at a byte a value."""
    func, tensor, chance = call.func, call.first, call.arguments["p"]
    x, device = target.node_of(tensor), tensor.device
    if call.name.removesuffix("_") == "feature_dropout":
        shape = (*x.shape[:2], *[1] * (len(x.shape) - 2))

        def draw_channels() -> Any:
            return func(torch.ones(shape, dtype=x.dtype, device=device), chance, True)

        noise = target.emit(draw_channels, [], shape, x.dtype)
        noise.has_effect = True
        return target.emit(torch.mul, [x, noise], x.shape, x.dtype, is_local=True)
    if call.name.removesuffix("_") != "dropout" or chance == 1:
        return None

    def draw() -> Any:
        if device.type == "cpu":
            return blank_like(tensor, torch.bool).bernoulli_(1 - chance)
        return func(blank_like(tensor).fill_(1), chance, True) != 0

    def drop(slab: Tensor, mask: Tensor) -> Tensor:
        return slab * mask.to(slab.dtype).div_(1 - chance)

    mask = target.emit(draw, [], x.shape, torch.bool)
    mask.has_effect, mask.lines = True, x.lines
    mask.scratch = Scratch(per_result=_DRAW_BYTES if device.type == "cpu" else 3 * x.itemsize)
    result = target.emit(drop, [x, mask], x.shape, x.dtype, is_local=True)
    result.scratch = Scratch(0.5)
    return result
