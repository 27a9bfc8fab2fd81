"""The planned calls that wait for one backward pass, and how they share a budget.

`encode` and `decode` are planned one after the other, but the first holds what it keeps while the
second runs. The first step cannot know what is to come, so each call keeps little. Later steps
divide the room that this left among the calls, in proportion to what each takes in plain code.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.protocols.memory import Backward


@dataclass(eq=False)
class PlannedCall:
    """One call in a step. `caller` is the same for all calls of one module or piece of code.

    `trace` is the same for all calls that are traced into one graph, and None for any other.
    """

    caller: Hashable
    has_share: bool
    trace: Hashable = None
    plan: Summary | None = None
    backward: Callable[[], Backward] | None = None  # where the framework can tell

    def stands(self, where: Backward) -> bool:
        return self.backward is not None and self.backward() == where


class _Share(NamedTuple):
    """A caller's part of a step, with that step's peak in plain code and with little kept."""

    part: float
    plain_bytes: int
    least_bytes: int


class SharedStep:
    """The calls that wait for one backward pass, and the shares that earlier steps found."""

    def __init__(self) -> None:
        self.calls: list[PlannedCall] = []
        self._shares: dict[Hashable, _Share] = {}

    def begin(self, caller: Hashable, trace: Hashable) -> PlannedCall:
        calls = [call for call in self.calls if call.plan is not None]
        if calls and _have_ended(calls, caller, trace):
            if any(x.backward is None or x.stands("begun") for x in calls):
                self._learn(calls)
            calls = []
        call = PlannedCall(caller, caller in self._shares, trace)
        self.calls = [*(x for x in calls if not x.stands("dropped")), call]
        return call

    def is_repeated(self, call: PlannedCall) -> bool:
        return any(x.caller == call.caller for x in self.calls if x is not call)

    def held_bytes(self) -> int:
        return sum(_held(call.plan) for call in self.calls if call.plan is not None)

    def share_of(self, caller: Hashable, budget: int) -> int | None:
        """The peak that this caller should keep to. None until a step has shown who else calls."""
        if (share := self._shares.get(caller)) is None:
            return None
        is_ample = share.part == 1 or share.plain_bytes <= budget
        return max(1, int(share.part * (budget if is_ample else budget - share.least_bytes)))

    def start_afresh(self) -> None:
        """After a step that did not fit. The next keeps as little as the first did."""
        self.calls, self._shares = [], {}

    def _learn(self, calls: Sequence[PlannedCall]) -> None:
        """Each caller keeps its share of the largest step that it has been in."""
        sizes: dict[Hashable, list[int]] = {}
        for call in calls:
            assert call.plan is not None
            sizes.setdefault(call.caller, []).append(max(1, call.plan.plain_peak_bytes))
        plain = sum(map(sum, sizes.values()))
        known = [self._shares[x.caller].least_bytes for x in calls if x.caller in self._shares]
        least = max(known) if len(known) == len(calls) else joint_peak(calls)
        for caller, own in sizes.items():
            if caller not in self._shares or plain > self._shares[caller].plain_bytes:
                self._shares[caller] = _Share(sum(own) / len(own) / plain, plain, least)


def _have_ended(calls: Sequence[PlannedCall], next_caller: Hashable, trace: Hashable) -> bool:
    """Where backward cannot be seen, a step ends with its graph, or when a caller calls again."""
    if trace is not None or calls[0].trace is not None:
        return calls[0].trace != trace
    is_again = any(x.backward is None and x.caller == next_caller for x in calls)
    return is_again or calls[0].stands("dropped") or any(x.stands("begun") for x in calls)


def _held(plan: Summary) -> int:
    return plan.held_bytes or plan.peak_bytes


def joint_peak(calls: Sequence[PlannedCall]) -> int:
    """Each call runs beside what the earlier ones hold, and what the later ones have left.

    Calls of one module add to the same gradients, so those count once.
    """
    plans = [(call.caller, call.plan) for call in calls if call.plan is not None]
    peak, held, left = 0, sum(_held(plan) for _, plan in plans), 0
    finished: set[Hashable] = set()
    for caller, plan in reversed(plans):
        held -= _held(plan)
        peak = max(peak, held + plan.peak_bytes + left)
        left += plan.left_bytes * (caller not in finished)
        finished.add(caller)
    return peak


def combined(calls: Sequence[PlannedCall]) -> Summary:
    """One summary for the plans of a step's calls."""
    plans = [call.plan for call in calls if call.plan is not None]
    plain = sum(plan.plain_peak_bytes for plan in plans)
    kept = sum((Counter(dict(plan.kept)) for plan in plans), Counter[str]())
    return replace(
        plans[-1],
        peak_bytes=joint_peak(calls),
        plain_peak_bytes=plain,
        recomputed=sum(x.recomputed * x.plain_peak_bytes for x in plans) / max(1, plain),
        kept=tuple(kept.most_common()),
        slabs=tuple(dict.fromkeys(each for plan in plans for each in plan.slabs)),
        rows=tuple(dict.fromkeys(each for plan in plans for each in plan.rows)),
        held_bytes=sum(map(_held, plans)),
        left_bytes=sum({x.caller: x.plan.left_bytes for x in calls if x.plan}.values()),
    )


_steps = weakref.WeakValueDictionary[Hashable, SharedStep]()


def shared_step(name: Hashable) -> SharedStep:
    """The same one for each `name`, for as long as anyone holds it."""
    return _steps.setdefault(name, SharedStep())
