"""Small tensor operations that several primitives share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms import nests
from slimskip.backends.protocols.types import Nest, Tensor
from slimskip.backends.tensorflow.internals import compiling_with_xla

LIKELY_BATCH = 32  # for choices that steer only memory and time, where a trace has no batch size


def differentiable(tensor: Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def stopped(tensor: Tensor) -> Tensor:
    return tf.stop_gradient(tensor) if differentiable(tensor) else tensor


def wide_dtype(dtype: Any) -> Any:
    """float32 at least."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def widen(values: Tensor) -> Tensor:
    return tf.cast(values, wide_dtype(values.dtype))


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


def flatten(nest: Nest) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Nest]]:
    leaves = tf.nest.flatten(nest)
    # A copy of the structure alone, so that no tensor is kept alive.
    structure = tf.nest.pack_sequence_as(nest, [None] * len(leaves))
    return nests.split(leaves, tf.is_tensor, functools.partial(tf.nest.pack_sequence_as, structure))


def shape_of(features: Tensor, dtype: Any = tf.int32) -> list[Any]:
    """Python integers where sizes are known, scalar tensors elsewhere."""
    static = features.shape.as_list()
    if None not in static:
        return list(static)
    dynamic = tf.shape(features, dtype)
    return [dynamic[axis] if size is None else size for axis, size in enumerate(static)]
