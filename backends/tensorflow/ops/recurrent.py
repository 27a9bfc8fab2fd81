"""The memory and the work of cuDNN's recurrent layers, which no shape in a graph shows."""

import math
from collections.abc import Sequence
from typing import Any

from slimskip.backends.tensorflow.values import Value

KINDS = {"CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"}

_RESERVE = 3  # its place among the results
# For each element of the hidden state at each step: the gates, and what backward is left.
# cuDNN documents neither size, so these are estimates.
_GATES_AND_RESERVE = {"lstm": (4, 5), "gru": (3, 6)}


def size_reserve(attrs: dict[str, Any], inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
    """Shape the reserve space as a matrix, so that it counts. Only eager mode knows its size."""
    reserve = outputs[_RESERVE]
    count = math.prod(reserve.shape)
    if not reserve.shape and attrs.get("is_training") is not False:
        count = _states(attrs, inputs) * _per_state(attrs)[1]
    reserve.shape, reserve.size = (1, count), count * reserve.dtype.size


def work_and_workspace(attrs: dict[str, Any], inputs: Sequence[Value]) -> tuple[int, int]:
    """The workspace holds the gates of all steps, or their gradients."""
    x, state = inputs[0], inputs[1]
    gates = _states(attrs, inputs) * _per_state(attrs)[0]
    return 2 * gates * sum((*x.shape[-1:], *state.shape[-1:])), gates * x.dtype.size


def _states(attrs: dict[str, Any], inputs: Sequence[Value]) -> int:
    """The elements of the hidden state, over all layers, directions and steps."""
    axis = 1 if attrs.get("time_major") is False else 0
    return math.prod((*inputs[0].shape[axis : axis + 1], *inputs[1].shape))


def _per_state(attrs: dict[str, Any]) -> tuple[int, int]:
    mode = attrs.get("rnn_mode") or "lstm"
    return _GATES_AND_RESERVE.get(mode.decode() if isinstance(mode, bytes) else mode, (1, 2))
