"""A step buffer for TensorFlow: eager, in a graph loop, and under XLA.

The steps lie in one tensor of the final shape. Each engine has one op that writes a slice of it at
the cost of that slice (`step_ops`).

A graph loop must know the types of its variables before it sees the first write. So an unwritten
buffer enters a loop as a variant: an optional that will wrap the tensor or, under XLA, a list,
whose element type the compiler takes from the loop's body.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import tensorflow as tf

from slimskip.backends.algorithms import step_checks
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.decoder import step_ops
from slimskip.backends.tensorflow.internals import compiling_with_xla, declare_elements
from slimskip.backends.tensorflow.tensors import move_first_axis, run_time_check


@dataclass(eq=False)
class _BufferSpec:
    """Shared by all versions of a buffer, so that what a loop's body learns outlives the body."""

    steps: Any
    axis: int
    mode: str
    dtype: Any = None
    shape: Any = None
    listed: bool = False


class StepBufferBase:
    def __init__(self, steps: Any, axis: int, mode: str) -> None:
        self._spec = _BufferSpec(steps, axis, mode)
        # Written steps: a set while they are known, and then a count for each, with one more count
        # for writes out of range.
        self._written: Any = set() if isinstance(steps, int) else tf.zeros([steps + 1], tf.int32)
        self._superseded_in: Any = None
        if tf.executing_eagerly():
            self._data: Any = None
        elif compiling_with_xla():
            self._data = _new_list(steps, tf.float32)
        else:
            self._data = tf.raw_ops.OptionalNone()
        self._blank = self._data

    @property
    def _mode(self) -> str:
        return self._spec.mode

    @_mode.setter
    def _mode(self, mode: str) -> None:
        self._spec.mode = mode

    @tf.autograph.experimental.do_not_convert
    def write(self, step: Any, value: Any) -> Self:
        """Put `value` at `step`, and return the buffer to go on with."""
        value = self._checked(tf.convert_to_tensor(value))
        eager = tf.executing_eagerly()
        if not eager and self._superseded_in is _graph():
            raise ValueError(
                "In a graph, go on with the buffer that `write` returns: "
                "`buffer = buffer.write(t, x)`. Received: a second write to an outdated buffer"
            )
        step, written, checks = self._record(step)
        with tf.control_dependencies(checks):
            data = self._stored(step, value)
        # Both branches of a condition are traced from the same buffer, so it must stay as it is.
        result = self if eager else copy.copy(self)
        result._data, result._written, result._superseded_in = data, written, None
        if not eager:
            self._superseded_in = _graph()
        return result

    @tf.autograph.experimental.do_not_convert
    def stack(self) -> Tensor:
        """The steps written so far, along `axis`."""
        spec = self._spec
        if spec.dtype is None or self._data is self._blank:
            raise ValueError(step_checks.EMPTY)
        axis = step_checks.stacked_axis(spec.axis, spec.shape)
        checks: list[Any]
        if isinstance(self._written, set):
            length, sound, checks = step_checks.gapless_length(self._written), None, []
        else:
            length, sound, checks = step_ops.length_of(self._written)
        with tf.control_dependencies(checks):
            if spec.listed:
                stacked = tf.raw_ops.TensorListStack(
                    input_handle=self._data, element_shape=-1, element_dtype=spec.dtype
                )
                stacked.set_shape([None, *spec.shape])
                stacked = move_first_axis(stacked, axis)
            else:
                stacked = tf.identity(self._unwrapped(self._data))
        if sound is not None and compiling_with_xla():
            stacked = step_ops.spoiled_unless(sound, stacked)
        if not (isinstance(length, int) and length == spec.steps):
            stacked = step_ops.prefix_of(stacked, axis, length)
        known = length if isinstance(length, int) else None
        stacked.set_shape([*spec.shape[:axis], known, *spec.shape[axis:]])
        return stacked

    def __tf_flatten__(self) -> tuple[_BufferSpec, tuple[Tensor, Tensor]]:
        data = self._data
        if data is None and isinstance(self._written, set):
            data = tf.raw_ops.OptionalNone() if tf.executing_eagerly() else self._fresh()._data
        return self._spec, (data, self._counts())

    @classmethod
    def __tf_unflatten__(cls, spec: _BufferSpec, components: Sequence[Any]) -> Self:
        buffer = cls.__new__(cls)
        buffer._spec, buffer._superseded_in, buffer._blank = spec, None, None
        buffer._data, buffer._written = components
        if hasattr(buffer._written, "numpy") and not tf.is_symbolic_tensor(buffer._written):
            buffer._written = set(buffer._written.numpy().nonzero()[0].tolist())
            buffer._data = buffer._data if buffer._written else None
        return buffer

    def _fresh(self) -> "StepBufferBase":
        return StepBufferBase(self._spec.steps, self._spec.axis, self._spec.mode)

    def _checked(self, value: Tensor) -> Tensor:
        spec = self._spec
        if value.shape.rank is None:
            raise ValueError("A StepBuffer needs values of known rank. Received: an unknown shape")
        step_checks.stacked_axis(spec.axis, value.shape)
        if spec.dtype is None:
            spec.dtype, spec.shape = value.dtype, value.shape
            deferred_in_xla = compiling_with_xla() and not self._starts_here()
            spec.listed = spec.mode == "plain" or deferred_in_xla
        step_checks.check_like_first("dtype", spec.dtype.name, value.dtype.name)
        if not spec.shape.is_compatible_with(value.shape):
            step_checks.check_like_first("shape", tuple(spec.shape), tuple(value.shape))
        return value

    def _starts_here(self) -> bool:
        """Whether this is a first write, outside any loop or condition begun since creation."""
        return self._data is None or (self._data is self._blank and self._data.graph is _graph())

    def _counts(self) -> Tensor:
        if not isinstance(self._written, set):
            return self._written
        return tf.constant([int(step in self._written) for step in range(self._spec.steps + 1)])

    def _record(self, step: Any) -> tuple[Any, Any, list[Any]]:
        """The step to write at, the new record of written steps, and the checks to run first."""
        steps = self._spec.steps
        if not tf.is_symbolic_tensor(step) and not isinstance(step, tf.Variable):
            step = step_checks.as_integer("step", step)
            if isinstance(self._written, set):
                step_checks.check_new_step(step, steps, self._written)
                written = self._written if tf.executing_eagerly() else set(self._written)
                written.add(step)
                return step, written, []
        step = tf.convert_to_tensor(step)
        if tf.executing_eagerly() and isinstance(self._written, set):
            return self._record(step)
        if not step.dtype.is_integer or step.shape.rank not in (0, None):
            raise TypeError(f"`step` must be an integer. Received: step={step!r}")
        in_range = (step >= 0) & (step < tf.cast(steps, step.dtype))
        step = tf.cast(step, tf.int32)
        counts, cell = self._counts(), tf.where(in_range, step, steps)
        checks = [
            *run_time_check(in_range, f"{step_checks.OUT_OF_RANGE} Received: step", step),
            *run_time_check(
                tf.gather(counts, cell) == 0, f"{step_checks.WRITTEN_TWICE} Received: step", step
            ),
        ]
        return step, tf.tensor_scatter_nd_add(counts, [[cell]], [1]), checks

    def _stored(self, step: Any, value: Tensor) -> Tensor:
        spec = self._spec
        axis = step_checks.stacked_axis(spec.axis, value.shape)

        def allocate() -> Tensor:
            if spec.listed:
                return _new_list(spec.steps, value.dtype)
            sizes = tf.unstack(tf.shape(value))
            shape = tf.stack([*sizes[:axis], spec.steps, *sizes[axis:]])
            if compiling_with_xla():
                return tf.zeros(shape, value.dtype)
            # Unlike `tf.zeros`, this is never folded into a constant that calls would share.
            return tf.raw_ops.Empty(shape=shape, dtype=value.dtype, init=True)

        data = allocate() if self._starts_here() else self._data
        wrapped = data.dtype == tf.variant and not spec.listed
        maybe_blank = data is self._blank or not isinstance(self._written, set)
        if maybe_blank and data is self._data and data.dtype == tf.variant and _in_plain_graph():
            first = tf.reduce_sum(self._counts()) == 0
            make = (lambda: _wrap(allocate())) if wrapped else allocate
            data = tf.cond(first, make, lambda: self._data)
        if spec.listed:
            data = tf.raw_ops.TensorListSetItem(input_handle=data, index=step, item=value)
            if compiling_with_xla() and value.dtype != tf.float32:
                declare_elements(data, value.dtype)
            return data
        data = step_ops.write_slice(self._unwrapped(data), axis, step, value)
        return _wrap(data) if wrapped else data

    def _unwrapped(self, data: Tensor) -> Tensor:
        if data.dtype != tf.variant:
            return data
        spec = self._spec
        axis = step_checks.stacked_axis(spec.axis, spec.shape)
        shape = tf.TensorShape([*spec.shape[:axis], None, *spec.shape[axis:]])
        return tf.raw_ops.OptionalGetValue(
            optional=data, output_types=[spec.dtype], output_shapes=[shape]
        )[0]


def _graph() -> Any:
    return tf.compat.v1.get_default_graph()


def _in_plain_graph() -> bool:
    return not tf.executing_eagerly() and not compiling_with_xla()


def _new_list(steps: Any, dtype: Any) -> Tensor:
    return tf.raw_ops.TensorListReserve(element_shape=-1, num_elements=steps, element_dtype=dtype)


def _wrap(data: Tensor) -> Tensor:
    return tf.raw_ops.OptionalFromValue(components=[data])
