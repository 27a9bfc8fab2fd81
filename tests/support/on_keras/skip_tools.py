"""Small float64 layers, and one training step on whichever backend is loaded."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from slimskip.layers.keras.skip_graph import Edge, Node, SkipGraph
from tests.reference.skips import random_graph
from tests.support.comparing import assert_same
from tests.support.on_keras import precision

ON_TORCH = keras.backend.backend() == "torch"
RUNTIMES = ["eager"] if ON_TORCH else ["eager", "graph", "xla"]
tensorflow_only = pytest.mark.skipif(ON_TORCH, reason="needs the TensorFlow backend")


@pytest.fixture
def float64():
    with precision.float64_by_default():
        yield


@keras.saving.register_keras_serializable("skip_tests")
class Residual(keras.Layer):
    def build(self, shape):
        self.conv = layers.Conv2D(shape[-1], 3, padding="same")
        self.norm = layers.BatchNormalization()
        self.conv.build(shape), self.norm.build(shape)

    def call(self, x):
        x += self.norm(self.conv(x * 1))  # in place on torch
        return ops.tanh(x)


def make_adapter(kind, width, pool):
    conv, norm = layers.Conv2D(width, 1), layers.BatchNormalization(momentum=0.7)
    average = layers.AveragePooling2D(pool) if pool > 1 else layers.Identity()
    steps = {
        "fold without norm": [conv, average],
        "pool first": [average, conv, norm],
        "max": [conv, norm, layers.MaxPooling2D(pool)],
        "dropout": [conv, layers.Dropout(0.3, seed=1), norm, average],
        "in place": [Residual(), conv, average],
    }.get(kind, [conv, norm, average])
    adapter = keras.Sequential(steps)
    adapter.trainable = kind != "frozen"
    return adapter


def make_block(kind, width, shared):
    if kind == "frozen":
        return keras.Sequential(
            [layers.Conv2D(width, 1, trainable=False), layers.BatchNormalization(trainable=False)]
        )
    if kind == "dropout":
        return keras.Sequential([layers.Dropout(0.4), layers.Conv2D(width, 3, padding="same")])
    if kind == "shared":
        return shared.setdefault(width, keras.Sequential([Residual(), layers.Dropout(0.2, seed=2)]))
    return None if kind == "none" else Residual()


def random_skip_graph(seed, **options):
    keras.utils.set_random_seed(seed)
    described, outputs = random_graph(seed, most_nodes=5)
    shared = {}
    nodes = {
        node["name"]: Node(
            make_block(node["block"], node["width"], shared),
            [
                Edge(
                    e["source"],
                    e["kind"] and make_adapter(e["kind"], e["widths"][1], e["pool"]),
                    e["gated"],
                )
                for e in node["edges"]
            ],
            node["merge"],
        )
        for node in described
    }
    return SkipGraph(["x", "y"], outputs, nodes, **options), outputs


def small_graph(**options):
    """Every kind of path, and a block that is used twice."""
    twice = Residual()
    nodes = {
        "z": Node(twice, [Edge("x")]),
        "b": Node(
            twice, [Edge("y", gated=True), Edge("z", make_adapter("dropout", 3, 1), gated=True)]
        ),
        "out": Node(
            layers.Conv2D(2, 1),
            [
                Edge("z", make_adapter("max", 2, 2)),
                Edge("b", make_adapter("fold", 2, 2), gated=True),
            ],
            "concat",
        ),
    }
    return SkipGraph(["x", "y"], ["out"], nodes, **options)


def image(*shape, seed=0):
    return (
        np.random.default_rng(seed).normal(size=shape or (2, 4, 4, 3)).astype(keras.config.floatx())
    )


def shake(layer):
    """Move every weight and statistic off its trivial starting value."""
    draw = np.random.default_rng(0)
    for weight in layer.weights:
        weight.assign(to_numpy(weight) + draw.random(weight.shape) / 2)


def to_numpy(value):
    return np.array(ops.convert_to_numpy(value))


def observe(layer, call, inputs, runtime="eager"):
    """Outputs, gradients and state after one step. The layer is left as it was."""
    before = [to_numpy(variable) for variable in layer.variables]

    def loss_of(outputs):
        weighted = [
            ops.sum(
                ops.cast(out, keras.config.floatx())
                * ops.convert_to_tensor(image(*out.shape[1:], seed=7))
            )
            for out in keras.tree.flatten(outputs)
        ]
        return sum(weighted)

    if ON_TORCH:
        import torch

        torch.manual_seed(0)
        tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
        outputs = call(*tensors)
        sources = [*tensors, *(variable.value for variable in layer.trainable_variables)]
        gradients = torch.autograd.grad(loss_of(outputs), sources, materialize_grads=True)
    else:
        import tensorflow as tf

        def step(*tensors):
            with tf.GradientTape() as tape:
                tape.watch(tensors)
                outputs = call(*tensors)
                loss = loss_of(outputs)
            sources = [*tensors, *(variable.value for variable in layer.trainable_variables)]
            return outputs, tape.gradient(loss, sources, unconnected_gradients="zero")

        if runtime != "eager":
            # As in `fit`, a graph does not know its batch size.
            specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in inputs]
            step = tf.function(step, specs, autograph=False, jit_compile=runtime == "xla")
        tensors = [tf.constant(x) for x in inputs]
        outputs, gradients = step(*tensors)
    seen = [
        to_numpy(x) for x in (*tensors, *keras.tree.flatten(outputs), *gradients, *layer.variables)
    ]
    for variable, value in zip(layer.variables, before, strict=True):
        variable.assign(value)
    return seen


def assert_like_plain(layer, call, inputs, runtime="eager", tolerance=1e-8):
    mode, layer.mode = layer.mode, "plain"
    expected = observe(layer, call, inputs, runtime)
    layer.mode = mode
    assert_same(observe(layer, call, inputs, runtime), expected, tolerance)
