"""Following a remembered plan while a forward pass is under way.

A step need not be the one that was planned. Its forward pass keeps the values that correspond to
those of the plan. If no plan then serves it as it is, the plan is *carried over*: one walk, in
place of a search, schedules the backward pass from what has been kept.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Generic

from slimskip.backends.algorithms.planning import fit
from slimskip.backends.algorithms.planning.graph import Graph, Op
from slimskip.backends.algorithms.planning.landmarks import Landmarks, Name, is_weight
from slimskip.backends.algorithms.planning.leases import Value
from slimskip.backends.algorithms.planning.planner import Known, Planner, Scale, kept_by
from slimskip.backends.algorithms.planning.search import carry_over

# One walk does worse than a search. Without a budget it may aim this much higher, and end up there.
_HIGHER_AIM, _HIGHER_PEAK = 1.1, 1.15
_MORE_WORK = 0.3  # forward passes; a walk that repeats so much more than its plan fares poorly
_AMPLE = 0.1  # of an automatic budget, which a step without a plan may fill with what it keeps
_SIGNIFICANT = 0.1  # of the largest value; the growth of a smaller one says little of the rest

_structure_of = attrgetter("reads", "makes", "replayable", "saves", "gradients", "device")


class Forecast(Generic[Value]):
    """Numbers the values as they are made. `guess` is the plan that is being followed.

    `is_guarded`: under a budget, the caller calls `make_room` before each op. Otherwise nothing
    is kept once the step exceeds the planned one.
    """

    def __init__(self, planner: Planner, *, is_guarded: bool = False) -> None:
        self.planner = planner
        self.guess: Known | None = next(iter(planner.known), None)
        self.kinds: list[Hashable] = []
        self.sizes: list[int] = []
        self.extra = 0
        self.is_strained = False  # whether the step has held more than its plan allowed for
        self._may_stray = is_guarded or planner.goal.max_bytes is None
        self._landmarks: Landmarks | None = None  # once the step has strayed from every plan
        self._is_ample = planner.goal.is_automatic  # until the step shows otherwise
        self._weights_by_size: dict[int, Hashable] = {}
        self._place = -1  # in the guess, of the latest value that it has
        self._wanted: set[int] = set()  # the values whose counterparts the guess keeps
        self._growth, self._largest_extra = 1.0, 0
        self._kept: list[weakref.ref[Value]] = []
        self._let_go: set[int] = set()  # values that could have been kept

    def number(self, kind: Hashable, size: int) -> int:
        index, guess = len(self.sizes), self.guess
        self.kinds.append(kind)
        self.sizes.append(size)
        if guess is None:
            return index
        is_same = index < len(guess.sizes) and guess.sizes[index] == size
        if is_same and guess.kinds[index] == kind and self._landmarks is None:
            self._place = index
            if index in guess.kept:
                self._wanted.add(index)
        else:
            self._find_counterpart(index, kind, size)
        return index

    def _find_counterpart(self, index: int, kind: Hashable, size: int) -> None:
        assert self.guess is not None
        if self._landmarks is None and not self.planner.suits(self.guess, index, kind, size):
            self._guess_again()
        if (guess := self.guess) is None:
            return
        place = index if self._landmarks is None else guess.places.get(self._name(kind, size))
        if place is not None:
            self._place, planned = place, guess.sizes[place]
            if size > self._growth * planned and planned > _SIGNIFICANT * guess.scale.largest:
                self._growth = size / planned
            if place in guess.kept:
                self._wanted.add(index)

    def _guess_again(self) -> None:
        other = self.planner.guess(self.kinds, self.sizes)
        if not self._may_stray:
            self.follow(other)
        elif other is not None:
            self.guess = other
        else:
            self.guess, self._landmarks = self.planner.nearest(self.kinds, self.sizes), Landmarks()
            self._place = -1
            for kind, size in zip(self.kinds[:-1], self.sizes, strict=False):
                self._place = self.guess.places.get(self._name(kind, size), self._place)

    def _name(self, kind: Hashable, size: int) -> Name:
        """A weight that the plan lacks, as an idle expert's, passes for the last of its size."""
        assert self.guess is not None and self._landmarks is not None
        if is_weight(kind) and self.guess.has_weight(kind):
            self._weights_by_size[size] = kind
        elif is_weight(kind):
            kind = self._weights_by_size.get(size, kind)
        return self._landmarks.name(kind)

    def add_extra(self, size: int) -> None:
        """The step holds so many more bytes besides its values."""
        self.extra += size
        self._largest_extra = max(self._largest_extra, size)
        if not self._may_stray and self.guess and not self.planner.fits(self.guess, self.extra):
            self.follow(None)

    def keeps(self, value: Value) -> bool:
        """Whether to hold it. If the guess turns out wrong, its tensor is taken away again."""
        if value.index in self._wanted:
            self._kept.append(weakref.ref(value))
            return True
        self._let_go.add(value.index)
        return False

    def keeps_if_saved(self, value: Value) -> bool:
        """For one that backward reads. A plan that repeats nothing does so in any step."""
        if self.guess is None:
            if not self._is_ample:
                return False
        elif self._landmarks is None or self.guess.plan.share:
            return False
        self._let_go.discard(value.index)
        self._kept.append(weakref.ref(value))
        return True

    def kept(self) -> list[Value]:
        return [x for reference in self._kept if (x := reference()) and x.tensor is not None]

    def make_room(self, alive: Callable[[], int]) -> None:
        """Let go of kept values until the next op fits. The latest are the easiest to remake."""
        goal = self.planner.goal
        if (guess := self.guess) is None:
            if self._is_ample and alive() > _AMPLE * (goal.share_bytes or goal.max_bytes or 0):
                self._is_ample = False
                self.follow(None)
            return
        needed = self.extra + int(self._growth * guess.needs[self._place + 1])
        needed += self._largest_extra * (self.extra > guess.extra)
        while not fit.fits(fit.peak_of(alive() + needed), goal.max_bytes):
            self.is_strained = True
            if not self._kept:
                break
            if value := self._kept.pop()():
                self._release(value)

    def follow(self, known: Known | None) -> None:
        """Let go of what this plan does not keep. Backward will make what it lacks."""
        self.guess = known
        for value in self.kept():
            if known is None or value.index not in known.kept:
                self._release(value)

    def _release(self, value: Value) -> None:
        value.tensor = None
        self._let_go.add(value.index)

    def structure(self, ops: Sequence[Op], *more: Hashable) -> int:
        kinds = tuple([is_weight(kind) or kind for kind in self.kinds])
        return hash((tuple(map(_structure_of, ops)), kinds, more))

    def plan_for(self, structure: int, describe: Callable[[], Graph]) -> tuple[Known, bool]:
        """The plan for the finished pass, and whether it is new. Only then is `describe` called."""
        step = self.kinds, self.sizes, structure, self.extra
        known, is_new = self.planner.plan_for(*step, describe)
        self.follow(known)
        return known, is_new

    def plan_from_kept(self, structure: int, describe: Callable[[], Graph]) -> tuple[Known, bool]:
        """As `plan_for`, but it makes do with what is kept. `describe` must not let go of that."""
        planner, guess, describe = self.planner, self.guess, functools.cache(describe)
        step = self.kinds, self.sizes, structure, self.extra
        if guess is None or not self.kept():
            return self.plan_for(structure, describe)
        planner.note_use(guess)  # of several plans that serve, it is the one that was followed
        if planner.find(*step) is None and (found := self._make_do(guess, structure, describe)):
            self.follow(found)
            return found, False
        known, is_new = planner.plan_for(*step, describe)
        if not known.kept.isdisjoint(self._let_go) and planner.fits(known, self.extra):
            found = self._carry_over(known, describe(), 1)
            # To make the missing values instead would take up to a whole forward pass.
            known = found if found and found.plan.share < known.plan.share + 1 else known
        self.follow(known)
        return known, is_new

    def _make_do(self, guess: Known, structure: int, describe: Callable[[], Graph]) -> Known | None:
        """None if the step is worth a plan of its own."""
        planner, scale = self.planner, Scale.of(self.kinds, self.sizes)
        mark = structure if planner.goal.max_bytes is None else (structure, *self.sizes)
        was_poor, planner.fared_poorly = planner.fared_poorly, False
        if planner.is_frequent(mark) or not scale.is_near(guess.scale):
            return None
        growth = max(1, scale.total / max(1, guess.scale.total))
        found = self._carry_over(guess, describe(), growth)
        if found and found.plan.share > guess.plan.share + _MORE_WORK:
            # One such step may be an exception, for which a new plan would do no better.
            planner.fared_poorly = not was_poor
            return None if was_poor else found
        return found

    def _carry_over(self, known: Known, graph: Graph, growth: float) -> Known | None:
        goal, planned = self.planner.goal, known.plan.peak
        if goal.max_bytes is None:
            aim, most_bytes = (int(x * growth * planned) for x in (_HIGHER_AIM, _HIGHER_PEAK))
        else:
            aim = most_bytes = min(goal.max_bytes, max(goal.share_bytes or goal.max_bytes, planned))
        graph = graph._replace(kept={value.index for value in self.kept()})
        plan = carry_over(graph, goal, aim)
        if plan is None or plan.peak > most_bytes:
            return None
        return known._replace(plan=plan, kept=kept_by(plan, graph))
