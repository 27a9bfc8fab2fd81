"""A chunk's loss and gradient: by the kernel where it can run, and else by TensorFlow's ops."""

from typing import Any

import tensorflow as tf

from slimskip.backends.kernels.launch import Runner
from slimskip.backends.protocol_decoder import Tensor
from slimskip.backends.tensorflow.internals import compiling_with_xla
from slimskip.backends.tensorflow.kernel_runner import Family


def softmax_loss(
    logits: Tensor, targets: Tensor, scales: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor | None]:
    return _compute(FAMILY.runner(logits), logits, targets, scales, smoothing)


def _compute(
    runner: Runner | None, logits: Tensor, targets: Tensor, scales: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor | None]:
    if runner is None:
        return _with_tensorflow_ops(logits, targets, scales, smoothing)
    from slimskip.backends.kernels import cross_entropy  # loads Triton

    return cross_entropy.softmax_loss(runner, logits, targets, scales, smoothing)


def _with_tensorflow_ops(
    logits: Tensor, targets: Tensor, scales: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor | None]:
    dtype, classes = logits.dtype, logits.shape[1]
    logits = logits if dtype == tf.float64 else tf.cast(logits, tf.float32)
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


def _trial(runner: Runner | None, sample: Any) -> list[Tensor]:
    """A vocabulary within one block and one of several, each with a row of padding."""
    results: list[Tensor] = []
    for classes, smoothing in ((37, 0.0), (4200, 0.1)):
        targets, scales = tf.constant([classes - 1, -1, 0]), sample((3,), "float32") * [1, 0, 1]
        results += _compute(runner, sample((3, classes)) * 4, targets, scales, smoothing)
    return results


FAMILY = Family("decoder loss", _trial)
