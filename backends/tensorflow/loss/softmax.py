"""A chunk's loss and gradient: by the kernel where it can run, and else by TensorFlow's ops."""

import tensorflow as tf

from slimskip.backends.kernels.dispatch import SoftmaxLoss
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.internals import compiling_with_xla
from slimskip.backends.tensorflow.kernel_runner import Family
from slimskip.backends.tensorflow.tensors import widen


def _with_tensorflow_ops(
    logits: Tensor, targets: Tensor, scales: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor | None]:
    dtype, classes = logits.dtype, logits.shape[1]
    logits = widen(logits)
    cells = tf.stack([tf.range(tf.shape(targets)[0]), tf.maximum(targets, 0)], 1)
    top = tf.reduce_max(logits, 1)
    loss = (1 - smoothing) * (top - tf.gather_nd(logits, cells))
    if smoothing:
        loss += smoothing * (top - tf.reduce_mean(logits, 1))
    exponentials = tf.exp(logits - top[:, None])
    total = tf.reduce_sum(exponentials, 1)
    loss = tf.where(targets < 0, tf.zeros_like(loss), loss + tf.math.log(total))
    if scales is None:
        return loss, None
    gradient = exponentials * (scales / total)[:, None]
    if smoothing:
        gradient -= (scales * (smoothing / classes))[:, None]
    hit = scales * (1 - smoothing)
    if compiling_with_xla():  # fused into the pass above
        gradient -= tf.one_hot(targets, classes, dtype=hit.dtype) * hit[:, None]
    else:
        gradient = tf.tensor_scatter_nd_sub(gradient, cells, hit)
    return loss, tf.cast(gradient, dtype)


def _padded_rows(targets: list[int], scales: Tensor) -> tuple[Tensor, Tensor]:
    return tf.constant(targets), scales * [float(target >= 0) for target in targets]


softmax_loss = SoftmaxLoss(Family, _with_tensorflow_ops, _padded_rows)
