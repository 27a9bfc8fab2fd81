"""What a tape may be asked, and what a layer may do, in the regions of skips and decoders."""

import contextlib
import functools

import keras
import numpy as np
import pytest
from keras import layers

import slimskip
from slimskip.layers.keras import Decoder, LinearCrossEntropy, Recompute, SkipConcat, SkipSum
from tests.support.comparing import assert_same
from tests.support.on_keras.decoder_tools import ENGINES, compiled
from tests.support.on_keras.skip_tools import (
    ON_TORCH,
    assert_like_plain,
    float64,  # noqa: F401
    image,
)

if ON_TORCH:
    pytest.skip("needs the TensorFlow backend", allow_module_level=True)

import tensorflow as tf

from tests.on_keras import test_planned_tensorflow as uses

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:`build\\(\\)` was called"),
]


class Calls(keras.Layer):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, list(parts)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.function(x)


class Step(keras.Layer):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, list(parts)

    def call(self, frame, state, context):
        return self.function(frame, state, context)


def decoder_of(function, *parts, **options):
    return Decoder(Step(function, *parts), layers.Identity(), **options)


def branch():
    return keras.Sequential([layers.Dense(4, "tanh"), layers.Dense(4, "silu")])


def penalty(layer, x):
    with tf.GradientTape() as outer:
        outer.watch(x)
        y, slope, *_ = uses.gradients(layer, x)
        loss = tf.reduce_sum(slope**2) + tf.reduce_sum(y)
    return outer.gradient(loss, [x, *layer.weights])


def with_tangents(layer, x):
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
        y, slope, *_ = uses.gradients(layer, x)
    return accumulator.jvp([y, slope])


@pytest.mark.parametrize(
    ("use", "engine"),
    [
        *((use, engine) for use in (penalty, uses.from_outside) for engine in ENGINES),
        *((use, engine) for use in (uses.twice, uses.jacobian) for engine in ENGINES[:2]),
        (with_tangents, "eager"),
        (uses.in_a_loop, "xla"),
    ],
)
def test_other_ways_to_differentiate_skips(use, engine):
    inner = SkipSum([branch(), None, layers.Dense(4)])
    outer = SkipConcat([branch(), inner], connect="chain")
    layer, x = Calls(lambda x: outer(x)[..., 3::2][..., :4], outer), tf.constant(uses.X)
    layer(x)
    results = []
    for mode in ("lean", "plain"):
        inner.mode = outer.mode = mode
        results.append(compiled(lambda x: use(layer, x), engine, autograph=False)(x))
    assert_same(*results)


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_a_plan_may_be_round_a_skip_layer_and_inside_it(engine):
    skips = SkipSum([Recompute(branch()), branch()])
    model = keras.Sequential([keras.Input((4, 4)), branch(), branch(), skips, branch(), branch()])
    lean, x = slimskip.convert(model), tf.constant(uses.X)
    found = compiled(lambda: uses.gradients(lean, x), engine)()
    assert slimskip.conversion.report(lean).plan.recomputed > 0
    skips.mode = skips.parts[0].mode = "plain"
    assert_same(found, uses.gradients(model, x))


def test_a_compiled_gradient_may_be_differentiated_from_outside():
    def waves(x):
        return tf.sin(tf.cos(x) * x)

    def curvature(layer):
        slope = tf.function(lambda x: uses.gradients(layer, x)[1], jit_compile=True)
        return uses.gradients(Calls(slope), tf.constant(uses.X))

    assert_same(curvature(SkipSum([Calls(waves)], gate=None)), curvature(Calls(waves)))


@pytest.mark.parametrize("kind", ["loss", "decoder"])
def test_a_graph_refuses_a_second_derivative_that_no_tape_announces(kind):
    x, loss = tf.constant(uses.X), LinearCrossEntropy(layers.Dense(7))
    decoder = decoder_of(lambda frame, state, _: (tf.sin(frame * state),) * 2)

    def curvature(x):
        y = loss(x, tf.ones((3, 4), "int32")) if kind == "loss" else decoder(x, x[:, 0])
        return tf.gradients(tf.gradients(y, x)[0] ** 2, x)

    with pytest.raises(RuntimeError, match='Second derivatives need mode="plain"'):
        tf.function(curvature, autograph=False)(x)


