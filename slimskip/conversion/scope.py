"""The plans of one model or piece of code from step to step, each checked against its goal."""

import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from slimskip.backends.algorithms.planning.fit import BudgetError
from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.frameworks import warn
from slimskip.backends.interrupts import Undoing
from slimskip.backends.protocols.memory import Memory
from slimskip.backends.sizes import format_bytes
from slimskip.conversion import shortfalls
from slimskip.conversion.goals import tell_watchers
from slimskip.conversion.shared_steps import PlannedCall, combined, joint_peak, shared_step
from slimskip.conversion.steering import Steering

_numbers = itertools.count()
_thread = threading.local()


class Scope:
    """`plan` describes the latest step.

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
        self.is_alone = False  # whether the present call is known to be the only one of its step
        self.is_measured = False
        self.why_no_slabs = ""
        self._has_advised = False
        # The bytes of results that the caller must drop, each with the error if it does not. It is
        # None where that cannot be checked.
        self.drops: list[tuple[int, Callable[[], BudgetError]]] | None = None
        self._number, self._expects_others = next(_numbers), is_part or part_of is not None
        # All automatic budgets draw on the same memory.
        name = "auto" if goal.is_automatic else (part_of, goal)
        self._shared = shared_step(name) if goal.is_automatic or part_of is not None else None
        self._call: PlannedCall | None = None
        self._calls: Sequence[PlannedCall] = ()  # of the latest step, up to this scope's
        self._steering = Steering(goal, self._number, self._shared, self._expects_others)
        # During a call, its plans so far and whether each is new. A gradient inside it ends a plan.
        self._pieces: list[tuple[Summary, bool]] | None = None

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
        # Calls in one graph must be added up, since the free memory shows nothing of them.
        trace = memory.present_trace() if self.goal.is_automatic and not self.is_alone else None
        is_repeated = False
        if (shared := self._shared) is not None:
            self._call = shared.begin(self._number, trace) if is_outermost else None
            is_repeated = self._call is not None and shared.is_repeated(self._call)
        if self.goal.max_bytes is not None:
            if not is_repeated:
                self._steering.look(memory, layer, is_outermost, is_traced=trace is not None)
            self.planner = self._steering.aimed(self.planner)

    def gather_plans(self) -> None:
        """For a call that may make several. Until `end_call` the largest stands for them all."""
        self._pieces = []

    def end_call(self, failed: bool) -> None:
        pieces, self._pieces = self._pieces, None
        if pieces and not failed:
            self._advise(*_largest(pieces))

    def run(self, memory: Memory, layer: Any, call: Callable[[], Any]) -> Any:
        """`call()`, which is a forward pass of `layer` that may be planned."""
        is_outermost, before = not getattr(_thread, "is_in_call", False), self.plan
        self.begin_call(memory, layer, is_outermost)
        if self.goal.max_bytes is not None and is_outermost and not self._expects_others:
            call = partial(memory.measure, layer, call, self._note_peak)
        failed = True
        try:
            with Undoing(partial(setattr, _thread, "is_in_call", not is_outermost)):
                _thread.is_in_call = True
                self.gather_plans()
                result, failed = call(), False
        finally:
            self.end_call(failed)
        if self.plan is not None and self.plan is not before:
            if caches := memory.caches_in(result):
                self.plan = shortfalls.with_caches(self.plan, caches)
            if self._call is not None:
                self._call.plan, self._call.backward = self.plan, memory.follow_backward(result)
        return result

    def _note_peak(self, measured: int) -> None:
        """Given a card's own count, since no plan foresees all the scratch of its libraries."""
        steering, planned = self._steering, self.planner.goal.max_bytes or 0
        if self.plan is None or measured <= planned + steering.unseen_bytes:
            return
        steering.unseen_bytes = max(steering.unseen_bytes, measured - self.plan.peak_bytes)
        if not self.goal.is_automatic:
            warn(
                f"A step of {self.subject} took {format_bytes(measured)}, which is more than its "
                "budget. Later steps set the difference aside, if any plan leaves room for it."
            )

    def on_plan(self, plan: Summary, is_new: bool) -> None:
        goal, steering = self.goal, self._steering
        steering.note_plan(plan)
        if goal.is_automatic:
            plan = replace(plan, automatic_bytes=self.planner.goal.max_bytes)
        self.plan, self._calls = plan, ()
        if self._pieces is not None:
            self._pieces.append((plan, is_new))
            self.plan = _largest(self._pieces)[0]
        if self._shared is not None and self._call is not None:
            self._call.plan, self._calls = self.plan, self._shared.calls
        tell_watchers(self.planner.goal, plan)
        if goal.is_automatic:
            # The room that it leaves is a precaution, so it refuses only what cannot fit at all.
            if plan.peak_bytes > max(plan.automatic_bytes or 0, steering.free_bytes):
                raise self._refusal(plan, plan.peak_bytes)
        elif goal.max_bytes is not None:
            if (peak := max(plan.peak_bytes, joint_peak(self._calls))) > goal.max_bytes:
                raise self._refusal(plan, peak)
            if plan.dropped_bytes:
                refusal = partial(self._refusal, plan, plan.least_if_held)
                if self.drops is None:
                    raise refusal()
                self.drops.append((plan.dropped_bytes, refusal))
        elif self._pieces is None:
            self._advise(plan, is_new)

    def _advise(self, plan: Summary, is_new: bool) -> None:
        if self.goal.max_bytes is not None or not (is_new and self.warns):
            return
        if warning := shortfalls.small_saving(self.subject, self.goal, plan, self.planner.is_part):
            warn(warning)
        elif not self._has_advised and (warning := shortfalls.avoidable_loss(self.subject, plan)):
            self._has_advised = True
            warn(warning)

    def _refusal(self, plan: Summary, peak: int) -> BudgetError:
        subject, budget = self.subject, self.goal.max_bytes or 0
        advice, given = "Raise the budget", f"{budget} ({format_bytes(budget)})"
        if self.goal.is_automatic:
            free = format_bytes(self._steering.free_bytes)
            advice, given = "Free some memory", f"'auto' ({free} is free)"
        elif peak == plan.least_if_held:
            advice += ", let go of the results beside the loss before backward"
        elif peak > plan.peak_bytes:
            subject += ", with the calls before it that share its budget,"
            if any(call.has_share for call in self._calls):
                advice = "Try again, as earlier steps made other calls. Or raise the budget"
        self._steering.start_afresh()
        return shortfalls.refusal(subject, plan, peak, advice, self.why_no_slabs, given)


def _largest(pieces: Sequence[tuple[Summary, bool]]) -> tuple[Summary, bool]:
    return max(pieces, key=lambda piece: piece[0].plain_peak_bytes)
