"""The chunked loss on its own, beside each framework's, and in a Keras language model."""

from functools import partial

from benchmarks.harness import Case, Step
from benchmarks.tables import ENGINES, ON_TENSORFLOW, Table, race
from benchmarks.training import chunked_loss

ROWS, WIDTH, CLASSES = 4096, 256, 32_000
CHUNK_ROWS = 64  # for the peer that chunks by hand; as many as lean takes


def _torch_loss(method: str, head, features, targets, smoothing: float):
    import torch.nn.functional as F
    from torch.utils.checkpoint import checkpoint

    from slimskip.layers.torch import LinearCrossEntropy

    def total(rows, targets):
        return F.cross_entropy(head(rows), targets, label_smoothing=smoothing, reduction="sum")

    if method in ("lean", "fast"):
        return LinearCrossEntropy(head, method)(features, targets, label_smoothing=smoothing)
    if method == "own":
        return chunked_loss(head, features, targets, smoothing)
    if method == "plain":
        return total(features, targets) / len(targets)
    chunks = zip(features.split(CHUNK_ROWS), targets.split(CHUNK_ROWS), strict=True)
    return sum(checkpoint(total, *chunk, use_reentrant=False) for chunk in chunks) / len(targets)


def torch_step(method: str, smoothing: float) -> Step:
    import torch

    torch.manual_seed(0)
    head = torch.nn.Linear(WIDTH, CLASSES, bias=False)
    features, targets = (
        torch.randn(ROWS, WIDTH, requires_grad=True),
        torch.randint(CLASSES, (ROWS,)),
    )

    def step() -> None:
        _torch_loss(method, head, features, targets, smoothing).backward()
        head.weight.grad = features.grad = None

    return step


def keras_step(method: str, xla: bool) -> Step:
    import keras
    import tensorflow as tf

    from slimskip.layers.keras import LinearCrossEntropy

    keras.utils.set_random_seed(0)
    head = keras.layers.Dense(CLASSES, use_bias=False)
    head.build((None, WIDTH))
    layer, stock = LinearCrossEntropy(head), keras.losses.SparseCategoricalCrossentropy(True)
    smoothed = keras.losses.CategoricalCrossentropy(True, label_smoothing=0.1)
    given = tf.random.normal((ROWS, WIDTH)), tf.random.uniform((ROWS,), 0, CLASSES, tf.int32)
    losses = {
        "smoothed": lambda x, y: smoothed(tf.one_hot(y, CLASSES), head(x)),
        "sparse": lambda x, y: stock(y, head(x)),
        "lean": lambda x, y: layer(x, y, label_smoothing=0.1, training=True),
    }

    @tf.function(jit_compile=xla)
    def gradients(x, y):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = losses[method](x, y)
        return loss, tape.gradient(loss, [x, head.kernel])

    return lambda: gradients(*given)[0].numpy()


def keras_language_model_step(method: str, engine: str) -> Step:
    """Four blocks of width 128, a tied head of 16,000 classes, and 8x256 tokens."""
    import keras
    import numpy as np
    from keras import layers

    from benchmarks.planning_keras import Rematerialised
    from slimskip import convert
    from slimskip.layers.keras import ChunkedModel, LinearCrossEntropy

    def block():
        start = keras.Input((256, 128))
        x = layers.LayerNormalization()(start)
        x = start + layers.MultiHeadAttention(2, 64)(x, x, use_causal_mask=True)
        wide = layers.Dense(512, "gelu")(layers.LayerNormalization()(x))
        return keras.Model(start, x + layers.Dense(128)(wide))

    keras.utils.set_random_seed(0)
    tokens, embedding = keras.Input((256,), dtype="int32"), layers.ReversibleEmbedding(16_000, 128)
    x = embedding(tokens)
    for _ in range(4):
        x = (Rematerialised(block()) if method == "remat" else block())(x)
    if method == "chunked":
        model = ChunkedModel(tokens, LinearCrossEntropy(embedding)(x))
    else:
        model = keras.Model(tokens, embedding(x, reverse=True))
    model = convert(model) if method == "lean" else model
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, metrics=["accuracy"], jit_compile=engine == "xla")
    text = np.random.default_rng(0).integers(16_000, size=(8, 257), dtype="int32")
    return lambda: model.train_on_batch(text[:, :-1], text[:, 1:])


def in_torch(smoothing: float) -> Table:
    methods = {"plain": "plain", "`linear_cross_entropy`": "own", "lean": "lean", "fast": "fast"}
    if smoothing:  # with which `linear_cross_entropy` saves nothing
        methods["`checkpoint` by chunks"] = "checkpoint"
    cases = {
        name: Case(f"{__name__}:torch_step", {"method": method, "smoothing": smoothing})
        for name, method in methods.items()
    }
    return race(f"Loss smoothed by {smoothing:g}, torch", cases)


def in_keras(engine: str) -> Table:
    methods = {"plain": "smoothed", "Keras's sparse loss": "sparse", "lean": "lean"}
    cases = {
        name: Case(f"{__name__}:keras_step", {"method": method, "xla": engine == "xla"})
        for name, method in methods.items()
    }
    title = f"Loss smoothed by 0.1, {ENGINES[engine]}"
    return race(title, cases, rounds=3, env=ON_TENSORFLOW)


def keras_language_model(engine: str) -> Table:
    methods = {
        "plain": "plain",
        "`keras.remat`": "remat",
        "`convert`": "lean",
        "`ChunkedModel`": "chunked",
    }
    cases = {
        name: Case(f"{__name__}:keras_language_model_step", {"method": method, "engine": engine})
        for name, method in methods.items()
    }
    return race(f"Keras language model, {ENGINES[engine]}", cases, rounds=3, env=ON_TENSORFLOW)


TABLES = {
    "torch": partial(in_torch, 0.1),
    "torch-unsmoothed": partial(in_torch, 0.0),
    "keras-graph": partial(in_keras, "graph"),
    "keras-xla": partial(in_keras, "xla"),
    "keras-model-graph": partial(keras_language_model, "graph"),
    "keras-model-xla": partial(keras_language_model, "xla"),
}
