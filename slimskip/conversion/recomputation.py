"""`recompute`, which plans any torch code as `convert` plans a model."""

import functools
import inspect
import sys
from collections.abc import Hashable
from types import FrameType
from typing import cast

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.frameworks import require
from slimskip.backends.interrupts import Temporary
from slimskip.conversion import policy
from slimskip.conversion.goals import check_goal
from slimskip.conversion.scope import Scope
from slimskip.layers.checks import Mode

_SUBJECT = "the code in `recompute()`"


def recompute(
    mode: Mode = "lean", *, max_bytes: int | str | None = None, bitwise: bool = False
) -> "Recomputation":
    """Use as `with slimskip.recompute():` round a forward pass in torch, and run backward after it.

    Args:
        mode: "lean" (least memory), "fast" (recomputes only what is nearly free) or "plain".
        max_bytes: instead of a mode, the most that forward and backward may take, as a number, a
            text such as "6GiB", or "auto" for what the device has left. As little as possible is
            then recomputed.
        bitwise: only recompute, so that no sum is taken in another order than in plain code.

    Raises:
        BudgetError: at the end of the block, if no plan fits. It names the least budget that does.
    """
    if "torch" in sys.modules:  # the compiler can trace neither `require` nor `check_goal`
        from slimskip.conversion.torch.compiled_code import InCompiledCode, is_compiler_on

        if is_compiler_on():
            options = mode, max_bytes, bitwise
            return cast(Recomputation, InCompiledCode(Recomputation, options, _SUBJECT))
    goal = check_goal(mode, max_bytes, bitwise)
    require("torch")
    return Recomputation(goal, inspect.currentframe().f_back)  # type: ignore[union-attr]


class Recomputation(Temporary):
    """What `recompute` returns. Each place in the code remembers its own plans."""

    def __init__(self, goal: Goal, caller: FrameType | None) -> None:
        self._goal, self._place = goal, caller and (caller.f_code.co_filename, caller.f_lineno)
        self._steps: dict[int, Temporary] = {}  # by depth, as it may be entered inside itself
        self._scope: Scope | None = None

    @property
    def plan(self) -> Summary | None:
        """The latest step's plan, once the block has ended."""
        return None if self._scope is None else self._scope.plan

    def begin(self) -> None:
        from slimskip.backends.torch.replay.admission import can_plan
        from slimskip.backends.torch.replay.watching.writes import watching_writes

        if can_plan(self._goal.mode, _SUBJECT, True):
            self._scope = _scope_at(self._place, self._goal)
            step: object = policy.block_of_code(self._scope)
        else:
            step = watching_writes()
        if isinstance(step, Temporary):
            self._steps[self.depth] = step
            step.begin()

    def end(self, failed: bool) -> None:
        if self.depth in self._steps:
            self._steps[self.depth].end(failed)
            del self._steps[self.depth]
            if self._scope is not None and not self._steps:
                self._scope.end_call(failed)


@functools.lru_cache(maxsize=64)
def _scope_at(place: Hashable, goal: Goal) -> Scope:
    return Scope(goal, _SUBJECT)
