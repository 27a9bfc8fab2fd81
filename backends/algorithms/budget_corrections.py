"""Keeping a budget by a compiler's own count of a step's memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, TypeVar

from slimskip.backends.algorithms.planning import fit
from slimskip.backends.algorithms.planning.fit import BudgetError
from slimskip.backends.algorithms.planning.summary import Summary

# A budget of so many times plain code's expected peak is not worth a second compilation.
_AMPLE = 8
_CORRECTIONS = 2


class Measurable(Protocol):
    def measure(self) -> int | None:
        """Its peak, if the compiler tells."""


Step = TypeVar("Step", bound=Measurable)


def is_ample(budget: int, plan: Summary) -> bool:
    return _AMPLE * plan.plain_peak_bytes <= budget


def compiled_within(
    budget: int, trace: Callable[[int], tuple[Step, Summary | None]]
) -> tuple[Step, Summary] | None:
    """The step, and its plan with the compiler's own peak. That exceeds `budget` only if none fits.

    A compiler orders and fuses ops as it likes, so a plan can only guess. `trace(aim)` traces the
    step with a plan for that many bytes. We lower the aim until the compiled step fits. The result
    is None if the step has no plan, or if the compiler does not tell.
    """
    aim, corrections = budget, _CORRECTIONS
    while True:
        try:
            step, plan = trace(aim)
        except BudgetError as refusal:
            step, plan = trace(refusal.least_bytes)
        if plan is not None and is_ample(budget, plan):
            return step, plan
        if plan is None or (measured := step.measure()) is None:
            return None
        is_least = plan.peak_bytes > aim
        if (peak := fit.peak_of(measured)) <= budget or is_least or corrections < 0:
            return step, replace(plan, peak_bytes=peak)
        aim = max(1, fit.room_in(plan.peak_bytes * budget // peak)) if corrections else 1
        corrections -= 1
