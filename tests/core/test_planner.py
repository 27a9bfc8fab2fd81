"""The planner on seeded random graphs, against a plain walk through each plan's leases."""

import random

import pytest

from slimskip.backends.algorithms.planning.graph import Graph, Op
from slimskip.backends.algorithms.planning.problem import Problem
from slimskip.backends.algorithms.planning.search import Goal, make_plan
from slimskip.backends.sizes import parse_bytes


def chain(length, size=1000):
    """Value 0 is the input. Each op saves what it reads."""
    ops = [Op((at,), (at + 1,), 1, saves=(at,), gradients=(at,) * (at > 0)) for at in range(length)]
    return Graph(ops, [size] * (length + 1), [None, *range(2, length + 1), None])


def random_graph(seed):
    rng, ops = random.Random(seed), []
    for at in range(rng.randrange(5, 60)):
        reads = tuple({at, *(rng.randint(max(0, at - 6), at) for _ in range(rng.randrange(3)))})
        saves = tuple(value for value in (*reads, at + 1) if rng.random() < 0.5)
        ops.append(Op(reads, (at + 1,), rng.randint(1, 99), rng.random() < 0.9, saves, reads))
    last = {value: at + 1 for at, op in enumerate(ops) for value in op.reads}
    values = range(len(ops) + 1)
    return Graph(ops, [rng.choice([10, 900, 4000]) for _ in values], [last.get(v) for v in values])


def follow(graph, plan):
    """The work repeated and the peak at each op's backward, if only leased values are held."""
    problem, end = Problem(graph), len(graph.ops)

    def leased(value, due):
        return any(last < due <= first for first, last in plan.leases.get(value, ()))

    held, cost, peak = {value for value in problem.optional if leased(value, end)}, 0, 0
    for due in reversed(range(end)):
        early = [value for value, stays in plan.leases.items() if due in dict(stays)]
        made, waiting = set(), [*problem.saves[due], *early]
        while waiting:
            if (value := waiting.pop()) not in held | made:
                made.add(value)
                cost += graph.ops[value - 1].cost
                waiting += problem.reads[value - 1]
        held = {value for value in held | made if leased(value, due)}
        peak = max(
            peak, problem.during[due] + sum(graph.sizes[v] for v in {*held, *problem.saves[due]})
        )
    return cost / problem.forward_cost, peak


@pytest.mark.parametrize("seed", range(30))
def test_a_plan_does_what_it_says_and_the_least_budget_works(seed):
    graph = random_graph(seed)
    least = make_plan(graph, Goal(max_bytes=1))
    middle = (least.peak + least.plain_peak) // 2
    for goal in (Goal(), Goal("fast"), Goal(max_bytes=least.peak), Goal(max_bytes=middle)):
        plan = make_plan(graph, goal)
        share, peak = follow(graph, plan)
        assert share == pytest.approx(plan.share)
        assert peak <= plan.peak <= (goal.max_bytes or plan.plain_peak)
        assert plan == make_plan(graph, goal)
    assert make_plan(graph, Goal(max_bytes=least.plain_peak)).share == 0


def test_a_first_replay_runs_beside_what_later_ops_made_and_cannot_make_again():
    wide, pinned = 8000, 3000
    ops = [
        Op((0,), (1,), 1),
        Op((1,), (2,), 1),
        Op((), (3,), 1, replayable=False),
        Op((2, 3), (4,), 1, saves=(2, 3), gradients=(2,)),
    ]
    graph = Graph(ops, [10, wide, 10, pinned, 4], [None, 2, 4, 4, None])
    assert make_plan(graph, Goal(max_bytes=1)).peak >= wide + pinned


def test_a_long_chain_needs_memory_near_its_square_root_and_no_recursion():
    plan = make_plan(chain(2500), Goal())
    assert plan.plain_peak > 2500 * 1000
    assert plan.peak < 3 * 50 * 1000 and plan.share <= 1.25


@pytest.mark.parametrize(
    ("text", "count"),
    [("6GiB", 6 << 30), (" 1.5 gb", 1_500_000_000), ("12 B", 12), ("6G", None), ("1,5 GB", None)],
)
def test_sizes_as_text(text, count):
    assert parse_bytes(text) == count


def test_lean_adds_little_work_to_ops_that_already_recompute():
    graph = chain(100)
    fused = graph._replace(ops=[op._replace(is_fused=True) for op in graph.ops])
    assert make_plan(fused, Goal()).share <= 0.2 < make_plan(graph, Goal()).share
