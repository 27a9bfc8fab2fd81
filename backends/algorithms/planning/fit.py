"""Whether a step would fit, and whether it is worth cutting up. Every strategy asks here.

A strategy counts the bytes that it can see. Its *peak* is that count with a margin, and is what
users are told and what a budget is compared with. A `max_bytes` of None is no budget.
"""

SAVING = 0.2  # without a budget, the share of the peak that is worth another order of the sums
_MARGIN = 103  # per cent, for what no count sees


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
