"""What Keras's recurrent layers need from TensorFlow to run in segments.

A graph takes the decoder's loop, a step at a time. In eager mode, watching each op of so many steps
would take several times as long as running it. So there a segment is one call of Keras's own loop,
which no tape sees, and which backward makes again.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms import segments
from slimskip.backends.protocols.decoder import Advance, Named
from slimskip.backends.protocols.types import Nest, Tensor
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.decoder.ops import TensorFlowDecoderOps
from slimskip.backends.tensorflow.gradients import attach
from slimskip.backends.tensorflow.ops import traits
from slimskip.backends.tensorflow.planning import eager
from slimskip.backends.tensorflow.planning.own_passes import Footprint, bytes_of
from slimskip.backends.tensorflow.tensors import flatten

_LIKELY_STEPS = 1000  # where a trace has no length


class TensorFlowRecurrence:
    @property
    def takes_whole_segments(self) -> bool:
        return bool(tf.executing_eagerly())

    def trains(self, tensors: Sequence[Tensor], training: bool | None) -> bool:
        """A graph may be differentiated from outside, after it has been traced."""
        return bool(internals.is_taping() or (training and not tf.executing_eagerly()))

    def has_cudnn(self, weights: Sequence[Tensor], is_masked: bool) -> bool:
        return bool(tf.config.list_logical_devices("GPU"))

    def obstacle(self, tensors: Sequence[Tensor]) -> str | None:
        read = list(map(tf.convert_to_tensor, tensors))
        if internals.has_tangents(read):
            return "it is under forward-mode differentiation"
        if not tf.executing_eagerly() and internals.gradient_orders(read) == 2:
            return "in a graph, a persistent tape or a second one might take a second derivative"
        return None

    def scan(
        self, cell: Any, advance: Advance, carry: Nest, context: Nest, columns: Named
    ) -> tuple[Nest, Named]:
        length = segments.square_root(columns["tokens"].shape[1] or _LIKELY_STEPS)
        ops = TensorFlowDecoderOps(cell, None, "lean", length, True)
        if not tf.executing_eagerly():
            return ops.scan(advance, carry, context, columns, calls_head=False)
        shared, rebuild = flatten(context)
        reruns = _Reruns(list(map(tf.convert_to_tensor, shared)), columns)

        # A tape holds all gradients of a tensor until the last has come. Weights that pass from
        # segment to segment have theirs added up on the way.
        def handing_on(carry: Nest, _: None, part: Named) -> tuple[Nest, Named]:
            state, outputs = advance(carry[0], rebuild(carry[1]), part)
            return (state, carry[1]), outputs

        def run() -> tuple[Nest, Named]:
            whole = segments.WholeSegments(functools.partial(tf.split, axis=1), _joined)
            (last, _), outputs = segments.scan(
                ops, handing_on, (carry, reruns.shared), None, columns, reruns, length, whole
            )
            return last, outputs

        inputs = flatten((carry, reruns.shared, columns))[0]
        return eager.as_own_pass(run, inputs, reruns.footprint)  # type: ignore[no-any-return]


class _Reruns:
    """The `Recompute` of one eager scan. No segment is larger than its first."""

    def __init__(self, shared: list[Tensor], columns: Named) -> None:
        self.shared, self._columns = shared, list(columns.values())
        self._count = self._activations = 0
        self._kinds: set[str] = set()

    def __call__(self, function: Callable[..., Nest], *tensors: Tensor) -> Nest:
        watching = contextlib.nullcontext() if self._count else internals.op_callback(self._note)
        with internals.pause_tape(), watching:
            results, rebuild = flatten(function(*tensors))
        self._count += 1
        backward = functools.partial(_gradients, function)
        return rebuild(attach(results, tensors, backward, tensors, has_second_derivative=True))

    def _note(self, kind: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
        """An eager tape keeps nearly every result, even where no gradient reads it."""
        self._kinds.add(kind := tf.compat.as_str(kind))
        self._activations += 0 if kind in traits.VIEWS else bytes_of(outputs or ())

    def footprint(self, result: tuple[Nest, Named]) -> Footprint:
        state, outputs = (bytes_of(flatten(each)[0]) for each in result)
        inputs, steps = bytes_of(self._columns), self._columns[0].shape[1]
        # Within a segment, the tape holds the weights' gradients of every step.
        weights = (segments.square_root(steps) + 2) * bytes_of(self.shared)
        return Footprint(
            self._count * state + inputs,
            outputs + self._activations,
            outputs + inputs + self._activations + weights,
            self._count * (self._activations + weights),
            self._kinds,
        )


def _gradients(
    function: Callable[..., Nest], sources: list[Tensor], incoming: list[Tensor]
) -> list[Tensor | None]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        inputs = list(map(tf.identity, sources))  # the same tensor may be among them twice
        tape.watch([x for x in inputs if x.dtype.is_floating])
        results = list(map(tf.identity, flatten(function(*inputs))[0]))
    found = iter(tape.gradient(results, [x for x in inputs if x.dtype.is_floating], incoming))
    return [next(found) if x.dtype.is_floating else None for x in inputs]


def _joined(pieces: list[Tensor]) -> Tensor:
    """A tape would keep the pieces of `tf.concat`."""
    sizes = [piece.shape[1] for piece in pieces]
    with internals.pause_tape():
        whole = tf.concat(pieces, 1)
    internals.record_op("ConcatV2", [whole], pieces, lambda each: tf.split(each, sizes, 1))
    return whole
