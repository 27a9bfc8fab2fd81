"""The chunked head in TensorFlow: its primitives, and its bridges into autodiff."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms.loss import cross_entropy
from slimskip.backends.algorithms.loss.cross_entropy import Head, Wanted
from slimskip.backends.protocols.loss import ChunkBody
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.gradients import attach
from slimskip.backends.tensorflow.internals import is_recorded
from slimskip.backends.tensorflow.loss import softmax
from slimskip.backends.tensorflow.tensors import shape_of, widen


def chunk_rows(classes: int, width: int, is_fast: bool) -> int:
    on_cpu = not tf.config.list_logical_devices("GPU")
    return cross_entropy.chunk_rows(classes, width, is_fast, on_cpu=on_cpu)


def gradient_at(function: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(point)
        value = function(point)
    return tape.gradient(value, point)


@dataclass(frozen=True)
class TensorFlowChunkOps:
    is_fast: bool = False

    def fold_chunks(
        self, body: ChunkBody, arrays: Sequence[Tensor], totals: Sequence[Tensor], head: Head
    ) -> tuple[list[Tensor], list[Tensor]]:
        classes, width = head.weight.shape
        most = chunk_rows(classes, width, self.is_fast)
        count = tf.shape(arrays[0])[0]
        chunks = tf.maximum((count + most - 1) // most, 1)
        rows = (count + chunks - 1) // chunks
        # XLA wants chunks of one size.
        split = [_split(array, chunks, rows) for array in arrays]

        def advance(at: Tensor, parts: list[Any], totals: list[Tensor]) -> tuple[Any, ...]:
            outputs, updated = body([array[at] for array in split], totals)
            if not parts:
                parts = [tf.TensorArray(x.dtype, chunks, element_shape=x.shape) for x in outputs]
            for total, before in zip(updated, totals, strict=True):
                total.set_shape(before.shape)
            return at + 1, [p.write(at, x) for p, x in zip(parts, outputs, strict=True)], updated

        # The first chunk tells the outputs' types. One at a time, or a graph would hold ten.
        first = advance(tf.constant(0), [], list(totals))
        _, parts, totals = tf.while_loop(
            lambda at, *_: at < chunks, advance, first, parallel_iterations=1
        )
        stacks = (part.stack() for part in parts)
        return [tf.reshape(x, [-1, *x.shape[2:]])[:count] for x in stacks], list(totals)

    def linear(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        logits = tf.matmul(features, weight, transpose_b=True)
        return logits if bias is None else tf.nn.bias_add(logits, bias)

    matmul = staticmethod(tf.matmul)
    tanh = staticmethod(tf.tanh)
    softmax_loss = softmax.softmax_loss

    def log_softmax_gradient(self, log_probs: Tensor, gradient: Tensor, like: Tensor) -> Tensor:
        total = tf.reduce_sum(gradient, 1, keepdims=True)
        return tf.cast(gradient - tf.exp(log_probs) * total, like.dtype)

    def add_outer(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return total + widen(tf.matmul(left, right, transpose_a=True))

    def accumulator(self, like: Tensor) -> Tensor:
        return widen(tf.zeros_like(like))

    def row_total(self, rows: Tensor) -> Tensor:
        return tf.reduce_sum(widen(rows), 0)


class _PredictingChunkOps(TensorFlowChunkOps):
    """Gives each row's likeliest class in a second column beside its loss."""

    def softmax_loss(self, logits: Tensor, *others: Any) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        best = tf.argmax(logits, 1)
        loss, gradient = softmax.softmax_loss(logits, *others)
        return tf.stack([loss, tf.cast(best, loss.dtype)], 1), gradient


_OPS = TensorFlowChunkOps()


def _split(array: Tensor, chunks: Tensor, rows: Tensor) -> Tensor:
    filling = [[0, chunks * rows - tf.shape(array)[0]], *[[0, 0]] * (array.shape.rank - 1)]
    return tf.reshape(tf.pad(array, filling), [chunks, rows, *array.shape[1:]])


def _rows(features: Tensor, head: Head) -> Tensor:
    return tf.reshape(features, [-1, head.weight.shape[1]])


def _in_dtype_of(features: Tensor, head: Head) -> Head:
    return Head(*(None if part is None else tf.cast(part, features.dtype) for part in head))


def _unwatched(features: Tensor, head: Head) -> tuple[Tensor, Head]:
    """Rows and head with no gradient, so that a tape keeps nothing of what is made from them."""
    stopped = Head(*(None if part is None else tf.stop_gradient(part) for part in head))
    return _rows(tf.stop_gradient(features), head), _in_dtype_of(features, stopped)


