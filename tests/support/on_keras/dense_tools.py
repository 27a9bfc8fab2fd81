"""Running a Keras layer forward and backward on whichever backend is in use."""

import keras
import numpy as np
import pytest

from tests.reference import dense as reference

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
ENGINES = ["eager", "graph", "xla"] if ON_TENSORFLOW else ["eager"]
tensorflow_only = pytest.mark.skipif(not ON_TENSORFLOW, reason="needs the TensorFlow backend")


def to_numpy(tensor):
    return np.array(keras.ops.convert_to_numpy(tensor), dtype="float64")


def randomise(layer, spread=0.5):
    """Fresh norms (γ = 1, β = 0) would hide most mistakes."""
    random = np.random.default_rng(0)
    for variable in layer.weights:
        if variable.name == "moving_variance":
            variable.assign(random.uniform(0.5, 2, variable.shape))
        else:
            variable.assign(random.normal(variable.name == "gamma", spread, variable.shape))
    return layer


def twin(layer, shape, **changes):
    other = type(layer).from_config(layer.get_config() | changes)
    other.build(shape)
    other.set_weights(layer.get_weights())
    return other


def weights_for(shape):
    return np.random.default_rng(1).standard_normal(shape)


def step(layer, x, engine="eager", training=True, known_shape=True):
    """One forward and backward. Returns the output and the gradients of x and of each weight."""
    upstream = weights_for(layer.compute_output_shape(x.shape))
    if not ON_TENSORFLOW:
        import torch

        x = torch.tensor(x, requires_grad=True)
        output = layer(x, training=training)
        sources = [x, *(each.value for each in layer.trainable_weights)]
        gradients = torch.autograd.grad(output, sources, torch.tensor(upstream).to(output.dtype))
        return [to_numpy(each) for each in (output, *gradients)]

    import tensorflow as tf

    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            output = layer(x, training=training)
        sources = [x, *layer.trainable_weights]
        return output, *tape.gradient(output, sources, tf.cast(upstream, output.dtype))

    if engine != "eager":
        shape = list(x.shape) if known_shape else [None] * x.ndim
        axis = 1 if getattr(layer, "data_format", None) == "channels_first" else -1
        shape[axis] = x.shape[axis]
        signature = [tf.TensorSpec(shape, x.dtype)]
        run = tf.function(run, signature, autograph=False, jit_compile=engine == "xla")
    return [to_numpy(each) for each in run(tf.constant(x))]


def assert_all_close(actual, expected, tolerance):
    for index, (one, other) in enumerate(zip(actual, expected, strict=True)):
        scale = max(1, np.abs(other).max())
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * scale, err_msg=f"#{index}")


def reference_stage(stage, training):
    norm, conv = stage.norm, stage.conv
    result = reference.Stage(to_numpy(conv.kernel), conv.dilation_rate, stage.slope)
    if conv.use_bias:
        result.bias = to_numpy(conv.bias)
    if norm is not None:
        result.gamma, result.beta, result.eps = (
            to_numpy(norm.gamma),
            to_numpy(norm.beta),
            norm.epsilon,
        )
        result.old = to_numpy(norm.moving_mean), to_numpy(norm.moving_variance)
        if not (training and norm.trainable):
            result.mean, result.variance = result.old
    return result