def test_biased_convolutions_may_share_a_gradient():
    """oneDNN merges the gradients of kernels and biases, which must not wait for each other."""
    kinds = (layers.Conv2D, layers.Conv3D, layers.Conv3D)
    convolutions = [kind(3, 3, padding="same", dtype="float32") for kind in kinds]
    branches = [layers.TimeDistributed(convolutions[0], dtype="float32"), *convolutions[1:]]
    layer = SkipSum(branches, gate=None, dtype="float32")
    x = image(2, 2, 4, 4, 3).astype("float32")
    layer.build(x.shape)
    assert_like_plain(layer, layer, [x], "graph", 1e-4)


def peak_of(layer, engine):
    x = tf.ones((64, 64, 16), "float64")
    layer.build(x.shape)
    step = compiled(lambda: uses.gradients(layer, x)[2:], engine)
    step()
    return slimskip.profile(step).peak_bytes


@pytest.mark.parametrize(("engine", "activation"), [("eager", "relu"), ("graph", "silu")])
def test_more_branches_take_no_more_memory(engine, activation):
    def summed(count):
        pairs = ([layers.Dense(32, activation), layers.Dense(16)] for _ in range(count))
        return SkipSum(list(map(keras.Sequential, pairs)))

    assert peak_of(summed(10), engine) < 1.25 * peak_of(summed(3), engine)


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_a_layer_that_can_hardly_be_replayed_warns(engine):
    layer = SkipSum([Calls(lambda x: x + tf.random.normal(x.shape, dtype=x.dtype))], gate=None)
    x = tf.ones((512, 512), "float64")
    with pytest.warns(slimskip.SlimskipWarning, match="kept.*RandomStandardNormal"):
        compiled(lambda: uses.gradients(layer, x), engine)()


@pytest.mark.parametrize(("engine", "calls"), [("eager", 7), ("graph", 2)])
def test_python_runs_once_for_each_step_or_once_for_the_loop(engine, calls):
    seen = []
    decoder = decoder_of(lambda x, state, _: seen.append(0) or (tf.sin(x * state),) * 2)
    layer, x = Calls(lambda x: decoder(x, x[:, 0])), tf.constant(image(2, 7, 3))
    layer(x)
    seen.clear()
    compiled(lambda: uses.gradients(layer, x), engine)()
    assert len(seen) == calls


@pytest.mark.parametrize("engine", ENGINES)
def test_a_step_may_draw_from_tf_random(engine):
    def step(frame, state, _):
        return frame * tf.random.uniform(tf.shape(frame), dtype=frame.dtype), state

    decoder, x = decoder_of(step, segment_steps=2), tf.constant(image(2, 5, 3))
    layer = Calls(lambda x: decoder(x, x[:, 0]))
    options = {"input_signature": [tf.TensorSpec((None, None, 3), x.dtype)]}
    y, slope = compiled(lambda x: uses.gradients(layer, x), engine, **options)(x)
    assert_same(slope * x, y)
    assert len(np.unique(slope)) == slope.numpy().size


@pytest.mark.parametrize("engine", ENGINES[1:])
@pytest.mark.parametrize("use", [uses.gradients, uses.from_outside])
def test_a_recurrent_layer_that_only_later_steps_call_has_its_gradient(use, engine):
    def step(frame, state, _):
        state = frame if state is None else gru(grouped(frame[:, None]), initial_state=state)
        return state, state

    gru, grouped = layers.GRU(4), layers.Conv1D(4, 1, groups=2)
    gru(grouped(uses.X))
    decoder, x = decoder_of(step, gru, grouped, segment_steps=2), tf.constant(uses.X)
    layer = Calls(lambda x: decoder(x), decoder)
    layer(x)
    found = compiled(lambda: use(layer, x), engine)()
    decoder.mode = "plain"
    assert_same(found, uses.gradients(layer, x))


def test_a_step_that_draws_inside_a_condition_is_kept_with_a_warning():
    def step(frame, state, _):
        return tf.cond(frame[0, 0] < 9, lambda: dropout(frame, training=True), lambda: frame), state

    dropout = layers.Dropout(0.5, seed=0)
    decoder, x = decoder_of(step, dropout), tf.constant(uses.X)
    with pytest.warns(slimskip.SlimskipWarning, match="inside a loop, a condition"):
        y, slope = tf.function(lambda: uses.gradients(Calls(lambda x: decoder(x, x)), x))()
    assert_same(slope * x, y)


