import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slimskip.backends.algorithms.skip_plan import Plan
from slimskip.layers.skip_options import Edge, Node, Wiring


def is_valid(order, sources):
    return sorted(order) == sorted(sources) and all(
        source == "x" or source in order[:step]
        for step, node in enumerate(order)
        for source in sources[node]
    )


def naive_peak(order, sources, outputs, sizes):
    return max(
        sum(
            sizes[made]
            for made in order[: step + 1]
            if made in (node, *outputs) or any(made in sources[later] for later in order[step:])
        )
        for step, node in enumerate(order)
    )


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_orders_are_valid_and_the_memory_order_is_never_worse(seed):
    draw, names = random.Random(seed), list("abcdef")
    sources = {
        name: draw.sample(["x", *names[:i]], min(i + 1, draw.randint(1, 2)))
        for i, name in enumerate(names)
    }
    sources = dict(draw.sample(sorted(sources.items()), len(names)))
    sizes, outputs = {name: draw.choice((1, 2, 9)) for name in names}, draw.sample(names, 2)
    plan = Plan(["x"], outputs, sources)
    # Permutations come in the order of declaration, so the first valid one is the stable sort.
    assert plan.declared_order == next(
        o for o in itertools.permutations(sources) if is_valid(o, sources)
    )
    order = plan.memory_order(sizes)
    assert is_valid(order, sources)
    peak = naive_peak(order, sources, outputs, sizes)
    assert peak == max(plan.alive(order, sizes))
    assert peak <= naive_peak(plan.declared_order, sources, outputs, sizes)


def test_parallel_branches_run_one_at_a_time_widest_first():
    sources = {f"wide{i}": ["x"] for i in range(16)} | {f"slim{i}": [f"wide{i}"] for i in range(16)}
    sources["out"] = [f"slim{i}" for i in range(16)]
    sizes = dict.fromkeys(sources, 1) | {f"wide{i}": 20 + i for i in range(16)}
    plan = Plan(["x"], ["out"], sources)
    assert max(plan.alive(plan.memory_order(sizes), sizes)) == 36
    assert max(plan.alive(plan.memory_order(), sizes)) <= 35 + 16


def reading(*sources):
    return Node(None, [Edge(source) for source in sources])


@pytest.mark.parametrize(
    ("inputs", "outputs", "nodes", "message"),
    [
        (
            ["x"],
            ["a"],
            {"a": reading("x", "b"), "b": reading("a")},
            "Node 'a'.*edge 'b' -> 'a'.*cycle",
        ),
        (["x"], ["a"], {"a": reading("a")}, "Node 'a'.*edge 'a' -> 'a'.*cycle"),
        (
            ["x"],
            ["a"],
            {"a": reading("y")},
            "Node 'a' reads 'y', which is neither.*edge 'y' -> 'a'",
        ),
        (["x"], ["a"], {"a": reading("x", "x")}, "Node 'a' reads 'x' twice.*edge 'x' -> 'a'"),
        (["x"], ["a"], {"a": reading()}, "at least one edge.*'a'"),
        (["x"], ["x"], {"x": reading("x")}, "cannot share a name.*'x'"),
        (["x", "x"], ["a"], {"a": reading("x")}, "own name.*'x' twice"),
        (["x"], ["b"], {"a": reading("x")}, "An output must be.*'b'"),
        ("x", ["a"], {"a": reading("x")}, "`inputs` must be a list"),
        (["x"], ["a.b"], {"a.b": reading("x")}, "cannot be empty or hold"),
        (["x"], ["a"], {"a": [Edge("x")]}, "Node 'a' must be a Node"),
        (["x"], ["a"], {"a": Node(None, [Edge("x", len)])}, "adapter of edge 'x' -> 'a'"),
    ],
)
def test_a_bad_graph_names_the_node_and_the_edge(inputs, outputs, nodes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Wiring(inputs, outputs, nodes, int)
