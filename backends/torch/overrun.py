"""A forward pass whose own code holds more than its budget, so that no plan can fit.

Only the end of the pass shows the least budget, which the error should name. So the pass goes on
while the device has memory to spare, and is stopped before the process could be killed.
"""

import contextlib
from collections.abc import Mapping

import torch

from slimskip.backends.algorithms.planning.fit import BudgetError, peak_of
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.sizes import format_bytes
from slimskip.backends.torch import memory

_NEXT_OP = 3  # times the largest tensor so far


class Overrun:
    """Call `check` before an op, if a device holds more than `limit`."""

    def __init__(self, goal: Goal) -> None:
        self._goal, self.limit = goal, goal.max_bytes or 0

    def check(self, alive: Mapping[torch.device, int], largest: int) -> None:
        """`alive` has the bytes that the pass holds, and `largest` those of one tensor."""
        device, held = max(alive.items(), key=lambda each: each[1])
        free = None
        with contextlib.suppress(ImportError, AttributeError, RuntimeError):  # it cannot be seen
            free = memory.free_on(device)
        if free is None:
            self.limit = 2 * held
            return
        # Under a fixed budget it takes no more than half of what was there for it.
        spare = free - _NEXT_OP * largest - (0 if self._goal.is_automatic else held)
        if spare < 0:
            least = peak_of(held)
            raise BudgetError(
                f"This step needs at least max_bytes={least} ({format_bytes(least)}), and probably "
                "more. Its forward code itself holds that much, and was stopped because only "
                f"{format_bytes(free)} is free. Let go of tensors sooner, or use a smaller batch. "
                f"Received: max_bytes={self._goal.given_bytes!r}"
            )
        self.limit = held + spare // 2
