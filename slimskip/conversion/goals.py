"""What users ask of a plan."""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.sizes import parse_bytes
from slimskip.conversion.steering import UNTIL_MEASURED
from slimskip.layers.checks import check_flag, check_mode

_watchers: list[Callable[[Goal, Summary], None]] = []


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
        return Goal(checked, UNTIL_MEASURED, bitwise, is_automatic=True)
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


def tell_watchers(goal: Goal, plan: Summary) -> None:
    for note in _watchers:
        note(goal, plan)
