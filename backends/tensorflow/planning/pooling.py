"""A max pool's gradient for XLA on a CPU.

XLA's own makes four index tensors of the input's size, at the very start of the step, where no
barrier can hold them back.
"""

import itertools

import tensorflow as tf

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.planning.recording import TapedOp


def window_of(taped: TapedOp) -> tuple[int, int] | None:
    """Its height and width, if this is a pool whose windows tile the image, under XLA on a CPU."""
    if taped.kind != "MaxPool" or not internals.compiling_with_xla():
        return None
    attrs, shape = taped.named_attrs, taped.inputs[0].identity.shape
    if tf.config.get_visible_devices("GPU") or not shape[1:].is_fully_defined():
        return None
    batch, height, width, channels = attrs["ksize"]
    is_plain = attrs["data_format"] == b"NHWC" and attrs["padding"] != b"EXPLICIT"
    tiles = attrs["ksize"] == attrs["strides"] and not (shape[1] % height or shape[2] % width)
    return (height, width) if is_plain and tiles and batch == channels == 1 else None


def gradient(x: Tensor, upstream: Tensor, window: tuple[int, int]) -> Tensor:
    """Each window's gradient goes to the first of its largest values."""
    (height, width), (rows, columns, channels) = window, x.shape[1:]
    windows = tf.reshape(x, [-1, rows // height, height, columns // width, width, channels])
    places = itertools.product(range(height), range(width))
    best, *others = (windows[:, :, i : i + 1, :, j : j + 1] for i, j in places)
    chosen = tf.zeros_like(best, tf.int32)
    for place, other in enumerate(others, 1):
        stays = best >= other
        best, chosen = tf.where(stays, best, other), tf.where(stays, chosen, place)
    is_chosen = chosen == tf.reshape(tf.range(height * width), [height, 1, width, 1])
    spread = tf.where(is_chosen, upstream[:, :, None, :, None], tf.zeros((), upstream.dtype))
    return tf.reshape(spread, [-1, rows, columns, channels])
