"""What a budget has to know of a framework's memory."""

from collections.abc import Callable, Hashable
from typing import Any, Literal, Protocol

# Where a call's backward pass stands. One that is "dropped" can no longer run.
Backward = Literal["due", "begun", "dropped"]


class Memory(Protocol):
    def free_bytes(self, layer: Any) -> int:
        """What is left on the fullest device of this layer, or on the default one for None."""

    def trained_bytes(self, layer: Any) -> int:
        """The size of the layer's trainable weights."""

    def present_trace(self) -> Hashable:
        """What stands for the graph that is being traced, on one device. None if ops run now."""

    def follow_backward(self, result: Any) -> Callable[[], Backward] | None:
        """What tells where the backward pass of `result` stands. None if that cannot be seen."""

    def measure(self, layer: Any, call: Callable[[], Any], note: Callable[[int], None]) -> Any:
        """`call()`. `note` gets the peak of it and of its backward, where an allocator can tell."""

    def caches_in(self, result: Any) -> dict[str, int]:
        """The bytes of the caches for generation that `result` holds, by their class's name."""
