"""The skip layers inside models: fitting, saving, precision, errors and fallbacks."""

import copy

import keras
import numpy as np
import pytest
from keras import layers, ops

from slimskip.layers.keras.skip_concat import SkipConcat
from slimskip.layers.keras.skip_graph import Edge, Node, SkipGraph
from slimskip.layers.keras.skip_sum import SkipSum
from tests.support.comparing import assert_same
from tests.support.on_keras.skip_tools import (
    ON_TORCH,
    RUNTIMES,
    assert_like_plain,
    image,
    make_adapter,
    observe,
    shake,
    small_graph,
    tensorflow_only,
    to_numpy,
)

if not ON_TORCH:
    import tensorflow as tf


def model_of_all_three(mode="lean"):
    keras.utils.set_random_seed(0)
    inputs = [keras.Input((4, 4, 3)) for _ in "xy"]
    x = small_graph(mode=mode, name="graph")(inputs)
    x = SkipConcat([layers.Conv2D(1, 1), layers.Dropout(0.5, seed=1)], new_first=True, mode=mode)(x)
    x = SkipSum([None, layers.Dense(6)], gate="softmax", mode=mode)([x, x])
    return keras.Model(inputs, x)


def test_fit_matches_plain_and_the_model_saves_and_reloads(tmp_path):
    inputs, targets = [image(5, 4, 4, 3, seed=seed) for seed in (0, 1)], image(5, 2, 2, 6)
    models = [model_of_all_three(mode) for mode in ("plain", "lean")]
    for model in models:
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(inputs, targets, batch_size=5, epochs=3, shuffle=False, verbose=0)
    assert_same(model.get_weights(), models[0].get_weights(), 1e-4)
    assert np.all(to_numpy(model.get_layer("graph").gate_logits) != 0)

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    graph = loaded.get_layer("graph")
    assert list(graph.nodes) == ["z", "b", "out"]
    assert graph.nodes["z"].block is graph.nodes["b"].block
    assert_same(loaded.get_weights(), model.get_weights(), 0)
    assert_same([to_numpy(loaded(inputs))], [to_numpy(model(inputs))], 1e-6)


def test_passed_gates_in_a_saved_model(tmp_path):
    x, gates = keras.Input((3,)), keras.Input(batch_shape=(2,))
    summed = SkipSum([None, layers.Dense(3)], gate=None)(x, gates=gates)
    graph = SkipGraph(["x"], ["a"], {"a": Node(None, [Edge("x")])})
    model = keras.Model([x, gates], graph(summed, gates={"x->a": gates[0]}))
    model.save(tmp_path / "model.keras")
    found = keras.saving.load_model(tmp_path / "model.keras")([image(2, 3), np.float32([3, 0])])
    assert_same([to_numpy(found)], [9 * image(2, 3)], 1e-5)


def test_deepcopy_has_its_own_layers():
    layer, x = SkipSum([layers.Dense(3)]), image()
    expected = to_numpy(layer(x))
    twin = copy.deepcopy(layer)
    shake(layer)
    assert_same([to_numpy(twin(x))], [expected], 1e-6)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(policy):
    keras.config.set_dtype_policy(policy)
    try:
        keras.utils.set_random_seed(0)
        branches = [None, make_adapter("fold", 3, 1), make_adapter("dropout", 3, 1)]
        layer = SkipConcat([SkipSum(branches), layers.Dense(2)])
        layer.build(image().shape)
    finally:
        keras.config.set_dtype_policy("float32")
    seen = {}
    for mode in ("plain", "lean"):
        layer.mode = layer.parts[0].mode = mode
        seen[mode] = observe(layer, lambda x: layer(x, training=True), [image()])
    for found, expected in zip(seen["lean"], seen["plain"], strict=True):
        assert found.dtype == expected.dtype
        found, expected = found.astype("float64"), expected.astype("float64")
        assert np.abs(found - expected).max() < 0.05 * max(np.abs(expected).max(), 2)


def test_a_frozen_layer_trains_nothing():
    layer = SkipSum([layers.Dense(3)], trainable=False)
    layer(image())
    assert (len(layer.weights), layer.trainable_weights) == (3, [])


class Unseeded(keras.Layer):
    def call(self, x):
        return x * keras.random.uniform(ops.shape(x))


def test_the_global_seed_generator_is_replayed():
    layer = SkipSum([Unseeded()], gate=None)
    x, output, gradient = observe(layer, layer, [image()])
    np.testing.assert_allclose(gradient * x, output * image(4, 4, 3, seed=7), rtol=1e-5)


