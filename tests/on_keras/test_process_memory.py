"""The whole process on a CPU, with the allocator as it ships."""

from unittest import mock

import keras
import numpy as np
import pytest

from slimskip.backends import allocator
from slimskip.conversion import convert
from slimskip.layers.keras import DenseBlock
from tests.support.on_keras.dense_tools import ON_TENSORFLOW
from tests.support.process_growth import growth, needs_glibc

pytestmark = pytest.mark.skipif(not ON_TENSORFLOW, reason="needs the TensorFlow backend")

STEP = """
import keras, tensorflow as tf, slimskip

layers = [keras.layers.Dense(48, "tanh") for _ in range(36)]
model = slimskip.convert(keras.Sequential([keras.Input((48,)), *layers]), max_bytes="100MiB")

@{engine}
def gradients(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(x, training=True))
    return tape.gradient(loss, model.trainable_variables)

x = tf.random.normal((30_000, 48))
gradients(x[:8])  # loads the kernels
step = lambda: gradients(x)
"""


@needs_glibc
@pytest.mark.parametrize("engine", ["(lambda function: function)", "tf.function"])
@pytest.mark.slow
def test_the_process_stays_near_the_budget(engine):
    """With oneDNN, TensorFlow pools its memory itself."""
    assert growth(STEP.format(engine=engine), TF_ENABLE_ONEDNN_OPTS="0") <= 145 * 2**20


@pytest.mark.parametrize(
    ("mode", "xla", "expected"),
    [("lean", False, True), ("lean", True, False), ("plain", False, False)],
)
@pytest.mark.parametrize("kind", ["converted", "dense"])
def test_only_a_graph_that_saves_changes_the_allocator(kind, mode, xla, expected, monkeypatch):
    monkeypatch.setattr(allocator, "map_large_blocks", changed := mock.Mock())
    layers = [keras.layers.Dense(4, "tanh") for _ in range(16)]
    layers = [DenseBlock(2, 4, mode=mode)] if kind == "dense" else layers
    model = keras.Sequential([keras.Input((16, 16, 4)), *layers, keras.layers.Dense(1)])
    model = convert(model, mode=mode) if kind == "converted" else model
    model.compile("sgd", "mse", jit_compile=xla)
    x = np.ones((8, 16, 16, 4), "float32")
    model.predict_on_batch(x)
    assert not changed.called
    model.train_on_batch(x, x[..., :1])
    assert changed.called == expected
