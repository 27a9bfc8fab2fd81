"""The arithmetic of the folded path, in ordinary ops."""

import functools
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms.skip_fold import float64_of_card
from slimskip.backends.protocols.skips import Float64, Fold
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.tensors import (
    from_channels_last,
    shape_of,
    to_channels_last,
    wide_dtype,
)


def float64_of_devices() -> Float64:
    """The worst among the visible accelerators: a graph is placed only after it is traced."""
    cards = [_float64_of(card) for card in tf.config.get_visible_devices("GPU")]
    if "missing" in cards or tf.config.list_logical_devices("TPU"):
        return "missing"
    return "slow" if "slow" in cards else "fast"


@functools.cache
def _float64_of(card: Any) -> Float64:
    capability = tf.config.experimental.get_device_details(card).get("compute_capability")
    return "missing" if capability is None else float64_of_card(capability)  # Metal has none


class FoldArithmetic:
    """The primitives of `FoldOps` that work on tensors."""

    def moments(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        rows = tf.cast(tf.reshape(to_channels_last(x, axis), [-1, x.shape[axis]]), tf.float64)
        mean = tf.reduce_mean(rows, 0)
        # The centred rows sum to zero, so the mean's gradient through them is zero too.
        centred = rows - tf.stop_gradient(mean)
        count = tf.cast(tf.shape(rows)[0], tf.float64)
        return mean, tf.matmul(centred, centred, transpose_a=True) / count

    def widened(self, tensor: Tensor, like: Tensor) -> Tensor:
        return tf.cast(tensor, wide_dtype(like.dtype))

    def ones(self, count: int, like: Tensor) -> Tensor:
        return tf.ones([count], wide_dtype(like.dtype))

    def output_moments(
        self, matrix: Tensor, mean: Tensor, covariance: Tensor
    ) -> tuple[Tensor, Tensor]:
        wide = tf.cast(matrix, tf.float64)
        variance = tf.maximum(tf.reduce_sum(tf.matmul(wide, covariance) * wide, 1), 0)
        return self.widened(tf.reduce_sum(wide * mean, 1), matrix), self.widened(variance, matrix)

    def project(
        self,
        fold: Fold,
        x: Tensor,
        matrix: Tensor,
        scale: Tensor,
        offset: Tensor,
        centre: Tensor = None,
    ) -> Tensor:
        dtype = tf.as_dtype(fold.dtype or x.dtype)
        last = to_channels_last(x, fold.axis)
        rows = tf.reshape(last, [-1, fold.in_channels])
        precise = wide_dtype(dtype)
        if centre is not None:
            rows = tf.cast(rows, precise) - tf.cast(centre, precise)
        matrix = tf.cast(matrix, precise) * tf.cast(scale, precise)[:, None]
        rows = tf.matmul(tf.cast(rows, dtype), tf.cast(matrix, dtype), transpose_b=True)
        rows = tf.nn.bias_add(rows, tf.cast(offset, dtype))
        result = tf.reshape(rows, [*shape_of(last)[:-1], fold.out_channels])
        return from_channels_last(result, fold.axis)
