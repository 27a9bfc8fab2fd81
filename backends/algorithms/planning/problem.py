"""What a plan is free to choose in a graph, and the memory that is taken whatever it chooses."""

from dataclasses import dataclass

from slimskip.backends.algorithms.liveness import loads
from slimskip.backends.algorithms.planning.graph import Graph, Op, View, tracked_results


class Problem:
    """A value is optional if backward may need it and can make it again.

    `reads`, `makes` and `saves` list each op's optional values. `users` lists, for each value, the
    ops that save it or may read it again. `forward`, `before` and `during` are the bytes of all
    else: while an op runs, before its backward, and during its backward.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, ops = graph, graph.ops
        self.maker = {value: index for index, op in enumerate(ops) for value in op.makes}
        self.users = self._find_users()
        self.overwritten = {op.overwrites for op in ops if op.overwrites is not None}
        self.optional = {
            value
            for value, index in self.maker.items()
            if self.users[value] and ops[index].replayable and graph.dropped[value] is not None
        }
        self.reads = [self._optional(op.reads) for op in ops]
        self.makes = [self._optional(op.makes) for op in ops]
        self.saves = [self._optional(op.saves) for op in ops]
        self.forward_cost = max(1, sum(op.cost for op in ops))

        forward, backward = self._other_values()
        before, during = _gradient_bytes(graph)
        self.before = [a + b for a, b in zip(backward, before, strict=True)]
        self.during = [a + b for a, b in zip(backward, during, strict=True)]
        # A step without a plan repeats its forward for the first backward that lacks a value. The
        # results are alive meanwhile, and so are the gradients that have been found until then, and
        # whatever later ops made that cannot be made again.
        results = sum(graph.sizes[value] for value in self.maker if graph.dropped[value] is None)
        first = max((at for at, saves in enumerate(self.saves) if saves), default=-1)
        self.forward = []
        for at, op in enumerate(ops):
            load = forward[at] + results + before[-1]
            if at <= first:
                load = max(load, forward[at] + results + before[first], self.before[first])
            self.forward.append(load + op.scratch)

    def _optional(self, values: tuple[int, ...]) -> list[int]:
        return [value for value in dict.fromkeys(values) if value in self.optional]

    def _find_users(self) -> list[list[int]]:
        ops = self.graph.ops
        users: list[set[int]] = [set() for _ in self.graph.sizes]
        for index, op in enumerate(ops):
            for value in op.saves:
                users[value].add(index)
        for index, op in reversed(list(enumerate(ops))):
            if op.replayable and any(users[value] for value in op.makes):
                for value in op.reads:
                    users[value].add(index)
        return [sorted(each) for each in users]

    def _other_values(self) -> tuple[list[int], list[int]]:
        """The bytes of the values that are not optional, at each op and at its backward."""
        graph, count = self.graph, len(self.graph.ops)
        forward, backward = [(graph.extra, 0, count)], [(graph.extra, 0, count)]
        for value, made in self.maker.items():
            size, dropped, users = graph.sizes[value], graph.dropped[value], self.users[value]
            if dropped is None:
                backward.append((size, 0, count))
            elif value not in self.optional:
                forward.append((size, made, count if users else dropped))
                backward.append((size, users[0] if users else count, count))
        return loads(forward, count), loads(backward, count)


@dataclass
class _Buffer:
    size: int
    holders: int = 1


class _Gradients:
    """The gradients that are alive as backward goes, and the most bytes that they took lately."""

    def __init__(self, graph: Graph) -> None:
        self.sizes = graph.sizes
        self.of: dict[int, _Buffer] = {}
        self.later_terms: dict[int, list[_Buffer]] | None = {} if graph.defers_sums else None
        self.of_views: dict[int, dict[View, _Buffer]] = {}  # by `View.op`
        self.alive = self.most = 0
        self.due = len(graph.ops)

    def new(self, value: int) -> _Buffer:
        self.alive += self.sizes[value]
        self.most = max(self.most, self.alive)
        return _Buffer(self.sizes[value])

    def release(self, buffer: _Buffer) -> None:
        buffer.holders -= 1
        self.alive -= 0 if buffer.holders else buffer.size

    def run_backward(self, op: Op) -> None:
        summing = max(map(self._sum_later_terms, op.makes), default=0)
        incoming = [self.of.pop(value) for value in op.makes if value in self.of]
        outgoing = []
        for value in op.gradients:
            shared = incoming and value in op.shares
            outgoing.append(incoming[0] if shared else self.new(value))
            outgoing[-1].holders += bool(shared)
        self.most = max(summing, self.alive + (op.backward_scratch if op.gradients else 0))
        for buffer in incoming:
            self.release(buffer)
        self.due, views = self.due - 1, dict[int, list[View]]()
        for view in op.views:
            views.setdefault(view.value, []).append(view)
        for value, buffer in zip(op.gradients, outgoing, strict=True):
            if not views.get(value):
                self._add(value, buffer)
            else:
                view = views[value].pop()
                waiting = self.of_views.setdefault(view.op, {})
                waiting[view] = self._sum(value, waiting.get(view), buffer)
        for view, buffer in self.of_views.pop(self.due, {}).items():
            self._add(view.value, buffer)

    def _sum_later_terms(self, value: int) -> int:
        """Returns the bytes that were alive meanwhile."""
        if not self.later_terms or value not in self.later_terms:
            return 0
        terms, self.of[value] = [self.of[value], *self.later_terms.pop(value)], self.new(value)
        alive = self.alive
        for term in terms:
            self.release(term)
        return alive

    def _add(self, value: int, buffer: _Buffer) -> None:
        if self.later_terms is not None and value in self.of:
            self.later_terms.setdefault(value, []).append(buffer)
        else:
            self.of[value] = self._sum(value, self.of.get(value), buffer)

    def _sum(self, value: int, earlier: _Buffer | None, term: _Buffer) -> _Buffer:
        """It is taken in place, unless the earlier term is shared or is part of a larger one."""
        if earlier is None:
            return term
        total = earlier
        if earlier.holders > 1 or earlier.size != self.sizes[value]:
            total = self.new(value)
            self.release(earlier)
        self.release(term)
        return total


def _gradient_bytes(graph: Graph) -> tuple[list[int], list[int]]:
    """Before and during each op's backward. Any result may get a gradient; most weights' stay."""
    gradients = _Gradients(graph)
    for value in tracked_results(graph):
        gradients.of[value] = gradients.new(value)
    ops = list(enumerate(graph.ops))[::-1]
    last_terms = {value: at for at, op in ops for value in op.gradients if value in graph.stepped}
    before, during = [], []
    for at, op in ops:
        before.append(gradients.alive)
        gradients.run_backward(op)
        during.append(gradients.most)
        for value in op.gradients if last_terms else ():
            if last_terms.get(value) == at and value in gradients.of:
                gradients.release(gradients.of.pop(value))
    return before[::-1], during[::-1]
