"""NaN, heads that give probabilities, narrow integers, None, and what `add_loss` refuses."""

import math

import keras
import numpy as np
import pytest
from keras import layers, ops

from slimskip.layers.keras import Decoder, LinearCrossEntropy
from tests.support.on_keras.decoder_tools import ENGINES, compiled
from tests.support.on_keras.dense_tools import to_numpy

pytestmark = pytest.mark.filterwarnings("ignore:`build\\(\\)` was called")
every_engine = pytest.mark.parametrize("engine", ENGINES)


class Calls(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


class LooksUp(keras.Layer):
    def __init__(self, table):
        super().__init__()
        self.table = np.array(table, "float32")

    def call(self, token, state, context):
        return ops.take(ops.convert_to_tensor(self.table), token, 0), state


def run(function, engine, *given):
    found = compiled(function, engine)(*(ops.convert_to_tensor(np.array(x)) for x in given))
    return keras.tree.map_structure(to_numpy, found)


def uses(table, head):
    """Each way in which a head's outputs get a softmax, as a function of tokens."""
    decoder, layer = Decoder(LooksUp(table), head), LinearCrossEntropy(head)
    return [
        lambda x: layer(decoder.step(x, None, None)[0], x),
        lambda x: decoder(x, targets=x),
        lambda x: decoder(x, returns="log_probs"),
        lambda x: decoder.generate(x[:, 0], max_steps=2).scores,
        lambda x: decoder.generate(x[:, 0], max_steps=2, beams=2).scores,
    ]


@every_engine
def test_nan_reaches_the_loss_and_the_scores(engine):
    table = [[1, 0, 0], [0, 1, math.nan], [0, 0, 1]]
    for use in uses(table, layers.Softmax()):
        assert np.isnan(run(use, engine, [[1, 0]])).any()
    decoder = Decoder(LooksUp(table), layers.Identity())
    # The likeliest path never meets it.
    assert np.isnan(run(lambda x: decoder.generate(x, max_steps=3, beams=3).scores, engine, [0]))
    try:
        draw = {"max_steps": 2, "sample": True, "top_k": 2}
        assert np.isnan(run(lambda x: decoder.generate(x, **draw).scores, engine, [1]))
    except RuntimeError as error:  # torch will not draw
        assert "nan" in str(error)


def by_hand(x):
    return ops.exp(x) / ops.sum(ops.exp(x), -1, keepdims=True)


@every_engine
@pytest.mark.parametrize(
    ("softmax", "table"),
    [(ops.softmax, 200 * np.eye(3)), (by_hand, np.eye(2)), (by_hand, np.zeros((3, 3)))],
)
def test_a_heads_own_softmax_is_refused_from_one_row(engine, softmax, table):
    for use in uses(table, Calls(softmax)):
        if engine == "xla" and softmax is by_hand:
            assert np.isnan(run(use, engine, [[1]])).all()
        else:
            with pytest.raises(Exception, match="end in a softmax"):
                run(use, engine, [[1]])


@every_engine
@pytest.mark.parametrize(
    ("row", "function"),
    [
        ([1.0], ops.softmax),
        ([0.25, 0.75], lambda x: x),
        ([0.25, 0.25, 0.5], lambda x: ops.cast(x, "float16")),
        ([0.75, 0.25], lambda x: x * 0 + 0.5),
        ([0.0, 30.0], ops.log_softmax),
    ],
)
def test_logits_that_look_like_probabilities_are_taken(engine, row, function):
    logits = to_numpy(function(ops.convert_to_tensor([row]))).astype(float)[0]
    expected = np.log(np.exp(logits).sum()) - logits[0]
    for use in uses([row], Calls(function))[:2]:
        assert run(use, engine, [[0]]) == pytest.approx(expected, abs=1e-6)


@every_engine
def test_a_probe_leaves_the_heads_statistics_seeds_and_losses_alone(engine):
    class Busy(keras.Layer):
        def __init__(self):
            super().__init__()
            self.norm, self.dropout = layers.BatchNormalization(), layers.Dropout(0.5, seed=1)

        def call(self, x, training=None):
            self.add_loss(ops.sum(self.dropout(self.norm(x)) * 0) + 1)
            return x + 0

    x, ours, twin = np.array([[0.25, 0.75]] * 2, "float32"), Busy(), Busy()
    layer = LinearCrossEntropy(ours, "plain")
    layer.build(x.shape)
    twin(x, training=True)
    assert run(lambda *x: (layer(*x, training=True), layer.losses)[1], engine, x, [0, 1]) == [1]
    for found, expected in zip(ours.variables, twin.variables, strict=True):
        np.testing.assert_allclose(to_numpy(found), to_numpy(expected), rtol=1e-6)


@every_engine
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_narrow_integers_give_what_wide_ones_do(engine, dtype):
    table = np.zeros((400, 400))
    table[[1, 399, 156], [399, 156, 1]] = 20
    decoder, start = Decoder(LooksUp(table), layers.Identity()), np.ones(2, dtype)
    options = {"max_steps": 5, "end_token": np.array([399, 1]), "pad_token": -1000}

    def results(x):
        found = [decoder.generate(x, beams=beams, **options).tokens for beams in (1, 2)]
        fed = decoder(ops.stack([x] * 3, 1), teacher_forcing=0, returns="predictions")
        return *found, fed

    greedy, beams, fed = (x.tolist() for x in run(results, engine, start))
    assert greedy == beams == [[399, -1000, -1000], [399, 156, 1]] and fed == [[399, 156, 1]] * 2


@every_engine
def test_ignore_index_does_not_wrap_round_in_narrow_targets(engine):
    own = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for loss in (None, own):
        decoder = Decoder(LooksUp(np.zeros((200, 200))), layers.Identity(), loss=loss)
        found = run(lambda x, f=decoder: f(x, targets=x), engine, np.array([[156]], "uint8"))
        assert found == pytest.approx(math.log(200))


@keras.saving.register_keras_serializable("tests")
class WithNones(keras.Layer):
    def __init__(self, has_extras, **options):
        super().__init__(**options)
        self.has_extras, self.dense = has_extras, layers.Dense(2)

    def call(self, token, state, context):
        hidden = self.dense(context) + (state[1] if isinstance(state, list | tuple) else state)
        return hidden, (None, hidden), {"a": None, "b": hidden} if self.has_extras else None

    def get_config(self):
        return super().get_config() | {"has_extras": self.has_extras}


@every_engine
@pytest.mark.parametrize("has_extras", [False, True])
def test_a_functional_model_takes_none_among_the_steps_results(engine, has_extras, tmp_path):
    tokens, x = keras.Input((3,), dtype="int32"), keras.Input((2,))
    decoder = Decoder(WithNones(has_extras), layers.Identity())
    logits, state, *extras = decoder(
        tokens, x, x, returns=("logits", "state", "extras")[: 2 + has_extras]
    )
    assert state[0] is None and all(each["a"] is None for each in extras)
    outputs = [extras[0]["b"] if extras else logits, decoder(tokens, state, x)]
    keras.Model([tokens, x], outputs).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    given = np.array([[1.0, 2.0]], "float32")
    found = run(lambda *x: model(list(x)), engine, np.zeros((1, 3), "int32"), given)
    kernel, bias = decoder.get_weights()
    expected = given + np.arange(1, 7)[:, None] * (given.astype(float) @ kernel + bias)
    np.testing.assert_allclose(np.concatenate(found, 1)[0], expected, atol=1e-5)


@every_engine
def test_add_loss_refuses_sample_weights_and_a_wrong_accuracy(engine):
    x, y, w = keras.Input((3, 2)), keras.Input((3,), dtype="int32"), keras.Input((3,))
    random, head = np.random.default_rng(0), layers.Dense(4)
    data = [random.random((3, 3, 2)), random.integers(4, size=(3, 3)), random.random((3, 3))]
    weights = data[2]

    def fit(outputs, metrics, targets=data[1], **options):
        model = keras.Model([x, y, w], [*keras.tree.flatten(outputs)])
        settings = {"run_eagerly": engine == "eager", "jit_compile": engine == "xla"}
        model.compile(keras.optimizers.SGD(0.0), metrics=metrics, **settings)
        history = model.fit(data, targets, verbose=0, **options).history
        assert "compute_loss" not in vars(model)
        return [history[name][0] for name in sorted(history)]

    def added(returns, **options):
        layer = LinearCrossEntropy(head, name="criterion")
        return layer(x, y, returns=returns, add_loss=True, **options)

    with pytest.raises(ValueError, match=r"sample_weight.*`criterion`"):
        fit(added("logits"), ["accuracy"], sample_weight=weights)
    for returns, metric in (
        ("predictions", "accuracy"),
        ("predictions", keras.metrics.SparseCategoricalAccuracy()),
    ):
        with pytest.raises(ValueError, match=r"needs logits.*`criterion`"):
            fit(added(returns), [metric])
    with pytest.raises(ValueError, match="needs logits"):
        fit(added(("logits", "predictions")), [[], ["accuracy"]], [data[1]] * 2)

    logits = data[0] @ to_numpy(head.kernel)
    losses = np.log(np.exp(logits).sum(-1)) - (np.eye(4)[data[1]] * logits).sum(-1)
    expected = pytest.approx([(logits.argmax(-1) == data[1]).mean(), losses.mean()], rel=1e-5)
    assert fit(added("logits"), ["accuracy"]) == expected
    assert fit(added("predictions"), [keras.metrics.Accuracy()]) == expected
    # The accuracy is that of another output.
    assert fit([head(x), added("loss")], [["accuracy"], []], [data[1]] * 2) == expected
    found = fit(added("logits", weights=w), ["accuracy"], sample_weight=weights)[1]
    assert found == pytest.approx(np.average(losses, weights=weights), rel=1e-5)


@every_engine
def test_a_loss_that_divides_by_its_targets_never_meets_the_padding(engine):
    decoder = Decoder(LooksUp([[1]]), layers.Identity(), loss=lambda y, x: ops.abs(x - y) / y)
    targets = np.array([[[0], [4], [math.nan]]], "float32")
    found = run(lambda x, y: decoder(x, targets=y, mask=y[..., 0] > 0), engine, [[0] * 3], targets)
    assert found == 0.75


@pytest.mark.parametrize("name", ["end_token", "pad_token"])
def test_a_token_that_does_not_fit_is_refused(name):
    decoder, tokens = Decoder(LooksUp(np.eye(2)), layers.Identity()), {"end_token": 0}
    with pytest.raises(ValueError, match=f"{name}.*Received: {2**32 + 1}"):
        decoder.generate(np.zeros(1, "int32"), max_steps=1, **tokens | {name: 2**32 + 1})