def test_a_step_that_reads_a_list_from_outside_is_kept_with_a_warning():
    def call(x):
        lists.append(tf.TensorArray(x.dtype, len(uses.X), clear_after_read=False).unstack(x))
        return decoder(x, x[:, 0])

    lists, layer, x = [], Calls(call), tf.constant(uses.X)
    decoder = decoder_of(lambda x, state, _: (tf.sin(x * state * lists[-1].read(1)[0]),) * 2)
    with pytest.warns(slimskip.SlimskipWarning, match="TensorArray"):
        found = tf.function(lambda: uses.gradients(layer, x))()
    decoder.mode = "plain"
    assert_same(found, uses.gradients(layer, x))


@pytest.mark.parametrize(
    ("kind", "engine"), [("skips", "eager"), ("skips", "graph"), ("decoder", "eager")]
)
def test_a_fractional_pool_draws_its_windows_once(kind, engine):
    def pooled(x):
        return tf.nn.fractional_max_pool(2 * x, [1, 1.4, 1.4, 1])[0] * 3

    def step(frame, state, _):
        return tf.reshape(pooled(tf.reshape(frame, (2, 20, 20, 1))), (2, 196)), state

    skips, decoder = SkipSum([layers.Lambda(pooled)], gate=None), decoder_of(step)
    layer = Calls(skips if kind == "skips" else lambda x: decoder(x, x[:, 0]))
    x = tf.constant(image(2, 20, 20, 2) if kind == "skips" else image(2, 4, 400))
    y, slope = compiled(lambda: uses.gradients(layer, x), engine)()
    assert_same(np.sum(slope * x), np.sum(y))


@pytest.mark.parametrize("wrap", [Recompute, lambda layer: SkipSum([layer], gate=None)])
@pytest.mark.parametrize(
    ("count", "persistent", "watches", "engine"),
    [
        (2, False, False, "graph"),
        (2, True, False, "xla"),
        (3, False, False, "graph"),
        (1, False, True, "graph"),
        (3, True, True, "eager"),
    ],
)
def test_a_layer_may_pause_a_tape(wrap, count, persistent, watches, engine):
    def waves(x):
        with tapes[-1].stop_recording():
            first = tf.cos(x)
            y = tf.cos(first) * x
        if watches:
            tapes[-1].watch([first, y])
        for _ in range(8):
            y = tf.sin(x * y)
        return y

    def slopes(layer, x):
        tapes[:] = [tf.GradientTape(persistent) for _ in range(count)]
        with contextlib.ExitStack() as stack:
            for tape in tapes:
                stack.enter_context(tape).watch(x)
            y = layer(x)
        return [tape.gradient(y, x) for tape in tapes]

    tapes, layer, x = [], wrap(Calls(waves)), tf.constant(uses.X)
    assert_same(compiled(lambda x: slopes(layer, x), engine, autograph=False)(x), slopes(waves, x))


def test_branches_may_differentiate_an_input_that_the_outer_tape_does_not_watch():
    def force(dense, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            energy = tf.sin(dense(x))
        return tape.gradient(energy, x, unconnected_gradients="zero")

    x, parts = tf.constant(uses.X), [layers.Dense(4) for _ in range(4)]
    layer = SkipSum([Calls(functools.partial(force, each), each) for each in parts], gate=None)
    for each in parts:
        each.build(x.shape)
    results = []
    for call in (layer, lambda x: sum(force(each, x) for each in parts)):
        with tf.GradientTape() as tape:
            y = call(x)
        results.append([y, tape.gradient(y, [each.kernel for each in parts])])
    assert_same(*results)


class TakesAnything(Step):
    def __call__(self, *given):
        return self.call(*given)


def test_a_step_that_fills_its_context_is_refused():
    step = TakesAnything(lambda frame, state, context: context.append(frame) or (frame, state))
    with pytest.raises(ValueError, match="must not add tensors to its context"):
        Decoder(step, layers.Identity())(uses.X, context=[])


@pytest.mark.parametrize("mode", ["lean", "plain"])
@pytest.mark.parametrize("changed", ["state", "context"])
def test_python_values_change_from_step_to_step_or_are_refused(changed, mode):
    def step(frame, state, context):
        if changed == "context":
            context[0] += 1
        count = state + (changed == "state")
        return frame * count * context[0], count

    decoder = Decoder(TakesAnything(step), layers.Identity(), mode=mode)
    decoder.step.build(None), decoder.head.build(None)
    layer, x = Calls(lambda x: decoder(x, state=1, context=[1])), tf.constant(uses.X)
    factors = np.arange(2.0, 6)[:, None] * np.ones(x.shape)
    assert_same(uses.gradients(layer, x), [x * factors, factors])
    with pytest.raises(ValueError, match=f"changes .*its {changed}"):
        tf.function(layer)(x)
