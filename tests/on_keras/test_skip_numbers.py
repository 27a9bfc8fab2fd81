import keras
import numpy as np
import pytest
from keras import layers, ops

from slimskip.layers.keras.skip_concat import SkipConcat
from slimskip.layers.keras.skip_graph import Edge, Node, SkipGraph
from slimskip.layers.keras.skip_sum import SkipSum
from tests.reference import skips as reference
from tests.support.comparing import assert_same
from tests.support.on_keras.skip_tools import (
    ON_TORCH,
    RUNTIMES,
    Residual,
    assert_like_plain,
    float64,  # noqa: F401
    image,
    make_adapter,
    observe,
    random_skip_graph,
    shake,
    to_numpy,
)

pytestmark = pytest.mark.usefixtures("float64")


def in_training(layer, x):
    return layer(x * 1, training=True)


def last_axis(pieces):
    return ops.concatenate(pieces, -1)


@pytest.mark.parametrize(
    ("seed", "runtime"),
    [*((seed, "eager") for seed in range(4)), *zip((29, 6), RUNTIMES[1:], strict=False)],
)
def test_random_graphs_match_the_plain_loop(seed, runtime):
    graph, outputs = random_skip_graph(seed)
    inputs = [image(), image(seed=1)]
    graph.build([x.shape for x in inputs])
    shake(graph)

    def by_hand(x, y):
        gates = {key: ops.sigmoid(graph.gate_logits[i]) for i, key in enumerate(graph.gated_edges)}
        return reference.plain_loop(
            graph.nodes, outputs, {"x": x, "y": y}, gates, in_training, last_axis
        )

    expected = observe(graph, by_hand, inputs, runtime)
    for graph.mode in ("lean", "fast", "plain")[: 3 if runtime == "eager" else 1]:
        assert_same(
            observe(graph, lambda *xs: graph(list(xs), training=True), inputs, runtime),
            expected,
            1e-8,
        )


@pytest.mark.parametrize(
    ("connect", "keep_input", "new_first", "runtime"),
    [
        ("dense", True, False, RUNTIMES[-1]),
        ("dense", False, True, RUNTIMES[len(RUNTIMES) // 2]),
        ("dense", True, True, "eager"),
        ("chain", True, True, "eager"),
        ("chain", False, False, "eager"),
    ],
)
def test_concat_matches_pairwise_concatenation(connect, keep_input, new_first, runtime):
    parts = [
        Residual(),
        keras.Sequential([layers.BatchNormalization(), layers.Conv2D(2, 1), layers.Dropout(0.3)]),
        keras.Sequential([layers.LayerNormalization(), layers.Conv2D(4, 3, padding="same")]),
    ]
    options = {"connect": connect, "keep_input": keep_input, "new_first": new_first}
    layer = SkipConcat(parts, **options)
    layer.build(image().shape)
    shake(layer)

    def by_hand(x):
        return reference.plain_concat(parts, x, **options, call=in_training, concatenate=last_axis)

    expected = observe(layer, by_hand, [image()], runtime)
    for layer.mode in ("lean", "fast", "plain")[: 3 if runtime == "eager" else 1]:
        assert_same(
            observe(layer, lambda x: layer(x, training=True), [image()], runtime), expected, 1e-8
        )


@pytest.mark.parametrize("gate", ["sigmoid", "softmax", None, "passed"])
def test_sum_matches_the_formula(gate):
    branches = [None, make_adapter("fold", 3, 1), make_adapter("dropout", 3, 1)]
    layer = SkipSum(branches, gate=None if gate == "passed" else gate)
    layer.build(image().shape)
    shake(layer)
    inputs = [image(), image(3, seed=1)]

    def by_hand(x, passed):
        weights = {None: [1, 1, 1], "passed": passed}.get(gate)
        weights = getattr(ops, gate)(layer.gate_logits) if weights is None else weights
        return x * weights[0] + sum(weights[i] * in_training(branches[i], x) for i in (1, 2))

    def call(x, passed):
        return (
            layer([x] * 3, gates=passed, training=True)
            if gate == "passed"
            else in_training(layer, x)
        )

    assert_same(observe(layer, call, inputs), observe(layer, by_hand, inputs), 1e-8)


def test_the_fold_matches_the_naive_reference():
    adapter = make_adapter("fold", 2, 2)
    layer, x = SkipSum([adapter], gate=None), image(2, 5, 5, 3)
    layer.build(x.shape)
    shake(layer)
    kernel, bias, gamma, beta, moving_mean, moving_variance = adapter.get_weights()
    expected, mean, variance = reference.adapter(x, kernel[0, 0].T, bias, gamma, beta, 1e-3, 2)
    found = [to_numpy(layer(x, training=True)), *adapter.get_weights()[4:]]
    assert_same(
        found,
        [expected, 0.7 * moving_mean + 0.3 * mean, 0.7 * moving_variance + 0.3 * variance],
        1e-8,
    )


def norm_between(conv, pool, **options):
    return keras.Sequential([conv, layers.BatchNormalization(**options), pool])


@pytest.mark.parametrize(
    ("path", "dims", "training", "make"),
    [
        (
            "folded",
            1,
            True,
            lambda: norm_between(layers.Conv1D(2, 1), layers.AveragePooling1D(2), scale=False),
        ),
        ("folded", 2, False, lambda: make_adapter("fold", 2, 2)),
        ("folded", 2, True, lambda: make_adapter("pool first", 2, 2)),
        ("general", 2, True, lambda: layers.Conv2D(2, 1, activation="relu")),
        ("general", 2, True, lambda: norm_between(layers.Conv2D(2, 1), layers.Identity(), axis=1)),
        (
            "general",
            2,
            True,
            lambda: norm_between(
                layers.Conv2D(2, 1), layers.Identity(), renorm=ON_TORCH, synchronized=not ON_TORCH
            ),
        ),
    ],
)
def test_each_adapter_takes_its_path_and_matches(path, dims, training, make):
    graph = SkipGraph(["x"], ["a"], {"a": Node(None, [Edge("x", make(), gated=True)])})
    x = image(2, *[5] * dims, 3)
    graph.build(x.shape)
    shake(graph)
    assert f"x ({path}, gated)" in graph.summary(None)
    assert_like_plain(graph, lambda x: graph(x, training=training), [x])


def test_the_fold_in_channels_first():
    conv = layers.Conv2D(2, 1, data_format="channels_first")
    layer = SkipSum([keras.Sequential([conv, layers.BatchNormalization(axis=1)])])
    x = image(2, 3, 4, 5)
    layer.build(x.shape)
    assert_like_plain(layer, lambda x: in_training(layer, x), [x], "eager" if ON_TORCH else "xla")


def test_gates_passed_to_a_graph():
    graph = SkipGraph(["x", "y"], ["s"], {"s": Node(None, [Edge("x", gated=True), Edge("y")])})
    inputs = [image(), image(seed=1), image(1)]
    graph.build([inputs[0].shape] * 2)
    found = observe(graph, lambda x, y, g: graph({"y": y, "x": x}, gates={("y", "s"): g}), inputs)
    assert_same(
        found, observe(graph, lambda x, y, g: graph.gates()["x", "s"] * x + g * y, inputs), 1e-8
    )
    np.testing.assert_allclose(
        to_numpy(graph(inputs[:2], gates={"x->s": 3.0})), 3 * inputs[0] + inputs[1]
    )
