import gc
import weakref

import keras
import pytest

import slimskip
from benchmarks import skips_keras
from examples import skip_graph_keras
from slimskip.layers.keras import Edge, Node, SkipGraph
from tests.support.on_keras.skip_tools import ON_TORCH, image, observe


def test_the_example_trains():
    losses, peaks = skip_graph_keras.main(steps=6, side=8, nodes=3)
    assert losses[-1] < losses[0]
    assert list(peaks) == ["plain loop", "SkipGraph"]


def test_lean_mode_saves_memory():
    graph = SkipGraph(["x"], ["n6"], skips_keras.all_to_all([(16, 1)] * 7, "average"))
    x = keras.ops.ones((4, 48, 48, 5))
    graph.build(x.shape)

    def step():
        if ON_TORCH:
            return graph(x, training=True).sum().backward()
        return skips_keras.as_step(graph, lambda x: graph(x, training=True), x, "eager")()

    peaks = {}
    for graph.mode in ("plain", "lean"):
        peaks[graph.mode] = slimskip.profile(step).peak_bytes
    assert peaks["lean"] * 3 < peaks["plain"]


@pytest.mark.skipif(ON_TORCH, reason="the torch tests cover this")
def test_node_outputs_do_not_wait_for_the_garbage_collector():
    made = []

    def watched(x):
        y = x * x
        made.append(weakref.ref(y))
        return y

    block = keras.layers.Lambda(watched, output_shape=lambda shape: shape)
    nodes = {"a": Node(block, [Edge("x")]), "b": Node(block, [Edge("a"), Edge("x", gated=True)])}
    graph = SkipGraph(["x"], ["b"], nodes)
    gc.disable()
    try:
        observe(graph, graph, [image()])
        assert len(made) == 2 and not any(reference() is not None for reference in made)
    finally:
        gc.enable()
