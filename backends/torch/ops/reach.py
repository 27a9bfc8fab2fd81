"""The reach of torch's ops, by their ATen names.

A rule gets the trace, the op's name, its arguments by name (with a `TraceValue` for each tensor)
and one of its outputs.
"""

import functools
import re
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch

from slimskip.backends.algorithms.slabs import geometry
from slimskip.backends.algorithms.tracing.trace import (
    MOVES,
    RANDOM,
    ImageTrace,
    Lines,
    Refusal,
    TraceValue,
    unknown,
)
from slimskip.backends.structures import flatten

Arguments = dict[str, Any]
Rule = Callable[[ImageTrace, str, Arguments, TraceValue], Lines]

_CONVOLUTIONS = r"conv(_transpose)?[123]d|_?convolution"

_RULES: list[tuple[re.Pattern[str], Rule]] = []


@functools.cache
def name_of(op: Any) -> str:
    return str(op.overloadpacket.__name__ if op.namespace == "aten" else op.overloadpacket)


@functools.cache
def rule_of(op: Any) -> Rule | None:
    listed = (rule for pattern, rule in _RULES if pattern.fullmatch(name_of(op)))
    return next(listed, elementwise if torch.Tag.pointwise in op.tags else None)


def is_convolution(op: str) -> bool:
    return bool(re.fullmatch(_CONVOLUTIONS, op))


def is_transposed(op: str, a: Arguments) -> bool:
    return "transpose" in op or bool(a.get("transposed"))


