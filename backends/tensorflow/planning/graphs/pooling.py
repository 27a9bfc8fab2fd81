"""A max pool's gradient for XLA on a CPU.

XLA's own makes an index tensor of the input's size for each axis, at the very start of the step,
where no barrier can hold them back.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.planning.recording import TapedOp

_LARGEST_WINDOW = 27  # each of its places is an op


class Window(NamedTuple):
    """For the axes between the batch and the channels."""

    sizes: Sequence[int]
    strides: Sequence[int]
    is_padded: bool


def window_of(taped: TapedOp) -> Window | None:
    """None unless this is a usual pool, under XLA on a CPU."""
    if taped.kind not in ("MaxPool", "MaxPool3D") or not internals.compiling_with_xla():
        return None
    attrs, shape = taped.named_attrs, taped.inputs[0].identity.shape
    if tf.config.get_visible_devices("GPU") or not shape[1:].is_fully_defined():
        return None
    sizes, strides = attrs["ksize"], attrs["strides"]
    is_plain = attrs["data_format"].endswith(b"C") and attrs["padding"] != b"EXPLICIT"
    is_spatial = sizes[0] == sizes[-1] == strides[0] == strides[-1] == 1
    if not (is_plain and is_spatial) or math.prod(sizes) > _LARGEST_WINDOW:
        return None
    return Window(sizes[1:-1], strides[1:-1], attrs["padding"] == b"SAME")


def gradient(x: Tensor, upstream: Tensor, window: Window) -> Tensor:
    """Each window's gradient goes to the first of its largest values."""
    pairs = zip(x.shape[1:-1], window.sizes, strict=True)
    if window.sizes == window.strides and not any(side % size for side, size in pairs):
        return _of_tiles(x, upstream, window.sizes)
    return _of_overlapping_windows(x, upstream, window)


def _of_tiles(x: Tensor, upstream: Tensor, sizes: Sequence[int]) -> Tensor:
    """Each axis is split into the windows and the places in one."""
    counts, channels = upstream.shape[1:-1], x.shape[-1]
    tiles = tf.reshape(x, [-1, *_interleaved(counts, sizes), channels])
    whole, ones = [slice(None)] * len(sizes), [1] * len(sizes)
    places = itertools.product(*([slice(at, at + 1) for at in range(size)] for size in sizes))
    chosen = _first_largest([tiles[(slice(None), *_interleaved(whole, at))] for at in places])
    numbers = tf.reshape(tf.range(math.prod(sizes)), [*_interleaved(ones, sizes), 1])
    upstream = tf.reshape(upstream, [-1, *_interleaved(counts, ones), channels])
    spread = tf.where(chosen == numbers, upstream, tf.zeros((), upstream.dtype))
    return tf.reshape(spread, [-1, *x.shape[1:]])


def _of_overlapping_windows(x: Tensor, upstream: Tensor, window: Window) -> Tensor:
    """One strided slice holds the values at one place of every window."""
    sides, counts = x.shape[1:-1], upstream.shape[1:-1]
    spans = [(count - 1) * stride + 1 for count, stride in zip(counts, window.strides, strict=True)]
    axes = zip(spans, window.sizes, sides, strict=True)
    lacking = [max(0, span + size - 1 - side) * window.is_padded for span, size, side in axes]
    padding = [(0, 0), *((each // 2, each - each // 2) for each in lacking), (0, 0)]
    padded = tf.pad(x, padding, constant_values=-math.inf)
    whole = {"strides": [1, *window.strides, 1], "end_mask": 1 | 2 << len(sides)}
    cuts = [
        {"begin": [0, *at, 0], "end": [0, *map(sum, zip(at, spans, strict=True)), 0], **whole}
        for at in itertools.product(*map(range, window.sizes))
    ]
    chosen = _first_largest([tf.raw_ops.StridedSlice(input=padded, **cut) for cut in cuts])
    zero, shape = tf.zeros((), upstream.dtype), tf.shape(padded)
    total = tf.add_n(
        tf.raw_ops.StridedSliceGrad(shape=shape, dy=tf.where(chosen == at, upstream, zero), **cut)
        for at, cut in enumerate(cuts)
    )
    inside = (slice(start, start + n) for (start, _), n in zip(padding[1:-1], sides, strict=True))
    return total[(slice(None), *inside)]


def _first_largest(candidates: Sequence[Tensor]) -> Tensor:
    best, chosen = candidates[0], tf.zeros_like(candidates[0], tf.int32)
    for place, other in enumerate(candidates[1:], 1):
        stays = best >= other
        best, chosen = tf.where(stays, best, other), tf.where(stays, chosen, place)
    return chosen


def _interleaved(first: Sequence[object], second: Sequence[object]) -> list[object]:
    return list(itertools.chain.from_iterable(zip(first, second, strict=True)))
