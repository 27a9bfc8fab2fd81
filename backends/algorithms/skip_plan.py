"""The shape of a skip graph: its checks, the orders it can run in, and how long values live.

Nothing here recurses, so a graph's depth has no limit. Finding the order with the least memory is
NP-hard; `memory_order` takes the best of three cheap candidates, the declared order among them.
"""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence

from slimskip.backends.algorithms import liveness


class Plan:
    """`sources` lists, for each node in declaration order, the names that it reads."""

    def __init__(
        self, inputs: Sequence[str], outputs: Sequence[str], sources: Mapping[str, Sequence[str]]
    ) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.sources = {node: tuple(names) for node, names in sources.items()}
        self._check_names()
        self.readers: dict[str, list[str]] = {name: [] for name in (*inputs, *sources)}
        for node, names in self.sources.items():
            for source in names:
                self.readers[source].append(node)
        self.declared_order = self._stable_order()

    def _check_names(self) -> None:
        for kind, names in (("input", self.inputs), ("output", self.outputs)):
            if twice := _repeated(names):
                raise ValueError(f"Each {kind} needs its own name. Received: {twice!r} twice")
        for name in self.inputs:
            if name in self.sources:
                raise ValueError(
                    f"A node and an input cannot share a name. Received: {name!r} for both"
                )
        known = {*self.inputs, *self.sources}
        for name in self.outputs:
            if name not in known:
                raise ValueError(f"An output must be a node or an input. Received: {name!r}")
        for node, names in self.sources.items():
            if not names:
                raise ValueError(f"A node needs at least one edge. Received: none for {node!r}")
            for source in names:
                if source not in known:
                    raise ValueError(
                        f"Node {node!r} reads {source!r}, which is neither a node nor an input. "
                        f"Received: {edge_label(source, node)}"
                    )
            if twice := _repeated(names):
                raise ValueError(
                    f"Node {node!r} reads {twice!r} twice. For several adapters on one source, "
                    f"use one edge whose adapter is a SkipSum. Received: {edge_label(twice, node)} "
                    "twice"
                )

    def _stable_order(self) -> tuple[str, ...]:
        names = list(self.sources)
        position = {name: index for index, name in enumerate(names)}
        needs = [[position[s] for s in read if s in position] for read in self.sources.values()]
        order = tuple(names[index] for index in liveness.earliest_first(needs))
        if len(order) < len(names):
            raise ValueError(self._describe_cycle(set(names) - set(order)))
        return order

    def _describe_cycle(self, stuck: set[str]) -> str:
        node = next(name for name in self.sources if name in stuck)
        seen: dict[str, int] = {}
        while node not in seen:
            seen[node] = len(seen)
            node = next(source for source in self.sources[node] if source in stuck)
        cycle = [repr(name) for name in reversed([*list(seen)[seen[node] :], node])]
        shown = cycle if len(cycle) <= 12 else [*cycle[:6], "...", *cycle[-5:]]
        return (
            f"Node {node!r} depends on itself through edge {cycle[-2]} -> {cycle[-1]}; a graph "
            f"cannot have a cycle. Received: {' -> '.join(shown)}"
        )

    def freed(self, order: Sequence[str]) -> list[list[str]]:
        """The values that die with each step. An input that nothing reads dies with the first."""
        uses = [(node, *self.sources[node]) for node in order]
        return liveness.dying([(*self.inputs, *uses[0]), *uses[1:]] if uses else [], self.outputs)

    def alive(self, order: Sequence[str], sizes: Mapping[str, int]) -> list[int]:
        """The total size of the node outputs at each step. The caller owns the inputs."""
        totals, total = [], 0
        for node, dying in zip(order, self.freed(order), strict=True):
            total += sizes[node]
            totals.append(total)
            total -= sum(sizes[name] for name in dying if name in self.sources)
        return totals

    def memory_order(self, sizes: Mapping[str, int] | None = None) -> tuple[str, ...]:
        """An order that keeps little alive. Without `sizes`, all nodes count as equally large."""
        known = sizes or dict.fromkeys(self.sources, 1)
        candidates = (self._depth_first(known), self._greedy(known), self.declared_order)
        return min(candidates, key=lambda order: max(self.alive(order, known), default=0))

    def _depth_first(self, sizes: Mapping[str, int]) -> tuple[str, ...]:
        """Finish one branch before the next, starting with the one that gives most memory back."""
        peak: dict[str, int] = {}
        ranked: dict[str, list[str]] = {}

        def rank(names: Sequence[str]) -> list[str]:
            nodes = (name for name in names if name in self.sources)
            return sorted(nodes, key=lambda name: sizes[name] - peak[name])

        for node in self.declared_order:
            ranked[node] = rank(self.sources[node])
            held = highest = 0
            for source in ranked[node]:
                highest = max(highest, held + peak[source])
                held += sizes[source]
            peak[node] = max(highest, held + sizes[node])

        order: dict[str, None] = {}
        ends = rank([node for node in self.declared_order if not self.readers[node]])
        stack = [(node, False) for node in reversed(ends)]
        while stack:
            node, sources_done = stack.pop()
            if sources_done:
                order[node] = None
            elif node not in order:
                stack += [(node, True), *((source, False) for source in reversed(ranked[node]))]
        return tuple(order)

    def _greedy(self, sizes: Mapping[str, int]) -> tuple[str, ...]:
        """Always the node that adds least, and among equals the one that became ready last."""
        waiting = {node: len(self.sources.keys() & read) for node, read in self.sources.items()}
        unread = {node: len(self.readers[node]) + (node in self.outputs) for node in self.sources}
        order: dict[str, None] = {}
        ready: list[tuple[int, int, str]] = []

        def offer(node: str) -> None:
            freed = sum(sizes[name] for name in self.sources[node] if unread.get(name) == 1)
            heapq.heappush(ready, (sizes[node] * bool(unread[node]) - freed, -len(order), node))

        for node in self.declared_order:
            if not waiting[node]:
                offer(node)
        while ready:
            node = heapq.heappop(ready)[2]
            if node in order:
                continue
            order[node] = None
            for source in self.sources[node]:
                if source in unread:
                    unread[source] -= 1
                    for last in self.readers[source] if unread[source] == 1 else ():
                        if last not in order and not waiting[last]:
                            offer(last)  # it now frees `source`, so it has become cheaper
            for reader in self.readers[node]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    offer(reader)
        return tuple(order)


def edge_label(source: str, node: str) -> str:
    return f"edge {source!r} -> {node!r}"


def _repeated(names: Sequence[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)
