"""The reach of TensorFlow's ops, by their type in a graph.

A rule gets the trace, the op, a `TraceValue` for each of its inputs and one of its outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms.slabs import geometry
from slimskip.backends.algorithms.tracing.trace import (
    MOVES,
    ImageTrace,
    Lines,
    Refusal,
    TraceValue,
    unknown,
)

Rule = Callable[[ImageTrace, Any, Sequence[TraceValue], TraceValue], Lines]

# Inputs that state the result's size, and so differ between a tile and the image.
SIZE_INPUTS = {
    **dict.fromkeys(("Reshape", "BroadcastTo", "Tile"), 1),
    **dict.fromkeys(("ResizeNearestNeighbor", "ResizeBilinear", "ResizeBicubic"), 1),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2", "Fill"), 0),
    **dict.fromkeys(("Slice", "StridedSlice"), 2),
}

_RULES: dict[str, Rule] = {}


def rule_of(kind: str) -> Rule:
    return _RULES.get(kind, refuse)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _attribute(op: Any, name: str, default: Any = None) -> Any:
    if name not in op.node_def.attr:
        return default
    value = op.get_attr(name)
    return value.decode() if isinstance(value, bytes) else value


def _constant(op: Any, index: int) -> Any:
    value = tf.get_static_value(op.inputs[index])
    if value is None:
        raise Refusal("takes a setting that is not known until it runs")
    return value.tolist()


def _layout(op: Any, rank: int) -> tuple[range, int]:
    """The spatial dimensions and the channels' dimension."""
    if _attribute(op, "data_format", "NHWC").startswith("NC"):
        return range(2, rank), 1
    return range(1, rank - 1), rank - 1


def refuse(trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue) -> Lines:
    raise unknown(op.type)


@_rule(
    """Identity StopGradient Snapshot EnsureShape CheckNumerics Cast ZerosLike OnesLike Add AddV2
    AddN Sub Mul MulNoNan RealDiv Div DivNoNan FloorDiv FloorMod Pow Maximum Minimum Neg Abs Sign
    SquaredDifference Square Sqrt Rsqrt Reciprocal Exp Expm1 Log Log1p Sin Cos Tan Asin Acos Atan
    Atan2 Sinh Cosh Tanh Asinh Acosh Atanh Erf Erfc Floor Ceil Round Rint Sigmoid Relu Relu6
    LeakyRelu Elu Selu Softplus Softsign ClipByValue Greater GreaterEqual Less LessEqual Equal
    NotEqual LogicalAnd LogicalOr LogicalNot IsNan IsInf IsFinite SelectV2 Xlogy Xdivy"""
)
def elementwise(trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue) -> Lines:
    return trace.elementwise(inputs, out)


@_rule("Tile BroadcastTo")
def broadcast(trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue) -> Lines:
    return trace.elementwise(inputs[:1], out)


