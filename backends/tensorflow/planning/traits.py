"""What the plan needs to know of an op: what its gradient reads, and what it costs."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from slimskip.backends.algorithms.planning.graph import GPU_PER_BYTE, GPU_PER_OP, PER_BYTE, PER_OP
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.planning import recurrent
from slimskip.backends.tensorflow.planning.values import Value

INSIDE = "a loop, a condition or a function keeps its own activations"
RECOMPUTES_ITSELF = "a skip layer or a decoder keeps it, and recomputes the rest itself"
# What the ops of such a layer are to a plan round it.
HIDDEN = "Hidden"

# Without oneDNN, each of a convolution's two gradients unfolds images into a buffer of this size.
_UNFOLDED_BYTES = 30 << 20

VIEWS = {"Identity", "StopGradient", "Reshape", "Squeeze", "ExpandDims", "EnsureShape"}
# Their backward hands on the gradient that it gets.
SUMS = {"Add", "AddV2", "AddN", "BiasAdd"}
# Their gradients cannot depend on the values of floating-point tensors, only on their shapes.
LINEAR = {
    *VIEWS,
    *SUMS,
    HIDDEN,
    *("Sub", "Neg", "Mean", "Sum", "Cast", "Transpose", "ReverseV2", "Roll", "SelectV2"),
    *("ConcatV2", "Pack", "Unpack", "Split", "SplitV", "Slice", "StridedSlice", "GatherV2"),
    *("Pad", "PadV2", "MirrorPad", "Tile", "BroadcastTo", "ResizeNearestNeighbor"),
    *("AvgPool", "AvgPool3D", "DepthToSpace", "SpaceToDepth", "SpaceToBatchND", "BatchToSpaceND"),
}
# Their gradient looks for their result among their input, and so needs its exact bits.
SELECTIONS = {"Max", "Min", "MaxPool", "MaxPoolV2", "MaxPool3D"}
_ROUNDINGS = {"Floor", "Ceil", "Round", "Rint", "Sign", "FloorDiv", "FloorMod"}
# A GPU may add their terms in any order, as it may in any gradient's op. A transposed convolution
# is one of those. Scatters and segment sums are never replayed.
_IN_ANY_ORDER = {"Cumsum", "Cumprod", "CumulativeLogsumexp", "SparseTensorDenseMatMul", "CTCLossV2"}

# The tables below only steer the plan. A gradient that reads more still gets it.
_CONVOLUTIONS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative"}
_TRANSPOSED = {"Conv2DBackpropInput", "Conv3DBackpropInputV2"}
_MATRIX_PRODUCTS = {"MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"}
CONTRACTIONS = {*_CONVOLUTIONS, *_TRANSPOSED, *_MATRIX_PRODUCTS}
_PRODUCTS = {*CONTRACTIONS, "Mul", "RealDiv"}
_READ_RESULTS = {
    *("Relu", "Relu6", "Elu", "Selu", "Sigmoid", "Tanh", "Softmax", "LogSoftmax"),
    *("Exp", "Sqrt", "Rsqrt", "Reciprocal"),
}
_READ_BOTH = {
    *("MaxPool", "MaxPool3D", "Max", "Min", "Pow", "LRN", "TopKV2"),
    *("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"),
    *recurrent.KINDS,
}
# Temporaries of the gradient, in tensors of the op's largest size. The tape adds up a tensor's
# gradients only once it has them all, and a norm's reductions are the last to add to theirs.
_TEMPORARIES = {
    **dict.fromkeys((*LINEAR, *_READ_RESULTS, "MaxPool"), 0),
    **{"Mean": 2, "Sum": 1, "Mul": 1, "SquaredDifference": 3},
}


@functools.cache
def why_not_pure(kind: str) -> str | None:
    """None if the op's results depend on its inputs alone, and it changes nothing."""
    definition = internals.op_definition(kind)
    if definition is None or any("func" in each.type for each in definition.attr):
        return INSIDE
    adds_in_any_order = any(word in kind for word in ("Scatter", "Segment", "Bincount"))
    if has_effects(kind) or kind.startswith("Xla") or adds_in_any_order:
        return f"`{kind}` may give another result when it runs again"
    return None


