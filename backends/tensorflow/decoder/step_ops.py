"""Writing one step into a tensor and reading the written ones, in the way that suits each engine.

The gradient of the whole passes through a write untouched, which is right because no step is
written twice.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms import step_checks
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.internals import compiling_with_xla
from slimskip.backends.tensorflow.tensors import differentiable, run_time_check


def write_slice(data: Tensor, axis: int, step: Any, value: Tensor) -> Tensor:
    if compiling_with_xla():
        ranges = [tf.range(size) for size in tf.unstack(tf.shape(value))[:axis]]
        grid = tf.meshgrid(*ranges, tf.reshape(step, [1]), indexing="ij")
        # Adding to zeros is a write whose gradient leaves the buffer's own untouched.
        scatter = tf.tensor_scatter_nd_add if differentiable(value) else tf.tensor_scatter_nd_update
        return scatter(data, tf.stack(grid, -1), tf.expand_dims(value, axis))

    def in_place(data: Tensor, value: Tensor) -> Tensor:
        shape, sizes = tf.shape(data), tf.shape(value)
        checks = []
        if not (tf.executing_eagerly() or (value.shape.is_fully_defined() and _fixed(data, axis))):
            same = tf.reduce_all(tf.concat([shape[:axis], shape[axis + 1 :]], 0) == sizes)
            checks = run_time_check(same, f"{step_checks.OTHER_SHAPE} Received: shape", sizes)
        # The op replaces rows of axis 0, and a reshape moves no data.
        outer, inner = tf.reduce_prod(sizes[:axis]), tf.reduce_prod(sizes[axis:])
        with tf.control_dependencies(checks):
            updated = tf.raw_ops.InplaceUpdate(
                x=tf.reshape(data, [outer * shape[axis], inner]),
                i=tf.range(outer) * shape[axis] + step,
                v=tf.reshape(value, [outer, inner]),
            )
        updated = tf.reshape(updated, shape)
        updated.set_shape(data.shape)
        return updated

    @tf.custom_gradient
    def with_gradient(data: Tensor, value: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        def gradient(incoming: Tensor) -> tuple[Tensor, Tensor]:
            incoming = tf.convert_to_tensor(incoming)
            return incoming, tf.gather(incoming, step, axis=axis)

        return in_place(data, value), gradient

    return with_gradient(data, value) if differentiable(value) else in_place(data, value)


def _fixed(data: Tensor, axis: int) -> bool:
    return all(size is not None for at, size in enumerate(data.shape) if at != axis)


def length_of(counts: Tensor) -> tuple[Tensor, Tensor, list[Any]]:
    """How many steps are written, whether those are exactly the first, and the checks for it."""
    length = tf.reduce_sum(tf.minimum(counts[:-1], 1))
    wrong = counts != tf.cast(tf.range(tf.size(counts)) < length, tf.int32)
    sound = ~tf.reduce_any(wrong)
    checks = [
        *run_time_check(length > 0, f"{step_checks.EMPTY} of length", length),
        *run_time_check(sound, f"{step_checks.GAP} Received: no step", tf.argmax(wrong)),
    ]
    return length, sound, checks


def prefix_of(stacked: Tensor, axis: int, length: Any) -> Tensor:
    sizes = [length if at == axis else -1 for at in range(stacked.shape.rank)]
    if isinstance(length, int) or not compiling_with_xla():
        return tf.slice(stacked, [0] * len(sizes), sizes)
    prefix = (*[slice(None)] * axis, slice(length))

    # XLA fails to compile some uses of the slice's own gradient, whose size it learns at run time.
    @tf.custom_gradient
    def sliced(stacked: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        steps = tf.range(tf.shape(stacked)[axis])

        def gradient(incoming: Tensor) -> Tensor:
            whole = tf.gather(incoming, tf.minimum(steps, length - 1), axis=axis)
            written = tf.reshape(steps < length, [-1] + [1] * (len(sizes) - axis - 1))
            return tf.where(written, whole, tf.zeros((), whole.dtype))

        return stacked[prefix], gradient

    return sliced(stacked) if differentiable(stacked) else stacked[prefix]


def spoiled_unless(sound: Tensor, stacked: Tensor) -> Tensor:
    """XLA cannot raise, so a misused buffer gives values that nobody could take for results."""
    if differentiable(stacked):
        return stacked * tf.cast(tf.where(sound, 1.0, float("nan")), stacked.dtype)
    if stacked.dtype.is_integer:
        mark = stacked.dtype.max if stacked.dtype.is_unsigned else stacked.dtype.min
        return tf.where(sound, stacked, tf.constant(mark, stacked.dtype))
    return stacked
