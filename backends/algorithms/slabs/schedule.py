"""Choosing the cuts, and the slabs of each stage.

The search starts with a cut after each costly op and each sum of branches, which repeats nothing.
It then gives up one cut at a time, or moves one out of memory, whichever frees the most for the
least time. Each stage takes the largest slabs that fit beside the cuts that are alive with it.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from slimskip.backends.algorithms import liveness
from slimskip.backends.algorithms.planning import fit
from slimskip.backends.algorithms.planning.graph import prices
from slimskip.backends.algorithms.slabs.program import Program, SlabNode
from slimskip.backends.algorithms.slabs.stages import Counts, SlabStage, Way

_CANDIDATES = 6
_CLOSE_ENOUGH = 1.03


class SlabRequest(NamedTuple):
    """What a schedule has to meet.

    Attributes:
        max_bytes: with 0, the least memory that `most_cost` can buy.
        most_cost: the most that giving up cuts may multiply the time of a forward pass by.
        trains: there is a backward pass, and the outputs are held. Otherwise they are handed on.
        spills: cuts may leave the device's memory.
        shares: the share of each axis that a slab of the largest stage covers, if that is given.
    """

    max_bytes: int
    most_cost: float
    trains: bool = False
    spills: bool = False
    shares: Mapping[int, float] | None = None


class SlabSchedule(NamedTuple):
    """Nodes are named by their positions, so it serves any program with the same signature.

    Attributes:
        slabs: for the root of each stage, in order, its counts in forward and in backward.
        cost: the time to expect, over that of each op run once and whole.
    """

    slabs: Mapping[int, tuple[Counts, Counts]]
    spilled: frozenset[int]
    peak: int
    cost: float


class _Draft(NamedTuple):
    stages: dict[SlabNode, SlabStage]
    spilled: frozenset[SlabNode]
    ways: dict[SlabNode, list[Way]]
    peak: int
    excess: int
    cost: int
    crowd: list[SlabNode]  # the cuts that are alive at the peak


class Scheduler:
    def __init__(self, program: Program, *, on_cpu: bool = True) -> None:
        self._program, self._on_cpu = program, on_cpu
        made = [node for node in program.nodes if node.run is not None]
        self._fixed = {*program.outputs, *(node for node in made if not node.links)}
        self._fixed |= {each for node in made if node.is_whole for each in node.inputs}
        readers = Counter(each for node in made for each in set(node.inputs))
        self._first_cuts = [
            node
            for node in made
            if node in self._fixed or node.work or (readers[node] > 1 and _sums_branches(node))
        ]
        self._stages: dict[tuple[SlabNode, ...], SlabStage] = {}
        self._plain_cost = sum(SlabStage([node], on_cpu).whole.cost for node in made)

    def schedule(self, request: SlabRequest) -> SlabSchedule:
        """If none fits, this is the one that came nearest."""
        cuts = set(self._first_cuts)
        stages = {root: self._stage(root, cuts) for root in self._first_cuts}
        large = (x for x in cuts if request.spills and x.links and x.nbytes > request.max_bytes / 2)
        draft = self._draft(request, stages, frozenset(large) - set(self._program.outputs))
        most = request.most_cost * _least_cost(request, draft)
        while better := [
            each
            for each in self._neighbours(request, draft)
            if (each.excess, each.cost) < (draft.excess, draft.cost)
            and _least_cost(request, each) <= most
        ]:
            draft = max(better, key=_gain_over(draft))
        position = self._program.position
        slabs = {position[x]: (way[0].counts, way[-1].counts) for x, way in draft.ways.items()}
        plain = self._plain_cost * (3 if request.trains else 1)
        spilled = frozenset(position[each] for each in draft.spilled)
        return SlabSchedule(slabs, spilled, draft.peak, draft.cost / max(plain, 1))

    def least_bytes(self, request: SlabRequest) -> int:
        """A budget that can be met, within a few per cent of the least, if `request` cannot."""
        low, high = max(request.max_bytes, 1), self.schedule(request).peak
        while (found := self.schedule(request._replace(max_bytes=high)).peak) > high:
            high = max(found, int(high * _CLOSE_ENOUGH))
        while high > _CLOSE_ENOUGH * low + 1:
            middle = math.isqrt(low * high)
            fits = self.schedule(request._replace(max_bytes=middle)).peak <= middle
            low, high = (low, middle) if fits else (middle, high)
        return high

    def _stage(
        self, root: SlabNode, cuts: Mapping[SlabNode, SlabStage] | set[SlabNode]
    ) -> SlabStage:
        stage = SlabStage.of(self._program, root, cuts, self._on_cpu)
        return self._stages.setdefault(tuple(stage.nodes), stage)

    def _neighbours(self, request: SlabRequest, draft: _Draft) -> Iterator[_Draft]:
        crowd = sorted(draft.crowd, key=lambda node: -node.nbytes)
        for cut in itertools.islice((x for x in crowd if x not in self._fixed), _CANDIDATES):
            stages = {root: stage for root, stage in draft.stages.items() if root is not cut}
            readers = [root for root, stage in stages.items() if cut in stage.sources]
            stages |= {root: self._stage(root, stages) for root in readers}
            yield self._draft(request, stages, draft.spilled - {cut})
        movable = (x for x in crowd if x.lines and x not in draft.spilled)
        for cut in itertools.islice(movable, 2 * request.spills * bool(draft.excess)):
            yield self._draft(request, draft.stages, draft.spilled | {cut})

    def _draft(
        self, request: SlabRequest, stages: dict[SlabNode, SlabStage], spilled: frozenset[SlabNode]
    ) -> _Draft:
        turns = [(root, False) for root in stages]
        if request.trains:
            turns += [(root, True) for root in reversed(stages) if root.needs_gradient]
        lives, cost = self._lives(request, stages, turns), 0
        for node in (x for x, *_ in lives if x in spilled):
            passes = 1 + sum(node in stage.sources for stage in stages.values())
            cost += prices(self._on_cpu).per_spilled_byte * passes * node.nbytes
        stays = ((x.nbytes, first, last + 1) for x, first, last in lives if x not in spilled)
        room, loads = fit.room_in(request.max_bytes), []
        ways: dict[SlabNode, list[Way]] = {root: [] for root in stages}
        given = {} if request.shares is None else self._ways_within(request.shares, stages)
        for (root, is_backward), load in zip(turns, liveness.loads(stays, len(turns)), strict=True):
            way = given.get(root) or _choose_way(stages[root], is_backward, room - load)
            ways[root].append(way)
            loads.append(load + (way.backward if is_backward else way.forward))
            # Backward runs a stage again, up to a last op whose gradient does not need its result.
            cost += 3 * way.cost - way.root_cost * root.pads_itself if is_backward else way.cost
        peak = max(loads, default=0)
        worst = loads.index(peak) if loads else 0
        crowd = [x for x, first, last in lives if first <= worst <= last and x in stages]
        # Squares, so that lowering one of two equal peaks counts, and the highest counts most.
        excess = math.isqrt(sum(max(0, load - room) ** 2 for load in loads))
        peak = fit.peak_of(peak)
        return _Draft(stages, spilled, ways, peak, excess, cost, list(dict.fromkeys(crowd)))

    def _ways_within(
        self, shares: Mapping[int, float], stages: dict[SlabNode, SlabStage]
    ) -> dict[SlabNode, Way]:
        """A stage of small tensors may cover more, since its slabs would be mostly calls."""
        ways = {root: stage.way(stage.counts_within(shares)) for root, stage in stages.items()}
        room = max((way.forward for root, way in ways.items() if not root.is_whole), default=0)
        for root in stages.keys() - self._program.outputs:
            if (way := _choose_way(stages[root], False, room)).forward <= room:
                ways[root] = min(way, ways[root], key=lambda each: each.cost)
        return ways

    def _lives(
        self,
        request: SlabRequest,
        stages: dict[SlabNode, SlabStage],
        turns: list[tuple[SlabNode, bool]],
    ) -> list[tuple[SlabNode, int, int]]:
        """Each cut and each gradient, with the first and the last turn in which it is held."""
        end, outputs = len(turns) - 1, self._program.outputs
        tensors: dict[SlabNode, list[int]] = {}
        gradients = {x: [len(stages), end] for x in outputs if request.trains and x.needs_gradient}
        for turn, (root, is_backward) in enumerate(turns):
            if not is_backward and (request.trains or root not in outputs):
                tensors[root] = [turn, end if root in outputs else turn]
            for source in stages[root].sources:
                if source in tensors:
                    tensors[source][1] = max(tensors[source][1], turn)
                if is_backward and source.needs_gradient:
                    gradients.setdefault(source, [turn, end])
            if is_backward and root in gradients and root not in outputs:
                gradients[root][1] = turn
        return [(x, *span) for held in (tensors, gradients) for x, span in held.items()]  # type: ignore[misc]


def _sums_branches(node: SlabNode) -> bool:
    """Holding it frees more than it takes."""
    return sum(each.nbytes for each in set(node.inputs) if each.lines) > node.nbytes and any(
        len(link.sources) > 1 for link in node.links.values()
    )


def _choose_way(stage: SlabStage, is_backward: bool, room: int) -> Way:
    for way in stage.ways:
        if (way.backward if is_backward else way.forward) <= room:
            break
    return way


def _least_cost(request: SlabRequest, draft: _Draft) -> int:
    """Of a forward pass with these cuts, in the largest slabs that `request` allows."""
    return draft.cost if request.shares else sum(x.whole.cost for x in draft.stages.values())


def _gain_over(draft: _Draft) -> Callable[[_Draft], tuple[float, int]]:
    def gain(other: _Draft) -> tuple[float, int]:
        spent = max(other.cost - draft.cost, 0) + draft.cost / 100
        return (draft.excess - other.excess) / spent, -other.cost

    return gain
