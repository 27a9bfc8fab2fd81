"""What users ask of a plan, and what they are told when it falls short."""

import contextlib
import math
import numbers
import re
from collections.abc import Callable, Iterator

from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.frameworks import warn
from slimskip.backends.sizes import format_bytes, parse_bytes
from slimskip.layers.checks import check_flag, check_mode

LEAST_SAVING = 0.1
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
    message = (
        '`max_bytes` must be a positive number of bytes, or a text such as "6GiB". '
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

    Args:
        is_part: other parts run between its forward and its backward.
        is_model: it is the whole of a converted model's call, and so may run in slabs.
    """

    def __init__(
        self,
        goal: Goal,
        subject: str,
        *,
        warns: bool = True,
        is_part: bool = False,
        is_model: bool = False,
    ) -> None:
        self.planner, self.subject = Planner(goal, is_part=is_part), subject
        self.warns, self.is_model = warns, is_model
        self.plan: Summary | None = None
        self.batch_size: int | None = None
        self.why_no_slabs = ""

    def on_plan(self, plan: Summary, is_new: bool) -> None:
        self.plan, goal = plan, self.planner.goal
        for note in _watchers:
            note(goal, plan)
        if goal.max_bytes is not None:
            _enforce_budget(goal.max_bytes, plan, self.subject, self.why_no_slabs)
        elif is_new and self.warns and not self._saves(plan):
            advice = ' mode="lean" may save more.' if goal.mode == "fast" else ""
            warn(
                f"Recomputing saves less than {LEAST_SAVING:.0%} of the memory of {self.subject}."
                f"{_largest_obstacle(plan)}{advice} Results are unchanged."
            )

    def _saves(self, plan: Summary) -> bool:
        """A part also saves by keeping less while other parts run, which its peak does not show."""
        is_lower = plan.peak_bytes <= (1 - LEAST_SAVING) * plan.plain_peak_bytes
        return is_lower or (self.planner.is_part and plan.recomputed > 0)


def _enforce_budget(max_bytes: int, plan: Summary, subject: str, why_no_slabs: str) -> None:
    if plan.peak_bytes > max_bytes:
        slabs = f" It cannot run in slabs, because {why_no_slabs}." * bool(why_no_slabs)
        raise BudgetError(
            f"This step of {subject} needs at least max_bytes={plan.peak_bytes} "
            f"({format_bytes(plan.peak_bytes)}). Raise the budget, or use a smaller batch."
            f"{_largest_obstacle(plan)}{slabs} "
            f"Received: max_bytes={max_bytes} ({format_bytes(max_bytes)})"
        )


def _largest_obstacle(plan: Summary) -> str:
    large = [(why, size) for why, size in plan.kept[:1] if size > LEAST_SAVING * plan.peak_bytes]
    return "".join(f" {format_bytes(size)} must be kept, because {why}." for why, size in large)
