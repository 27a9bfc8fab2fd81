"""On TensorFlow, a plan sees into the framework's custom gradients and into a `tf.function`."""

import keras
import numpy as np
import pytest
from keras import layers

import slimskip
from slimskip.conversion import convert, report
from slimskip.layers.keras import Recompute, SkipSum
from tests.support.on_keras.dense_tools import ENGINES, ON_TENSORFLOW, assert_all_close
from tests.support.on_keras.families import from_the_same_start, trained

if not ON_TENSORFLOW:
    pytest.skip("needs the TensorFlow backend", allow_module_level=True)

import tensorflow as tf

from tests.on_keras import test_planned_tensorflow as uses


def swishes(x, w):
    for beta in (1.0, w[0, 0], 1.0):
        x = tf.nn.silu(tf.sin(x @ w), beta)
    return x


def fake_quantised(x, w):
    """The gradient is not that of its ops, and holds a mask that it has made."""
    for _ in range(2):
        x = keras.quantizers.fake_quant_with_min_max_vars(tf.sin(x @ w), -0.5, 0.75 + w[0, 0] ** 2)
        x = tf.cast(x, w.dtype)
    return x


def in_a_function(function, **options):
    return tf.function(lambda x, w: function(x, w), autograph=False, **options)


def of_lists(x, w):
    parts = tf.split(tf.sin(x @ w), [1, 3], 2)
    joined = tf.concat([tf.math.top_k(parts[1], 3).values, tf.add_n([parts[0]] * 2)], 2)
    return in_a_function(swishes)(tf.einsum("bij,jk->bik", joined, w)[:, ::-1], w)


@pytest.mark.parametrize("engine", ENGINES[:2])
@pytest.mark.parametrize("function", [swishes, fake_quantised, in_a_function(of_lists)])
def test_nothing_has_to_be_kept(function, engine):
    assert not uses.assert_like_plain(function, uses.gradients, engine).kept


@pytest.mark.parametrize(
    ("use", "engine"),
    [
        (uses.penalty, "eager"),
        (uses.penalty, "xla"),
        (uses.twice, "eager"),
        (uses.jacobian, "eager"),
        (uses.from_outside, "eager"),
    ],
)
def test_other_ways_to_differentiate(use, engine):
    uses.assert_like_plain(swishes, use, engine)


@pytest.mark.slow
def test_a_second_derivative_from_outside_uses_the_custom_gradient():
    def penalty(layer, x):
        return uses.penalty(uses.Traced(layer), x)

    uses.assert_like_plain(lambda x, w: tf.sin(fake_quantised(x, w)), penalty, "eager")


def test_a_large_gradient_has_the_bits_of_plain_code():
    layer = keras.Sequential([layers.Dense(67, "swish") for _ in range(3)])
    x = keras.random.normal((1009, 5), seed=0)
    expected = uses.gradients(layer, x)
    assert_all_close(uses.gradients(Recompute(layer, bitwise=True), x), expected, 0)


def test_xla_compiles_a_function_with_its_caller():
    function = in_a_function(uses.deep, jit_compile=True)
    assert not uses.assert_like_plain(function, uses.gradients, "xla").kept


class Counts(keras.Layer):
    def build(self, _):
        self.calls = self.add_weight((), "zeros", trainable=False)
        self.dense = layers.Dense(4, "swish")
        self.dense.build((4,))

    @tf.function(autograph=False)
    def call(self, x):
        before = self.calls * 1
        self.calls.assign_add(1)
        tf.debugging.assert_less(before, 2.0, "called too often")
        return tf.sin(self.dense(x) * self.calls + before)


@pytest.mark.filterwarnings("ignore:Recomputing saves less")
@pytest.mark.parametrize("engine", ENGINES[:2])
@pytest.mark.parametrize("wrap", [Recompute, lambda layer: SkipSum([layer], gate=None)])
def test_the_effects_of_a_function_happen_once_and_in_order(wrap, engine):
    def gradients(layer, x):
        with tf.GradientTape() as tape:
            y = layer(x)
        return [y, *tape.gradient(y, layer.trainable_weights)]

    def two_steps(layer):
        counts.calls.assign(0)
        step = tf.function(gradients, autograph=False) if engine == "graph" else gradients
        found = [each for _ in range(2) for each in step(layer, x)]
        with pytest.raises(tf.errors.InvalidArgumentError, match="called too often"):
            step(layer, x)
        return found

    counts, x = Counts(), keras.random.normal((3, 4), seed=0)
    counts(x)
    assert_all_close(two_steps(wrap(counts)), two_steps(counts), 1e-5)


@pytest.mark.parametrize(
    "function",
    [
        in_a_function(swishes, jit_compile=True),
        in_a_function(lambda x, w: uses.with_own_gradient(x @ w)),
        in_a_function(lambda x, w: x * tf.random.uniform(x.shape, 1, 1, x.dtype)),
    ],
)
def test_some_functions_stay_one_op(function):
    plan = uses.assert_like_plain(
        lambda x, w: uses.deep(function(uses.deep(x, w), w), w), uses.gradients, "graph"
    )
    assert any("a function keeps" in reason for reason, _ in plan.kept)


def peak_of(model, batch, engine):
    model.compile("sgd", "mse", run_eagerly=engine == "eager", jit_compile=engine == "xla")
    return slimskip.profile(lambda: model.train_on_batch(*batch), warmup=1).peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES[::2])
def test_swish_takes_no_more_memory_than_when_it_is_written_out(engine):
    def peak(activation):
        stack = [layers.Dense(32, activation) for _ in range(12)]
        model = convert(keras.Sequential([keras.Input((32,)), *stack, layers.Dense(1)]))
        batch = keras.ops.ones((8192, 32)), keras.ops.ones((8192, 1))
        first = peak_of(model, batch, engine)
        # Under XLA a step now and then reads about one activation higher.
        later = (slimskip.profile(lambda: model.train_on_batch(*batch)) for _ in range(2))
        return min(first, *(each.peak_bytes for each in later))

    assert peak("swish") < 1.1 * peak(lambda x: x * keras.ops.sigmoid(x))


@pytest.mark.parametrize("engine", [*ENGINES[:2], pytest.param("xla", marks=pytest.mark.slow)])
def test_int8_layers_with_lora(engine):
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(16, "swish") for _ in range(4)]
    model = keras.Sequential([keras.Input((16,)), *stack])
    model.quantize("int8")
    for layer in stack:
        layer.enable_lora(2)
        layer.lora_kernel_b.assign(keras.random.normal((2, 16), seed=0) / 4)
    batch = np.random.default_rng(0).standard_normal((2, 256, 16)).astype("float32")
    lean = convert(model)
    found, expected = from_the_same_start(
        model, lambda: trained(lean, batch, engine), lambda: trained(model, batch, engine)
    )
    assert_all_close(found, expected, 1e-4)
    plan = report(lean).plan
    assert not plan.kept and plan.peak_bytes < 0.8 * plan.plain_peak_bytes


def test_gelu_makes_no_cycle_in_a_graph(capfd):
    """The graph's optimiser would log an error, and give up."""
    x = features = keras.Input((8,))
    for _ in range(3):
        x = x + layers.Dense(8)(layers.Dense(16, "gelu")(x))
    trained(convert(keras.Model(features, x)), np.ones((2, 64, 8), "float32"), "graph")
    assert "topological" not in capfd.readouterr().err
