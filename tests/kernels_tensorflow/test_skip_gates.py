import keras
import numpy as np

from slimskip.layers.keras import Edge, Node, SkipGraph
from tests.support.comparing import assert_same
from tests.support.kernel_tools import watched
from tests.support.on_keras.skip_tools import observe, shake


def test_a_graph_runs_on_the_kernels_under_xla_and_matches_plain_mode(monkeypatch):
    monkeypatch.setenv("SLIMSKIP_KERNELS", "on")
    edges = [Edge("x"), Edge("y", keras.layers.Dense(3), gated=True)]
    graph = SkipGraph(["x", "y"], ["a"], {"a": Node(keras.layers.Dense(2, "tanh"), edges)})
    inputs = list(np.random.default_rng(0).normal(size=(2, 5, 3)).astype("float32"))
    graph.build([(None, 3)] * 2)
    shake(graph)
    with watched() as seen:
        found = observe(graph, lambda *xs: graph(list(xs)), inputs, "xla")
    names = [each.name for each in seen[-4:]]
    assert names == ["_gated_add", "_gated_add", "_gate_gradients", "_sum_partials"]
    graph.mode = "plain"
    assert_same(found, observe(graph, lambda *xs: graph(list(xs)), inputs), 1e-5)
