"""Which chains run in chunks: those that lower the step's peak by a fifth, or that a budget needs.

The first step has to choose before it knows its peak, so it guesses from the ops so far. Its plan
then settles the choice for later steps. Those do not even write down a product that is to be whole.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from slimskip.backends.algorithms.planning import fit
from slimskip.backends.algorithms.planning.graph import Graph
from slimskip.backends.algorithms.planning.problem import Problem
from slimskip.backends.algorithms.planning.search import Goal, Plan, make_plan
from slimskip.backends.algorithms.rows.expression import WIDENING, Site

LEAST_BYTES = 4 << 20
LEAST_CLASSES = 1024
_HEAD_WIDENING = 8
_SAFETY = 1.5  # under a budget, a chain stays whole only if it would fit at so many times its size


class Chain(NamedTuple):
    """One use of wide tensors in a step.

    Attributes:
        wide: the bytes of the widest, of which backward needs `copies` if the chain is whole.
        scratch: what it takes in chunks.
        op: its place in the step. The last stands for a chain that the caller will finish.
    """

    sites: frozenset[Site]
    wide: int
    copies: int
    scratch: int
    op: int = -1

    @property
    def whole(self) -> int:
        return self.copies * self.wide


def is_head(inner: int, width: int) -> bool:
    return width >= max(LEAST_CLASSES, _HEAD_WIDENING * inner)


def is_candidate(inner: int, width: int, nbytes: int) -> bool:
    """A head counts at any size, since a loop may stack its results."""
    return width >= WIDENING * inner and (nbytes >= LEAST_BYTES or is_head(inner, width))


class Choices:
    """Those of one model or piece of code. A choice holds until the rows grow or shrink much."""

    def __init__(self, goal: Goal) -> None:
        self._goal, self._growth = goal, 2 if goal.max_bytes is None else 1
        self.names: dict[Site, str] = {}
        self._cut: set[Site] = set()
        self._new: set[Site] = set()  # chosen to be whole in this step
        self._whole: dict[Site, tuple[int, int]] = {}  # the rows of one product, and of a step
        self._largest, self._totals = Counter[Site](), Counter[Site]()  # in this step

    def begin_step(self, goal: Goal) -> None:
        self._goal = goal  # an automatic budget moves
        for site, (_, total) in list(self._whole.items()):
            if self._totals[site] > self._growth * total:
                del self._whole[site]
        self._new.clear()
        self._largest.clear()
        self._totals.clear()

    def defers(self, site: Site, rows: int) -> bool:
        """Call it for each product that is a candidate."""
        self._largest[site] = max(self._largest[site], rows)
        self._totals[site] += rows
        if site in self._whole and rows > self._growth * self._whole[site][0]:
            del self._whole[site]
            self._new.discard(site)
        return site not in self._whole

    def is_cut(self, sites: Collection[Site]) -> bool:
        return self._cut.issuperset(sites)

    def is_open(self, sites: Collection[Site]) -> bool:
        return not any(site in self._whole for site in sites)

    def choose(self, sites: Collection[Site], cut: bool) -> None:
        for site in sites:
            if cut:
                self._cut.add(site)
            else:
                self._cut.discard(site)
                self._new.add(site)
                self._whole[site] = self._largest[site], self._totals[site]

    def end_step(self) -> None:
        """A choice that was made midway stands for all the rows of the step."""
        self.choose(list(self._new), cut=False)

    def guess(self, chain: Chain, so_far: Callable[[], Graph], gradient_bytes: int) -> bool:
        """Whether to cut a chain that ends now. `gradient_bytes` are those of all the weights."""
        if chain.whole < max(2 * chain.scratch, LEAST_BYTES):
            return False
        graph = so_far()
        everything = sum(graph.sizes) + gradient_bytes
        if self._goal.max_bytes is not None:
            return not fit.fits(2 * (everything + chain.whole), self._goal.max_bytes)
        if fit.is_worth_cutting(chain.whole, everything + chain.scratch, None):
            return True
        if chain.whole < fit.SAVING * gradient_bytes:
            return False
        made = {value for op in graph.ops for value in op.makes}
        weights = {value for op in graph.ops for value in op.gradients} - made
        unseen = max(0, gradient_bytes - sum(graph.sizes[value] for value in weights))
        plan = make_plan(graph, self._goal)
        taken = _taken(graph, plan)[-1]
        cut, whole = (unseen + max(plan.peak, taken + x) for x in (chain.scratch, chain.whole))
        return fit.is_worth_cutting(whole, cut, None)

    def settle(self, chains: Sequence[Chain], graph: Graph, plan: Plan) -> None:
        """Choose for later steps, from the plan of one in which all of `chains` were cut."""
        kinds: dict[frozenset[Site], list[Chain]] = {}
        for chain in sorted(chains, key=lambda chain: chain.whole):
            kinds.setdefault(chain.sites, []).append(chain)
        budget, taken, needed = self._goal.max_bytes, _taken(graph, plan), set[Site]()
        for sites, own in kinds.items():
            if budget is None:
                cut = max(plan.peak, *(taken[x.op] + x.scratch for x in own))
                pays = fit.is_worth_cutting(max(taken[x.op] + x.whole for x in own), cut, None)
            else:
                whole = _with_whole(graph, own)
                is_too_large = not fit.fits(int(_SAFETY * max(x.whole for x in own)), budget)
                pays = is_too_large or not self._fits(whole)
                graph = graph if pays else whole
            needed.update(sites if pays else ())
        self.choose(needed, cut=True)
        self.choose(frozenset[Site]().union(*kinds) - needed, cut=False)

    def _fits(self, graph: Graph) -> bool:
        """Whatever the caller does with the results."""
        plan = make_plan(graph, self._goal)
        return fit.fits(plan.least_if_held or plan.peak, self._goal.max_bytes)


def _taken(graph: Graph, plan: Plan) -> list[int]:
    """The bytes in use when each op's backward is due."""
    problem = Problem(graph)
    taken = list(problem.before)
    for value, leases in plan.leases.items():
        for first, last in leases if value in problem.optional else ():
            for at in range(last, min(first, len(taken))):
                taken[at] += graph.sizes[value]
    return taken


def _with_whole(graph: Graph, chains: Sequence[Chain]) -> Graph:
    ops = list(graph.ops)
    for chain in chains:
        more = int(_SAFETY * chain.whole)
        ops[chain.op] = ops[chain.op]._replace(scratch=more, backward_scratch=more)
    return graph._replace(ops=ops)


def plain_bytes(chains: Sequence[Chain]) -> int:
    """What plain code's peak has of them: all that it saves, and two gradients of the largest."""
    gradients = max((2 * chain.wide for chain in chains), default=0)
    return gradients + sum(chain.whole - 2 * chain.wide for chain in chains)
