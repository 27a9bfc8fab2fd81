"""Stride-1 "same" convolutions and 2x average pools, with their gradients.

Features are channels-last and kernels [*size, in, out]. Batch and spatial sizes may be unknown.
"""

import tensorflow as tf

from slimskip.backends.protocols.dense import StageSpec
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.tensors import shape_of


def convolve(features: Tensor, kernel: Tensor, spec: StageSpec) -> Tensor:
    if spec.pointwise:
        product = tf.matmul(_matrix(features), _matrix(kernel))
        return tf.reshape(product, [*shape_of(features)[:-1], spec.out_channels])
    layout = ("NWC", "NHWC", "NDHWC")[len(spec.dilation) - 1]
    return tf.nn.convolution(features, kernel, 1, "SAME", layout, spec.dilation)


def convolve_backward(
    features: Tensor, kernel: Tensor, upstream: Tensor, spec: StageSpec, *, frozen: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the features and, unless it is frozen, of the kernel."""
    if spec.pointwise:
        rows = _matrix(upstream)
        gradient = tf.reshape(
            tf.matmul(rows, _matrix(kernel), transpose_b=True), shape_of(features)
        )
        if frozen:
            return gradient, None
        share = tf.matmul(_matrix(features), rows, transpose_a=True)
        return gradient, tf.reshape(share, kernel.shape)
    if len(spec.dilation) == 2 and max(spec.dilation) == 1:
        shared = {"out_backprop": upstream, "strides": [1] * 4, "padding": "SAME"}
        gradient = tf.raw_ops.Conv2DBackpropInput(
            input_sizes=shape_of(features), filter=kernel, **shared
        )
        if frozen:
            return gradient, None
        return gradient, tf.raw_ops.Conv2DBackpropFilter(
            input=features, filter_sizes=kernel.shape, **shared
        )
    # TensorFlow rewrites the other kinds in ways of its own. A graph prunes this unused result.
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch([features] if frozen else [features, kernel])
        result = convolve(features, kernel, spec)
    gradient, share = tape.gradient(result, [features, kernel], upstream)
    return gradient, share


def pool(features: Tensor) -> Tensor:
    axes = range(1, features.shape.rank - 1)
    for axis in axes:
        before = (slice(None),) * axis
        features = features[(*before, slice(0, -1, 2))] + features[(*before, slice(1, None, 2))]
    return features * 0.5 ** len(axes)


def unpool(upstream: Tensor, like: Tensor) -> Tensor:
    """The gradient of `pool(like)`."""
    axes = range(1, upstream.shape.rank - 1)
    gradient = upstream * 0.5 ** len(axes)
    for axis in reversed(axes):
        shape = shape_of(gradient)
        shape[axis] *= 2
        gradient = tf.reshape(tf.stack([gradient, gradient], axis + 1), shape)
    odd = [size % 2 for size in shape_of(like)[1:-1]]
    if all(isinstance(rest, int) and rest == 0 for rest in odd):
        return gradient
    return tf.pad(gradient, [[0, 0], *([0, rest] for rest in odd), [0, 0]])


def _matrix(tensor: Tensor) -> Tensor:
    return tf.reshape(tensor, [-1, tensor.shape[-1]])
