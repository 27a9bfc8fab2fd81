import functools

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

from slimskip.backends.algorithms.loss import cross_entropy
from slimskip.backends.keras.decoder import PlainDecoderOps
from slimskip.layers.checks import MODES
from slimskip.layers.keras.decoder import Decoder
from slimskip.layers.keras.dispatch import backend
from tests.reference import decoder as reference
from tests.support.comparing import assert_same
from tests.support.on_keras.decoder_tools import (
    ENGINES,
    ON_TENSORFLOW,
    Case,
    compiled,
    only_tensorflow,
    real_float64,  # noqa: F401
)

if ON_TENSORFLOW:
    import tensorflow as tf


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda *_, on_cpu: 4)


def assert_matches_reference(case, function, expected, engine, **options):
    wanted = np.asarray(expected(case.arrays))
    factor = np.asarray(np.random.default_rng(1).normal(size=wanted.shape) * 3)
    found = case.run(function, engine, factor, **options)
    gradients = reference.gradients(lambda arrays: (expected(arrays) * factor).sum(), case.arrays)
    gradients["head"] = gradients["head"].T
    assert_same(found, (wanted, [gradients[name] for name in case.NAMES]))


def check_loss(engine, mode, seed, steps, segment_steps, reduction, mixed, training, **options):
    case = Case(mode, seed=seed, steps=steps, segment_steps=segment_steps)
    rng = np.random.default_rng(seed)
    case.targets[rng.random(case.targets.shape) < 0.2] = -100
    case.targets[1] = -100
    weights = rng.random(case.targets.shape)
    forced = rng.random(case.targets.shape) < 0.5 if mixed else None
    settings = {"reduction": reduction, "label_smoothing": 0.1 * (seed % 2)}

    def loss(*inputs):
        return case.decode(
            *inputs,
            weights=ops.convert_to_tensor(weights, "float64"),
            teacher_forcing=forced if mixed else 1.0,
            training=training,
            **settings,
        )

    def expected(arrays):
        logits, _ = reference.decode(arrays, case.tokens, forced)
        return reference.cross_entropy(logits, case.targets, weights, **settings)

    assert_matches_reference(case, loss, expected, engine, **options)


@settings(max_examples=8)
@given(
    mode=st.sampled_from(MODES),
    seed=st.integers(0, 99),
    steps=st.integers(1, 7),
    segment_steps=st.none() | st.integers(1, 8),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    mixed=st.booleans(),
    training=st.booleans(),
)
def test_loss_matches_the_reference(mode, seed, steps, segment_steps, reduction, mixed, training):
    check_loss("eager", mode, seed, steps, segment_steps, reduction, mixed, training)


@only_tensorflow
@pytest.mark.parametrize(
    ("engine", "mode", "steps", "segment_steps", "reduction", "mixed", "any_shape"),
    [
        ("graph", "lean", 7, None, "mean", True, True),
        ("graph", "lean", 1, 2, "sum", False, False),
        ("xla", "lean", 9, 3, "none", True, True),
        ("graph", "fast", 5, None, "mean", False, True),
    ],
)
def test_loss_matches_the_reference_in_a_graph(
    engine, mode, steps, segment_steps, reduction, mixed, any_shape
):
    check_loss(
        engine, mode, steps, steps, segment_steps, reduction, mixed, True, any_shape=any_shape
    )


@pytest.mark.parametrize("engine", ENGINES[:2])
@pytest.mark.parametrize(("name", "forcing"), [("logits", 0.0), ("log_probs", 1.0)])
def test_outputs_match_the_reference(engine, name, forcing):
    case = Case(batch=2, steps=5)

    def outputs(*inputs):
        scores, predictions, extras, state = case.decode(
            *inputs, returns=(name, "predictions", "extras", "state"), teacher_forcing=forcing
        )
        marks = ops.cast(ops.cast(predictions, "int32") + state["count"], "float64")
        return ops.concatenate([ops.cast(scores, "float64"), extras["at"], marks[..., None]], -1)

    def expected(arrays):
        logits, attention = reference.decode(arrays, case.tokens, np.full((2, 5), bool(forcing)))
        scores = logits if name == "logits" else reference.log_softmax(logits)
        return np.concatenate([scores, attention, logits.real.argmax(-1)[..., None] + 5], -1)

    assert_matches_reference(case, outputs, expected, engine)


