"""One walk through a step under a budget, which evicts a value whenever memory runs over.

It evicts the value that is cheapest to make again for the bytes and the time that it frees. The
cost counts the evicted values next to it, so long stretches without a kept value are avoided. This
is the rule of Kirisame et al., "Dynamic Tensor Rematerialization" (2021). Here the future is known,
so the time is that until the next use, and an evicted value goes right after its last use.
"""

import bisect
import heapq
from collections import Counter
from collections.abc import Container

from slimskip.backends.algorithms.planning.problem import Problem
from slimskip.backends.algorithms.planning.schedule import Event, Life, Schedule

# Scores mostly rise, so an old one is a lower bound. One that has risen less than this still wins.
_STALE = 1.05
_FARTHEST = 128  # ops; the bound keeps a long sum from costing quadratic time


class Sweeper:
    """What all walks through one graph have in common."""

    def __init__(self, problem: Problem) -> None:
        self.problem, graph = problem, problem.graph
        # A value that no backward reads is only worth holding if something larger is made from it.
        self.worth_holding = {value for saves in problem.saves for value in saves}
        for reads, makes in zip(problem.reads, problem.makes, strict=True):
            largest = max((graph.sizes[made] for made in makes), default=0)
            self.worth_holding.update(read for read in reads if graph.sizes[read] < largest)
        self.worth_holding -= problem.overwritten
        self.neighbours: dict[int, list[int]] = {value: [] for value in self.worth_holding}
        self.costs = {value: self._link(value) for value in sorted(self.worth_holding)}
        self.dropped_after: list[list[int]] = [[] for _ in graph.ops]
        self.dead_after: list[list[int]] = [[] for _ in graph.ops]
        for value in sorted(problem.optional):
            self.dropped_after[(graph.dropped[value] or 1) - 1].append(value)
            self.dead_after[problem.users[value][0]].append(value)
        for index, op in enumerate(graph.ops):
            if op.overwrites in problem.optional:
                self.dropped_after[(graph.dropped[op.overwrites] or 1) - 1].remove(op.overwrites)
                self.dropped_after[index].append(op.overwrites)

    def _link(self, value: int) -> int:
        """Join `value` to the nearest holdable values before it. Returns the cost from there."""
        problem, seen = self.problem, {self.problem.maker[value]}
        waiting = list(seen)
        while waiting and len(seen) < _FARTHEST:
            for read in problem.reads[waiting.pop()]:
                if read in self.worth_holding:
                    self.neighbours[read].append(value)
                    self.neighbours[value].append(read)
                elif problem.maker[read] not in seen:
                    seen.add(problem.maker[read])
                    waiting.append(problem.maker[read])
        return sum(problem.graph.ops[index].cost for index in seen)

    def sweep(
        self, budget: int, most_share: float, patience: float, kept: Container[int] | None = None
    ) -> Schedule | None:
        """None if more than `most_share` would be recomputed. The peak may exceed the budget.

        `patience` is the power to which the time until a value's next use counts. If `kept` is
        given, the forward pass keeps nothing else.
        """
        walk = _Walk(self, budget, patience)
        for index in range(len(self.problem.reads)):
            walk.forward(index, kept)
        for index in reversed(range(len(self.problem.reads))):
            walk.backward(index)
            if walk.cost > most_share * self.problem.forward_cost:
                return None
        return Schedule(self.problem, walk.events, walk.lives)


