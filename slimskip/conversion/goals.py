"""What users ask of a plan, and what they are told when it falls short."""

import contextlib
import itertools
import math
import numbers
import re
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Avoidable, Summary
from slimskip.backends.frameworks import warn
from slimskip.backends.protocols.memory import Memory
from slimskip.backends.sizes import format_bytes, parse_bytes
from slimskip.conversion.budgets import (
    PlannedCall,
    SteadyFigure,
    automatic_budget,
    combined,
    joint_peak,
    shared_step,
)
from slimskip.layers.checks import check_flag, check_mode

LEAST_SAVING = 0.1
_WORTH_A_REMEDY = 0.25  # of the peak
_UNTIL_MEASURED = 1 << 60  # what "auto" stands for outside a step
_numbers = itertools.count()
_thread = threading.local()
_watchers: list[Callable[[Goal, Summary], None]] = []


class BudgetError(ValueError):
    """No plan fits in `max_bytes`. `least_bytes` is the least budget for which one was found."""

    @property
    def least_bytes(self) -> int:
        # Keras raises a new error of this class, which keeps only the message.
        return int(found[1]) if (found := re.search(r"at least max_bytes=(\d+)", str(self))) else 0


def check_goal(mode: object, max_bytes: object, bitwise: bool = False) -> Goal:
    checked = check_mode(mode)
    check_flag("bitwise", bitwise)
    if max_bytes is None:
        return Goal(checked, None, bitwise)
    if checked == "fast":
        raise ValueError(
            'Give `mode="fast"` or `max_bytes`. A budget already takes the least time that fits. '
            "Received: both"
        )
    if isinstance(max_bytes, str) and max_bytes == "auto":
        return Goal(checked, _UNTIL_MEASURED, bitwise, is_automatic=True)
    message = (
        '`max_bytes` must be a positive number of bytes, a text such as "6GiB", or "auto". '
        f"Received: max_bytes={max_bytes!r}"
    )
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, str | numbers.Real):
        raise TypeError(message)
    count = (parse_bytes(max_bytes) or 0) if isinstance(max_bytes, str) else float(max_bytes)
    if not 1 <= count < math.inf:
        raise ValueError(message)
    return Goal(checked, int(count), bitwise)


@contextlib.contextmanager
def watch_goals(note: Callable[[Goal, Summary], None]) -> Iterator[None]:
    """Call `note` with the goal and the plan of each step meanwhile, on any thread."""
    _watchers.append(note)
    try:
        yield
    finally:
        _watchers.remove(note)