def noisy():
    parts = [
        layers.BatchNormalization(dtype="float64"),
        layers.Dropout(0.3, seed=2, dtype="float64"),
    ]
    return keras.Sequential([keras.Input((3,), dtype="float64"), *parts])


@pytest.mark.parametrize("engine", ENGINES[:2])
@pytest.mark.parametrize("head", ["tied", "activated"])
def test_dropout_and_batch_norm_in_the_step_match_the_plain_loop(engine, head):
    results = []
    for lean in (True, False):
        # With a head that is called in the loop, a graph works in segments of √steps.
        other = layers.Dense(reference.CLASSES, "tanh", dtype="float64")
        case = Case(steps=5, inner=noisy(), head="tied" if head == "tied" else other)
        case.targets[1] = -100
        found = case.run(
            case.decode if lean else case.plain_loss, engine if lean else "eager", 300.0
        )
        results.append((found, [ops.convert_to_numpy(v) for v in case.decoder.step.variables]))
    assert_same(*results)


@pytest.mark.parametrize("engine", ENGINES[:2][-1:])
def test_a_scheduled_mix_reads_its_chance_from_a_variable(engine):
    case, chance = Case(batch=200, steps=2), keras.Variable(1.0, trainable=False)
    logits = compiled(
        lambda forcing: case.decode(*case.inputs(), returns="logits", teacher_forcing=chance),
        engine,
    )
    results = []
    for value in (1.0, 0.0, 0.25):
        chance.assign(value)
        results.append(ops.convert_to_numpy(logits(None))[:, 1])
    forced, free, mixed = results
    assert_same(forced, reference.decode(case.arrays, case.tokens)[0][:, 1])
    differs = abs(forced - free).max(1) > 1e-4
    assert 0.1 < (abs(mixed - forced).max(1) < 1e-4)[differs].mean() < 0.4


def test_nothing_but_padding_gives_a_loss_and_gradients_of_zero():
    case = Case()
    case.targets[:] = -100
    found = keras.tree.flatten(case.run(case.decode, "eager"))
    assert not any(ops.convert_to_numpy(part).any() for part in found)


def test_keras_masks_are_padding_and_reach_the_logits():
    case = Case()
    tokens, targets, *rest = case.inputs()
    kept = (case.tokens != 0) & (case.targets != 1)
    wanted = case.decode(tokens, ops.where(kept, targets, -100), *rest)
    assert_same(case.decode(tokens, targets, *rest, mask=kept), wanted)
    tokens._keras_mask, targets._keras_mask = tokens != 0, targets != 1
    loss, logits = case.decode(tokens, targets, *rest, returns=("loss", "logits"))
    assert_same((loss, logits._keras_mask), (wanted, kept))
    assert getattr(loss, "_keras_mask", None) is None


@pytest.mark.parametrize("engine", ENGINES)
def test_generation_matches_the_reference(engine):
    case = Case(batch=4, seed=1)
    start = case.tokens[:, 0]
    free = reference.greedy(case.arrays, start, 9, [-1] * 4, -1)[0]
    end = free[range(4), [0, 2, 5, 3]]

    def generate(tokens, _, *rest):
        return case.decoder.generate(
            tokens[:, 0], *case.nests(*rest), max_steps=9, end_token=end, pad_token=-1, extras=True
        )

    found = compiled(generate, engine)(*case.inputs())
    wanted = reference.greedy(case.arrays, start, 9, end, -1)
    assert_same(tuple(found[:3]), wanted)
    assert tuple(found.extras["at"].shape) == (4, wanted[1].max(), reference.POSITIONS)
    assert wanted[1].max() < 9


