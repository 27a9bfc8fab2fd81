"""A whole step on paper: every op that runs, and how long each optional value lives."""

from dataclasses import dataclass, field

import numpy as np

from slimskip.backends.algorithms.liveness import loads
from slimskip.backends.algorithms.planning.problem import Problem


@dataclass(slots=True, eq=False)
class Life:
    """One stay of a value in memory. `start` and `uses` are positions among the events."""

    value: int
    start: int
    uses: list[int]

    @property
    def end(self) -> int:
        return self.uses[-1] if self.uses else self.start


@dataclass(slots=True)
class Event:
    """`time` is the op whose backward is due, or the number of ops during the forward pass."""

    time: int
    load: int  # besides the optional values
    repeats: int | None = None  # the op that it runs again
    reads: list[Life] = field(default_factory=list)
    makes: list[Life] = field(default_factory=list)


class Schedule:
    def __init__(self, problem: Problem, events: list[Event], lives: dict[int, list[Life]]) -> None:
        self.problem, self.events, self.lives = problem, events, lives
        self.sizes, self.ops = problem.graph.sizes, problem.graph.ops
        self.cost = sum(self.ops[e.repeats].cost for e in events if e.repeats is not None)
        stays = (
            (self.sizes[x.value], x.start, self._stop(x)) for own in lives.values() for x in own
        )
        self.profile = np.array(loads(stays, len(events)), np.int64) + [x.load for x in events]

    @property
    def peak(self) -> int:
        return int(self.profile.max(initial=0))

    @property
    def share(self) -> float:
        """The cost of what is recomputed, in forward passes."""
        return self.cost / self.problem.forward_cost

    def _stop(self, life: Life) -> int:
        """The first event without it. An op that works in place holds one value, not two."""
        end = life.end
        op = end if end < len(self.ops) else self.events[end].repeats
        return end + (op is None or self.ops[op].overwrites != life.value)

    def relax(self, budget: int) -> None:
        """Wherever the budget has room, hold a value instead of making it again."""
        worth: dict[int, float] = {}
        chain: dict[int, int] = {}  # an event's cost, with what is made for it alone
        for at, event in enumerate(self.events):
            if event.repeats is not None:
                feeders = {life.start for life in event.reads if len(life.uses) == 1}
                chain[at] = self.ops[event.repeats].cost + sum(chain.get(x, 0) for x in feeders)
                worth[at] = chain[at] / (1 + sum(self.sizes[life.value] for life in event.makes))
        for at in sorted(worth, key=worth.__getitem__, reverse=True):
            if self.events[at].repeats is not None:
                self._try_to_spare(at, budget)

    def _try_to_spare(self, at: int, budget: int) -> None:
        wanted = [life for life in self.events[at].makes if life.uses]
        if any(life.value in self.problem.overwritten for life in wanted):
            return
        earlier = [self.lives[x.value][self.lives[x.value].index(x) - 1] for x in wanted]
        gaps = [(self._stop(life), self.sizes[life.value]) for life in earlier]
        first = min((start for start, _ in gaps), default=at)
        stretch = self.profile[first:at].copy()
        for start, size in gaps:
            stretch[start - first :] += size
        if stretch.max(initial=0) > budget:
            return
        self.profile[first:at] = stretch
        for old, life in zip(earlier, wanted, strict=True):
            old.uses += life.uses
            for use in life.uses:
                reads = self.events[use].reads
                reads[reads.index(life)] = old
            self.lives[life.value].remove(life)
            self.events[at].makes.remove(life)
        self._cancel(at)

    def _cancel(self, first: int) -> None:
        """Take out an event whose results nothing uses, and then those that only served it."""
        waiting = [first]
        while waiting:
            at = waiting.pop()
            event = self.events[at]
            if event.repeats is None or any(life.uses for life in event.makes):
                continue
            for life in event.makes:
                self.profile[at] -= self.sizes[life.value]
                self.lives[life.value].remove(life)
            for life in event.reads:
                stop = self._stop(life)
                life.uses.remove(at)
                self.profile[self._stop(life) : stop] -= self.sizes[life.value]
                waiting.append(life.start)
            self.cost -= self.ops[event.repeats].cost
            self.profile[at] -= self.ops[event.repeats].scratch
            event.repeats = None
