"""The Keras cases of the plans' benchmark."""

import itertools
import re

import keras
import numpy as np
from keras import layers

from benchmarks.harness import Step
from slimskip.conversion import convert

BATCH = 8
_EFFICIENT_ENDS = r"block\d(a_project_bn|._add)"


class Rematerialised(keras.Layer):
    def __init__(self, block: keras.Model) -> None:
        super().__init__()
        self.block = block

    def call(self, x, training=False):
        return keras.remat(lambda x: self.block(x, training=training))(x)

    def compute_output_shape(self, shape):
        return self.block.compute_output_shape(shape)


def u_net(remat: bool) -> keras.Model:
    def level(x, width):
        start = y = keras.Input(x.shape[1:]) if remat else x
        for _ in range(2):
            y = layers.Conv2D(width, 3, padding="same")(y)
            y = layers.ReLU()(layers.BatchNormalization()(y))
        return Rematerialised(keras.Model(start, y))(x) if remat else y

    images = x = keras.Input((128, 128, 3))
    skips = []
    for width in (16, 32, 64, 128):
        skips.append(level(x, width))
        x = layers.MaxPooling2D()(skips[-1])
    x = level(x, 256)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = level(layers.Concatenate()([x, skip]), skip.shape[-1])
    return keras.Model(images, layers.Conv2D(2, 1, activation="softmax")(x))


def application(name: str, block_ends: str, remat: bool) -> keras.Model:
    model = getattr(keras.applications, name)(weights=None, input_shape=(224, 224, 3))
    if not remat:
        return model
    ends = [each.output for each in model.layers if re.fullmatch(block_ends, each.name)]
    cuts = itertools.pairwise([model.input, *ends, model.output])
    *blocks, head = (keras.Model(*cut) for cut in cuts)
    return keras.Sequential([keras.Input((224, 224, 3)), *map(Rematerialised, blocks), head])


FAMILIES = {
    "unet": u_net,
    "resnet": lambda remat: application("ResNet50", r"pool1_pool|.*_out", remat),
    "inception": lambda remat: application("InceptionV3", r"mixed\d+", remat),
    "efficientnet": lambda remat: application("EfficientNetB0", _EFFICIENT_ENDS, remat),
    "densenet": lambda remat: application("DenseNet121", r"pool\d_pool", remat),
}


def training_step(family: str, kind: str, engine: str) -> Step:
    keras.utils.set_random_seed(0)
    model = FAMILIES[family](kind == "remat")
    random = np.random.default_rng(0)
    images = random.standard_normal((BATCH, *model.input_shape[1:]), "float32")
    *sizes, classes = model.output_shape[1:]
    labels = keras.utils.to_categorical(random.integers(classes, size=(BATCH, *sizes)), classes)
    if kind in ("lean", "fast"):
        model = convert(model, mode=kind)
    loss = keras.losses.CategoricalCrossentropy()
    model.compile("sgd", loss, run_eagerly=engine == "eager", jit_compile=engine == "xla")
    return lambda: model.train_on_batch(images, labels)