@pytest.mark.parametrize("engine", ENGINES[::2])
def test_samples_follow_the_distribution(engine):
    case, rows = Case(batch=1), 4000
    logits = reference.decode(case.arrays, case.tokens)[0][0, 0]
    tokens, _, *rest = (ops.repeat(x, rows, 0) for x in case.inputs())
    sample = compiled(
        lambda: case.decoder.generate(
            tokens[:, 0], *case.nests(*rest), max_steps=2, sample=True, temperature=2.0, top_k=3
        ),
        engine,
    )
    first, second = (ops.convert_to_numpy(sample().tokens) for _ in range(2))
    logits[np.argsort(-logits)[3:]] = -np.inf
    wanted = np.exp(reference.log_softmax(logits / 2))
    assert_same(np.bincount(first[:, 0], minlength=7) / rows, wanted, 0.025)
    assert (first != second).any()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_target_outside_the_vocabulary_is_named_or_gives_nan(engine):
    mode, target = ("plain", -1) if engine == "graph" else ("lean", 7)
    case = Case(mode, steps=2)
    case.targets[2, 1] = target
    loss = functools.partial(compiled(case.decode, engine), *case.inputs())
    if engine == "xla":
        assert np.isnan(loss())
        return
    error = ValueError if engine == "eager" else tf.errors.InvalidArgumentError
    with pytest.raises(error, match=rf"from 0 to 6.*a target of\W*{target}"):
        loss()


def test_other_backends_get_the_same_numbers_from_keras_ops(monkeypatch):
    case = Case()
    case.targets[1] = -100

    def results():
        tokens, _, *rest = case.inputs()
        options = {"max_steps": 4, "end_token": 2, "sample": True, "top_k": 1}
        generated = case.decoder.generate(tokens[:, 0], *case.nests(*rest), **options)
        loss = functools.partial(case.decode, teacher_forcing=0.0, label_smoothing=0.1)
        searched = case.decoder.generate(tokens[:, 0], *case.nests(*rest), max_steps=4, beams=2)
        return case.run(loss, "eager"), tuple(generated[:3]), tuple(searched[:3])

    wanted = results()
    monkeypatch.setattr(backend, "decoder", lambda *_: (PlainDecoderOps(), False))
    assert_same(results(), wanted)


class Calls(keras.Layer):
    def __init__(self, function):
        super().__init__(dtype="float64")
        self.function = function

    def build(self, shape):
        pass

    def call(self, inputs):
        return self.function(self, inputs)


@only_tensorflow
@pytest.mark.parametrize("engine", ["eager", "graph"])
def test_a_step_that_reads_an_outside_tensor_keeps_its_gradient(engine):
    outside = {}
    case = Case(steps=3, inner=Calls(lambda _, x: x * outside["scale"]))

    def with_outside(function):
        def run(tokens, targets, state, memory):
            outside["scale"] = tf.reduce_mean(memory)
            return function(tokens, targets, state, memory)

        return run

    found = case.run(with_outside(case.decode), engine)
    assert_same(found, case.run(with_outside(case.plain_loss), "eager"))


@only_tensorflow
def test_what_a_graph_loop_cannot_do_is_refused():
    case = Case(inner=Calls(lambda layer, x: layer.add_loss(tf.reduce_sum(x)) or x))
    with pytest.raises(ValueError, match="cannot leave a graph loop"):
        case.run(case.decode, "graph")

    class Grows(keras.Layer):
        def call(self, token, state, context):
            return state[:, -2:], ops.concatenate([state, state[:, :1]], 1)

    decoder = Decoder(Grows(), layers.Dense(3))
    arguments = (ops.ones((2, 4), "int32"), ops.ones((2, 2)))
    assert decoder(*arguments).shape == (2, 4, 3)
    with pytest.raises(ValueError, match="same structure, shapes and dtypes"):
        tf.function(decoder)(*arguments)


@only_tensorflow
def test_the_graph_does_not_grow_with_the_steps():
    def size(steps):
        case = Case(steps=steps)
        graph = tf.function(lambda: case.run(case.decode, "eager")).get_concrete_function().graph
        definition = graph.as_graph_def()
        return len(definition.node) + sum(len(f.node_def) for f in definition.library.function)

    assert size(500) < 1.05 * size(5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"returns": "probs"}, "`returns` must be one of"),
        ({"mask": np.ones((3, 2), bool)}, "`mask` must have the shape of `tokens`"),
        ({"teacher_forcing": 2}, "from 0 to 1"),
        ({"add_loss": True, "reduction": "none"}, "add_loss=True needs"),
    ],
)
def test_bad_call_arguments_are_refused(options, message):
    case = Case()
    with pytest.raises(ValueError, match=message):
        case.decode(*case.inputs(), **options)
