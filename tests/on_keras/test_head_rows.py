"""A head that chunks of rows would change runs whole, and any other keeps its chunks."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers, ops

from slimskip import SlimskipWarning, convert
from slimskip.layers.keras import ChunkedModel, Decoder, LinearCrossEntropy
from tests.support.on_keras import precision
from tests.support.on_keras.decoder_tools import ENGINES, compiled, only_tensorflow
from tests.support.on_keras.dense_tools import assert_all_close, to_numpy

pytestmark = pytest.mark.filterwarnings(
    "ignore:`build\\(\\)` was called", "ignore:Gradients do not"
)
BATCH, STEPS, WIDTH, CLASSES = 6, 25, 4, 7  # more rows than a chunk has
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((BATCH, STEPS, WIDTH)), RANDOM.integers(CLASSES, size=(BATCH, STEPS))


@pytest.fixture(autouse=True)
def float64():
    with precision.float64_by_default():
        yield


class Head(keras.Layer):
    """`function(head, x)`, then a projection. The gate and the table start at zero."""

    def __init__(self, function, inner=None):
        super().__init__(name="odd")
        self.function, self.inner, self.out = function, inner, layers.Dense(CLASSES)
        self.gate, self.table = (self.add_weight(x, "zeros") for x in ((), (STEPS, WIDTH)))
        self.total = self.add_weight((), "ones", trainable=False)

    def call(self, x):
        return self.out(self.function(self, x))


def of(function, inner=lambda: None):
    return lambda: Head(function, inner())


def on_sequences(inner):
    parts = [keras.Input((None, WIDTH)), inner, layers.Dense(CLASSES)]
    return keras.Sequential(parts, name="odd")


def tracking(head, x):
    head.total.assign(head.total * 0.5 + ops.stop_gradient(ops.mean(x)))
    return x


@ops.custom_gradient
def centred_gradient(x):
    def gradient(*given, upstream=None):
        upstream = given[0] if upstream is None else upstream
        return upstream - ops.mean(upstream, 0)

    return x * 1, gradient


OVER_THE_BATCH = {
    "mean over the batch": of(lambda _, x: x - ops.mean(x, 0)),
    "softmax over the batch": of(lambda _, x: ops.softmax(x, 0)),
    "behind a closed gate": of(lambda head, x: x + head.gate * ops.mean(x, 0)),
    "after dropout": of(
        lambda head, x: head.inner(x) - ops.mean(x, 0), lambda: layers.Dropout(0.3, seed=1)
    ),
    "batch norm": of(lambda head, x: head.inner(x), layers.BatchNormalization),
}
OVER_TIME = {
    "mean over time": of(lambda _, x: x - ops.mean(x, 1, keepdims=True)),
    "attention": of(lambda head, x: head.inner(x, x), lambda: layers.MultiHeadAttention(1, 2)),
    "convolution": lambda: on_sequences(layers.Conv1D(3, 2, padding="causal", dilation_rate=4)),
    "group norm": lambda: on_sequences(layers.GroupNormalization(2)),
    "far apart": of(lambda _, x: x + ops.pad(x[:, :-20], [(0, 0), (20, 0), (0, 0)])),
    "number of steps": of(lambda _, x: x / max(1, x.shape[-2] // 10)),
    "another branch for many steps": of(lambda _, x: [ops.sin(x), ops.cos(x)][x.shape[-2] > 20]),
    "other weights for many steps": of(
        lambda head, x: x * [head.gate, head.total][x.shape[-2] > 20]
    ),
    "positions at zero": of(lambda head, x: x + head.table[: x.shape[-2]]),
}
WHOLE = {
    **OVER_THE_BATCH,
    **OVER_TIME,
    "one mask a sequence": lambda: on_sequences(layers.SpatialDropout1D(0.5, seed=1)),
    "a statistic": of(tracking),
    "a custom gradient": of(lambda _, x: centred_gradient(x)),
    "one length only": lambda: keras.Sequential(
        [keras.Input((STEPS, WIDTH)), layers.Dense(CLASSES)], name="odd"
    ),
    "an added loss": of(lambda head, x: head.add_loss(ops.mean(x * x)) or x),
}
APART = {
    "layer norm": lambda: on_sequences(layers.LayerNormalization()),
    "frozen batch norm": lambda: on_sequences(layers.BatchNormalization(trainable=False)),
    "swish": of(lambda _, x: ops.silu(x)),
    "closed gate": of(lambda head, x: x + head.gate * ops.tanh(x)),
    "flattened rows": of(
        lambda head, x: ops.reshape(head.inner(ops.reshape(x, (-1, WIDTH))), ops.shape(x)),
        lambda: layers.Dense(WIDTH, "gelu"),
    ),
}


def trained(make, engine, kind):
    """The losses of three steps, and the weights that they leave."""
    keras.utils.set_random_seed(0)
    x, head = keras.Input((STEPS, WIDTH)), make()
    features = layers.Dense(WIDTH)(x)
    logits = head(features)
    if kind == "plain":
        model = keras.Model(x, logits)
    else:
        model = ChunkedModel(x, LinearCrossEntropy(head)(features))
    model = convert(model) if kind == "converted" else model
    settings = {"run_eagerly": engine == "eager", "jit_compile": engine == "xla"}
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.5), loss, **settings)
    return [np.array([model.train_on_batch(X, Y) for _ in range(3)]), *model.get_weights()]


@pytest.mark.parametrize(
    ("kind", "engine"),
    [(kind, ENGINES[at % min(2, len(ENGINES))]) for at, kind in enumerate(WHOLE)]
    + [("behind a closed gate", engine) for engine in ENGINES[1:]],
)
def test_a_head_that_chunks_would_change_runs_whole(kind, engine):
    with pytest.warns(SlimskipWarning, match="The head `odd` .*runs whole"):
        found = trained(WHOLE[kind], engine, "chunked")
    assert_all_close(found, trained(WHOLE[kind], engine, "plain"), 1e-6)


@pytest.mark.parametrize("engine", ENGINES[:2])
@pytest.mark.parametrize("kind", APART)
def test_another_head_keeps_its_chunks(kind, engine):
    how = "converted" if kind == "closed gate" else "chunked"
    assert_all_close(trained(APART[kind], engine, how), trained(APART[kind], engine, "plain"), 1e-6)


def test_dropout_keeps_its_chunks():
    assert np.isfinite(trained(lambda: on_sequences(layers.Dropout(0.1)), "eager", "chunked")[0][2])


def test_a_quantised_head_keeps_its_chunks():
    head = layers.Dense(CLASSES, dtype="float32")
    head.build(X.shape)
    head.quantize("int8")
    x = X.astype("float32")
    found = LinearCrossEntropy(head)(x, Y, reduction="none")
    expected = keras.losses.sparse_categorical_crossentropy(Y, head(x), from_logits=True)
    assert_all_close([to_numpy(found)], [to_numpy(expected)], 1e-5)


@only_tensorflow
def test_a_head_that_writes_a_bare_variable_is_called_once():
    import tensorflow as tf

    count = tf.Variable(0.0, dtype="float64")
    layer = LinearCrossEntropy(Head(lambda _, x: x * count.assign_add(1.0)))
    layer.build(X.shape)
    with pytest.warns(SlimskipWarning, match="runs whole"):
        layer(X, Y)
    assert count.numpy() == 1


class Passes(keras.Layer):
    def __init__(self):
        super().__init__()
        self.built = True

    def call(self, frame, state, context):
        return frame, state


@pytest.mark.parametrize("engine", ENGINES[:2])
@pytest.mark.parametrize("kind", [*OVER_THE_BATCH, *OVER_TIME])
def test_a_decoder_refuses_a_head_that_mixes_rows(caplog, kind, engine):
    head, x = WHOLE[kind](), ops.convert_to_tensor(X)
    if kind in OVER_TIME:
        head(x)
    refusal = {"expected_exception": ValueError, "match": "Received: the head `odd` of `loop`"}
    decoder = Decoder(Passes(), head, name="loop")
    with pytest.raises(**refusal):
        compiled(lambda x: decoder(x, targets=Y, training=True), engine)(x)
    # The plain loop, and generating, can only mean one step at a time.
    decoder.mode = "plain"
    for call in (decoder, lambda x: decoder.generate(Y[:, 0], x, max_steps=1)):
        with pytest.raises(**refusal) if kind in OVER_TIME else contextlib.nullcontext():
            compiled(call, engine)(x)
        decoder.step.call = lambda token, state, context: (state[:, 0], state)
    assert "AutoGraph" not in caplog.text


def test_a_head_for_sequences_is_refused_features_of_another_rank():
    x = X.reshape(2, 3, STEPS, WIDTH)
    with pytest.raises(ValueError, match=r"`odd` .*mixes rows"):
        LinearCrossEntropy(OVER_TIME["convolution"]())(x)
    head = APART["layer norm"]()
    found = to_numpy(LinearCrossEntropy(head)(x))
    assert_all_close([found.reshape(BATCH, STEPS, CLASSES)], [to_numpy(head(X))], 1e-6)