@pytest.mark.parametrize("runtime", RUNTIMES[:2])
def test_activity_regularisers_keep_their_gradient(runtime):
    layer = SkipSum([layers.Dense(3, activity_regularizer="l2")])
    layer.build(image().shape)

    def call(x):
        result = layer(x, training=True)
        (loss,) = layer.losses
        return result + loss

    assert_like_plain(layer, call, [image()], runtime, 1e-5)


def test_a_mask_reaches_the_layers():
    tokens = np.array([[1, 2, 0]])
    embedded, pool = layers.Embedding(3, 2, mask_zero=True)(tokens), layers.GlobalAveragePooling1D()
    with pytest.warns(UserWarning, match="mask"):
        found = SkipSum([pool], gate=None)(embedded)
    assert_same([to_numpy(found)], [to_numpy(embedded)[:, :2].mean(1)], 1e-6)


class Calls(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.function(self, x)


@tensorflow_only
@pytest.mark.parametrize("runtime", ["eager", "graph"])
@pytest.mark.parametrize("trouble", ["reads", "stores", "tf.random"])
def test_a_layer_may_read_store_and_draw_tensors_of_its_own_accord(trouble, runtime):
    outside = []

    def function(self, x):
        if trouble == "stores":
            self.seen = x * x
        return tf.nn.dropout(x, 1e-9) if trouble == "tf.random" else x * outside[-1]

    layer = SkipSum([Calls(function)])
    layer.build(image().shape)

    def call(x):
        outside.append(x * 2 if trouble == "reads" else 2.0)
        return layer(x) + getattr(layer.parts[0], "seen", 0)

    assert_like_plain(layer, call, [image()], runtime, 1e-5)


@tensorflow_only
def test_a_tape_outside_the_function():
    layer, x = SkipSum([layers.Dense(3, activation="tanh")]), tf.constant(image())
    layer.build(x.shape)
    traced = tf.function(lambda x: layer(x), autograph=False)
    assert_same(observe(layer, traced, [image()]), observe(layer, layer, [image()]), 1e-5)


@tensorflow_only
def test_the_order_is_enforced_inside_a_function():
    def block(name):
        return Calls(lambda _, x: tf.math.sin(x, name=name))

    nodes = {name: Node(block(name), [Edge("x")]) for name in ("first", "second")}
    nodes["out"] = Node(None, [Edge("second"), Edge("first")])
    graph = SkipGraph(["x"], ["out"], nodes, order="declared")
    traced = tf.function(graph, autograph=False).get_concrete_function(tf.TensorSpec((2, 3)))
    first, second = (op for op in traced.graph.get_operations() if op.type == "Sin")
    assert first.name.endswith("first")
    assert first in second.inputs[0].op.control_inputs


@tensorflow_only
def test_export_gets_plain_ops(tmp_path):
    inputs = keras.Input((4, 4, 3))
    model = keras.Model(inputs, SkipSum([None, make_adapter("fold", 3, 1)])(inputs))
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "served"))
    assert_same([served.serve(image()).numpy()], [to_numpy(model(image()))], 1e-5)
    assert b"CustomGradient" not in (tmp_path / "served" / "saved_model.pb").read_bytes()


def test_a_chain_of_2000_nodes():
    nodes = {f"n{i}": Node(None, [Edge(f"n{i - 1}")]) for i in range(1, 2001)}
    graph = SkipGraph(["n0"], ["n2000"], nodes)
    x, output, gradient = observe(graph, graph, [image(1, 2)])
    assert_same([output, gradient[0]], [x, image(2, seed=7)], 0)


def test_errors_name_the_node_and_the_edge():
    graph = SkipGraph(["x", "y"], ["a"], {"a": Node(None, [Edge("x"), Edge("y")])})
    with pytest.raises(ValueError, match=r"node 'a'.*\(None, 1\) from edge 'y' -> 'a'"):
        graph([keras.Input((3,)), keras.Input((1,))])
    graph([image(2, 3), image(2, 3)])
    with pytest.raises(ValueError, match=r"node 'a'.*\(2, 1\) from edge 'y' -> 'a'"):
        graph([image(2, 3), image(2, 1)])
    with pytest.raises(ValueError, match=r"takes the inputs \['x', 'y'\]"):
        graph({"x": image(2, 3), "z": image(2, 3)})
    graph = SkipGraph(["x"], ["a"], {"a": Node(None, [Edge("x", layers.Conv2D(2, 1))])})
    with pytest.raises(ValueError, match="edge 'x' -> 'a' of node 'a'"):
        graph(image(2, 3))
