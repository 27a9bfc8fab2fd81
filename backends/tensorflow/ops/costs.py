"""The time that an op takes, and the memory that it needs while it runs."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from slimskip.backends.algorithms.planning.graph import prices
from slimskip.backends.algorithms.slabs.program import Scratch
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.ops import recurrent, traits
from slimskip.backends.tensorflow.values import Value

# Without oneDNN, or in a dtype that it lacks, each of a convolution's two gradients unfolds images
# into a buffer of this size.
_UNFOLDED_BYTES = 30 << 20
# Eigen packs both sides of a product into panels that fit the caches.
_PANEL_BYTES = 2 << 20
# oneDNN gives each thread 5 KiB for a product of any size, and a graph runs both its gradients.
_PRODUCT_BYTES_PER_THREAD = 10 << 10
# Tracing works out shapes and constants as small tensors, and the first run loads its own.
_TRACE_BYTES, _TRACE_BYTES_PER_OP = 4 << 10, 4
# These may transpose or widen a copy of their input, and so may the pools.
_COPY_THEIR_INPUT = {"Mean", "Sum", "Softmax", "LogSoftmax"}
# Temporaries of the gradient, in tensors of the op's largest size. The tape adds up a tensor's
# gradients only once it has them all, and a norm's reductions are the last to add to theirs.
_TEMPORARIES = {
    **dict.fromkeys((*traits.LINEAR, *traits.READ_RESULTS, "MaxPool"), 0),
    **{"Mean": 2, "Sum": 1, "Mul": 1, "SquaredDifference": 3, traits.CUSTOM: 3},
}
# A budget needs bounds. These ops take no scratch, and their gradients at most three temporaries.
_ELEMENTWISE = {
    *("Mul", "RealDiv", "SquaredDifference", "Square", "Abs", "Maximum", "Minimum", "LeakyRelu"),
    *("Erf", "Erfc", "Sin", "Cos", "Log", "Softplus", "Less", "LessEqual", "Greater"),
    *("GreaterEqual", "Equal", "NotEqual", "LogicalAnd", "LogicalOr", "LogicalNot", "ZerosLike"),
    *("Fill", "Shape", "IdentityN", "ResourceGather", "StatelessRandomUniformV2", "MaxPool3D"),
}
# For any other op, in tensors of its largest size: its scratch, and its gradient's temporaries.
ALLOWANCE = (2, 5)


class Cost(NamedTuple):
    """`work` counts the floating-point operations of products, and the rest are bytes."""

    work: int
    moved: int
    scratch: int
    backward_scratch: int

    def time(self, on_gpu: bool) -> int:
        return prices(not on_gpu).of(self.moved) + self.work


def cost_of(
    kind: str, attrs: dict[str, Any], inputs: Sequence[Value], outputs: Sequence[Value]
) -> Cost:
    sizes = [value.size for value in (*inputs, *outputs)]
    moved, largest = sum(sizes), max(sizes, default=0)
    if kind in recurrent.KINDS:
        work, workspace = recurrent.work_and_workspace(attrs, inputs)
        return Cost(work, moved, workspace, workspace)
    if kind in traits.CONVOLUTIONS or kind in traits.TRANSPOSED:
        kernel, positions = (
            inputs[1].shape,
            (inputs[2] if kind in traits.TRANSPOSED else outputs[0]),
        )
        per_result = math.prod(kernel[: -2 if kind.startswith("Depthwise") else -1])
        return Cost(2 * math.prod(positions.shape) * per_result, moved, moved, moved)
    if kind in traits.MATRIX_PRODUCTS and len(inputs) == 2:
        work = 2 * math.prod(outputs[0].shape) * _summed_over(kind, attrs, inputs[0].shape)
        return Cost(work, moved, moved * (kind == "Einsum"), moved * (kind == "Einsum"))
    return Cost(0, moved, 0, largest * _TEMPORARIES.get(kind, 2))


def with_allowance(cost: Cost, kind: str, values: Sequence[Value]) -> Cost:
    """For a budget. `values` are the op's inputs and results."""
    cost = _with_own_allowance(cost, kind, values)
    # A graph starts each op as soon as its inputs exist, and so may be ahead of the plan.
    ahead = max(value.size for value in values) if is_plain_graph() else 0
    forward, backward = cost.scratch + 2 * ahead, cost.backward_scratch + ahead
    return cost._replace(scratch=forward, backward_scratch=backward)


def is_plain_graph() -> bool:
    return not (tf.executing_eagerly() or internals.compiling_with_xla())


def _with_own_allowance(cost: Cost, kind: str, values: Sequence[Value]) -> Cost:
    is_expanded = kind.startswith("Depthwise") and internals.compiling_with_xla()
    if is_expanded and not tf.config.get_visible_devices("GPU"):
        # XLA finds the kernel's gradient for each pair of channels, and then masks that.
        kernel = values[1]
        pairs = 2 * kernel.size * kernel.shape[-2]
        return cost._replace(backward_scratch=cost.backward_scratch + pairs)
    if kind in traits.CONTRACTIONS or kind in recurrent.KINDS or kind == traits.HIDDEN:
        return cost
    if kind == "GatherV2":  # along another axis than the first, its gradient transposes twice
        forward, backward = 0, 3
    elif kind in _TEMPORARIES:
        # An eager gradient gets a tensor even to read its shape, and a softmax's has temporaries.
        is_lean = kind in traits.SUMS or kind in traits.READ_RESULTS - _COPY_THEIR_INPUT
        forward, backward = 0, 0 if is_lean else 1
    else:
        forward, backward = (0, 3) if kind in _ELEMENTWISE else ALLOWANCE
    largest = max(value.size for value in values)
    most = max(cost.backward_scratch, backward * largest)
    return cost._replace(scratch=forward * largest, backward_scratch=most)


def most_scratch(
    kind: str, attrs: dict[str, Any], inputs: Sequence[Value], weights: int
) -> Scratch:
    """An upper bound, for a budget of inference. `weights` is the bytes of its uncut inputs."""
    if kind not in traits.CONTRACTIONS:
        return Scratch(1 if "Pool" in kind or kind in _COPY_THEIR_INPUT else 0)
    patches = 0.0
    if kind in traits.TRANSPOSED:  # it first expands each position to a whole patch of the result
        kernel = inputs[1]
        overlap = math.prod(kernel.shape[:-2]) / math.prod(attrs["strides"])
        patches = (1 + overlap) * kernel.dtype.size
    return Scratch(1, patches, _PANEL_BYTES + weights)


def fixed_scratch(kind: str, dtype: tf.DType = tf.float32) -> int:
    """What an op's gradient takes whatever its sizes. Only a budget has to allow for it."""
    if kind not in traits.CONTRACTIONS or internals.compiling_with_xla():
        return 0
    if internals.uses_onednn() and internals.onednn_takes(dtype):
        return _threads() * _PRODUCT_BYTES_PER_THREAD
    unfolds = kind not in traits.MATRIX_PRODUCTS and not tf.config.get_visible_devices("GPU")
    return 2 * _UNFOLDED_BYTES * unfolds


def _threads() -> int:
    """Of one op. By default TensorFlow starts one for each core that the process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    chosen = tf.config.threading.get_intra_op_parallelism_threads()
    return int(chosen or int(os.getenv("TF_NUM_INTRAOP_THREADS") or 0) or cores or 1)


def bytes_of_trace(op_count: int) -> int:
    """What the step that traces so many ops takes beyond later ones. Only a budget counts it."""
    return _TRACE_BYTES + op_count * _TRACE_BYTES_PER_OP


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
