"""Small tensor operations that several primitives share."""

from typing import Any

import tensorflow as tf

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.internals import compiling_with_xla


def differentiable(tensor: Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def stopped(tensor: Tensor) -> Tensor:
    return tf.stop_gradient(tensor) if differentiable(tensor) else tensor


def widen(values: Tensor) -> Tensor:
    """In float32 at least."""
    return values if values.dtype == tf.float64 else tf.cast(values, tf.float32)


def to_channels_last(features: Tensor, channel_axis: int) -> Tensor:
    if channel_axis != 1:
        return features
    return tf.transpose(features, [0, *range(2, features.shape.rank), 1])


def from_channels_last(features: Tensor, channel_axis: int) -> Tensor:
    last = features.shape.rank - 1
    return tf.transpose(features, [0, last, *range(1, last)]) if channel_axis == 1 else features


def run_time_check(holds: Tensor, message: str, received: Tensor) -> list[Any]:
    """An assertion to depend on. XLA has none."""
    if compiling_with_xla():
        return []
    return [tf.raw_ops.Assert(condition=holds, data=[message, received], summarize=8)]


def move_first_axis(stacked: Tensor, axis: int) -> Tensor:
    order = list(range(1, stacked.shape.rank))
    return tf.transpose(stacked, [*order[:axis], 0, *order[axis:]]) if axis else stacked
