"""Everyday Keras models at small sizes. Each function gives a model with fresh weights."""

import keras
import numpy as np
from keras import layers, ops

from tests.support.on_keras.convert_tools import head, image, model_of


def block(x, width, size=3, **options):
    x = layers.Conv2D(width, size, padding="same", **options)(x)
    return layers.ReLU()(layers.BatchNormalization(momentum=0.8)(x))


def u_net(width=4, side=16):
    def body(x):
        skips = []
        for level in (1, 2):
            skips.append(block(block(x, level * width), level * width))
            x = layers.MaxPooling2D()(skips[-1])
        x = layers.SpatialDropout2D(0.2, seed=0)(block(x, 4 * width))
        for skip in reversed(skips):
            x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
            x = block(block(layers.Concatenate()([x, skip]), skip.shape[-1]), skip.shape[-1])
        return layers.Conv2D(2, 1, activation="softmax")(x)

    return model_of(body, (side, side, 3))


def application(name, side, last):
    """One of `keras.applications`, up to the layer called `last`."""
    whole = getattr(keras.applications, name)(
        weights=None, include_top=False, input_tensor=image((side, side, 3))
    )
    return whole.inputs[0], whole.get_layer(last).output


def classifier(name, side, last):
    images, features = application(name, side, last)
    return keras.Model(images, head(features))


def deeplab():
    images, features = application("ResNet50", 32, "conv2_block2_2_relu")
    pooled = block(layers.GlobalAveragePooling2D(keepdims=True)(features), 4, 1)
    scales = [block(features, 4, dilation_rate=rate) for rate in (1, 2, 3)]
    x = layers.Concatenate()([layers.UpSampling2D(8, interpolation="bilinear")(pooled), *scales])
    x = layers.UpSampling2D(4, interpolation="bilinear")(block(x, 4, 1))
    x = layers.Concatenate()([x, block(images, 2, 1)])
    return keras.Model(images, layers.Conv2D(2, 1)(block(x, 4)))


class Encoder(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention = layers.MultiHeadAttention(2, 4, dropout=0.1, seed=0)
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.mix = keras.Sequential([layers.Dense(16, "gelu"), layers.Dense(8)])
        self.dropout, self.supports_masking = layers.Dropout(0.1, seed=1), True

    def call(self, x):
        x = self.norms[0](x + self.attention(x, x, use_causal_mask=True))
        return self.norms[1](x + self.dropout(self.mix(x)))


def transformer():
    tokens = keras.Input((6,), dtype="int32")
    x = Encoder()(Encoder()(layers.Embedding(5, 8, mask_zero=True)(tokens)))
    return keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))


def generator():
    steps = [image((5,)), layers.Dense(32), layers.Reshape((2, 2, 8))]
    for width in (4, 3):
        steps += [layers.Conv2DTranspose(width, 4, 2, "same"), layers.BatchNormalization()]
        steps += [layers.LeakyReLU(0.2)]
    return keras.Sequential(steps)


def video():
    frame = model_of(lambda x: head(block(block(x, 3), 3)), (6, 6, 2))
    return model_of(lambda x: layers.GRU(3)(layers.TimeDistributed(frame)(x)), (3, 6, 6, 2))


def pairwise_chain():
    def body(x):
        joined = x = layers.Conv2D(2, 3, padding="same", activation="relu")(x)
        for _ in range(3):
            x = layers.Conv2D(2, 3, padding="same", activation="relu")(x)
            joined = layers.Concatenate()([joined, x])
        return joined

    return model_of(body)


class Noise(keras.Layer):
    """It counts in Python, adds a loss, and assigns to a weight."""

    def build(self, shape):
        self.seed, self.calls = keras.random.SeedGenerator(0), 0
        self.scale = self.add_weight((), "ones", trainable=False)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        self.calls += 1
        self.add_loss(ops.mean(ops.square(x)))
        self.scale.assign(self.scale * 1.5)
        return x * self.scale * keras.random.uniform(ops.shape(x), dtype=x.dtype, seed=self.seed)


def with_state():
    def body(x):
        x = layers.SpectralNormalization(layers.Dense(4, "tanh"))(x)
        x = Noise()(layers.Dense(4, "silu", activity_regularizer="l2")(x))
        x = layers.LSTM(4, return_sequences=True, stateful=True)(layers.Masking()(x))
        return layers.Dense(2)(layers.Dense(4, "relu")(x))

    sequences = image((5, 3), batch_size=4)
    return keras.Model(sequences, body(sequences))


FAMILIES = {
    "U-Net": u_net,
    "ResNet50": lambda: classifier("ResNet50", 32, "conv2_block2_out"),
    "InceptionV3": lambda: classifier("InceptionV3", 75, "mixed0"),
    "EfficientNetB0": lambda: classifier("EfficientNetB0", 32, "block2b_add"),
    "DeepLabV3+": deeplab,
    "transformer": transformer,
    "DCGAN": generator,
    "TimeDistributed": video,
    "pairwise chain": pairwise_chain,
    "state": with_state,
}


def batch_for(model, count=4):
    random = np.random.default_rng(0)
    shape, dtype = (count, *model.input_shape[1:]), model.inputs[0].dtype
    x = random.integers(5, size=shape) if "int" in dtype else random.standard_normal(shape)
    return x.astype(dtype), random.standard_normal((count, *model.output_shape[1:]))


def trained(model, batch, engine="graph", steps=3):
    """The losses, and then every variable."""
    options = {"run_eagerly": engine == "eager", "jit_compile": engine == "xla"}
    model.compile(keras.optimizers.SGD(0.01), "mse", **options)
    losses = [model.train_on_batch(*batch) for _ in range(steps)]
    return [np.array(losses), *(np.array(each.numpy()) for each in model.variables)]


def from_the_same_start(model, *runs):
    """The result of each of `runs`. They may train `model`, or one that shares its variables."""
    start, results = [np.array(each.numpy()) for each in model.variables], []
    for run in runs:
        for variable, value in zip(model.variables, start, strict=True):
            variable.assign(value)
        for layer in model.layers:
            if getattr(layer, "stateful", False):
                layer.reset_state()
        results.append(run())
    return results
