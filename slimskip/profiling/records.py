"""What a recorder hands back, in terms of no framework."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, Protocol

Phase = Literal["forward", "backward"]

NO_LAYER = "(outside any layer)"
OPTIMIZER = "(optimizer)"
REPLAYED = "_again"  # in the name of an op that a TensorFlow graph runs a second time
XLA_OP = "XLA program"
SCOPE_PREFIX = "slimskip.layer."


@dataclass(frozen=True, slots=True)
class Allocation:
    """One block of memory. Times are seconds; `end` is None if it outlived the step."""

    nbytes: int
    start: float
    end: float | None = None
    layer: str = NO_LAYER
    op: str = ""
    phase: Phase = "forward"
    shape: tuple[int, ...] | None = None
    dtype: str | None = None

    def describe(self) -> str:
        if self.shape is None:
            return self.op or "unknown"
        return f"{self.op} {self.dtype}[{', '.join(map(str, self.shape))}]".strip()


@dataclass
class Recording:
    """Allocations by device, with times counted from the recorder's start."""

    framework: str
    seconds: float
    devices: dict[str, list[Allocation]] = field(default_factory=dict)
    blind_spots: list[str] = field(default_factory=list)
    # What else this framework may have put on the heap, each as a phrase.
    untracked: list[str] = field(default_factory=list)
    # Whether autograd recorded the forward pass, which keeps its intermediates alive.
    kept_graph: bool = False
    events: int = 0


class AllocationRecorder(Protocol):
    """Starts when it is made."""

    def scope(self, index: int) -> AbstractContextManager[object]:
        """Charge what is allocated inside to the layer name with this index."""

    def stop(self, result: object) -> None:
        """`result` is the step's return value, whose shapes no later op would reveal."""

    def read(self, layer_names: Sequence[str]) -> Recording: ...
