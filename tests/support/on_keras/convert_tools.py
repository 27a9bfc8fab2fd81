"""Small Functional models, written as people write them. The unconverted one is the reference."""

import keras
import numpy as np
from keras import layers

from slimskip.conversion import convert, report
from tests.support.on_keras.dense_tools import ON_TENSORFLOW, assert_all_close, randomise, to_numpy

SHAPE = (10, 12, 3)
TOLERANCE = 1e-8


def image(shape=SHAPE, **options):
    return keras.Input(shape, dtype=keras.config.dtype_policy().variable_dtype, **options)


def stage(x, filters, size=3, activation="relu", **norm):
    x = layers.Activation(activation)(layers.BatchNormalization(momentum=0.8, **norm)(x))
    return layers.Conv2D(filters, size, padding="same", use_bias=False)(x)


def pairwise(x, count=2, **options):
    for _ in range(count):
        x = layers.Concatenate()([x, stage(x, 2, **options)])
    return x


def head(x):
    return layers.Dense(3)(layers.GlobalAveragePooling2D()(x))


def model_of(body, shape=SHAPE):
    inputs = image(shape)
    return keras.Model(inputs, body(inputs))


def applications_style(x):
    """Built from the very functions of `keras.applications.DenseNet121`, only smaller."""
    from keras.src.applications.densenet import conv_block, transition_block

    x = layers.Conv2D(4, 3, use_bias=False)(layers.ZeroPadding2D(1)(x))
    x = layers.Activation("relu")(layers.BatchNormalization()(x))
    x = layers.MaxPooling2D(3, strides=2)(layers.ZeroPadding2D(1)(x))
    x = transition_block(conv_block(conv_block(x, 2, "a"), 2, "b"), 0.5, "c")
    return head(conv_block(x, 2, "d"))


def from_a_list(x):
    features = [x]
    for seed in range(2):
        x = layers.BatchNormalization(scale=False)(keras.ops.concatenate(features, axis=-1))
        x = layers.Conv2D(2, 3, padding="same", dilation_rate=2)(layers.LeakyReLU(0.2)(x))
        features.append(layers.Dropout(0.3, seed=seed)(x))
    return head(layers.concatenate(features))


def unrecognised(x):
    x = pairwise(x, activation="gelu")
    return head(layers.MaxPooling2D()(stage(x, 3, 1)))


def new_first(x):
    for _ in range(2):
        x = layers.Concatenate()([stage(x, 2), x])
    return head(x)


def one_shot(x):
    features = [x]
    for _ in range(2):
        features.append(stage(features[-1], 2))
    return head(layers.Concatenate()(features))


def sums(x):
    x = layers.Add()([x, stage(x, 3), layers.Dropout(0.3, seed=1)(stage(x, 3, 1))])
    y = stage(x, 3)
    return head(x + y * layers.Conv2D(3, 1, activation="sigmoid")(y))


def nested(x):
    backbone = keras.Sequential([image(), model_of(pairwise)], name="backbone")
    return head(backbone(x))


# Each has a body, and the kind and path of each of its parts.
FAMILIES = {
    "applications": (
        applications_style,
        ["dense block fused", "transition fused", "dense block fused"],
    ),
    "from a list": (from_a_list, ["dense block fused"]),
    "unrecognised": (unrecognised, ["dense block planned", "transition planned"]),
    "new first": (new_first, ["model planned"]),
    "one shot": (one_shot, ["model planned"]),
    "sums": (sums, ["model planned"]),
    "nested": (nested, ["dense block fused"]),
}


def randomised(model):
    return randomise(model, spread=0.3)


def pair(body, mode="lean", shape=SHAPE):
    """A plain model, and a converted one with equal weights of its own."""
    plain, original = (randomised(model_of(body, shape)) for _ in range(2))
    return plain, convert(original, mode=mode)


def parts(model):
    return [f"{finding.kind} {finding.path}" for finding in report(model).findings]


def images(shape=SHAPE, count=4):
    return np.random.default_rng(1).standard_normal((count, *shape))


def step(model, x, engine="eager", **options):
    """The outputs, every gradient and every moving statistic after one forward and backward."""
    x = keras.ops.convert_to_tensor(x, model.inputs[0].dtype)

    def forward(x):
        outputs = keras.tree.flatten(model(x, **{"training": True} | options))
        return outputs, sum([keras.ops.sum(keras.ops.sin(y)) for y in outputs] + model.losses)

    if ON_TENSORFLOW:
        import tensorflow as tf

        def run(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                outputs, loss = forward(x)
            return [*outputs, *tape.gradient(loss, [x, *model.trainable_weights])]

        if engine != "eager":
            run = tf.function(run, autograph=False, jit_compile=engine == "xla")
        results = run(x)
    else:
        import torch

        outputs, loss = forward(x.requires_grad_())
        sources = [x, *(each.value for each in model.trainable_weights)]
        results = [*outputs, *torch.autograd.grad(loss, sources)]
    return [to_numpy(each) for each in (*results, *model.non_trainable_weights)]


def assert_same_step(plain, lean, x=None, engine="eager", **options):
    x = images(plain.input_shape[1:]) if x is None else x
    assert_all_close(step(lean, x, engine, **options), step(plain, x, **options), TOLERANCE)