@_rule("BiasAdd LRN FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _by_channel(trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue) -> Lines:
    if _attribute(op, "is_training"):
        raise Refusal("normalises by statistics of the whole batch, as in training")
    trace.check_weights(*inputs[1:])
    if out.shape != inputs[0].shape:
        return {}
    return trace.along(inputs[0], out, [_layout(op, len(out.shape))[1]])


def _paddings(op: Any, x: TraceValue, dims: range, *settings: Sequence[int]) -> list[int]:
    kind = _attribute(op, "padding")
    if kind == "EXPLICIT":
        return [op.get_attr("explicit_paddings")[2 * dim] for dim in dims]
    if kind == "SAME":
        return list(map(geometry.same_padding, [x.shape[dim] for dim in dims], *settings))
    return [0] * len(dims)


def _settings(op: Any, dims: range, sizes: Sequence[int]) -> list[Sequence[int]]:
    """Size, stride and dilation, each for every spatial dimension."""
    ones = [1] * (len(dims) + 2)
    named = (_attribute(op, name, ones) for name in ("strides", "dilations"))
    return [sizes, *([setting[dim] for dim in dims] for setting in named)]


@_rule("Conv2D Conv3D DepthwiseConv2dNative Conv2DBackpropInput Conv3DBackpropInputV2")
def _convolution(
    trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue
) -> Lines:
    is_transposed = "Backprop" in op.type
    x, kernel = inputs[2 if is_transposed else 0], inputs[1]
    trace.check_weights(kernel)
    dims, channels = _layout(op, len(x.shape))
    settings = _settings(op, dims, kernel.shape[:-2])
    kind, padded = (geometry.transposed, out) if is_transposed else (geometry.window, x)
    windows = map(kind, *settings, _paddings(op, padded, dims, *settings))
    return trace.slide(x, out, dict(zip(dims, windows, strict=True)), mixes=[channels])


@_rule("MaxPool AvgPool MaxPool3D AvgPool3D")
def _pool(trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue) -> Lines:
    dims, channels = _layout(op, len(out.shape))
    settings = _settings(op, dims, [op.get_attr("ksize")[dim] for dim in dims])
    windows = map(geometry.window, *settings, _paddings(op, inputs[0], dims, *settings))
    return trace.slide(inputs[0], out, dict(zip(dims, windows, strict=True)), mixes=[channels])


# TensorFlow dilates a convolution by moving blocks of pixels into the batch and back.
@_rule("SpaceToBatchND")
def _space_to_batch(
    trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue
) -> Lines:
    pairs = enumerate(zip(_constant(op, 1), _constant(op, 2), strict=True), start=1)
    reads = {dim: geometry.window(block, block, 1, before) for dim, (block, (before, _)) in pairs}
    return trace.slide(inputs[0], out, reads, mixes=[0])


@_rule("BatchToSpaceND")
def _batch_to_space(
    trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue
) -> Lines:
    pairs = enumerate(zip(_constant(op, 1), _constant(op, 2), strict=True), start=1)
    reads = {dim: geometry.Reads(1, block, crop, crop) for dim, (block, (crop, _)) in pairs}
    return trace.slide(inputs[0], out, reads, mixes=[0])


@_rule("Pad PadV2 MirrorPad")
def _pad(trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue) -> Lines:
    mirrored = op.type == "MirrorPad"
    amounts = enumerate(_constant(op, 1))
    reads = {dim: geometry.padded(*pair, mirrored=mirrored) for dim, pair in amounts if any(pair)}
    return trace.slide(inputs[0], out, reads)


@_rule("ResizeNearestNeighbor ResizeBilinear ResizeBicubic")
def _resize(trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue) -> Lines:
    radius = {"ResizeNearestNeighbor": 0, "ResizeBilinear": 1, "ResizeBicubic": 2}[op.type]
    corners, centres = op.get_attr("align_corners"), op.get_attr("half_pixel_centers")
    return trace.resize(
        inputs[0], out, {1: None, 2: None}, radius, align_corners=corners, from_centres=centres
    )


@_rule("DepthToSpace SpaceToDepth")
def _pixel_shuffle(
    trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue
) -> Lines:
    dims, channels = _layout(op, len(out.shape))
    block = op.get_attr("block_size")
    up = op.type == "DepthToSpace"
    reads = geometry.repeated(block) if up else geometry.window(block, block)
    return trace.slide(inputs[0], out, dict.fromkeys(dims, reads), mixes=[channels])


@_rule("MatMul BatchMatMulV2 BatchMatMulV3")
def _matrix_product(
    trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue
) -> Lines:
    trace.check_weights(inputs[1])
    if len(inputs[1].shape) > 2 or _attribute(op, "adj_x") or _attribute(op, "transpose_a"):
        raise unknown(op.type)
    return trace.along(inputs[0], out, [-1])


@_rule("Einsum")
def _einsum(trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue) -> Lines:
    return trace.einsum(_attribute(op, "equation"), inputs, out)


@_rule("Softmax LogSoftmax")
def _softmax(trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue) -> Lines:
    return trace.along(inputs[0], out, [-1])


@_rule("Mean Sum Prod Max Min All Any ArgMax ArgMin Cumsum Cumprod EuclideanNorm")
def _reduce(trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue) -> Lines:
    return trace.along(inputs[0], out, tf.nest.flatten(_constant(op, 1)))


@_rule("Split SplitV Unpack ReverseV2 GatherV2")
def _pick(trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue) -> Lines:
    x = inputs[op.type == "Split"]
    if op.type == "GatherV2" and (inputs[1].derived or len(inputs[1].shape) > 1):
        raise unknown(op.type)
    position = {"Split": 0, "SplitV": 2, "ReverseV2": 1, "GatherV2": 2}.get(op.type)
    dims = tf.nest.flatten(op.get_attr("axis") if position is None else _constant(op, position))
    trace.check_unmixed(x, dims, MOVES)
    return trace.along(x, out, dims)


@_rule("ConcatV2")
def _concatenate(
    trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue
) -> Lines:
    return trace.elementwise(inputs[:-1], out, skip=_constant(op, -1) % len(out.shape))


@_rule("Pack")
def _stack(trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue) -> Lines:
    return trace.stack(inputs, op.get_attr("axis"))


@_rule("Slice")
def _slice(trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue) -> Lines:
    reads = [geometry.window(1, padding=-start) for start in _constant(op, 1)]
    return trace.slide(inputs[0], out, dict(enumerate(reads)))


def index_of_slice(op: Any) -> list[slice | int | None]:
    """What a `StridedSlice` would be in Python, with an entry for every dimension."""
    starts, stops, steps = (_constant(op, position) for position in (1, 2, 3))

    def flagged(mask: str, at: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> at & 1)

    entries = range(len(starts))
    named = sum(not flagged("new_axis", at) and not flagged("ellipsis", at) for at in entries)
    rest: list[slice | int | None] = [slice(None, None, 1)] * (op.inputs[0].shape.rank - named)
    index: list[slice | int | None] = []
    for at in entries:
        if flagged("ellipsis", at):
            index, rest = index + rest, []
        elif flagged("new_axis", at):
            index.append(None)
        elif flagged("shrink_axis", at):
            index.append(starts[at])
        else:
            start = None if flagged("begin", at) else starts[at]
            index.append(slice(start, None if flagged("end", at) else stops[at], steps[at]))
    return index + rest


@_rule("StridedSlice")
def _strided_slice(
    trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue
) -> Lines:
    x, reads, lines = inputs[0], {}, {}  # both by the output's dimension
    dim = target = 0
    for pick in index_of_slice(op):
        if isinstance(pick, int) or (pick and pick.step < 0):
            trace.check_unmixed(x, [dim], MOVES)
        elif pick and dim in x.lines:
            first = pick.indices(x.shape[dim])[0]
            lines[target], reads[target] = x.lines[dim], geometry.window(1, pick.step, 1, -first)
        dim, target = dim + (pick is not None), target + (not isinstance(pick, int))
    return trace.slide(TraceValue(out.shape, 0, lines), out, reads)


@_rule("Transpose")
def _transpose(trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue) -> Lines:
    return trace.permute(inputs[0], _constant(op, 1))


@_rule("ExpandDims")
def _expand_dims(
    trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue
) -> Lines:
    return trace.insert(inputs[0], tf.nest.flatten(_constant(op, 1))[0])


@_rule("Reshape Squeeze")
def _reshape(trace: ImageTrace, op: Any, inputs: Sequence[TraceValue], out: TraceValue) -> Lines:
    return trace.reshape(inputs[0], out)
