"""A plan as users see it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slimskip.backends.algorithms.planning.graph import Op
from slimskip.backends.algorithms.planning.search import Plan
from slimskip.backends.sizes import format_bytes


class Avoidable(str):
    """A reason to keep tensors that also tells the user how to remove it."""

    __slots__ = ()


@dataclass(frozen=True)
class Summary:
    """The plan of a step. Print it for a few sentences.

    Attributes:
        peak_bytes: the expected peak of forward and backward, on the fullest device.
        plain_peak_bytes: what it would be with nothing recomputed.
        recomputed: the estimated work that backward repeats, in forward passes.
        kept: what could not be recomputed, as (reason, bytes), the largest first.
        assumes: the sizes that were made up, if the step was traced without knowing them.
        slabs: the stages that run in slabs, as (the layer that ends one, how many slabs).
        rows: the wide tensors that never exist whole, as (what makes them, their bytes).
        held_bytes: what stays in memory between forward and backward, or 0 if that is not known.
        left_bytes: what stays after backward, which is the results and the gradients.
        automatic_bytes: the budget that `max_bytes="auto"` chose for this step.
        dropped_bytes: the results beside the loss that must be freed before backward, for the
            budget to hold. `least_if_held` is the budget that the step needs otherwise.
    """

    peak_bytes: int
    plain_peak_bytes: int
    recomputed: float
    kept: tuple[tuple[str, int], ...]
    assumes: str = ""
    slabs: tuple[tuple[str, int], ...] = ()
    rows: tuple[tuple[str, int], ...] = ()
    held_bytes: int = 0
    left_bytes: int = 0
    automatic_bytes: int | None = None
    dropped_bytes: int = 0
    least_if_held: int = 0

    def __str__(self) -> str:
        lines = [
            f"The expected peak is {format_bytes(self.peak_bytes)}, against "
            f"{format_bytes(self.plain_peak_bytes)} with nothing recomputed.",
            f"Backward repeats {self.recomputed:.0%} of the forward pass's work.",
        ]
        if self.automatic_bytes is not None:
            lines += [f'max_bytes="auto" chose a budget of {format_bytes(self.automatic_bytes)}.']
        if self.dropped_bytes:
            lines += [f"The caller must drop {format_bytes(self.dropped_bytes)} of the results."]
        lines += [f"{format_bytes(size)} must be kept, because {why}." for why, size in self.kept]
        lines += [f"These figures are for {self.assumes}."] if self.assumes else []
        if self.slabs:
            lines += ["These stages run in slabs, so their sums are rounded in another order:"]
            lines += [f"  up to {name}, in {count} slabs" for name, count in self.slabs]
        if self.rows:
            lines += ["These are made a few rows at a time, so sums are rounded in another order:"]
            lines += [f"  {name}, {format_bytes(size)}" for name, size in self.rows]
        return "\n".join(lines)


def summarise(plan: Plan, kept: Counter[str]) -> Summary:
    figures = plan.peak, plan.plain_peak, plan.share, tuple((+kept).most_common())
    return Summary(
        *figures,
        held_bytes=plan.held,
        left_bytes=plan.left,
        dropped_bytes=plan.dropped,
        least_if_held=plan.least_if_held,
    )


class InnerPlan(NamedTuple):
    """What the plan inside one op changes, against that op with nothing recomputed."""

    spared: int  # bytes that it does not hold between the passes
    more_scratch: int  # of its backward
    repeated_cost: int


def with_inner_plans(plan: Plan, ops: Sequence[Op], plans: Sequence[InnerPlan]) -> Plan:
    """The step's own plan takes those ops as they are, and so knows nothing of what they save."""
    if not plans:
        return plan
    spared = sum(each.spared for each in plans) - max(each.more_scratch for each in plans)
    repeated = sum(each.repeated_cost for each in plans) / max(1, sum(op.cost for op in ops))
    return plan._replace(plain_peak=plan.plain_peak + max(0, spared), share=plan.share + repeated)


def unreplayable_bytes(
    ops: Sequence[Op], sizes: Sequence[int], obstacles: Mapping[int, str], saved: Iterable[int] = ()
) -> Counter[str]:
    """By reason, for what backward or a replay reads. `saved` adds to what the ops save."""
    found: Counter[str] = Counter()
    if not obstacles:
        return found
    needed = {value for op in ops for value in op.saves}.union(saved)
    for op in reversed(ops):
        if op.replayable and not needed.isdisjoint(op.makes):
            needed.update(op.reads)
    for value in sorted(needed & obstacles.keys()):
        found[obstacles[value]] += sizes[value]
    return found
