"""A plan as users see it."""

from collections import Counter
from dataclasses import dataclass

from slimskip.backends.algorithms.planning.search import Plan
from slimskip.backends.sizes import format_bytes


@dataclass(frozen=True)
class Summary:
    """The plan of a step. Print it for a few sentences.

    Attributes:
        peak_bytes: the expected peak of forward and backward.
        plain_peak_bytes: what it would be with nothing recomputed.
        recomputed: the estimated work that backward repeats, in forward passes.
        kept: what could not be recomputed, as (reason, bytes), the largest first.
    """

    peak_bytes: int
    plain_peak_bytes: int
    recomputed: float
    kept: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        lines = [
            f"The expected peak is {format_bytes(self.peak_bytes)}, against "
            f"{format_bytes(self.plain_peak_bytes)} with nothing recomputed.",
            f"Backward repeats {self.recomputed:.0%} of the forward pass's work.",
        ]
        lines += [f"{format_bytes(size)} must be kept, because {why}." for why, size in self.kept]
        return "\n".join(lines)


def summarise(plan: Plan, kept: Counter[str]) -> Summary:
    return Summary(plan.peak, plan.plain_peak, plan.share, tuple((+kept).most_common()))