@functools.cache
def has_effects(kind: str) -> bool:
    """Whether the op has state, calls Python or writes in place. True if it is unknown."""
    definition = internals.op_definition(kind)
    # A fractional pool draws its windows, although TensorFlow does not call it stateful.
    if definition is None or definition.is_stateful or kind.startswith(("Inplace", "Fractional")):
        return True
    return any(each.name == "token" for each in definition.attr)


def is_random(kind: str) -> bool:
    """Whether it draws random numbers, be it from a seed that it is given."""
    return bool(re.search("Random|Rng|TruncatedNormal|Multinomial|Fractional", kind))


def varies_on_gpu(kind: str) -> bool:
    """Whether its floats may differ in their last bits from run to run."""
    return kind in _IN_ANY_ORDER or "Backprop" in kind or "Grad" in kind.removeprefix("StopGrad")


def is_choice(kind: str, outputs: Sequence[Value]) -> bool:
    """Whether it makes an index, a mask or a step, which the last bit of its input can change."""
    return kind in _ROUNDINGS or not all(map(is_continuous, outputs))


def is_continuous(value: Value) -> bool:
    return bool(value.dtype.is_floating or value.dtype.is_complex)


def saved_by(
    kind: str, inputs: Sequence[Value], outputs: Sequence[Value], wanted: Sequence[bool]
) -> list[Value]:
    """What the op's gradient reads, if only the `wanted` inputs get one."""
    if kind in LINEAR:
        return [value for value in inputs if not value.dtype.is_floating]
    if kind in _READ_RESULTS:
        return list(outputs)
    if kind in _PRODUCTS:
        return [value for value, own in zip(inputs, wanted, strict=True) if sum(wanted) > own]
    return [*inputs, *outputs] if kind in _READ_BOTH else list(inputs)


class Cost(NamedTuple):
    """`work` counts the floating-point operations of products, and the rest are bytes."""

    work: int
    moved: int
    scratch: int
    backward_scratch: int

    def time(self, on_gpu: bool) -> int:
        per_op, per_byte = (GPU_PER_OP, GPU_PER_BYTE) if on_gpu else (PER_OP, PER_BYTE)
        return per_op + per_byte * self.moved + self.work


def cost_of(
    kind: str, attrs: dict[str, Any], inputs: Sequence[Value], outputs: Sequence[Value]
) -> Cost:
    sizes = [value.size for value in (*inputs, *outputs)]
    moved, largest = sum(sizes), max(sizes, default=0)
    if kind in recurrent.KINDS:
        work, workspace = recurrent.work_and_workspace(attrs, inputs)
        return Cost(work, moved, workspace, workspace)
    if kind in _CONVOLUTIONS or kind in _TRANSPOSED:
        kernel, positions = inputs[1].shape, (inputs[2] if kind in _TRANSPOSED else outputs[0])
        per_result = math.prod(kernel[: -2 if kind.startswith("Depthwise") else -1])
        return Cost(2 * math.prod(positions.shape) * per_result, moved, moved, moved)
    if kind in _MATRIX_PRODUCTS and len(inputs) == 2:
        work = 2 * math.prod(outputs[0].shape) * _summed_over(kind, attrs, inputs[0].shape)
        return Cost(work, moved, moved * (kind == "Einsum"), moved * (kind == "Einsum"))
    return Cost(0, moved, 0, largest * _TEMPORARIES.get(kind, 2))


def fixed_scratch(kind: str) -> int:
    """What an op's gradient takes whatever its sizes. Only a budget has to allow for it."""
    if kind not in _CONVOLUTIONS | _TRANSPOSED or internals.compiling_with_xla():
        return 0
    has_better = internals.uses_onednn() or tf.config.get_visible_devices("GPU")
    return 0 if has_better else 2 * _UNFOLDED_BYTES


def _summed_over(kind: str, attrs: dict[str, Any], left: Sequence[int]) -> int:
    if kind != "Einsum":
        transposed = attrs.get("transpose_a") or attrs.get("adj_x")
        return math.prod(left[-2:-1] if transposed else left[-1:])
    equation = attrs["equation"]
    terms, _, result = (equation.decode() if type(equation) is bytes else equation).partition("->")
    letters = terms.partition(",")[0]
    letters = letters.replace("...", "." * (len(left) - len(letters) + 3))
    pairs = zip(letters, left, strict=False)
    return math.prod(size for letter, size in pairs if letter not in f".{result}")
