"""An output buffer for your own loop."""

from slimskip.backends.algorithms.step_checks import as_integer
from slimskip.backends.torch.decoder.step_buffer import StepBufferBase
from slimskip.layers.checks import Mode, check_count, check_mode, mode_property


class StepBuffer(StepBufferBase):
    """A preallocated, differentiable stand-in for a list and `torch.stack`.

    `buffer = buffer.write(t, x)` costs one step's size, `buffer.stack()` copies nothing, and
    backward is linear in the steps. Shape, dtype and device come from the first write.

    Args:
        steps: the most steps that it can hold.
        axis: where the steps lie in the result.
        mode: "plain" keeps a list and stacks it; "lean" and "fast" are the same.
    """

    mode = mode_property()

    def __init__(self, steps: int, axis: int = 1, *, mode: Mode = "lean") -> None:
        steps = check_count("steps", as_integer("steps", steps))
        super().__init__(steps, as_integer("axis", axis), check_mode(mode))
