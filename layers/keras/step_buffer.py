"""An output buffer for your own loop."""

from typing import Any, Self

from slimskip.backends.algorithms.step_checks import as_integer
from slimskip.backends.keras.decoder import ListStepBuffer
from slimskip.layers.checks import Mode, check_count, mode_property
from slimskip.layers.keras.dispatch import backend, keras, runs_lean


class StepBuffer(backend.step_buffer or ListStepBuffer):  # type: ignore[misc]
    """A preallocated, differentiable stand-in for a list and `keras.ops.stack`.

    `buffer = buffer.write(t, x)` costs one step's size, `buffer.stack()` copies nothing, and
    backward is linear in the steps. Shape and dtype come from the first write. On TensorFlow it can
    be a variable of a graph loop, also under XLA.

    Args:
        steps: the most steps that it can hold. In a TensorFlow graph this may be a tensor.
        axis: where the steps lie in the result.
        mode: "plain" keeps a list and stacks it; "lean" and "fast" are the same.
    """

    mode = mode_property()

    def __init__(self, steps: Any, axis: int = 1, *, mode: Mode = "lean") -> None:
        if backend.is_traced(steps):
            steps = keras.ops.cast(steps, "int32")
        else:
            steps = check_count("steps", as_integer("steps", steps))
        mode = mode if runs_lean(mode, "step_buffer") else "plain"
        super().__init__(steps, as_integer("axis", axis), mode)

    def write(self, step: Any, value: Any) -> Self:
        """Put `value` at `step`, and return the buffer to go on with."""
        if keras.backend.is_keras_tensor(value):
            raise TypeError(
                "A StepBuffer holds real tensors, so use it inside a layer's `call`. "
                "Received: a symbolic KerasTensor"
            )
        if isinstance(value, keras.Variable) or not keras.ops.is_tensor(value):
            value = keras.ops.convert_to_tensor(value)
        written: Self = super().write(step, value)
        return written
