"""What a recomputed layer depends on besides its inputs and weights."""

import random

import keras
import numpy as np
import pytest
from keras import layers, ops

from slimskip.layers.keras import (
    Decoder,
    DenseBlock,
    Edge,
    Node,
    SkipConcat,
    SkipGraph,
    SkipSum,
    Transition,
)
from tests.support.comparing import assert_same
from tests.support.on_keras.skip_tools import (
    ON_TORCH,
    RUNTIMES,
    assert_like_plain,
    image,
    observe,
    shake,
    tensorflow_only,
    to_numpy,
)

if not ON_TORCH:
    import tensorflow as tf

X = image(2, 5, 3)
PADDED = X * (np.arange(5) < 3)[:, None].astype(X.dtype)
WITHOUT_XLA = RUNTIMES[:2]


class Scales(keras.Layer):
    """x times `factor(layer, x)`, and a weight."""

    def __init__(self, factor):
        super().__init__()
        self.factor, self.calls, self.width = factor, 0, 1.0
        self.generator, self.log = np.random.default_rng(0), {"seen": []}
        self.weight = self.add_weight((), "ones")

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        self.calls += 1
        return x * self.factor(self, x) * self.weight


class MaskedMean(keras.Layer):
    """No stock layer, so on torch it is given a copy of its input."""

    supports_masking = True

    def call(self, x, mask=None):
        return x - ops.sum(x, 1, keepdims=True) / (5.0 if mask is None else 3.0)


class Step(keras.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, token, state, context):
        return self.inner(context), state


def chain(kind, first, second):
    if kind == "SkipConcat":
        return SkipConcat([first, second], connect="chain", keep_input=False)
    nodes = {"a": Node(first, [Edge("x")]), "b": Node(second, [Edge("a")])}
    return SkipGraph(["x"], ["b"], nodes)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("runtime", WITHOUT_XLA)
@pytest.mark.parametrize("kind", ["SkipConcat", "SkipGraph"])
def test_a_mask_that_one_layer_makes_reaches_the_next(kind, runtime):
    first, second = layers.Masking(), keras.Sequential([MaskedMean(), layers.BatchNormalization()])
    layer = chain(kind, first, second)
    layer.build(PADDED.shape)
    expected = observe(layer, lambda x: second(first(x), training=True), [PADDED], runtime)
    found = observe(layer, lambda x: layer(x, training=True)[..., -3:], [PADDED], runtime)
    assert_same(found, expected, 1e-5)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("kind", ["SkipConcat", "SkipGraph"])
def test_a_mask_that_a_layer_sets_by_hand_reaches_the_next(kind, runtime):
    class SetsMask(Scales):
        def call(self, x):
            y = x * 2
            y._keras_mask = x[..., 0] > 0
            return y

    first, second = SetsMask(None), MaskedMean()
    layer = chain(kind, SkipSum([first], gate=None), second)
    layer.build(X.shape)
    expected = observe(layer, lambda x: second(first(x)), [X], runtime)
    assert_same(observe(layer, lambda x: layer(x)[..., -3:], [X], runtime), expected, 1e-5)


def test_a_mask_that_no_layer_would_see_costs_nothing():
    layer = SkipSum([layers.Masking(), None])
    layer.build(PADDED.shape)
    assert_like_plain(layer, layer, [PADDED], tolerance=1e-5)


@pytest.mark.parametrize("runtime", WITHOUT_XLA)
def test_a_layer_may_be_changed_between_forward_and_backward(runtime):
    norm, scales = layers.BatchNormalization(), Scales(lambda layer, x: layer.width)
    layer = SkipSum([keras.Sequential([scales, norm]), None])
    layer.build(X.shape)

    def call(x):
        norm.trainable, scales.width = True, 2.0
        y = layer(x, training=True)
        norm._trainable, scales.width = False, 3.0
        return ops.sin(y)

    assert_like_plain(layer, call, [X], runtime, 1e-5)
    assert scales.width == 3.0


HOST_FACTORS = {
    "random": lambda layer, x: 1 + random.random(),
    "np.random": lambda layer, x: 1 + np.random.random(),
    "own generator": lambda layer, x: 1 + layer.generator.random(),
    "counter": lambda layer, x: float(layer.calls),
    "new attribute": lambda layer, x: setattr(layer, "n", getattr(layer, "n", 0) + 1) or layer.n,
    "list": lambda layer, x: layer.log["seen"].append(0) or len(layer.log["seen"]),
    "dict": lambda layer, x: layer.log.setdefault(f"{len(layer.log)}", len(layer.log)),
}


@pytest.mark.parametrize("runtime", WITHOUT_XLA)
@pytest.mark.parametrize("kind", ["SkipSum", "Decoder"])
@pytest.mark.parametrize("source", HOST_FACTORS)
def test_backward_sees_the_numbers_that_python_gave_forward(source, kind, runtime):
    """The layers are linear, so the weighted sum of the output is Σ x·dx whatever was drawn."""
    scales, x = Scales(HOST_FACTORS[source]), X[:, 0]
    if kind == "SkipSum":
        layer = call = SkipSum([scales], gate=None)
    else:
        layer = Decoder(Step(scales), layers.Dense(2, use_bias=False), segment_steps=2)

        def call(x):
            return layer(ops.zeros((ops.shape(x)[0], 5), "int32"), None, x)

    call(ops.convert_to_tensor(x))
    _, output, gradient, *_ = observe(layer, call, [x], runtime)
    total = (output * image(*output.shape[1:], seed=7)).sum()
    np.testing.assert_allclose((x * gradient).sum(), total, rtol=1e-4)


