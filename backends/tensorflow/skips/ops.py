"""The skip primitives in TensorFlow: a forward pass that records its own backward pass.

A tape would hold every edge's gradient until it can add them all at once, and a graph would start
every recomputation as early as it can. So the whole layer is one custom gradient. Its steps are
recorded here and walked in reverse; each waits for the one before, and adds its gradients at once.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.kernels.runtime.launch import Runner
from slimskip.backends.protocols.skips import Collector, SkipOps
from slimskip.backends.protocols.types import Shape, Tensor
from slimskip.backends.tensorflow.gradients import attach
from slimskip.backends.tensorflow.internals import is_recorded
from slimskip.backends.tensorflow.replay.recompute import Replay
from slimskip.backends.tensorflow.skips import gate_kernels
from slimskip.backends.tensorflow.skips.fold_ops import FoldArithmetic
from slimskip.backends.tensorflow.skips.steps import Backward, Origin, Sequencer, Value
from slimskip.backends.tensorflow.tensors import differentiable


@tf.autograph.experimental.do_not_convert
def run_pass(
    forward: Callable[[SkipOps, list[Value]], list[Value]],
    layers: Sequence[Any],
    inputs: Sequence[Tensor],
    dtype: str,
) -> list[Tensor]:
    """Call `forward(ops, inputs)`, which calls only `layers`. Merged values are cast to `dtype`.

    Raises:
        CannotReplay: before any variable has changed.
    """
    whole = Replay(layers)
    sources = [*inputs, *whole.weights]
    ops = LeanOps(dtype, not tf.executing_eagerly() or is_recorded(sources) is not False)
    starts = [Origin() for _ in inputs]
    ends: list[Origin] = []

    def on_tensors(*tensors: Tensor) -> list[Tensor]:
        results = forward(ops, [Value(*pair) for pair in zip(tensors, starts, strict=True)])
        ends.extend(result.origin for result in results)
        return [result.tensor for result in results]

    if not ops.recording:  # nothing will run twice, so there is nothing to check
        return on_tensors(*inputs)
    outputs, state = whole.run(on_tensors, inputs, whole.weights, whole.state)
    whole.commit(state)
    # The steps refer to `ops`. In a cycle, their tensors would wait for the garbage collector.
    steps, ops.steps = ops.steps, []

    def backward(_: list[Tensor], incoming: list[Tensor]) -> list[Tensor | None]:
        walk = Backward()
        walk.add(zip(ends, incoming, strict=True))
        for step in reversed(steps):
            step(walk)
        return [walk.take(key) for key in (*starts, *map(id, whole.weight_variables))]

    return attach(outputs, sources, backward)  # type: ignore[no-any-return]


class LeanOps(FoldArithmetic):
    def __init__(self, dtype: str, recording: bool) -> None:
        self.dtype = tf.as_dtype(dtype)
        self.recording = recording
        self.steps: list[Callable[[Backward], None]] = []
        self.sequencer = Sequencer()
        self._region: object | None = None  # the `forget` now running

    def shape(self, value: Value) -> Shape | None:
        if not isinstance(value, Value) or not tf.is_tensor(value.tensor):
            received = type(getattr(value, "tensor", value)).__name__
            raise TypeError(f"A layer must return one tensor. Received: {received}")
        return None if value.tensor.shape.rank is None else tuple(value.tensor.shape)

    def recompute(self, function: Callable[..., Any], layers: Sequence[Any], *inputs: Value) -> Any:
        replay = Replay(layers) if self.recording else None
        with replay.snapshot.running() if replay else contextlib.nullcontext():
            result = function(*self.sequencer.wait([value.tensor for value in inputs]))
        several = isinstance(result, tuple) and all(map(tf.is_tensor, result))
        outputs = [self.made(tensor) for tensor in (result if several else [result])]
        self.sequencer.done(outputs)
        if replay is not None:
            self._record(replay, function, [self.needed(value) for value in inputs], outputs)
        return tuple(outputs) if several else outputs[0]

    # Keeping would take a tape of its own for each step.
    keep = recompute

    def _record(
        self, replay: Replay, function: Callable[..., Any], read: list[Origin], outputs: list[Value]
    ) -> None:
        made = [value.origin for value in outputs]

        def remake(walk: Backward) -> Tensor:
            given = [walk.fetch(origin) for origin in read]
            held = walk.sequencer.wait([*given, *replay.weights, *replay.state])
            split, end = len(given), len(given) + len(replay.weights)
            return replay.rerun(function, held[:split], held[split:end], held[end:])

        def step(walk: Backward) -> None:
            walk.release(made)
            if not walk.reaches(made):
                return
            given = [walk.fetch(origin) for origin in read]
            incoming = walk.take_in_turn(made)
            found = replay.gradients(function, given, replay.weights, replay.state, incoming)
            keys = [*read, *map(id, replay.weight_variables)]
            walk.add(zip(keys, [*found[0], *found[1]], strict=True))

        made[0].remake = remake if len(made) == 1 else None
        self.steps.append(step)

    def forget(
        self, function: Callable[..., Value], layers: Sequence[Any], *inputs: Value
    ) -> Value:
        self._region = object()
        try:
            return function(*inputs)
        finally:
            self._region = None

    def made(self, tensor: Tensor) -> Value:
        return Value(tensor, Origin(self._region))

    def needed(self, value: Value) -> Origin:
        """Backward will read `value`: keep it, unless it was made inside the present `forget`."""
        origin: Origin = value.origin
        forgotten = self._region is not None and origin.region is self._region
        if origin.kept is None and not forgotten and not origin.cheap:
            origin.kept = value.tensor
        return origin

    def total(self, terms: Iterable[tuple[Value, Value | None]]) -> Value:
        total = self.made(None)
        parts: list[tuple[Origin, Any]] = []
        gates: list[Origin | None] = []
        for term, gate in terms:
            gate = gate if gate is not None and self._runner else None  # or `gated` has applied it
            parts.append((self.part(term), term.tensor.dtype))
            gates.append(None if gate is None else self.part(gate))
            self._add_into(total, term.tensor, gate and gate.tensor)
            self.sequencer.done([total])
            del term  # or it would live while the next one is computed
        origin = total.origin

        def remake(walk: Backward) -> Tensor:
            again = Value(None, None)
            for (part, _), gate in zip(parts, gates, strict=True):
                self._add_into(again, walk.compute(part), gate and walk.compute(gate))
                walk.sequencer.done([again])
            return again.tensor

        def step(walk: Backward) -> None:
            walk.release([origin])
            if walk.reaches([origin]):
                gradient = walk.take(origin)
                walk.add((part, _cast_gradient(gradient, dtype)) for part, dtype in parts)

        origin.remake = remake
        self.steps.append(step)
        return total

    def _add_into(self, total: Value, term: Tensor, gate: Tensor | None) -> None:
        term = tf.cast(term, self.dtype)
        if gate is not None:
            total.tensor = gate_kernels.add_scaled(self._runner, total.tensor, term, gate)
        else:
            total.tensor = term if total.tensor is None else total.tensor + term

    @functools.cached_property
    def _runner(self) -> Runner | None:
        return gate_kernels.FAMILY.runner(tf.zeros((), self.dtype))

    def part(self, value: Value) -> Origin:
        """A part of a merge is read in backward only if the merge is forgotten."""
        return self.needed(value) if self._region and self.recording else value.origin

    def collector(
        self, axis: int, widths: list[int | None], reverse: bool, reread: bool
    ) -> Collector:
        return _Collector(self, axis, reverse, reread)

    def scaled(self, term: Tensor, gate: Tensor) -> Tensor:
        self.shape(Value(term, Origin()))
        return tf.cast(term, self.dtype) * tf.cast(gate, self.dtype)

    def gated(self, term: Tensor, gate: Tensor) -> Tensor:
        if self._runner is None:
            return self.scaled(term, gate)
        self.shape(Value(term, Origin()))
        return gate_kernels.gated(self._runner, tf.cast(term, self.dtype), gate)

    def private(self, tensor: Tensor) -> Tensor:
        return tensor

    def concatenate(self, pieces: Sequence[Tensor], axis: int) -> Tensor:
        return tf.concat([tf.cast(piece, self.dtype) for piece in pieces], axis)

    def can_fold(self, value: Value) -> bool:
        return bool(value.tensor.dtype.is_floating)

    def derive(self, layer: Any, x: Value) -> Value:
        result: Value = self.recompute(layer, [layer], x)
        result.origin.cheap = True
        return result


def _cast_gradient(gradient: Tensor, dtype: Any) -> Tensor | None:
    return tf.cast(gradient, dtype) if dtype.is_floating or dtype.is_complex else None


class _Collector:
    """A list of pieces and one `concat`: no write in place works in eager, graph and XLA alike."""

    def __init__(self, ops: LeanOps, axis: int, reverse: bool, reread: bool) -> None:
        self.ops, self.axis, self.reverse, self.reread = ops, axis, reverse, reread
        self.pieces: list[Value] = []

    def append(self, piece: Value) -> Value:
        self.pieces.append(piece)
        return piece

    def finish(self) -> Value:
        ops, axis = self.ops, self.axis
        pieces = self.pieces[::-1] if self.reverse else self.pieces
        result = ops.made(ops.concatenate([piece.tensor for piece in pieces], axis))
        ops.sequencer.done([result])
        parts = [(ops.part(piece), piece.tensor.dtype) for piece in pieces]
        widths = [piece.tensor.shape[axis] or tf.shape(piece.tensor)[axis] for piece in pieces]
        origin = result.origin

        def remake(walk: Backward) -> Tensor:
            again = []
            for part, _ in parts:
                again.append(Value(walk.compute(part), part))
                walk.sequencer.done(again[-1:])
            return ops.concatenate([value.tensor for value in again], axis)

        def step(walk: Backward) -> None:
            walk.release([origin])
            if walk.reaches([origin]):
                gradients = tf.split(walk.take(origin), widths, axis)
                walk.add(
                    (part, _cast_gradient(gradient, dtype))
                    for (part, dtype), gradient in zip(parts, gradients, strict=True)
                )

        origin.remake = remake
        ops.steps.append(step)
        if self.reread and ops.recording:
            self._keep_result_only(result.tensor, pieces, widths)
        return result

    def _keep_result_only(self, result: Tensor, pieces: list[Value], widths: list[Any]) -> None:
        leading = (slice(None),) * (self.axis % result.shape.rank)
        start = 0
        for piece, width in zip(pieces, widths, strict=True):
            where, shape = (*leading, slice(start, start + width)), piece.tensor.shape
            start = start + width

            def cut(walk: Backward, where: Any = where, shape: Any = shape) -> Tensor:
                part = walk.sequencer.wait([result])[0][where]
                part.set_shape(shape)
                return part

            if differentiable(result) and piece.tensor.dtype == result.dtype:
                piece.origin.kept, piece.origin.remake = None, cut