def _rule(pattern: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.append((re.compile(pattern), rule))
        return rule

    return register


def values_in(arguments: Arguments) -> list[TraceValue]:
    return [leaf for leaf in flatten(arguments) if isinstance(leaf, TraceValue)]


def per_axis(setting: int | Sequence[int], count: int) -> list[int]:
    listed = [setting] if isinstance(setting, int) else list(setting)
    return listed * count if len(listed) == 1 else listed


def _last(x: TraceValue, count: int) -> range:
    return range(len(x.shape) - count, len(x.shape))


def refuse(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    raise unknown(op)


# Named here so that they are refused as themselves, not as the ops that they are made of.
_rule(r"group_norm|.*attention.*|adaptive_\w+")(refuse)


# Ops with torch's `pointwise` tag come here too.
@_rule(
    r"alias|detach_?|clone|_to_copy|lift_fresh|copy_|fill_|zero_|(zeros|ones|full|empty)_like"
    r"|where|masked_fill_?|floor_divide_?|hard(swish|sigmoid|tanh)_?|(leaky_relu|elu|gelu|mish)_?"
    r"|threshold_?|softplus|(soft|hard)shrink|log_sigmoid|_prelu_kernel|rsub|expand|repeat"
)
def elementwise(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    return trace.elementwise(values_in(a), out)


@_rule(r"(feature_)?(alpha_)?dropout_?|rrelu_?")
def _dropout(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    if a.get("train", a.get("training")) and a.get("p", 1):
        raise Refusal(RANDOM)
    return dict(values_in(a)[0].lines)


def padding_of(convolution: Arguments) -> list[tuple[int, int]]:
    """What it adds before and after the image, along each axis."""
    padding, sizes = convolution["padding"], convolution["weight"].shape[2:]
    if padding != "same":
        return [(n, n) for n in per_axis(0 if padding == "valid" else padding, len(sizes))]
    dilations = per_axis(convolution["dilation"], len(sizes))
    reaches = [(size - 1) * gap for size, gap in zip(sizes, dilations, strict=True)]
    return [(reach // 2, reach - reach // 2) for reach in reaches]


@_rule(_CONVOLUTIONS)
def _convolution(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    x, sizes = a["input"], a["weight"].shape[2:]
    trace.check_weights(*values_in(a)[1:])
    count = len(sizes)
    dims = _last(x, count)
    strides, dilations = per_axis(a["stride"], count), per_axis(a["dilation"], count)
    paddings = [before for before, _ in padding_of(a)]
    kind = geometry.transposed if is_transposed(op, a) else geometry.window
    reads = dict(zip(dims, map(kind, sizes, strides, dilations, paddings), strict=True))
    return trace.slide(x, out, reads, mixes=[dims[0] - 1])


@_rule(r"(max|avg)_pool[123]d(_with_indices)?")
def _pool(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    if a["output_number"]:
        raise Refusal("returns indices, which count from the image's corner")
    count = int(op[8])
    settings = (
        a["kernel_size"],
        a["stride"] or a["kernel_size"],
        a.get("dilation", 1),
        a["padding"],
    )
    windows = map(geometry.window, *(per_axis(setting, count) for setting in settings))
    return trace.slide(a["self"], out, dict(zip(_last(out, count), windows, strict=True)))


@_rule(r"pad|constant_pad_nd|(reflection|replication)_pad[123]d")
def _pad(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    x, amounts, mode = a["self"], a.get("pad") or a.get("padding", []), a.get("mode", op)
    reads = {
        len(x.shape) - 1 - index: geometry.padded(*pair, mirrored=mode.startswith("reflect"))
        for index, pair in enumerate(zip(amounts[::2], amounts[1::2], strict=True))
        if any(pair)
    }
    if mode == "circular":
        trace.check_unmixed(x, reads, "pads circularly, so each border reads the opposite one")
    return trace.slide(x, out, reads)


@_rule(r"_?upsample_(nearest|nearest_exact|linear|bilinear|trilinear|bicubic)[123]d(_aa)?")
def _upsample(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    x = values_in(a)[0]
    dims = range(2, len(x.shape))
    separate = [value for name, value in a.items() if name.startswith("scales")]
    factors = a.get("scale_factors") or separate or [None] * len(dims)
    return trace.resize(
        x,
        out,
        dict(zip(dims, factors, strict=True)),
        radius=0 if "nearest" in op else 2 if "cubic" in op else 1,
        antialias=op.endswith("_aa"),
        align_corners=a.get("align_corners", False),
        from_centres="exact" in op,
    )


@_rule(r"pixel_(un)?shuffle")
def _pixel_shuffle(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    factor = a.get("upscale_factor") or a["downscale_factor"]
    reads = geometry.window(factor, factor) if "un" in op else geometry.repeated(factor)
    return trace.slide(a["self"], out, dict.fromkeys(_last(out, 2), reads), mixes=[-3])


@_rule(r"batch_norm|instance_norm")
def _batch_norm(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    if a.get("use_input_stats"):
        raise unknown(op)
    if a.get("training"):
        raise Refusal(
            "normalises by statistics of the whole batch; it needs running statistics and "
            "evaluation mode (`model.eval()`)"
        )
    trace.check_weights(*values_in(a)[1:])
    return trace.along(a["input"], out, [1])


@_rule(r"layer_norm|rms_norm")
def _layer_norm(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    trace.check_weights(*values_in(a)[1:])
    return trace.along(a["input"], out, _last(out, len(a["normalized_shape"])))


@_rule(r"linear|matmul|b?mm|_int_mm|bitsandbytes\.gemm_4bit")
def _linear(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    x, *weights = values_in(a)
    if len(weights[0].shape) > 2:
        if len(x.shape) < 2:
            raise unknown(op)
        return trace.einsum("...ij,...jk->...ik", [x, weights[0]], out)
    trace.check_weights(*weights)
    return trace.along(x, out, [-1])


@_rule(r"einsum")
def _einsum(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    return trace.einsum(a["equation"], a["tensors"], out)


@_rule(r"tensordot")
def _tensordot(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    letters = iter(string.ascii_letters)
    left, right = ([next(letters) for _ in a[name].shape] for name in ("self", "other"))
    for own, other in zip(a["dims_self"], a["dims_other"], strict=True):
        right[other] = left[own]
    kept = [x for x in left + right if (x in left) != (x in right)]
    equation = f"{''.join(left)},{''.join(right)}->{''.join(kept)}"
    return trace.einsum(equation, [a["self"], a["other"]], out)


@_rule(r"channel_shuffle")
def _channel_shuffle(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    return trace.along(a["self"], out, [1])


@_rule(
    r"mean|sum|prod|std|var|var_mean|std_mean|amax|amin|max|min|argmax|argmin|any|all|median"
    r"|logsumexp|norm|linalg_vector_norm|_?(log_)?softmax|cumsum|cumprod|sort|topk|glu"
    r"|select|unbind|split|split_with_sizes|flip|roll|index_select"
)
def _along(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    if "other" in a:  # max and min of two tensors
        return elementwise(trace, op, a, out)
    x, *others = values_in(a)
    trace.check_weights(*others)
    dims = a.get("dim", a.get("dims"))
    dims = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    if op in ("flip", "roll", "select", "unbind", "index_select") or "split" in op:
        trace.check_unmixed(x, dims, MOVES)
    return trace.along(x, out, dims)


@_rule(r"cat")
def _concatenate(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    return trace.elementwise(a["tensors"], out, skip=a["dim"] % len(out.shape))


@_rule(r"stack")
def _stack(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    return trace.stack(a["tensors"], a["dim"])


@_rule(r"slice")
def _slice(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    x = a["self"]
    dim = a["dim"] % len(x.shape)
    start, _, step = slice(a["start"], a["end"], a["step"]).indices(x.shape[dim])
    return trace.slide(x, out, {dim: geometry.window(1, step, padding=-start)})


@_rule(r"index")
def _index(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    picked = {dim: index for dim, index in enumerate(a["indices"]) if index is not None}
    trace.check_weights(*picked.values())
    if [len(index.shape) for index in picked.values()] != [1]:
        raise unknown(op)
    trace.check_unmixed(a["self"], picked, "picks positions along an axis of the image")
    return dict(a["self"].lines)


@_rule(r"permute|transpose")
def _permute(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    order = list(range(len(out.shape)))
    if op == "transpose":
        order[a["dim0"]], order[a["dim1"]] = order[a["dim1"]], order[a["dim0"]]
    return trace.permute(a["self"], a.get("dims", order))


@_rule(r"unsqueeze")
def _unsqueeze(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    return trace.insert(a["self"], a["dim"])


@_rule(r"view|_unsafe_view|_reshape_alias|squeeze")
def _reshape(trace: ImageTrace, op: str, a: Arguments, out: TraceValue) -> Lines:
    if "dtype" in a:
        raise unknown(op)
    return trace.reshape(a["self"], out)
