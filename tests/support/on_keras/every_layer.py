"""One small model round each layer of the library, all from [batch, 6, 6, 4] to [batch, 2]."""

import keras
import numpy as np
from keras import layers, ops

from slimskip.layers import keras as slim

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.standard_normal((8, 6, 6, 4), "float32")
TARGETS = RANDOM.standard_normal((8, 2), "float32")


def unit(filters=4, **norm):
    convolution = layers.Conv2D(filters, 3, padding="same")
    smooth = layers.Activation("tanh")  # at a ReLU's kink, rounding would change a whole gradient
    return keras.Sequential([convolution, layers.BatchNormalization(**norm), smooth])


@keras.saving.register_keras_serializable(package="every_layer")
class Step(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embed, self.mix = layers.Embedding(7, 4), layers.Dense(4, "tanh")

    def call(self, token, state, context):
        state = self.mix(self.embed(token) + state + context)
        return state, state


@keras.saving.register_keras_serializable(package="every_layer")
class Decoding(keras.Layer):
    def __init__(self, mode, **kwargs):
        super().__init__(**kwargs)
        self.decoder = slim.Decoder(Step(), layers.Dense(7), mode=mode)

    def call(self, x):
        tokens = ops.zeros_like(x[:, :, 0, 0], "int32") + ops.arange(6, dtype="int32")
        state, context = ops.mean(x, (1, 2)), x[:, 0, 0]
        return self.decoder(tokens[:, :-1], state, context, targets=tokens[:, 1:], reduction="none")


@keras.saving.register_keras_serializable(package="every_layer")
class Buffering(keras.Layer):
    def __init__(self, mode, **kwargs):
        super().__init__(**kwargs)
        self.mode, self.mix = mode, layers.Dense(4, "tanh")

    def call(self, x):
        buffer, state = slim.StepBuffer(3, mode=self.mode), ops.mean(x, (1, 2))
        for step in range(3):
            state = self.mix(state)
            buffer = buffer.write(step, state)
        return buffer.stack()


def graph(mode, **norm):
    adapter = [layers.Conv2D(4, 1), layers.BatchNormalization(**norm), layers.AveragePooling2D(2)]
    edges = [
        slim.Edge("x", layers.MaxPooling2D(2)),
        slim.Edge("a", keras.Sequential(adapter), gated=True),
    ]
    nodes = {"a": slim.Node(unit(**norm), [slim.Edge("x")]), "out": slim.Node(unit(**norm), edges)}
    return slim.SkipGraph(["x"], ["out"], nodes, mode=mode)


BUILDERS = {
    "DenseBlock": lambda mode: slim.DenseBlock(2, 2, mode=mode),
    "Transition": lambda mode: slim.Transition(3, mode=mode),
    "SkipConcat": lambda mode, **norm: slim.SkipConcat([unit(2, **norm), unit(3)], mode=mode),
    "SkipSum": lambda mode, **norm: slim.SkipSum([unit(**norm), None], mode=mode),
    "SkipGraph": graph,
    "StepBuffer": Buffering,
    "Decoder": Decoding,
    "Recompute": lambda mode, **norm: slim.Recompute(unit(**norm), mode),
}


def build(name, mode="lean", **norm):
    images = keras.Input(IMAGES.shape[1:])
    x = BUILDERS[name](mode, **norm)(layers.Conv2D(4, 1)(images))
    model = keras.Model(images, layers.Dense(2, dtype="float32")(layers.Flatten()(x)))
    random = np.random.default_rng(0)
    for variable in model.trainable_weights:
        variable.assign(random.normal(variable.name == "gamma", 0.2, variable.shape))
    return model


def fit(model, optimiser=None, **options):
    """The change in every weight over two steps, as one vector."""
    before = model.get_weights()
    model.compile(optimiser or keras.optimizers.SGD(0.01), "mse", **options)
    model.fit(IMAGES, TARGETS, batch_size=4, shuffle=False, verbose=0)
    return np.concatenate(
        [(a - b).ravel() for a, b in zip(model.get_weights(), before, strict=True)]
    )


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
