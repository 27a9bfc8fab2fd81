"""A stage, the ways to cut it into slabs, and the memory and time that each way takes."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from slimskip.backends.algorithms.liveness import loads
from slimskip.backends.algorithms.planning.graph import prices
from slimskip.backends.algorithms.slabs.program import Box, Program, SlabNode, size_of
from slimskip.backends.algorithms.slabs.windows import follow

Counts = tuple[int, ...]  # how many slabs there are along each dimension

_OPS_PER_NODE = 4  # with the slicing round it
_MOST_WASTE = 4  # times the cost of the whole stage, through halos and calls
_MOST_SLABS = 1 << 20
_THINNEST = 2
_FINER = 1.3


class Way(NamedTuple):
    """`forward` and `backward` are the bytes that one slab takes in that pass."""

    counts: Counts
    forward: int
    backward: int
    cost: int
    root_cost: int
    cost_on_cpu: int


class SlabStage:
    """Makes `root` from `sources`, which are given or at a cut, through the other `nodes`."""

    def __init__(self, nodes: Sequence[SlabNode], on_cpu: bool = True) -> None:
        self.nodes, self.root, self._prices = nodes, nodes[-1], prices(on_cpu)
        self._known: dict[Counts, Way] = {}
        inside = set(nodes)
        read = (each for node in nodes for each in node.inputs if each not in inside)
        self.sources = list(dict.fromkeys(read))
        reduction = self.root.reduction
        # What the slabs are slabs of, and the dimensions that can be cut.
        self.domain = self.root.inputs[0] if reduction else self.root
        cuttable = reduction.dims if reduction else self.root.links
        self.dims = sorted(dim for dim in cuttable if dim in self.domain.lines)

    @classmethod
    def of(
        cls, program: Program, root: SlabNode, cuts: Collection[SlabNode], on_cpu: bool = True
    ) -> "SlabStage":
        found, waiting = {root}, [root]
        while waiting:
            for each in waiting.pop().inputs:
                if each.run is not None and each not in cuts and each not in found:
                    found.add(each)
                    waiting.append(each)
        return cls(sorted(found, key=program.position.__getitem__), on_cpu)

    def slabs(self, counts: Counts) -> Iterator[Box]:
        return itertools.product(*map(_pieces, self.domain.shape, counts))

    def counts_within(self, shares: Mapping[int, float]) -> Counts:
        """For slabs that cover at most these shares of the image's axes."""
        lines = self.domain.lines
        return tuple(
            min(size, math.ceil(1 / shares.get(lines[dim].axis, 1) - 1e-9))
            if dim in self.dims
            else 1
            for dim, size in enumerate(self.domain.shape)
        )

    @property
    def whole(self) -> Way:
        return self.way((1,) * len(self.domain.shape))

    @functools.cached_property
    def ways(self) -> list[Way]:
        """From the whole stage to ever smaller slabs, until they would be mostly waste.

        A CPU's prices set that limit on every device. A GPU's would refuse budgets that can be met.
        """
        shape, counts = self.domain.shape, [1] * len(self.domain.shape)
        found = [self.whole]

        def side(dim: int) -> float:
            """The last axis counts half, since long rows are the fastest to work on."""
            return shape[dim] / counts[dim] / (2 if dim == self.dims[-1] else 1)

        while dims := [dim for dim in self.dims if shape[dim] > _THINNEST * counts[dim]]:
            dim = max(dims, key=side)
            counts[dim] = min(math.ceil(counts[dim] * _FINER), shape[dim])
            way = self.way(tuple(counts))
            is_wasteful = way.cost_on_cpu > _MOST_WASTE * self.whole.cost_on_cpu
            if is_wasteful or math.prod(counts) > _MOST_SLABS:
                break
            found.append(way)
        return found

    def way(self, counts: Counts) -> Way:
        if counts not in self._known:
            self._known[counts] = self._estimate(counts)
        return self._known[counts]

    def _estimate(self, counts: Counts) -> Way:
        slab = tuple(map(_largest_piece, self.domain.shape, counts))
        wanted, frames = follow(self.nodes, slab)
        count = len(self.nodes)
        stops = {x: at + 1 for at, node in enumerate(self.nodes) for x in node.inputs}
        # A weight is read where it is. A piece of an image may have to be fetched.
        held = [(size_of(wanted[x]) * x.itemsize, 0, stops[x]) for x in self.sources if x.lines]
        gradients = sum(size_of(wanted[x]) * x.itemsize for x in self.sources if x.needs_gradient)
        scratches, busiest, cost, own, on_cpu = [], 0, 0, 0, 0
        for at, node in enumerate(self.nodes):
            boxes, made = frames[node].inputs, size_of(frames[node].made)
            pairs = zip(node.inputs, boxes, strict=True)
            moved = made * node.itemsize + sum(size_of(box) * each.itemsize for each, box in pairs)
            scratch = node.scratch.bytes_for(moved, made)
            held.append((made * node.itemsize, at, stops.get(node, count)))
            scratches.append((scratch, at, at + 1))
            busiest = max(busiest, moved + scratch)
            own = made * node.work + self._prices.of(moved, _OPS_PER_NODE)
            cost += own
            on_cpu += made * node.work + prices(on_cpu=True).of(moved, _OPS_PER_NODE)
        slabs, forward = math.prod(counts), max(loads(held + scratches, count))
        backward = sum(nbytes for nbytes, *_ in held) + busiest + gradients
        return Way(counts, forward, backward, cost * slabs, own * slabs, on_cpu * slabs)


def _pieces(size: int, count: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise(at * size // count for at in range(count + 1)))


def _largest_piece(size: int, count: int) -> tuple[int, int]:
    """One in the middle, which has a halo on both sides."""
    side = -(-size // count)
    start = min(count // 2 * size // count, size - side)
    return start, start + side
