"""From a goal to a plan, by sweeping a graph under several budgets."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from slimskip.backends.algorithms.planning.allowances import with_allowances
from slimskip.backends.algorithms.planning.devices import graphs_by_device
from slimskip.backends.algorithms.planning.fit import fits, peak_of, room_in
from slimskip.backends.algorithms.planning.graph import Graph, Op, results_beside_a_loss
from slimskip.backends.algorithms.planning.problem import Problem
from slimskip.backends.algorithms.planning.schedule import Schedule
from slimskip.backends.algorithms.planning.sweep import Sweeper
from slimskip.backends.frameworks import warn

# For each mode: the most forward passes that it may recompute, and the share of the peak that one
# of them has to save.
_MODES = {"lean": (1.25, 0.15), "fast": (0.18, 1.0)}
_MOST_SHARE = 4.0  # under a budget
_PATIENCES = (0.5, 1.0, 0.0, 0.75, 1.5)
_EFFORT = 14_000  # ops swept in all, unless that would be too few sweeps
_MOST_TRIES = 48
_HALVINGS = 6
MOST_OPS = 100_000  # a search takes about a minute there; a longer step gets a single sweep


class Goal(NamedTuple):
    """What the user asked for. Pickles name this class, so new fields come last, with defaults.

    Attributes:
        is_automatic: `max_bytes` is set anew for each step, from the free memory.
        share_bytes: the part of `max_bytes` to keep to, if other calls need the rest. Where that
            cannot be met, the plan holds as little as it can while they run.
    """

    mode: str = "lean"
    max_bytes: int | None = None
    bitwise: bool = False
    is_automatic: bool = False
    share_bytes: int | None = None

    @property
    def given_bytes(self) -> int | str | None:
        """`max_bytes` as users give it and as files store it."""
        return "auto" if self.is_automatic else self.max_bytes


class Plan(NamedTuple):
    """`leases` has, for each value, the stretches (first, last) of backward in which it is held.

    Both are ops, and backward runs from high to low. A lease whose `first` is the number of ops
    begins in the forward pass. For any other, the value is made when that op's backward is due.

    `held` is what stays in memory between the two passes, and `left` what stays after backward.

    If `dropped` is not 0, the caller has to let go of so many bytes of results before backward.
    `least_if_held` is then the least budget for a caller that does not.
    """

    leases: Mapping[int, Sequence[tuple[int, int]]]
    peak: int
    plain_peak: int
    share: float
    held: int = 0
    left: int = 0
    dropped: int = 0
    least_if_held: int = 0


class _TooMuchWork(Exception):
    """A walk from what was kept would repeat more than any plan may."""


def make_plan(graph: Graph, goal: Goal, *, is_part: bool = False) -> Plan:
    """If no plan meets the budget, this is the one with the least peak.

    `is_part`: other code runs between this graph's two passes, while what it keeps is held.
    Each device has the whole budget, and the peaks are those of the fullest one.
    """
    if goal.max_bytes is None or not (spare := results_beside_a_loss(graph)):
        return _plan_all_devices(graph, goal, is_part)
    # These get their gradient from the loss. So they are values like any other, of which the
    # caller may hold a copy.
    end, nbytes = len(graph.ops), sum(graph.sizes[value] for value in spare)
    graph = graph._replace(
        dropped=[end if x in spare else at for x, at in enumerate(graph.dropped)]
    )
    held = _plan_all_devices(graph._replace(extra=graph.extra + nbytes), goal, is_part)
    if not (fits(held.peak, goal.max_bytes) or goal.is_automatic or goal.share_bytes):
        plan = _plan_all_devices(graph, goal, is_part)
        # If the plan kept one, there would be no telling whether the caller does too.
        is_kept = any(plan.leases[value][0][0] == end for value in spare & plan.leases.keys())
        if fits(plan.peak, goal.max_bytes) and not is_kept:
            return plan._replace(dropped=nbytes, least_if_held=held.peak)
    return held._replace(left=held.left + nbytes)


def carry_over(graph: Graph, goal: Goal, aim: int) -> Plan | None:
    """For a graph that says what was `kept`: one walk that aims at this peak, and no search."""
    try:
        return make_plan(graph, goal._replace(share_bytes=aim))
    except _TooMuchWork:
        return None


def _plan_all_devices(graph: Graph, goal: Goal, is_part: bool) -> Plan:
    graphs = graphs_by_device(graph if goal.max_bytes is None else with_allowances(graph))
    plans = [_plan_one_device(each, goal, is_part) for each in graphs]
    if len(plans) == 1:
        return plans[0]
    costs = [sum(op.cost for op in each.ops) for each in graphs]
    repeated = sum(plan.share * cost for plan, cost in zip(plans, costs, strict=True))
    return Plan(
        {value: held for plan in plans for value, held in plan.leases.items()},
        max(plan.peak for plan in plans),
        max(plan.plain_peak for plan in plans),
        repeated / max(1, sum(costs)),
        max(plan.held for plan in plans),
        max(plan.left for plan in plans),
    )


def _plan_one_device(graph: Graph, goal: Goal, is_part: bool) -> Plan:
    search = _Search(graph)
    best = _best(search, goal, is_part)
    leases = _leases(best, len(graph.ops))
    sizes = best.peak, search.plain.peak, *_lasting_bytes(search.sweeper.problem, leases)
    peak, plain, held, left = map(peak_of, sizes)
    return Plan(leases, peak, plain, best.share, held, left)


def _best(search: "_Search", goal: Goal, is_part: bool) -> Schedule:
    graph = search.sweeper.problem.graph
    if graph.kept is not None:
        return search.from_kept(room_in(goal.share_bytes or 0))
    if len(graph.ops) > MOST_OPS:
        return _without_search(search, goal)
    if goal.max_bytes is None:
        best = search.least(*_limits(graph, goal.mode))
        return _keeping_less(graph, goal.mode, best.peak) if is_part and graph.ops else best
    budget = room_in(goal.max_bytes)
    if goal.share_bytes is not None:
        if found := search.within(room_in(goal.share_bytes)):
            return found
        if (found := _best(search, Goal(), is_part=True)).peak <= budget:
            return found
    return search.within(budget) or search.nearest_to(budget)


def _without_search(search: "_Search", goal: Goal) -> Schedule:
    """One sweep at the budget. If that fails, one midway between the floor and plain's peak."""
    budget, plain = room_in(goal.share_bytes or goal.max_bytes or 0), search.plain
    if plain.peak <= budget:
        return plain
    warn(
        f"A step has {len(search.sweeper.problem.graph.ops):,} ops, and the best plan is searched "
        f"for only up to {MOST_OPS:,}. So it may take more memory or time than it needs. To plan "
        "it in pieces, use `Recompute` on its blocks instead. Results are unchanged."
    )
    most_share = _MOST_SHARE if goal.max_bytes else 1.6 * _MODES[goal.mode][0]
    found = search.sweeper.sweep(budget, most_share, 0.75) if budget >= search.floor else None
    if found is None or found.peak > budget:
        found = search.sweeper.sweep(math.isqrt(search.floor * plain.peak), most_share, 0.75)
    return found or plain


