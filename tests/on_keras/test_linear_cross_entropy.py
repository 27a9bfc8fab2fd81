"""`LinearCrossEntropy` and `ChunkedModel` against Keras's own loss and `fit`."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers, ops

from slimskip import SlimskipWarning, profile
from slimskip.backends.algorithms.loss import cross_entropy, scoring
from slimskip.layers.keras import ChunkedModel, Decoder, LinearCrossEntropy
from tests.support.on_keras import precision
from tests.support.on_keras.decoder_tools import ENGINES, compiled, value_and_gradients
from tests.support.on_keras.dense_tools import assert_all_close, randomise, to_numpy

pytestmark = pytest.mark.filterwarnings("ignore:`build\\(\\)` was called")
WIDTH, CLASSES = 5, 11
Sparse = keras.losses.SparseCategoricalCrossentropy
RANDOM = np.random.default_rng(0)
TOKENS, TARGETS = RANDOM.integers(CLASSES, size=(2, 12, 3))


@pytest.fixture
def float64(monkeypatch):
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda *_, on_cpu: 8)
    monkeypatch.setattr(scoring, "_CHUNK_ROWS", 8)
    with precision.float64_by_default():
        yield


def head_of(kind):
    head = layers.Dense(CLASSES, "softmax" if "softmax" in kind else None)
    if kind == "tied":
        head = layers.ReversibleEmbedding(CLASSES, WIDTH)
    if kind == "nested softmax":
        head = keras.Sequential([layers.Dense(CLASSES), layers.Softmax()])
    head.build((None, WIDTH))
    if kind == "LoRA":
        head.enable_lora(2)
    return randomise(head)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", ["Dense", "tied", "LoRA", "softmax", "nested softmax"])
def test_the_loss_and_its_gradients_are_plain_codes(float64, engine, kind):
    head, cap = head_of(kind), None if "softmax" in kind else 1.5
    layer = LinearCrossEntropy(head, logit_soft_cap=cap)
    x, weights = RANDOM.standard_normal((12, 3, WIDTH)), RANDOM.random((12, 3))

    def outputs_of(x):
        flat = head(ops.reshape(x, (-1, WIDTH)), **({"reverse": True} if kind == "tied" else {}))
        return ops.reshape(ops.tanh(flat / cap) * cap if cap else flat, (12, 3, CLASSES))

    def plain(x, weights):
        log_probs = ops.log_softmax(outputs_of(x)) if cap else ops.log(outputs_of(x))
        wanted = ops.convert_to_tensor(0.9 * np.eye(CLASSES)[TARGETS] + 0.1 / CLASSES)
        weights = weights * ops.convert_to_tensor((TARGETS != 3).astype(float))
        return -ops.sum(ops.sum(wanted * log_probs, -1) * weights) / ops.sum(weights)

    def lean(x, weights):
        return layer(
            x, TARGETS, weights=weights, ignore_index=3, label_smoothing=0.1, training=True
        )

    def run(function, engine):
        step = compiled(lambda *x: value_and_gradients(function, x, head.trainable_weights), engine)
        return list(
            map(to_numpy, keras.tree.flatten(step(*map(ops.convert_to_tensor, (x, weights)))))
        )

    tolerance = 1e-7 if kind == "LoRA" else 1e-10  # Keras keeps those weights in float32
    assert_all_close(run(lean, engine), run(plain, "eager"), tolerance)
    expected = to_numpy(outputs_of(ops.convert_to_tensor(x)))
    np.testing.assert_array_equal(to_numpy(layer(x, returns="predictions")), expected.argmax(-1))


@keras.saving.register_keras_serializable("tests")
class Stateless(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.embedding = layers.Embedding(CLASSES, WIDTH)

    def call(self, token, state, context):
        return self.embedding(token), state


def models(kind, activation=None):
    """Two with equal weights: a `ChunkedModel`, and one of stock layers."""
    tokens, found = keras.Input((None,), dtype="int32"), []
    for is_ours in (True, False):
        head = layers.Dense(CLASSES, activation, kernel_regularizer="l2")
        if kind == "Decoder" and is_ours:
            logits = Decoder(Stateless(), head)(tokens, None, None)
        else:
            features = layers.Embedding(CLASSES, WIDTH, mask_zero=kind == "masked")(tokens)
            logits = (LinearCrossEntropy(head) if is_ours else head)(features)
        found.append((ChunkedModel if is_ours else keras.Model)(tokens, logits))
    found[0].set_weights(randomise(found[1]).get_weights())
    return found


@pytest.mark.parametrize(
    ("kind", "engine", "options", "weight_shape"),
    [
        *(("layer", engine, {"ignore_class": 1}, (12, 3)) for engine in ENGINES),
        ("layer", ENGINES[-1], {"reduction": "sum"}, (12, 1)),
        ("masked", ENGINES[len(ENGINES) // 2], {}, None),
        *(
            ("Decoder", engine, {"reduction": "mean_with_sample_weight"}, (12, 3))
            for engine in ENGINES
        ),
    ],
)
def test_fit_gives_the_stock_models_losses_accuracies_and_weights(
    float64, caplog, kind, engine, options, weight_shape
):
    weights, results = weight_shape and RANDOM.random(weight_shape), []
    counted = options.get("ignore_class", -1) != TARGETS
    counted &= (TOKENS != 0) | (kind != "masked")
    for model in models(kind):
        settings = {"run_eagerly": engine == "eager", "jit_compile": engine == "xla"}
        model.compile("sgd", Sparse(True, **options), metrics=["accuracy"], **settings)
        history = model.fit(TOKENS, TARGETS, 8, 2, 0, sample_weight=weights, shuffle=False).history
        scores = model.evaluate(TOKENS, TARGETS, sample_weight=weights, verbose=0, return_dict=True)
        logits = model.predict(TOKENS, verbose=0)
        results.append([np.array([*history["loss"], scores["loss"]]), logits, *model.get_weights()])
        if isinstance(model, ChunkedModel):
            hits = logits.argmax(-1) == TARGETS
            assert scores["accuracy"] == pytest.approx(hits[counted].mean())
    assert "AutoGraph" not in caplog.text
    assert_all_close(*results, 1e-6)  # Keras adds an epsilon to its count of unmasked tokens


def test_a_softmax_head_trains_under_its_usual_loss_and_the_model_reloads(float64, tmp_path):
    ours, stock = models("Decoder", "softmax")
    for model in (ours, stock):
        model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    ours.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    found, expected = (model.train_on_batch(TOKENS, TARGETS) for model in (loaded, stock))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert_all_close([loaded.predict_on_batch(TOKENS)], [stock.predict_on_batch(TOKENS)], 1e-5)
    drawn = ours.layers[-1].generate(TOKENS[:, 0], max_steps=1, sample=True)
    chances = ours.predict_on_batch(TOKENS)[
        np.arange(12), 0, to_numpy(drawn.tokens)[:, 0].astype(int)
    ]
    np.testing.assert_allclose(to_numpy(drawn.scores), np.log(chances), rtol=1e-6)


def test_the_memory_of_fit_has_no_logits():
    tokens = keras.Input((512,), dtype="int32")
    logits = LinearCrossEntropy(layers.Dense(8000))(layers.Embedding(9, 16)(tokens))
    model, x = ChunkedModel(tokens, logits), np.ones((16, 512), "int32")
    model.compile("sgd", metrics=["accuracy"], jit_compile=False)
    for step in (model.train_on_batch, model.test_on_batch):
        assert profile(lambda step=step: step(x, x), warmup=1).peak_bytes < 4 * x.size * 8000 / 4


def test_what_a_chunked_model_cannot_do_is_refused():
    model, stock = models("layer")
    with pytest.raises(ValueError, match="must end in one call"):
        ChunkedModel(stock.input, stock.output)
    for loss in ("mse", "sparse_categorical_crossentropy", Sparse(True, reduction=None)):
        with pytest.raises(ValueError, match=r"from_logits=True.*Received: "):
            model.compile("sgd", loss)
    with pytest.raises(ValueError, match='only "accuracy"'):
        model.compile("sgd", metrics=["mae"])
    hidden = LinearCrossEntropy(layers.Lambda(ops.softmax))
    with pytest.raises(ValueError, match="softmax"):
        hidden(RANDOM.random((3, 9), "float32"), np.zeros(3, "int32"))


def evaluated(model, loss, y=TARGETS, **options):
    model.compile("sgd", loss, weighted_metrics=["accuracy"], jit_compile=False)
    return model.evaluate(TOKENS, y, batch_size=3, verbose=0, **options)


@pytest.mark.parametrize("kind", ["Sequential", "built on rows", "TimeDistributed", "regularised"])
def test_heads_that_keep_to_one_rank_or_to_the_whole_batch(float64, kind):
    last = layers.Dense(
        CLASSES, "softmax", activity_regularizer="l2" if kind == "regularised" else None
    )
    head = layers.TimeDistributed(last) if kind == "TimeDistributed" else keras.Sequential([last])
    if kind == "built on rows":
        head.build((None, WIDTH))
    tokens = keras.Input((3,), dtype="int32")
    features = layers.Embedding(CLASSES, WIDTH)(tokens)
    ours = randomise(ChunkedModel(tokens, LinearCrossEntropy(head)(features)))
    stock = keras.Model(tokens, last(features))
    expected = evaluated(stock, Sparse())
    with pytest.warns(SlimskipWarning) if kind == "regularised" else contextlib.nullcontext():
        np.testing.assert_allclose(evaluated(ours, Sparse()), expected, rtol=1e-5)
        assert_all_close(*([x.predict_on_batch(TOKENS)] for x in (ours, stock)), 1e-6)


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: [x], lambda x: {"out": x}])
def test_a_nested_output_and_one_weight_a_row(float64, nest):
    ours, stock = models("layer")
    ours, weights = ChunkedModel(ours.input, nest(ours.output)), np.arange(12.0) ** 2
    found = evaluated(ours, Sparse(True), nest(TARGETS), sample_weight=nest(weights))
    expected = evaluated(stock, Sparse(True), sample_weight=weights[:, None])
    np.testing.assert_allclose(found, expected, rtol=1e-5)
