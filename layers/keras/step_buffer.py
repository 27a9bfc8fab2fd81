"""An output buffer for your own loop."""

from typing import TYPE_CHECKING, Any, Self

from slimskip.backends.algorithms.step_checks import as_integer
from slimskip.backends.frameworks import framework_of, require
from slimskip.layers.checks import Mode, check_count, check_mode
from slimskip.layers.keras.dispatch import keras, lean_backend

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from slimskip.backends.tensorflow.decoder.step_buffer import StepBufferBase
elif keras.backend.backend() == "torch":
    from slimskip.backends.torch.decoder.step_buffer import StepBufferBase
else:
    from slimskip.backends.keras.decoder import StepBufferBase


class StepBuffer(StepBufferBase):
    """A preallocated, differentiable stand-in for a list and `keras.ops.stack`.

    `buffer = buffer.write(t, x)` costs one step's size, `buffer.stack()` copies nothing, and
    backward is linear in the steps. Shape and dtype come from the first write. On TensorFlow it can
    be a variable of a graph loop, also under XLA.

    Args:
        steps: the most steps that it can hold. In a TensorFlow graph this may be a tensor.
        axis: where the steps lie in the result.
        mode: "plain" keeps a list and stacks it; "lean" and "fast" are the same.
    """

    def __init__(self, steps: Any, axis: int = 1, *, mode: Mode = "lean") -> None:
        if framework_of(steps) == "tensorflow" and not require("tensorflow").executing_eagerly():
            steps = keras.ops.cast(steps, "int32")
        else:
            steps = check_count("steps", as_integer("steps", steps))
        super().__init__(steps, as_integer("axis", axis), mode if lean_backend(mode) else "plain")

    @property
    def mode(self) -> Mode:
        return check_mode(self._mode)

    @mode.setter
    def mode(self, mode: Mode) -> None:
        self._mode = check_mode(mode)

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
