import keras
import numpy as np
import tensorflow as tf

from slimskip.backends.algorithms.loss import cross_entropy
from slimskip.layers.keras.decoder import Decoder
from tests.support.kernel_tools import watched


class Step(keras.Layer):
    def call(self, token, state, context):
        state = tf.sin(state + tf.cast(token, "float32")[:, None])
        return state, state


def test_the_loss_runs_on_the_kernel_under_xla_and_matches_the_plain_loop(monkeypatch):
    monkeypatch.setenv("SLIMSKIP_KERNELS", "on")
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda *_, on_cpu: 4)
    decoder, rng = Decoder(Step(), keras.layers.Dense(11)), np.random.default_rng(0)
    tokens, targets = rng.integers(11, size=(2, 3, 3))
    targets[1] = -100

    def gradients(tokens, targets, state):
        with tf.GradientTape() as tape:
            tape.watch(state)
            loss = decoder(tokens, state, targets=targets, label_smoothing=0.1, training=True)
        return loss, *tape.gradient(loss, [state, *decoder.trainable_weights])

    inputs = (tokens, targets, tf.constant(rng.normal(size=(3, 5)), "float32"))
    decoder.mode = "plain"
    wanted = gradients(*inputs)
    decoder.mode = "lean"
    compiled = tf.function(gradients, jit_compile=True).get_concrete_function(
        *map(tf.constant, inputs)
    )
    with watched() as seen:
        found = [part.numpy() for part in compiled(*map(tf.constant, inputs))]
    assert [each.name for each in seen] == ["_softmax_loss"] * 3
    for part, expected in zip(found, wanted, strict=True):
        np.testing.assert_allclose(part, expected, atol=1e-5)
