"""The Keras cases of the dense benchmark. The peers are written with stock layers."""

import keras
import numpy as np

from benchmarks.harness import Step
from slimskip.layers.keras import DenseBlock


def stock_layer(growth: int) -> keras.Layer:
    layers = []
    for filters, size in ((4 * growth, 1), (growth, 3)):
        convolution = keras.layers.Conv2D(filters, size, padding="same", use_bias=False)
        layers += [keras.layers.BatchNormalization(), keras.layers.ReLU(), convolution]
    return keras.Sequential(layers)


class Rematerialised(keras.Layer):
    """`keras.remat` round each whole layer. It updates moving statistics twice."""

    def __init__(self, layer: keras.Layer) -> None:
        super().__init__()
        self.layer = layer

    def build(self, input_shape):
        self.layer.build(input_shape)

    def call(self, x, training=False):
        return keras.remat(lambda x: self.layer(x, training=training))(x)

    def compute_output_shape(self, input_shape):
        return self.layer.compute_output_shape(input_shape)


def block_step(kind: str, engine: str, layers: int = 16, batch: int = 16) -> Step:
    """`train_on_batch` of one block: 24 channels of 32x32 in, growth 12."""
    keras.utils.set_random_seed(0)
    images = keras.Input((32, 32, 3))
    x = keras.layers.Conv2D(24, 3, padding="same", use_bias=False)(images)
    if kind in ("lean", "fast"):
        x = DenseBlock(layers, 12, mode=kind)(x)
    else:
        for _ in range(layers):
            layer = Rematerialised(stock_layer(12)) if kind == "remat" else stock_layer(12)
            x = keras.layers.Concatenate()([x, layer(x)])
    model = keras.Model(images, keras.layers.Dense(10)(keras.layers.GlobalAveragePooling2D()(x)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, run_eagerly=engine == "eager", jit_compile=engine == "xla")
    random = np.random.default_rng(0)
    data = random.standard_normal((batch, 32, 32, 3), "float32"), random.integers(10, size=batch)
    return lambda: model.train_on_batch(*data)