def _lasting_bytes(
    problem: Problem, leases: Mapping[int, Sequence[tuple[int, int]]]
) -> tuple[int, int]:
    """What is in memory between the passes, and after backward."""
    graph, made = problem.graph, problem.maker.keys()
    results = {value for value in made if graph.dropped[value] is None}
    kept = {value for value in made - problem.optional if problem.users[value]}
    kept |= {value for value, held in leases.items() if held[0][0] == len(graph.ops)}
    outside = {value for op in graph.ops for value in op.gradients} - made - graph.stepped
    held, left = (sum(graph.sizes[x] for x in results | each) for each in (kept, outside))
    return graph.extra + held, left


def _keeping_less(graph: Graph, mode: str, others: int) -> Schedule:
    """The least peak if one more op took `others` bytes after forward. The result omits them."""
    between = Op((), (), 0, False, scratch=others)
    best = _Search(graph._replace(ops=[*graph.ops, between])).least(*_limits(graph, mode))
    best.profile[len(graph.ops)] -= others
    return best


def _limits(graph: Graph, mode: str) -> list[float]:
    """Fused ops have spent their part of the extra forward pass, and get the limits of "fast"."""
    fused = sum(op.cost for op in graph.ops if op.is_fused)
    part = fused / max(1, sum(op.cost for op in graph.ops))
    pairs = zip(_MODES[mode], _MODES["fast"], strict=True)
    most_share, price = (own + part * (fast - own) for own, fast in pairs)
    return [most_share / graph.slowdown, price * graph.slowdown]


