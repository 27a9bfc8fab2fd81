"""Following a remembered plan while a forward pass is under way."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Generic

from slimskip.backends.algorithms.planning.graph import Graph, Op
from slimskip.backends.algorithms.planning.leases import Value
from slimskip.backends.algorithms.planning.planner import Known, Planner


class Forecast(Generic[Value]):
    """Numbers the values as they are made. `guess` is a plan that suits all of them so far."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.guess: Known | None = next(iter(planner.known), None)
        self.kinds: list[Hashable] = []
        self.sizes: list[int] = []
        self.extra = 0
        # Of ops that run again in their own backward: the bytes which that spares, and their cost.
        self.spared = self.repeated = 0
        self._kept: list[weakref.ref[Value]] = []

    def number(self, kind: Hashable, size: int) -> int:
        index = len(self.sizes)
        self.kinds.append(kind)
        self.sizes.append(size)
        if self.guess and not self.planner.suits(self.guess, index, kind, size):
            self.follow(next(iter(self.planner.guesses(self.kinds, self.sizes)), None))
        return index

    def add_extra(self, size: int) -> None:
        """The step holds so many more bytes besides its values."""
        self.extra += size
        if self.guess and not self.planner.fits(self.guess, self.extra):
            self.follow(None)

    def keeps(self, value: Value) -> bool:
        """Whether to hold it. If the guess turns out wrong, its tensor is taken away again."""
        if self.guess is None or value.index not in self.guess.kept:
            return False
        self._kept.append(weakref.ref(value))
        return True

    def kept(self) -> list[Value]:
        return [value for reference in self._kept if (value := reference())]

    def follow(self, known: Known | None) -> None:
        """Let go of what this plan does not keep. Backward will make what it lacks."""
        self.guess = known
        for value in self.kept():
            if known is None or value.index not in known.kept:
                value.tensor = None

    def plan_for(self, ops: Sequence[Op], describe: Callable[[], Graph]) -> tuple[Known, bool]:
        """The plan for the finished pass, and whether it is new. Only then is `describe` called."""
        structure = hash(
            tuple((x.reads, x.makes, x.replayable, x.saves, x.gradients, x.device) for x in ops)
        )
        step = self.kinds, self.sizes, structure, self.extra
        known, is_new = self.planner.plan_for(*step, describe)
        self.follow(known)
        if self.repeated:
            share = known.plan.share + self.repeated / sum(op.cost for op in ops)
            plain = known.plan.plain_peak + self.spared
            known = known._replace(plan=known.plan._replace(plain_peak=plain, share=share))
        return known, is_new
