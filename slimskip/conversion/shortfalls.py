"""What users are told when a plan saves little, or does not fit."""

from dataclasses import replace

from slimskip.backends.algorithms.planning.fit import BudgetError
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Avoidable, Summary
from slimskip.backends.sizes import format_bytes

LEAST_SAVING = 0.1
_WORTH_A_REMEDY = 0.25  # of the peak


def small_saving(subject: str, goal: Goal, plan: Summary, is_part: bool) -> str:
    """A warning, or nothing. A part also saves by keeping less while other parts run."""
    is_lower = plan.peak_bytes <= (1 - LEAST_SAVING) * plan.plain_peak_bytes
    if is_lower or (is_part and plan.recomputed > 0):
        return ""
    advice = ' mode="lean" may save more.' if goal.mode == "fast" else ""
    return (
        f"Recomputing saves less than {LEAST_SAVING:.0%} of the memory of {subject}."
        f"{_largest_obstacle(plan)}{advice} Results are unchanged."
    )


def avoidable_loss(subject: str, plan: Summary) -> str:
    """A warning, if much is kept for a reason that the user can remove. Or else nothing."""
    large = (each for each in plan.kept if each[1] > _WORTH_A_REMEDY * plan.peak_bytes)
    remedy = _sentence([each for each in large if isinstance(each[0], Avoidable)])
    return remedy and f"Much of the saving of {subject} is lost.{remedy} Results are unchanged."


def refusal(
    subject: str, plan: Summary, peak: int, advice: str, why_no_slabs: str, given: str
) -> BudgetError:
    slabs = why_no_slabs and f" It cannot run in slabs, because {why_no_slabs}."
    return BudgetError(
        f"This step of {subject} needs at least max_bytes={peak} ({format_bytes(peak)}). {advice}, "
        f"or use a smaller batch.{_largest_obstacle(plan)}{slabs} Received: max_bytes={given}"
    )


def with_caches(plan: Summary, caches: dict[str, int]) -> Summary:
    """`caches` has the bytes that the model's result holds for generation, by their class."""
    why = "the model returns it in a `{}`. Pass `use_cache=False` while training"
    kept = [*plan.kept, *((Avoidable(why.format(name)), size) for name, size in caches.items())]
    return replace(plan, kept=tuple(sorted(kept, key=lambda each: -each[1])))


def _largest_obstacle(plan: Summary) -> str:
    """One that the user can remove comes first, since even a small one may decide the peak."""
    large = [(why, size) for why, size in plan.kept[:1] if size > LEAST_SAVING * plan.peak_bytes]
    return _sentence([each for each in plan.kept if isinstance(each[0], Avoidable)] or large)


def _sentence(kept: list[tuple[str, int]]) -> str:
    return "".join(f" {format_bytes(size)} must be kept, because {why}." for why, size in kept[:1])