def _takes_gradient(part: Tensor | None) -> bool:
    """False only where none can ever flow. A graph may yet be differentiated from outside."""
    if part is None:
        return False
    if tf.executing_eagerly():
        return bool(is_recorded([part]))
    return not (tf.is_symbolic_tensor(part) and part.op.type == "StopGradient")


def _unflattened(rows: Tensor, features: Tensor) -> Tensor:
    """One result for each row of `features`, in its leading shape."""
    return tf.reshape(rows, [*shape_of(features)[:-1], *shape_of(rows)[1:]])


def _shaped_as(gradients: Sequence[Tensor | None], sources: Sequence[Tensor]) -> list[Any]:
    found = (gradient for gradient in gradients if gradient is not None)
    pairs = zip(found, sources, strict=True)
    return [tf.reshape(tf.cast(d, source.dtype), tf.shape(source)) for d, source in pairs]


def head_logits(features: Tensor, head: Head) -> Tensor:
    return _unflattened(_OPS.linear(_rows(features, head), *_in_dtype_of(features, head)), features)


def head_log_probs(features: Tensor, head: Head) -> Tensor:
    rows, cast = _unwatched(features, head)
    # The softmax takes over the logits' memory, since nothing else reads them.
    log_probs = tf.nn.log_softmax(widen(_OPS.linear(rows, *cast)))

    def backward(sources: list[Tensor], incoming: list[Tensor]) -> list[Tensor | None]:
        gradient = tf.reshape(incoming[0], [-1, head.weight.shape[0]])
        wanted = Wanted(bias=head.bias is not None)
        found = cross_entropy.log_softmax_gradients(_OPS, rows, cast, log_probs, gradient, wanted)
        return _shaped_as(found, sources)

    sources = [part for part in (features, *head) if part is not None]
    return attach([_unflattened(log_probs, features)], sources, backward, sources)[0]


def head_predictions(features: Tensor, head: Head, like: Tensor) -> Tensor:
    rows, cast = _unwatched(features, head)

    def best(chunks: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [tf.cast(tf.argmax(_OPS.linear(chunks[0], *cast), 1), like.dtype)], []

    count, (classes, width) = rows.shape[0], head.weight.shape
    if count is not None and count <= chunk_rows(classes, width, False):
        return _unflattened(best([rows], [])[0][0], features)
    return _unflattened(_OPS.fold_chunks(best, [rows], [], head)[0][0], features)


def losses_and_predictions(
    features: Tensor,
    head: Head,
    targets: Tensor,
    scales: Tensor | None,
    smoothing: float,
    cap: float | None = None,
    *,
    training: bool,
    is_fast: bool = False,
    predicts: bool,
) -> tuple[Tensor, Tensor | None]:
    """Only `training` tells whether the gradients are worth finding during the forward pass."""
    rows, cast = _unwatched(features, head)
    plain_ops = TensorFlowChunkOps(is_fast)
    forward_ops = _PredictingChunkOps(is_fast) if predicts else plain_ops
    flat_targets = tf.reshape(tf.cast(targets, tf.int32), [-1])
    wanted = Wanted(True, *map(_takes_gradient, head))
    sources = [part for part, wish in zip((features, *head), wanted, strict=True) if wish]

    def differentiate(
        ops: TensorFlowChunkOps, scales: Tensor
    ) -> tuple[Tensor, cross_entropy.Gradients]:
        flat = tf.reshape(tf.stop_gradient(scales), [-1])
        flat = tf.where(flat_targets < 0, tf.zeros_like(flat), flat)
        return cross_entropy.losses_and_gradients(
            ops, rows, cast, flat_targets, flat, smoothing, cap, wanted
        )

    def apart(found: Tensor) -> tuple[Tensor, Tensor | None]:
        found = _unflattened(found, features)
        return (found[..., 0], tf.cast(found[..., 1], tf.int32)) if predicts else (found, None)

    # In float16 the gradient must wait for the loss scale, without which it would underflow.
    if scales is None or not training or features.dtype == tf.float16:
        losses, best = apart(
            cross_entropy.losses(forward_ops, rows, cast, flat_targets, smoothing, cap)
        )
        (losses,) = attach(
            [losses],
            sources,
            lambda sources, incoming: _shaped_as(differentiate(plain_ops, incoming[0])[1], sources),
            rereads=[features, flat_targets, *head],
        )
        return (losses if scales is None else tf.reduce_sum(losses * scales)), best

    found, gradients = differentiate(forward_ops, scales)
    losses, best = apart(found)
    ready = _shaped_as([*gradients, losses], [*sources, scales])
    (total,) = attach(
        [tf.reduce_sum(ready[-1] * tf.stop_gradient(scales))],
        [*sources, scales],
        lambda _, incoming: [tf.cast(widen(d) * incoming[0], d.dtype) for d in ready],
    )
    return total, best
