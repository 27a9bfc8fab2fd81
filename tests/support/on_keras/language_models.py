"""Small language models with each kind of head, and tasks that are built as KerasHub's are."""

import keras
import numpy as np
from keras import layers, ops

from tests.support.on_keras.dense_tools import randomise

CLASSES, WIDTH, LENGTH = 200, 4, 6


def tokens(name="tokens"):
    return keras.Input((None,), dtype="int32", name=name)


def trunk(x, **options):
    return layers.Dense(WIDTH, "tanh")(layers.Embedding(CLASSES, WIDTH, **options)(x))


@keras.saving.register_keras_serializable("tests")
class TokenEmbedding(layers.ReversibleEmbedding):
    pass


@keras.saving.register_keras_serializable("tests")
class MaskedHead(keras.Layer):
    def __init__(self, embedding=None, activation=None, **options):
        super().__init__(**options, autocast=False)
        self.embedding, self.activation = embedding, keras.activations.get(activation)
        self.dense, self.norm = layers.Dense(WIDTH, "gelu"), layers.LayerNormalization()
        self.bias = self.add_weight((CLASSES,))
        if embedding is None:
            self.kernel = self.add_weight((WIDTH, CLASSES))

    def build(self, shape):
        self.dense.build(shape)
        self.norm.build(shape)

    def call(self, inputs, positions):
        x = self.norm(self.dense(ops.take_along_axis(inputs, ops.expand_dims(positions, -1), 1)))
        x = self.embedding(x, reverse=True) if self.embedding else ops.matmul(x, self.kernel)
        return self.activation(ops.cast(x, self.compute_dtype) + self.bias)

    def compute_output_shape(self, inputs_shape, positions_shape):
        return (*positions_shape, CLASSES)


@keras.saving.register_keras_serializable("tests")
class CausalTask(keras.Model):
    """A graph in a subclass that compiles itself, and has its own `compile` and `fit`."""

    def __init__(self, cap=None, tied=True, **options):
        x, embedding = tokens(), TokenEmbedding(CLASSES, WIDTH, tied, logit_soft_cap=cap)
        backbone = keras.Model(x, layers.Dense(WIDTH, "tanh", name="query")(embedding(x)))
        super().__init__(x, embedding(backbone(x), reverse=True), **options)
        self.backbone, self.embedding, self.settings = backbone, embedding, (cap, tied)
        self.compile()

    def compile(self, optimizer="sgd", loss=None, **options):
        loss = loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        metrics = {"weighted_metrics": [keras.metrics.SparseCategoricalAccuracy()]}
        super().compile(optimizer, loss, **metrics | options)

    def fit(self, *args, **options):
        return super().fit(*args, **options)

    def get_config(self):
        return {"cap": self.settings[0], "tied": self.settings[1], "name": self.name}

    @classmethod
    def from_config(cls, config):
        return cls(**config)


def graph(head, **options):
    x = tokens()
    return keras.Model(x, head(trunk(x, **options)))


def dense(activation=None, **options):
    return graph(layers.Dense(CLASSES, activation, **options))


def masked_task(tied=True, activation=None):
    x, embedding = tokens(), TokenEmbedding(CLASSES, WIDTH)
    head = MaskedHead(embedding if tied else None, activation)
    return keras.Model(x, head(layers.Dense(WIDTH, "tanh")(embedding(x)), x % LENGTH))


def with_lora(model, *names):
    """As KerasHub does it, which freezes all else."""
    inner = [model.embedding, *model.backbone.layers] if names else [model.layers[-1]]
    for layer in inner:
        layer.trainable = not names or layer.name in names
    for layer in inner:
        if layer.trainable:
            layer.enable_lora(2)
    return model


def quantised():
    model = randomise(dense())
    model.layers[-1].quantize("int8")
    return model


def batch(count=12):
    """Tokens, labels and weights. Some of the tokens and of the labels are 0."""
    random = np.random.default_rng(0)
    x, y = random.integers(CLASSES, size=(2, count, LENGTH)) * (
        random.random((2, count, LENGTH)) > 0.2
    )
    return x.astype("int32"), y.astype("int32"), random.random((count, LENGTH))
