"""The goal that a planner gets for each call, if the user's budget is not the whole story.

It may be less than the user's number, because other calls share that, or because an allocator has
shown that a step takes more than was counted. For `"auto"` it follows the free memory.
"""

from collections import deque
from collections.abc import Hashable
from typing import Any

from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.protocols.memory import Memory
from slimskip.conversion.shared_steps import SharedStep

UNTIL_MEASURED = 1 << 60  # what "auto" stands for outside a step
_USABLE = 0.85  # of the free memory; the rest is for fragmentation, and for a loss outside the plan
_OPTIMISER_STATES = 2  # for each weight, as Adam has
_FIRST_STEP_BYTES = 64 << 20  # for the kernels and the threads that libraries have yet to start


class SteadyFigure:
    """Follows a number of bytes from below, and seldom moves, since a move may cost a new plan.

    It falls at once. It rises only when several readings in a row were much higher: memory that is
    free before every fourth step, as when gradients are accumulated, is of no use.
    """

    def __init__(self) -> None:
        self._readings = deque[int](maxlen=8)
        self._figure = 0

    def follow(self, reading: int) -> int:
        self._readings.append(reading)
        least = min(self._readings)
        if least < self._figure:
            self._figure = max(1, int(0.95 * least))
        elif least > 1.25 * self._figure:
            self._figure = least
        return self._figure


class Steering:
    """For one caller under a budget.

    Attributes:
        free_bytes: what "auto" found free at its latest look.
        unseen_bytes: the most by which a step has exceeded its expected peak.
    """

    def __init__(
        self, goal: Goal, caller: Hashable, step: SharedStep | None, expects_others: bool
    ) -> None:
        self._goal, self._caller, self._step = goal, caller, step
        self._expects_others = expects_others
        self.free_bytes = self.unseen_bytes = 0
        self._budget = goal.max_bytes or 0
        self._steady_budget, self._steady_share = SteadyFigure(), SteadyFigure()
        self._has_stepped = self._is_traced = False
        self._held_at_look = 0  # by the step's earlier calls, and so missing from `free_bytes`
        # Of the plans that the planner remembers: the highest peak, and whether any saves memory.
        self._highest_peak, self._has_saved = 0, False

    def look(self, memory: Memory, layer: Any, is_outermost: bool, is_traced: bool) -> None:
        """Set an automatic budget. A call inside another finds little free, and looks once."""
        if not self._goal.is_automatic or not (is_outermost or self._budget == UNTIL_MEASURED):
            return
        self._is_traced = is_traced
        self._held_at_look = 0 if is_traced or self._step is None else self._step.held_bytes()
        self.free_bytes = room = memory.free_bytes(layer)
        if not self._has_stepped:
            room -= _OPTIMISER_STATES * memory.trained_bytes(layer) + _FIRST_STEP_BYTES
        if (budget := self._steady_budget.follow(max(1, int(_USABLE * room)))) != self._budget:
            self._budget, self._steady_share = budget, SteadyFigure()

    def aimed(self, planner: Planner) -> Planner:
        """`planner` with the present goal, or a new one if its plans no longer suit that."""
        budget = max(1, self._budget - self.unseen_bytes)
        goal = self._goal._replace(max_bytes=budget, share_bytes=self._share_of(budget))
        if goal == planner.goal:
            return planner
        old, new = (x.share_bytes or x.max_bytes or 0 for x in (planner.goal, goal))
        may_not_fit = self._highest_peak > (new if new < old else budget)
        could_be_faster = new > old and self._has_saved
        if may_not_fit or could_be_faster:
            is_part, planner = planner.is_part, type(planner)(goal)
            planner.is_part, self._highest_peak, self._has_saved = is_part, 0, False
        planner.goal = goal
        return planner

    def note_plan(self, plan: Summary) -> None:
        self._has_stepped = True
        self._highest_peak = max(self._highest_peak, plan.peak_bytes)
        self._has_saved |= bool(plan.recomputed or plan.rows or plan.slabs)

    def start_afresh(self) -> None:
        """After a step that did not fit, since the user may free memory before the next."""
        self._steady_budget, self._steady_share = SteadyFigure(), SteadyFigure()
        if self._step is not None:
            self._step.start_afresh()

    def _share_of(self, budget: int) -> int | None:
        """`Goal.share_bytes`. None is the whole budget, and 1 is as little as possible."""
        if self._step is None:
            return None
        if not self._goal.is_automatic:
            share = self._step.share_of(self._caller, budget)
            return 1 if share is None else self._steady(share, budget)
        # Between the parts of a model there may be code that no plan counts.
        usable = budget // 2 if self._expects_others else budget
        left = max(1, usable - max(0, self._step.held_bytes() - self._held_at_look))
        if (share := self._step.share_of(self._caller, usable)) is not None:
            return left if left < share else self._steady(share, budget)
        # It is not known how many calls follow, so each leaves room for more. It does not keep as
        # little as possible, since a traced step is planned only once.
        if self._expects_others:
            return max(1, left // 4)
        return max(1, left // 2) if left < usable or self._is_traced else None

    def _steady(self, share: int, budget: int) -> int | None:
        return None if share == budget else self._steady_share.follow(share)
