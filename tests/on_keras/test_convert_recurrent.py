"""Keras's recurrent layers in segments, against the same layers in an unconverted model."""

import random

import keras
import numpy as np
import pytest
from keras import layers, ops

import slimskip
from slimskip.conversion import convert, report
from slimskip.layers.keras.dispatch import backend
from tests.support.on_keras import precision
from tests.support.on_keras.convert_tools import image, model_of, step
from tests.support.on_keras.dense_tools import (
    ENGINES,
    ON_TENSORFLOW,
    assert_all_close,
    tensorflow_only,
    to_numpy,
)
from tests.support.on_keras.families import batch_for, from_the_same_start, trained

pytestmark = pytest.mark.filterwarnings(
    "ignore:Recomputing saves less", "ignore:Layer .* was passed an input with a mask"
)


@pytest.fixture
def float64():
    with precision.float64_by_default():
        keras.utils.set_random_seed(0)
        yield


def paths(model):
    return {each.path for each in report(model).findings if each.kind == "recurrent layer"}


def assert_same_numbers(model, run, path="segmented", tolerance=1e-9, **options):
    lean = convert(model, **options)
    found, expected = from_the_same_start(model, lambda: run(lean), lambda: run(model))
    assert_all_close(found, expected, tolerance)
    assert paths(lean) == {path}
    return lean


def random_case(seed):
    """A model round one recurrent layer, and a batch with gaps anywhere in it."""
    pick, flags = random.Random(seed).choice, [False, True]
    kind, frame = ("LSTM", "GRU", "SimpleRNN", "ConvLSTM1D", "stack")[seed % 5], (3,)
    names = ("return_sequences", "return_state", "go_backwards", "stateful", "zero_output_for_mask")
    options = {name: pick(flags) for name in names}
    drops = {"dropout": pick([0, 0.3]), "recurrent_dropout": pick([0, 0, 0.3]), "seed": seed}
    if kind == "stack":
        options["stateful"] = options["return_state"] = False
        layer = layers.RNN([layers.GRUCell(4, **drops), layers.LSTMCell(4, **drops)], **options)
    elif kind == "ConvLSTM1D":
        layer, frame = layers.ConvLSTM1D(2, 2, **options, **drops), (3, 2)
    else:
        options |= {"reset_after": pick(flags)} if kind == "GRU" else {}
        layer = getattr(layers, kind)(4, use_bias=pick(flags), **options, **drops)
    is_dense = kind not in ("stack", "ConvLSTM1D")
    states = 2 if kind == "LSTM" else 1
    if is_dense and not (options["stateful"] or options["go_backwards"]) and pick(flags):
        layer, states = layers.Bidirectional(layer, pick(["concat", "mul"])), 2 * states
    steps = pick([8, 10, 13])
    inputs = image((steps, *frame), batch_size=4)
    x, given = layers.Dense(frame[-1], "tanh")(inputs), {}
    if pick([False, True, True]):
        given["mask"] = ops.any(ops.reshape(inputs, (4, steps, -1)) != 0, -1)
    if is_dense and pick(flags):
        given["initial_state"] = [layers.Dense(4)(x[:, at]) for at in range(states)]
    generator = np.random.default_rng(seed)
    batch = generator.standard_normal(inputs.shape)
    batch[generator.random((4, steps)) < 0.3] = batch[0, :5] = batch[1, -6:] = batch[2] = 0
    return keras.Model(inputs, layer(x, **given)), batch


@pytest.mark.parametrize("seed", range(7))
def test_any_options_give_plain_code_s_numbers(seed, float64):
    (model, batch), engine = random_case(seed), ENGINES[:2][seed % 2 - 1]

    def run(model):
        results = step(model, batch, engine)
        return [*results, *map(to_numpy, model.variables)]

    assert_same_numbers(model, run)


class Tagger(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embed = layers.Embedding(5, 3, mask_zero=True)
        self.rnn = layers.GRU(2, return_sequences=True, dropout=0.2, seed=0)

    def call(self, tokens):
        return self.rnn(self.embed(tokens))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES[-1:])
def test_fit_with_batches_of_any_size_and_length(engine, float64):
    generator, model = np.random.default_rng(0), Tagger()
    sizes = [(3, 9), (2, 40)]
    batches = [(generator.integers(5, size=x), generator.random((*x, 2))) for x in sizes]
    model(batches[0][0])

    def run(model):
        model.compile("sgd", "mse", jit_compile=engine == "xla")
        model.fit((each for each in batches), shuffle=False, verbose=0)
        return list(map(to_numpy, model.variables))

    assert_same_numbers(model, run)


