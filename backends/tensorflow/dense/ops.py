"""The dense primitives in TensorFlow ops.

TensorFlow cannot write into a tensor, so a store is a list of pieces, each a few layers wide. They
are worked on one after another, and so no temporary is wider than a piece.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import tensorflow as tf

from slimskip.backends.algorithms.stage import Affine, Line, StageMaths
from slimskip.backends.protocols.dense import (
    DenseOps,
    GradientStore,
    Moments,
    Stage,
    StageWeights,
    Store,
)
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import heap
from slimskip.backends.tensorflow.dense import convolutions
from slimskip.backends.tensorflow.internals import after
from slimskip.backends.tensorflow.tensors import flatten, wide_dtype, widen

Pieces = list[Tensor]

# Narrow pieces make slow matrix products and many ops; wide ones make large temporaries.
PIECE_CHANNELS = 64
MOST_PIECES = 6
# Cutting a small store would save little, and a graph pays about a hundred ops for each piece.
LEAST_PIECE_VALUES = 1 << 21
# An accelerator waits for the host between products, and each piece costs a layer four of them.
MOST_ACCELERATOR_PIECES = 2


class StoreOps(DenseOps, Protocol):
    """`DenseOps`, and the ways into and out of a store; see `TensorFlowDenseOps`."""

    def start(self, features: Tensor, *, measure: bool) -> Store: ...

    def contents(self, store: Store, start: int) -> Tensor: ...

    def reopen(self, parts: Sequence[Tensor]) -> Tensor: ...


class TensorFlowDenseOps(StageMaths):
    """For a store that will hold `channels` channels, each of `rows` values, or 0 if unknown."""

    def __init__(self, channels: int, rows: int = 0, *, accelerator: bool = False) -> None:
        share = -(-channels // MOST_ACCELERATOR_PIECES) if accelerator else channels // MOST_PIECES
        self.piece_channels = max(PIECE_CHANNELS, share, LEAST_PIECE_VALUES // rows if rows else 0)

    def start(self, features: Tensor, *, measure: bool) -> Store:
        """A store that begins with `features` and can be appended to."""
        return self.wrap(features, measure=measure)

    def contents(self, store: Store, start: int) -> Tensor:
        """The store's channels from `start` on, as one tensor."""
        return _channels(store.data, start, store.filled)

    def reopen(self, parts: Sequence[Tensor]) -> Pieces:
        """A store's or a gradient store's data, from tensors whose concatenation it is."""
        pieces: Pieces = []
        for part in parts:
            count = -(-part.shape[-1] // self.piece_channels)
            size, larger = divmod(part.shape[-1], count)
            sizes = [size + (index < larger) for index in range(count)]
            pieces += tf.split(part, sizes, -1) if count > 1 else [part]
        return pieces

    def wrap(self, features: Tensor, *, measure: bool) -> Store:
        # A bottleneck is read once, so cutting it would save nothing.
        narrow = features.shape[-1] <= 2 * self.piece_channels
        pieces = [features] if narrow else self.reopen([features])
        moments = _joined([_moments(piece) for piece in pieces]) if measure else None
        return Store(pieces, features.shape[-1], moments)

    def append(self, store: Store, features: Tensor) -> Store:
        moments = store.moments and _joined([store.moments, _moments(features)])
        *pieces, last = store.data
        if last.shape[-1] + features.shape[-1] <= self.piece_channels:
            last = tf.concat([last, features], -1)
        else:
            pieces, last = [*pieces, last], features
        # Later layers could otherwise start on the old pieces at once, all at the same time.
        pieces, (last,) = after(pieces, [last])
        return Store([*pieces, last], store.filled + features.shape[-1], moments)

    def drop(self, features: Tensor, mask: Tensor, scale: float) -> Tensor:
        return tf.where(mask, features * scale, tf.zeros([], features.dtype))

    def wait(
        self, store: Store, gradient: GradientStore, done: Sequence[StageWeights]
    ) -> tuple[Store, GradientStore, list[StageWeights]]:
        results, rebuild = flatten([gradient, list(done)])
        heap.make_room(results)
        pieces, tied = after(store.data, results)
        gradient, done = rebuild(tied)
        return store._replace(data=pieces), gradient, list(done)

    def rows(self, data: Pieces) -> Tensor:
        count = tf.size(data[0], tf.int64) // data[0].shape[-1]
        return tf.cast(count, wide_dtype(data[0].dtype))

    def apply(self, data: Pieces, affine: Affine | None, stage: Stage) -> Tensor:
        spec, kernel = stage.spec, stage.weights.kernel
        total = None
        for channels, piece in _within(data, 0, spec.in_channels):
            if total is not None:
                (piece,), (total,) = after([piece], [total])
            activated = _activate(piece, affine, channels, spec.slope)
            share = convolutions.convolve(
                _operand(activated, stage), _cut(kernel, channels, -2), spec
            )
            share = tf.cast(share, activated.dtype)
            total = share if total is None else total + share
            del activated, share
        total = tf.cast(total, kernel.dtype)
        return total if stage.weights.bias is None else total + stage.weights.bias

    def apply_backward(
        self,
        data: Pieces,
        gradient: Pieces | None,
        affine: Affine | None,
        stage: Stage,
        upstream: Tensor,
    ) -> tuple[Pieces, StageWeights]:
        updated: Pieces = []
        shares: list[list[Tensor]] = []
        previous: list[Tensor] = []
        for channels, piece in _within(data, 0, stage.spec.in_channels):
            (piece, upstream), previous = after([piece, upstream], previous)
            if previous:
                updated[-1], *shares[-1] = previous
            owed, *own = _piece_backward(piece, channels, affine, stage, upstream)
            if gradient is not None:
                owed += tf.cast(_channels(gradient, channels.start, channels.stop), owed.dtype)
            previous = [tf.cast(owed, piece.dtype), *own]
            updated.append(previous[0])
            shares.append(own)
        columns = iter(zip(*shares, strict=True))
        kernel = None if stage.frozen_kernel else _concat(next(columns), -2)
        gamma, beta = (None, None) if affine is None else (_concat(each, 0) for each in columns)
        bias = None if stage.weights.bias is None else _sum(widen(upstream))
        return updated, StageWeights(kernel, bias, gamma, beta)

    def subtract_line(
        self, data: Pieces, gradient: Pieces, start: int, stop: int, line: Line | None
    ) -> Tensor:
        if line is None:
            return _channels(gradient, start, stop)
        settled: Pieces = []
        for channels, owed in _within(gradient, start, stop):
            source = _channels(data, channels.start, channels.stop)
            own = slice(channels.start - start, channels.stop - start)
            correction = widen(source) * _cut(line.slope, own) + _cut(line.intercept, own)
            settled.append(tf.cast(widen(owed) - correction, owed.dtype))
        return _concat(settled, -1)


def _piece_backward(
    piece: Tensor, channels: slice, affine: Affine | None, stage: Stage, upstream: Tensor
) -> list[Tensor]:
    """The piece's share of G, then of the gradients of kernel, γ and β, as far as they exist."""
    spec = stage.spec
    activated = _activate(piece, affine, channels, spec.slope)
    kernel = _cut(stage.weights.kernel, channels, -2)
    behind, share = convolutions.convolve_backward(
        _operand(activated, stage), kernel, upstream, spec, frozen=stage.frozen_kernel
    )
    shares = [] if stage.frozen_kernel else [share]
    behind = widen(behind)
    if spec.pool:
        behind = convolutions.unpool(behind, piece)
    if spec.slope:
        behind = tf.raw_ops.LeakyReluGrad(gradients=behind, features=activated, alpha=spec.slope)
    else:
        behind = tf.raw_ops.ReluGrad(gradients=behind, features=activated)
    del activated
    if affine is None:
        return [behind, *shares]
    centred = widen(piece) - _cut(affine.mean, channels)
    gamma = _sum(behind * centred) * _cut(affine.inverse_deviation, channels)
    del centred
    return [behind * _cut(affine.scale, channels), *shares, gamma, _sum(behind)]


def _within(pieces: Pieces, start: int, stop: int) -> Iterator[tuple[slice, Tensor]]:
    """The parts of the pieces that lie in `start:stop`, each with the channels that it holds."""
    end = 0
    for piece in pieces:
        begin, end = end, end + piece.shape[-1]
        low, high = max(begin, start), min(end, stop)
        if low < high:
            yield slice(low, high), _cut(piece, slice(low - begin, high - begin))


def _cut(tensor: Tensor, channels: slice, axis: int = -1) -> Tensor:
    """Indexing would do the same in more ops, and trace far more slowly."""
    if channels.stop - channels.start == tensor.shape[axis]:
        return tensor
    begin, size = [0] * tensor.shape.rank, [-1] * tensor.shape.rank
    begin[axis], size[axis] = channels.start, channels.stop - channels.start
    return tf.slice(tensor, begin, size)


def _channels(pieces: Pieces, start: int, stop: int) -> Tensor:
    return _concat([piece for _, piece in _within(pieces, start, stop)], -1)


def _concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else tf.concat(list(tensors), axis)


def _sum(features: Tensor) -> Tensor:
    return tf.reduce_sum(features, list(range(features.shape.rank - 1)))


def _moments(features: Tensor) -> Moments:
    """Two passes, the second of which also repairs the rounding of a large mean."""
    features, axes = widen(features), list(range(features.shape.rank - 1))
    rough = tf.reduce_mean(features, axes)
    centred = features - rough
    rest = tf.reduce_mean(centred, axes)
    variance = tf.reduce_mean(tf.square(centred), axes) - tf.square(rest)
    return Moments(rough + rest, tf.maximum(variance, 0))


def _joined(parts: Sequence[Moments]) -> Moments:
    return Moments(*(_concat(vectors, 0) for vectors in zip(*parts, strict=True)))


def _activate(piece: Tensor, affine: Affine | None, channels: slice, slope: float) -> Tensor:
    features = widen(piece)
    if affine is not None:
        scale, shift = _cut(affine.scale, channels), _cut(affine.shift, channels)
        features = tf.nn.bias_add(features * scale, shift)
    return tf.nn.leaky_relu(features, slope) if slope else tf.nn.relu(features)


def _operand(activated: Tensor, stage: Stage) -> Tensor:
    pooled = convolutions.pool(activated) if stage.spec.pool else activated
    return tf.cast(pooled, stage.weights.kernel.dtype)
