"""Plans that are remembered from step to step."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from slimskip.backends.algorithms.planning import fit
from slimskip.backends.algorithms.planning.graph import Graph
from slimskip.backends.algorithms.planning.search import Goal, Plan, make_plan

MOST_PLANS = 16
_SMALL = 1 << 16  # bytes; such a value may shrink by any factor without calling for a new plan


class Known(NamedTuple):
    """A plan, and its step: each value's kind and size, and a digest of the whole structure.

    `extra` is the graph's: what the step held besides its values.
    """

    plan: Plan
    kinds: Sequence[Hashable]
    sizes: Sequence[int]
    structure: int
    kept: frozenset[int]
    extra: int

    def peak_with(self, extra: int) -> int:
        """The peak of a step that follows this plan, and holds `extra` besides its values."""
        return self.plan.peak + max(0, extra - self.extra)


class Planner:
    """A plan serves every step with the same ops, down to half the sizes.

    Under a budget no value may be larger than planned. Without one, it may be twice as large.
    """

    def __init__(self, goal: Goal, *, is_part: bool = False) -> None:
        self.goal, self.is_part = goal, is_part
        self.known: list[Known] = []  # the most recent first
        self._growth = 2 if goal.max_bytes is None else 1

    def suits(self, known: Known, value: int, kind: Hashable, size: int) -> bool:
        if value >= len(known.kinds) or known.kinds[value] != kind:
            return False
        planned = known.sizes[value]
        return planned - _SMALL <= 2 * size and size <= self._growth * planned

    def guesses(self, kinds: Sequence[Hashable], sizes: Sequence[int]) -> list[Known]:
        """The plans for steps that begin with these values."""
        values = list(enumerate(zip(kinds, sizes, strict=True)))[::-1]
        return [k for k in self.known if all(self.suits(k, at, *each) for at, each in values)]

    def plan_for(
        self,
        kinds: Sequence[Hashable],
        sizes: Sequence[int],
        structure: int,
        extra: int,
        describe: Callable[[], Graph],
    ) -> tuple[Known, bool]:
        """The plan for a finished forward pass, and whether it is new."""
        alike = (k for k in self.guesses(kinds, sizes) if k.structure == structure)
        # One that does not fit serves only the very step for which no better plan was found.
        serving = (k for k in alike if self.fits(k, extra) or (k.sizes, k.extra) == (sizes, extra))
        found = next(serving, None)
        is_new = found is None
        if found is None:
            graph = describe()
            plan, end = make_plan(graph, self.goal, is_part=self.is_part), len(graph.ops)
            kept = frozenset(value for value, held in plan.leases.items() if held[0][0] == end)
            found = Known(plan, kinds, sizes, structure, kept, extra)
        self.known = [found, *(k for k in self.known if k is not found)][:MOST_PLANS]
        return found._replace(plan=found.plan._replace(peak=found.peak_with(extra))), is_new

    def fits(self, known: Known, extra: int) -> bool:
        return fit.fits(known.peak_with(extra), self.goal.max_bytes)