class _Search:
    """A sweep is greedy, and a nearby budget can give a much better result. So many are tried."""

    def __init__(self, graph: Graph) -> None:
        self.sweeper = Sweeper(Problem(graph))
        plain = self.sweeper.sweep(1 << 62, math.inf, 0)
        assert plain is not None
        self.plain = plain
        self.tries = min(max(_EFFORT // max(len(graph.ops), 1), _HALVINGS), _MOST_TRIES)

    def least(self, most_share: float, price: float) -> Schedule:
        """Bisect for the least budget that `most_share` can meet, and then try round the best."""
        best = self.plain
        low, high = max(self.floor, 1), best.peak
        for index, (part, patience) in enumerate(self._variations()):
            bisects = index < _HALVINGS
            budget = math.isqrt(low * high) if bisects else int(best.peak * (1.02 - 0.1 * part))
            found = self.sweeper.sweep(budget, 1.6 * most_share, 0.75 if bisects else patience)
            if found:
                found.relax(found.peak)
            if found and found.share <= most_share:
                best = min(best, found, key=lambda each: each.peak * (1 + price * each.share))
                low, high = (low, budget) if found.peak <= budget else (budget, high)
            else:
                low = budget
        return best

    @property
    def floor(self) -> int:
        """No schedule has a lower peak."""
        problem = self.sweeper.problem
        needs = zip(problem.during, problem.saves, strict=True)
        return max(load + sum(problem.graph.sizes[x] for x in saves) for load, saves in needs)

    def within(self, budget: int) -> Schedule | None:
        """The cheapest schedule that was found to fit."""
        if self.plain.peak <= budget:
            return self.plain
        if budget < self.floor:
            return None
        best = None
        for part, patience in itertools.islice(self._variations(), self.tries // 2):
            most_share = 2 * best.share if best else _MOST_SHARE
            found = self.sweeper.sweep(int(budget * (1 - 0.1 * part)), most_share, patience)
            if found and found.peak <= budget:
                found.relax(budget)
                best = found if best is None or found.cost < best.cost else best
        return best

    def from_kept(self, budget: int) -> Schedule:
        found = self.sweeper.sweep(budget, _MOST_SHARE, 0.75, self.sweeper.problem.graph.kept)
        if found is None:
            raise _TooMuchWork
        return found

    def nearest_to(self, budget: int) -> Schedule:
        """This search does not depend on the budget, so its peak is a budget that works."""
        best = self.least(_MOST_SHARE, 0.01)
        best.relax(max(budget, best.peak))
        return best

    def _variations(self) -> Iterator[tuple[float, float]]:
        """Numbers that spread evenly from 0 to 1, each with a patience."""
        parts = (index * 0.618 % 1 for index in range(self.tries))
        return zip(parts, itertools.cycle(_PATIENCES))


def _leases(schedule: Schedule, ops: int) -> dict[int, list[tuple[int, int]]]:
    """`ops` counts the step's own. The schedule may have one more."""
    events, problem = schedule.events, schedule.problem
    leases = {}
    for value, lives in schedule.lives.items():
        stretches = [(events[life.start].time, events[life.end].time) for life in lives]
        if held := [(min(first, ops), last) for first, last in stretches if last < first]:
            leases[value] = held
    for value in problem.maker:
        if problem.users[value] and problem.graph.dropped[value] is None:  # alive anyway
            leases[value] = [(ops, problem.users[value][0])]
    return leases
