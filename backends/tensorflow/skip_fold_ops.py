"""The arithmetic of the folded path, in ordinary ops."""

import tensorflow as tf

from slimskip.backends.protocol_skips import Fold, Tensor
from slimskip.backends.tensorflow.tensors import from_channels_last, to_channels_last


class FoldArithmetic:
    """The primitives of `FoldOps` that work on tensors."""

    def moments(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        rows = self.widened(tf.reshape(to_channels_last(x, axis), [-1, x.shape[axis]]))
        mean = tf.reduce_mean(rows, 0)
        # The centred rows sum to zero, so the mean's gradient through them is zero too.
        centred = rows - tf.stop_gradient(mean)
        count = self.widened(tf.shape(rows)[0])
        return mean, tf.matmul(centred, centred, transpose_a=True) / count

    def widened(self, tensor: Tensor) -> Tensor:
        return tf.cast(tensor, tf.float64)

    def ones(self, count: int, beside: Tensor) -> Tensor:
        return tf.ones([count], tf.float64)

    def output_moments(
        self, matrix: Tensor, mean: Tensor, covariance: Tensor
    ) -> tuple[Tensor, Tensor]:
        wide = self.widened(matrix)
        variance = tf.reduce_sum(tf.matmul(wide, covariance) * wide, 1)
        return tf.reduce_sum(wide * mean, 1), tf.maximum(variance, 0)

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
        precise = tf.float64 if dtype == tf.float64 else tf.float32
        if centre is not None:
            rows = tf.cast(rows, precise) - tf.cast(centre, precise)
        matrix = tf.cast(matrix, precise) * tf.cast(scale, precise)[:, None]
        rows = tf.matmul(tf.cast(rows, dtype), tf.cast(matrix, dtype), transpose_b=True)
        rows = tf.nn.bias_add(rows, tf.cast(offset, dtype))
        result = tf.reshape(rows, tf.concat([tf.shape(last)[:-1], [fold.out_channels]], 0))
        result.set_shape([*last.shape[:-1], fold.out_channels])
        return from_channels_last(result, fold.axis)