class Scope:
    """The plans of one model or one piece of code. `plan` describes the latest step's.

    `goal` is what the user asked for, and `planner.goal` what that means for the present call.

    Args:
        is_part: other parts run between its forward and its backward.
        is_model: it is the whole of a converted model's call, and so may run in slabs.
        part_of: names the model whose budget it shares with that model's other parts.
    """

    def __init__(
        self,
        goal: Goal,
        subject: str,
        *,
        warns: bool = True,
        is_part: bool = False,
        is_model: bool = False,
        part_of: Hashable = None,
    ) -> None:
        self.goal, self.planner, self.subject = goal, Planner(goal, is_part=is_part), subject
        self.warns, self.is_model = warns, is_model
        self._plan: Summary | None = None
        self._planned_at = -1
        self.batch_size: int | None = None
        self.why_no_slabs = ""
        self._has_advised = False
        # While a call can check that results are dropped: their bytes, and what it raises if not.
        self.drops: list[tuple[int, Callable[[], BudgetError]]] | None = None
        self._number, self._expects_others = next(_numbers), is_part or part_of is not None
        # All automatic budgets draw on the same memory.
        name = "auto" if goal.is_automatic else (part_of, goal)
        self._shared = shared_step(name) if goal.is_automatic or part_of is not None else None
        self._call: PlannedCall | None = None
        self._calls: Sequence[PlannedCall] = ()  # of the latest step, up to this scope's
        self._budget, self._share = SteadyFigure(), SteadyFigure()
        self._free_bytes = 0
        # Of the plans that the planner remembers: the highest peak, and whether any saves memory.
        self._highest_peak, self._has_saved = 0, False

    @property
    def plan(self) -> Summary | None:
        return self._plan

    @plan.setter
    def plan(self, plan: Summary | None) -> None:
        self._plan, self._planned_at = plan, next(_numbers)

    @staticmethod
    def latest_plan(scopes: Iterable["Scope"]) -> Summary | None:
        """That of the latest step of a model with these scopes, over all the calls in that step."""
        planned = {scope._number: scope for scope in scopes if scope.plan}
        latest = max(planned.values(), key=lambda scope: scope._planned_at, default=None)
        if latest is None:
            return None
        calls = [call for call in latest._calls if call.caller in planned]
        if len(calls) > 1:
            return combined(calls)
        if latest._shared is None and not latest.is_model:  # blocks that know nothing of each other
            plans = (x.plan for x in planned.values() if x.plan and not x.is_model)
            return max(plans, key=lambda plan: plan.plain_peak_bytes)
        return latest.plan

    def begin_call(self, memory: Memory, layer: Any, is_outermost: bool = True) -> None:
        """Set the planner's goal. Only an outermost call counts as a part of the step."""
        if (shared := self._shared) is None:
            return
        self._call = shared.begin(self._number) if is_outermost else None
        budget = self.planner.goal.max_bytes
        if budget is None or (self._call is not None and shared.is_repeated(self._call)):
            return
        if self.goal.is_automatic and (is_outermost or budget == _UNTIL_MEASURED):
            self._free_bytes = memory.free_bytes(layer)
            trained = memory.trained_bytes(layer) if self.plan is None else None
            room = automatic_budget(self._free_bytes, trained)
            if (budget := self._budget.follow(room)) != self.planner.goal.max_bytes:
                self._share = SteadyFigure()
        self._aim_at(self.goal._replace(max_bytes=budget, share_bytes=self._share_of(budget)))

    def run(self, memory: Memory, layer: Any, call: Callable[[], Any]) -> Any:
        """`call()`, which is a forward pass of `layer` that may be planned."""
        if self._shared is None:
            return call()
        is_outermost = not getattr(_thread, "is_in_call", False)
        self.begin_call(memory, layer, is_outermost)
        try:
            _thread.is_in_call = True
            result = call()
        finally:
            _thread.is_in_call = not is_outermost
        if self._call is not None and self._call.plan is not None:
            self._call.backward = memory.follow_backward(result)
        return result

    def _share_of(self, budget: int) -> int | None:
        assert self._shared is not None
        # Round a part there may be code that no plan counts, and that needs free memory too.
        usable = budget // 2 if self.goal.is_automatic and self._expects_others else budget
        if (share := self._shared.share_of(self._number, usable)) is not None:
            return None if share == budget else self._share.follow(share)
        if not self._expects_others:
            return None
        # A traced step is planned only once, so it has to keep everything if memory abounds.
        return max(1, self.goal.is_automatic * (usable - self._shared.held_bytes()) // 4)

    def _aim_at(self, goal: Goal) -> None:
        """Remembered plans stay, unless they take too much, or may save more than is needed."""
        if goal == self.planner.goal:
            return
        old, new = (x.share_bytes or x.max_bytes or 0 for x in (self.planner.goal, goal))
        peak = self._highest_peak
        is_too_high = peak > (goal.max_bytes or 0) or (new < old and peak > new)
        if is_too_high or (new > old and self._has_saved):
            is_part = self.planner.is_part
            self.planner = type(self.planner)(goal)
            self.planner.is_part = is_part
            self._highest_peak, self._has_saved = 0, False
        self.planner.goal = goal

    def on_plan(self, plan: Summary, is_new: bool) -> None:
        goal = self.planner.goal
        self._highest_peak = max(self._highest_peak, plan.peak_bytes)
        self._has_saved |= bool(plan.recomputed or plan.rows or plan.slabs)
        if goal.is_automatic:
            plan = replace(plan, automatic_bytes=goal.max_bytes)
        self.plan, self._calls = plan, ()
        if self._shared is not None and self._call is not None:
            self._call.plan, self._calls = plan, self._shared.calls
        for note in _watchers:
            note(goal, plan)
        if goal.is_automatic:
            # Its allowances are guesses, so it refuses only what cannot fit at all.
            if plan.peak_bytes > max(goal.max_bytes or 0, self._free_bytes):
                raise self._refusal(plan, plan.peak_bytes)
        elif goal.max_bytes is not None:
            if (peak := max(plan.peak_bytes, joint_peak(self._calls))) > goal.max_bytes:
                raise self._refusal(plan, peak)
            if plan.dropped_bytes:
                refusal = partial(self._refusal, plan, plan.least_if_held)
                if self.drops is None:
                    raise refusal()
                self.drops.append((plan.dropped_bytes, refusal))
        elif is_new and self.warns and not self._saves(plan):
            advice = ' mode="lean" may save more.' if goal.mode == "fast" else ""
            warn(
                f"Recomputing saves less than {LEAST_SAVING:.0%} of the memory of {self.subject}."
                f"{_largest_obstacle(plan)}{advice} Results are unchanged."
            )
        elif is_new and self.warns and not self._has_advised and (remedy := _remedy(plan)):
            self._has_advised = True
            warn(f"Much of the saving of {self.subject} is lost.{remedy} Results are unchanged.")

    def _saves(self, plan: Summary) -> bool:
        """A part also saves by keeping less while other parts run, which its peak does not show."""
        is_lower = plan.peak_bytes <= (1 - LEAST_SAVING) * plan.plain_peak_bytes
        return is_lower or (self.planner.is_part and plan.recomputed > 0)

    def _refusal(self, plan: Summary, peak: int) -> BudgetError:
        subject, budget = self.subject, self.goal.max_bytes or 0
        advice, given = "Raise the budget", f"{budget} ({format_bytes(budget)})"
        if self.goal.is_automatic:
            advice, given = "Free some memory", f"'auto' ({format_bytes(self._free_bytes)} is free)"
        elif peak == plan.least_if_held:
            advice += ", let go of the results beside the loss before backward"
        elif peak > plan.peak_bytes:
            subject += ", with the calls before it that share its budget,"
            if any(call.has_share for call in self._calls):
                advice = "Try again, as earlier steps made other calls. Or raise the budget"
        if self._shared is not None:
            self._shared.start_afresh()
            self._budget, self._share = SteadyFigure(), SteadyFigure()
        slabs = f" It cannot run in slabs, because {self.why_no_slabs}." * bool(self.why_no_slabs)
        return BudgetError(
            f"This step of {subject} needs at least max_bytes={peak} "
            f"({format_bytes(peak)}). {advice}, or use a smaller batch."
            f"{_largest_obstacle(plan)}{slabs} Received: max_bytes={given}"
        )


def _largest_obstacle(plan: Summary) -> str:
    """Or one that the user can remove. The model's own checkpointing keeps little, yet decides."""
    large = [(why, size) for why, size in plan.kept[:1] if size > LEAST_SAVING * plan.peak_bytes]
    return _sentence([each for each in plan.kept if isinstance(each[0], Avoidable)] or large)


def _remedy(plan: Summary) -> str:
    large = (each for each in plan.kept if each[1] > _WORTH_A_REMEDY * plan.peak_bytes)
    return _sentence([each for each in large if isinstance(each[0], Avoidable)])


def _sentence(kept: list[tuple[str, int]]) -> str:
    return "".join(f" {format_bytes(size)} must be kept, because {why}." for why, size in kept[:1])
