"""Whether a step would fit, and whether it is worth cutting up. Every strategy asks here.

A strategy counts the bytes that it can see. Its *peak* is that count with a margin, and is what
users are told and what a budget is compared with. A `max_bytes` of None is no budget.
"""

import re
from typing import TYPE_CHECKING

SAVING = 0.2  # without a budget, the share of the peak that is worth another order of the sums
_MARGIN = 103  # per cent, for what no count sees


class BudgetError(ValueError):
    """No plan fits in `max_bytes`. `least_bytes` is the least budget for which one was found."""

    __module__ = "slimskip"  # for tracebacks
    if not TYPE_CHECKING:  # by this AutoGraph knows that it may raise the class anew
        __init__ = Exception.__init__

    @property
    def least_bytes(self) -> int:
        # Keras raises a new error of this class, which keeps only the message.
        return int(found[1]) if (found := re.search(r"at least max_bytes=(\d+)", str(self))) else 0


def peak_of(counted: int) -> int:
    return -(-counted * _MARGIN // 100)


def room_in(max_bytes: int) -> int:
    """The most that may be counted."""
    return max_bytes * 100 // _MARGIN


def fits(peak: int, max_bytes: int | None) -> bool:
    return max_bytes is None or peak <= max_bytes


def is_worth_cutting(whole: int, cut: int, max_bytes: int | None) -> bool:
    """Given the peaks of a step with its large tensors whole, and with them cut up."""
    if max_bytes is None:
        return cut <= (1 - SAVING) * whole
    return not fits(whole, max_bytes) and cut < whole
