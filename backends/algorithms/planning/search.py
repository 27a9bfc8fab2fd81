"""From a goal to a plan, by sweeping a graph under several budgets."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from slimskip.backends.algorithms.planning.graph import Graph
from slimskip.backends.algorithms.planning.loads import Loads
from slimskip.backends.algorithms.planning.schedule import Schedule
from slimskip.backends.algorithms.planning.sweep import Sweeper

# For each mode: the most forward passes that it may recompute, and the share of the peak that one
# of them has to save.
_MODES = {"lean": (1.25, 0.3), "fast": (0.27, 1.0)}
_MOST_SHARE = 4.0  # under a budget
_PATIENCES = (1.0, 0.5)
_HALVINGS = 6


class Goal(NamedTuple):
    mode: str = "lean"
    max_bytes: int | None = None


class Plan(NamedTuple):
    """`leases` has, for each value, the stretches (first, last) of backward in which it is held.

    Both are ops, and backward runs from high to low. A lease whose `first` is the number of ops
    begins in the forward pass.
    """

    leases: Mapping[int, Sequence[tuple[int, int]]]
    peak: int
    plain_peak: int
    share: float


def make_plan(graph: Graph, goal: Goal) -> Plan:
    """If no plan meets the budget, this is the one with the least peak."""
    sweeper = Sweeper(Loads(graph))
    plain = sweeper.sweep(1 << 62, math.inf, 0)
    assert plain is not None
    if goal.max_bytes is None:
        best = _for_mode(sweeper, plain, *_MODES[goal.mode])
    else:
        best = plain if plain.peak <= goal.max_bytes else _within(sweeper, plain, goal.max_bytes)
    return Plan(_leases(best), best.peak, plain.peak, best.share)


def _for_mode(sweeper: Sweeper, plain: Schedule, most_share: float, price: float) -> Schedule:
    found = [plain, *_descent(sweeper, plain.peak, most_share)]
    affordable = (each for each in found if each.share <= most_share)
    return min(affordable, key=lambda each: each.peak * (1 + price * each.share))


def _within(sweeper: Sweeper, plain: Schedule, budget: int) -> Schedule:
    tries = [(int(budget * part), patience) for part in (1, 0.93) for patience in _PATIENCES]
    swept = (sweeper.sweep(aim, _MOST_SHARE, patience) for aim, patience in tries)
    found = [each for each in swept if each and each.peak <= budget]
    if not found:
        # This does not depend on the budget, so the least peak that it finds is a budget that works.
        found = [plain, *_descent(sweeper, plain.peak, _MOST_SHARE)]
        budget = max(budget, min(each.peak for each in found))
        found = [each for each in found if each.peak <= budget]
    for each in found:
        each.relax(budget)
    return min(found, key=lambda each: each.cost)


def _descent(sweeper: Sweeper, plain_peak: int, most_share: float) -> Iterator[Schedule]:
    """Bisect for the least budget that `most_share` can meet, and yield what is found on the way."""
    loads = sweeper.loads
    sizes = loads.graph.sizes
    needs = zip(loads.during, loads.saves, strict=True)
    least = max((load + sum(sizes[x] for x in saves) for load, saves in needs), default=0)
    for patience in _PATIENCES:
        low, high = max(least, 1), plain_peak
        for _ in range(_HALVINGS):
            budget = math.isqrt(low * high)
            if schedule := sweeper.sweep(budget, 1.5 * most_share, patience):
                schedule.relax(schedule.peak)
                yield schedule
            if schedule and schedule.peak <= budget and schedule.share <= most_share:
                high = budget
            else:
                low = budget


def _leases(schedule: Schedule) -> dict[int, list[tuple[int, int]]]:
    events, loads = schedule.events, schedule.loads
    leases = {}
    for value, lives in schedule.lives.items():
        stretches = [(events[life.start].time, events[life.end].time) for life in lives]
        if held := [(first, last) for first, last in stretches if last < first]:
            leases[value] = held
    for value in loads.maker:
        if loads.users[value] and loads.graph.dropped[value] is None:  # alive anyway
            leases[value] = [(len(loads.reads), loads.users[value][0])]
    return leases