class _Walk:
    def __init__(self, shared: Sweeper, budget: int, patience: float) -> None:
        self.shared, self.problem, self.budget, self.patience = (
            shared,
            shared.problem,
            budget,
            patience,
        )
        self.ops, self.sizes = self.problem.graph.ops, self.problem.graph.sizes
        self.events: list[Event] = []
        self.lives: dict[int, list[Life]] = {value: [] for value in self.problem.optional}
        self.present: dict[int, Life] = {}
        self.bytes = self.cost = 0
        self.due = len(self.ops)  # the op whose backward comes next; more than any, in forward
        self.queue: list[tuple[float, int]] = []
        self.scores: dict[int, float] = {}  # of the values that may be evicted
        # Evicted values that touch form groups, as a union-find forest with a cost at each root.
        self.group_of: dict[int, int] = {}
        self.parents: list[int] = []
        self.group_costs: list[int] = []

    def forward(self, index: int, kept: Container[int] | None) -> None:
        self.due = 2 * len(self.ops) - index
        event = Event(len(self.ops), self.problem.forward[index])
        self._run(event, index)
        for value in self.shared.dropped_after[index]:
            self.present[value].uses.append(index)
            if kept is None or value in kept:
                self._let_go(value)
            else:
                self._evict(value)

    def backward(self, index: int) -> None:
        self.due, problem = index, self.problem
        if saves := problem.saves[index]:
            self._provide(saves)
        event = Event(index, problem.during[index])
        self._use(event, saves)
        self._fit(event.load)
        self.events.append(event)
        for value in self.shared.dead_after[index]:
            self.scores.pop(value, None)
            if self.present.pop(value, None):
                self.bytes -= self.sizes[value]
            self._leave_group(value)
        self.due -= 1
        for value in saves:
            if value in self.present:
                self._let_go(value)

    def _provide(self, wanted: list[int]) -> None:
        """Run again, in their first order, the ops that lead from present values to `wanted`."""
        problem, uses, waiting, repeated = self.problem, Counter[int](), list(wanted), set()
        while waiting:
            value = waiting.pop()
            uses[value] += 1
            self.scores.pop(value, None)
            if value not in self.present and (index := problem.maker[value]) not in repeated:
                repeated.add(index)
                waiting += problem.reads[index]
        for index in sorted(repeated):
            op = self.ops[index]
            event = Event(self.due, problem.before[self.due] + op.scratch, index)
            self._use(event, problem.reads[index])
            self._run(event, index)
            self.cost += op.cost
            for value in problem.reads[index]:
                uses[value] -= 1
            for value in (*problem.reads[index], *(life.value for life in event.makes)):
                if not uses[value]:
                    self._let_go(value)

    def _use(self, event: Event, values: list[int]) -> None:
        for value in values:
            event.reads.append(self.present[value])
            event.reads[-1].uses.append(len(self.events))

    def _run(self, event: Event, index: int) -> None:
        for value in self.problem.makes[index]:
            if value not in self.present:
                life = self.present[value] = Life(value, len(self.events), [])
                self.lives[value].append(life)
                event.makes.append(life)
                self.bytes += self.sizes[value]
                self._leave_group(value)
        taken_over = self.ops[index].overwrites
        self._fit(event.load - (self.sizes[taken_over] if taken_over in self.present else 0))
        self.events.append(event)

    def _let_go(self, value: int) -> None:
        if value not in self.shared.worth_holding or self.problem.users[value][0] > self.due:
            self._evict(value)
        else:
            score = self.scores[value] = self._score(value)
            heapq.heappush(self.queue, (score, value))

    def _fit(self, load: int) -> None:
        queue = self.queue
        while self.bytes + load > self.budget and queue:
            score, value = heapq.heappop(queue)
            if self.scores.get(value) != score:
                continue
            score = self.scores[value] = self._score(value)
            if queue and score > _STALE * queue[0][0]:
                heapq.heappush(queue, (score, value))
            else:
                del self.scores[value]
                self._evict(value)

    def _score(self, value: int) -> float:
        users = self.problem.users[value]
        wait = self.due - users[bisect.bisect_right(users, self.due) - 1] + 1
        cost = self.shared.costs[value]
        for group in self._groups_beside(value):
            cost += self.group_costs[group]
        return float(cost / ((self.sizes[value] + 1) * wait**self.patience))

    def _groups_beside(self, value: int) -> set[int]:
        groups, parents = set(), self.parents
        for neighbour in self.shared.neighbours[value]:
            if (group := self.group_of.get(neighbour)) is not None:
                while parents[group] != group:
                    parents[group] = parents[parents[group]]
                    group = parents[group]
                groups.add(group)
        return groups

    def _evict(self, value: int) -> None:
        del self.present[value]
        self.bytes -= self.sizes[value]
        if value not in self.shared.worth_holding or self.problem.users[value][0] > self.due:
            return
        root, cost = len(self.parents), self.shared.costs[value]
        for group in self._groups_beside(value):
            self.parents[group] = root
            cost += self.group_costs[group]
        self.group_of[value] = root
        self.parents.append(root)
        self.group_costs.append(cost)

    def _leave_group(self, value: int) -> None:
        """The group loses the value's cost, but is not split."""
        if (group := self.group_of.pop(value, None)) is not None:
            while self.parents[group] != group:
                group = self.parents[group]
            self.group_costs[group] -= self.shared.costs[value]
