"""Keeping the process as small as its tensors, where TensorFlow's ops run on a CPU."""

import math
from collections.abc import Iterable

import tensorflow as tf

from slimskip.backends import allocator
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals


def make_room(latest: Iterable[Tensor | None]) -> None:
    """Call between ops that save memory, with what the last of them made."""
    if tf.executing_eagerly():
        allocator.make_room(sum(map(_cpu_bytes, latest)))
    # XLA runs a whole step in one block of its own.
    elif not (internals.compiling_with_xla() or tf.config.get_visible_devices("GPU")):
        allocator.map_large_blocks()


def _cpu_bytes(tensor: Tensor | None) -> int:
    if not isinstance(tensor, tf.Tensor) or "CPU" not in tensor.device:
        return 0
    return math.prod(tensor.shape) * tensor.dtype.size if tensor.dtype.is_floating else 0