@tensorflow_only
@pytest.mark.parametrize("runtime", WITHOUT_XLA)
def test_draws_inside_a_function_that_is_already_traced_are_kept(runtime):
    noise = tf.function(lambda: tf.random.uniform(())).get_concrete_function()
    layer = SkipSum([Scales(lambda layer, x: 1 + noise())], gate=None)
    layer.build(X.shape)
    _, output, gradient, *_ = observe(layer, layer, [X], runtime)
    np.testing.assert_allclose(X * gradient, output * image(5, 3, seed=7), atol=1e-5)


@tensorflow_only
@pytest.mark.parametrize("runtime", WITHOUT_XLA)
def test_the_very_first_call_may_make_an_attribute(runtime):
    layer = SkipSum([Scales(HOST_FACTORS["new attribute"])], gate=None)
    layer.build(X.shape)
    _, output, gradient, *_ = observe(layer, layer, [X], runtime)
    np.testing.assert_allclose(X * gradient, output * image(5, 3, seed=7), atol=1e-5)


@tensorflow_only
@pytest.mark.parametrize("runtime", WITHOUT_XLA)
def test_a_generator_draws_once(runtime):
    generator, twin = (tf.random.Generator.from_seed(0, "philox") for _ in range(2))
    scales = Scales(lambda layer, x: tf.cast(generator.skip(1)[0] + generator.skip(2)[0], x.dtype))
    layer = SkipSum([scales], gate=None)
    layer.build(X.shape)
    _, output, *_ = observe(layer, layer, [X], runtime)
    np.testing.assert_allclose(output, X * int(twin.skip(1)[0] + twin.skip(2)[0]), rtol=1e-6)
    np.testing.assert_array_equal(generator.state, twin.state)


@tensorflow_only
def test_python_that_a_graph_calls_is_not_run_twice():
    def factor(layer, x):
        return tf.reshape(
            tf.numpy_function(lambda: np.float32(1 + random.random()), [], "float32"), ()
        )

    layer = SkipSum([Scales(factor)], gate=None)
    layer.build(X.shape)
    _, output, gradient, *_ = observe(layer, layer, [X], "graph")
    np.testing.assert_allclose(X * gradient, output * image(5, 3, seed=7), atol=1e-5)


@tensorflow_only
@pytest.mark.parametrize("decorated", ["call", "helper"])
def test_a_layers_own_function_follows_its_weights(decorated):
    class Normalises(keras.Layer):
        def __init__(self):
            super().__init__()
            self.norm = layers.BatchNormalization()
            self.norm.build(X.shape)

        def compute_output_shape(self, shape):
            return shape

        def helper(self, x):
            return self.norm(x, training=decorated == "call")

        def call(self, x):
            return self.helper(x)

    setattr(Normalises, decorated, tf.function(getattr(Normalises, decorated), autograph=False))
    layer = SkipSum([Normalises()])
    layer.build(X.shape)
    for _ in range(2):
        shake(layer)
        layer.mode = "lean"
        found = observe(layer, layer, [X])
        layer.mode = "plain"
        assert_same(found, observe(layer, layer, [X]), 1e-5)


@tensorflow_only
@pytest.mark.parametrize("runtime", WITHOUT_XLA)
def test_the_functions_inside_keras_convolutions_are_replayed(runtime):
    first = {"data_format": "channels_first"}
    branch = [layers.Conv1D(3, 1, groups=3), layers.DepthwiseConv1D(2, strides=2, **first)]
    layer = SkipSum([keras.Sequential(branch)])
    layer.build(X.shape)
    assert_like_plain(layer, layer, [X], runtime, 1e-5)


@tensorflow_only
def test_a_raw_variable_gets_its_gradient_from_a_graph_traced_without_a_tape():
    variable, x = tf.Variable(2.0), tf.constant(X)
    layer = SkipSum([layers.Lambda(lambda x: x * variable)], gate=None)
    traced = tf.function(layer, autograph=False).get_concrete_function(x)
    with tf.GradientTape() as tape:
        y = traced(x)
    np.testing.assert_allclose(tape.gradient(y, variable), X.sum(), rtol=1e-5)


@pytest.mark.parametrize("make", [lambda: DenseBlock(2, 2), lambda: Transition(2)])
@pytest.mark.parametrize("change", ["patched call", "hook"])
def test_an_altered_layer_inside_a_dense_layer_is_really_called(make, change):
    if change == "hook" and not ON_TORCH:
        pytest.skip("only torch has hooks")
    layer = make()
    layer.build(X.shape)
    before = to_numpy(layer(X))
    conv = next(part for part in layer._flatten_layers() if isinstance(part, layers.Conv1D))
    if change == "hook":
        conv.register_forward_hook(lambda module, inputs, output: output * 2)
    else:
        conv.call = lambda x, call=conv.call: call(x) * 2
    assert not np.allclose(to_numpy(layer(X)), before)
    assert_like_plain(layer, lambda x: layer(x, training=True), [X], tolerance=1e-4)