def test_a_stateful_sequential_model_trains_and_is_saved(float64, tmp_path):
    lstm = layers.LSTM(2, stateful=True, recurrent_dropout=0.2, seed=0)
    model = keras.Sequential([image((9, 3), batch_size=4), lstm])
    batch = batch_for(model)
    lean = assert_same_numbers(model, lambda each: trained(each, batch, "eager"))
    assert "inner_loop" not in vars(lstm)
    lean.save(tmp_path / "lean.keras")
    loaded = keras.saving.load_model(tmp_path / "lean.keras")
    assert_all_close(loaded.get_weights(), model.get_weights(), 0)
    step(loaded, batch[0])
    assert paths(loaded) == {"segmented"}


@pytest.mark.parametrize("engine", ENGINES[:2][-1:])
def test_mixed_precision_computes_in_half_and_sums_in_full(engine):
    keras.utils.set_random_seed(0)
    model = model_of(layers.LSTM(4, return_sequences=True, dtype="mixed_float16"), (12, 3))
    x = batch_for(model)[0]
    assert_same_numbers(model, lambda each: step(each, x, engine), tolerance=5e-3)


class NoisyCell(keras.Layer):
    state_size = 3

    def __init__(self):
        super().__init__()
        self.block = keras.Sequential([layers.Dense(3, "tanh"), layers.Dropout(0.3, seed=0)])
        self.norm = layers.BatchNormalization(momentum=0.8)

    def build(self, shape):
        self.block.build(shape)
        self.norm.build(shape)

    def call(self, frame, states, training=False):
        state = self.norm(self.block(frame + states[0], training=training), training=training)
        return state, state


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_a_cell_of_one_s_own_draws_and_counts_as_in_plain_code(engine, float64):
    model = model_of(layers.RNN(NoisyCell()), (8, 3))
    x, path = batch_for(model)[0], "planned" if engine == "eager" else "segmented"
    assert_same_numbers(model, lambda each: step(each, x, engine), path)


@pytest.mark.parametrize(
    ("layer", "options", "reason"),
    [
        ({}, {"bitwise": True}, "bitwise"),
        ({"unroll": True}, {}, "unrolled"),
        ({"activation": lambda x: x * keras.random.uniform((), seed=0)}, {}, "not Keras's"),
    ],
)
def test_a_layer_that_is_not_segmented_gives_the_same_bits_and_a_reason(layer, options, reason):
    model = model_of(layers.SimpleRNN(2, **layer), (8, 3))
    x = batch_for(model)[0]
    lean = assert_same_numbers(model, lambda each: step(each, x), "planned", 0, **options)
    assert reason in report(lean).findings[-1].reason


def test_only_a_budget_takes_a_layer_from_cudnn(monkeypatch):
    monkeypatch.setattr(type(backend.recurrence), "has_cudnn", lambda *_: True)
    usual, other = (model_of(layers.GRU(2, reset_after=each), (8, 3)) for each in (True, False))
    assert paths(convert(usual)) == {"planned"}
    assert paths(convert(usual, max_bytes="1GiB")) == paths(convert(other)) == {"segmented"}


@tensorflow_only
@pytest.mark.parametrize("engine", ["eager", "graph"])
def test_a_gradient_penalty_is_plain_code_s(engine, float64):
    import tensorflow as tf

    model = model_of(layers.SimpleRNN(2), (8, 3))
    x = tf.constant(batch_for(model)[0])

    def penalty(model):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = tf.square(model(x))
            size = tf.reduce_sum(tf.square(inner.gradient(loss, x)))
        return outer.gradient(size, model.trainable_weights)

    if engine == "eager":
        assert_same_numbers(model, penalty)
        return
    with pytest.warns(slimskip.SlimskipWarning, match="second derivative"):
        assert_same_numbers(model, tf.function(penalty, autograph=False), "planned")


@pytest.mark.skipif(ON_TENSORFLOW, reason="only torch puts tensors off")
def test_a_wide_input_that_was_put_off_is_made_once():
    body = [layers.Dense(64), layers.SimpleRNN(64, return_sequences=True)]
    model = keras.Sequential([keras.Input((64, 4)), *body])
    with pytest.raises(slimskip.BudgetError) as caught:
        trained(convert(model, max_bytes=1), batch_for(model, 256), "eager")
    assert caught.value.least_bytes < 14 * 256 * 64 * 64 * 4  # so many of its sequences


def peak_of(model, batch, engine):
    trained(model, batch, engine, steps=1)
    return slimskip.profile(lambda: model.train_on_batch(*batch), warmup=0).peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES[:2])
def test_the_peak_falls_and_keeps_to_the_least_budget(engine):
    steps, size = (25, 512) if engine == "eager" else (64, 128)

    body = [layers.Dense(16), layers.LSTM(32)]
    model = keras.Sequential([keras.Input((steps, 4)), *body])
    batch = batch_for(model, size)
    with pytest.raises(slimskip.BudgetError) as caught:
        trained(convert(model, max_bytes=1), batch, engine)
    least = caught.value.least_bytes
    assert least / 2.5 < peak_of(convert(model, max_bytes=least), batch, engine) <= least
    assert least < peak_of(model, batch, engine) / 1.5
