"""The decoder's loop as a `tf.while_loop`, so that tracing takes the same time for any length.

The first step runs ahead of the loop as ordinary ops, which settles the types of the carry and the
outputs. All the others share one trace. The lean loop keeps the carry at the start of each segment.
Its backward is a second loop: for each segment it finds the carry of every step again, then replays
and differentiates one step at a time. A small carry is kept at every step, which spares that middle
pass.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms import nests, segments
from slimskip.backends.frameworks import warn
from slimskip.backends.protocols.decoder import Advance, Named
from slimskip.backends.protocols.types import Nest, Tensor
from slimskip.backends.tensorflow.decoder.traced_step import Substitutes, TracedStep, given
from slimskip.backends.tensorflow.gradients import attach
from slimskip.backends.tensorflow.internals import compiling_with_xla, pause_tape
from slimskip.backends.tensorflow.planning.own_passes import (
    Declaration,
    Footprint,
    ShapeOf,
    bytes_of,
    declare,
)
from slimskip.backends.tensorflow.tensors import differentiable, flatten, move_first_axis, stopped

# Up to this many times the size of a step's outputs, which are kept anyway, a carry is small.
_SMALL_CARRY = 8


def conformed(tensors: Sequence[Tensor], before: Sequence[Tensor]) -> list[Tensor]:
    """`tensors` with the static shapes of `before`, as a graph loop demands."""
    if len(tensors) != len(before) or any(
        new.dtype != old.dtype or not new.shape.is_compatible_with(old.shape)
        for new, old in zip(tensors, before, strict=True)
    ):
        raise ValueError(
            "In a graph, `step` must return a state and extras of the same structure, shapes and "
            "dtypes every time. Give them a fixed size, or run eagerly. "
            f"Received: {_described(before)}, then {_described(tensors)}"
        )
    pairs = zip(tensors, before, strict=True)
    return [
        new if new.shape == old.shape else tf.ensure_shape(new, old.shape) for new, old in pairs
    ]


def _described(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{tensor.dtype.name}{list(tensor.shape)}" for tensor in tensors)


def _repeat(start: Any, stop: Any, body: Callable[[Tensor, Any], Any], carry: Any) -> Any:
    """A loop that is never differentiated. One step at a time, or ten would be in memory."""
    return tf.while_loop(
        lambda at, _: at < stop,
        lambda at, carry: (at + 1, body(at, carry)),
        (tf.convert_to_tensor(start, tf.int32), carry),
        parallel_iterations=1,
    )[1]


def _arrays(like: Sequence[Tensor], size: Any) -> list[Any]:
    return [tf.TensorArray(x.dtype, size, element_shape=x.shape) for x in like]


def _written(arrays: Sequence[Any], at: Any, values: Sequence[Tensor]) -> list[Any]:
    return [array.write(at, value) for array, value in zip(arrays, values, strict=True)]


def _at(columns: Iterable[Tensor], at: Any) -> list[Tensor]:
    return [tf.gather(column, at, axis=1) for column in columns]


def _stopped(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [stopped(x) for x in tensors]


def _check_unchanged(what: str, before: Sequence[Any], after: Sequence[Any]) -> None:
    """Python runs only while the loop is traced, so later steps would not see such a change."""

    def is_same(old: Any, new: Any) -> bool:
        return old is new or (isinstance(old, int | float | str) and bool(old == new))

    if len(before) != len(after) or not all(map(is_same, before, after)):
        raise ValueError(
            "In a graph, only the tensors of the state can change from step to step. Put what "
            f"changes there, or run eagerly. Received: a `step` that changes {what}"
        )


def _others(nest: Nest) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(nest) if not tf.is_tensor(leaf)]


class GraphScan:
    """The steps after the first, which has given `carry` and `outputs`."""

    def __init__(
        self, advance: Advance, carry: Nest, outputs: Named, context: Nest, columns: Named
    ) -> None:
        self.advance, self.context, self.columns = advance, context, columns
        self.static_steps = columns["tokens"].shape[1]
        self.steps = self.static_steps or tf.shape(columns["tokens"])[1]
        self.carry, self.rebuild_carry = flatten(carry)
        self.first, self.rebuild_outputs = flatten(outputs)

    def step(self, *tensors: Tensor) -> list[Tensor]:
        """From the flat carry and a step of each column to the flat carry and outputs."""
        split, context = len(self.carry), tf.nest.flatten(self.context)
        before = self.rebuild_carry(tensors[:split])
        others, column = _others(before), dict(zip(self.columns, tensors[split:], strict=True))
        carry, outputs = self.advance(before, self.context, column)
        results = conformed(flatten(carry)[0] + flatten(outputs)[0], self.carry + self.first)
        _check_unchanged("a Python value in its state", others, _others(carry))
        _check_unchanged("its context", context, tf.nest.flatten(self.context))
        return results

    def stacked(self, arrays: Sequence[Any]) -> list[Tensor]:
        stacks = [move_first_axis(array.stack(), 1) for array in arrays]
        for stack, first in zip(stacks, self.first, strict=True):
            stack.set_shape([first.shape[0], self.static_steps, *first.shape[1:]])
        return stacks

    def keeping_activations(self, step: Callable[..., list[Tensor]]) -> tuple[Nest, Named]:
        def body(at: Tensor, carry: list[Tensor], arrays: list[Any]) -> tuple[Any, ...]:
            results = step(*carry, *_at(self.columns.values(), at))
            return at + 1, results[: len(carry)], _written(arrays, at, results[len(carry) :])

        _, carry, arrays = tf.while_loop(
            lambda at, *_: at < self.steps,
            body,
            (1, self.carry, _written(_arrays(self.first, self.steps), 0, self.first)),
            maximum_iterations=self.steps,  # XLA sizes what the gradient needs by this
        )
        return self.rebuild_carry(carry), self.rebuild_outputs(self.stacked(arrays))

    def recomputing(self, name: str, length: int | None) -> tuple[Nest, Named]:
        """`name` is that of the layer that the step calls."""
        arguments = self.carry + _at(self.columns.values(), 0)
        step = TracedStep(lambda *tensors: self.step(*tensors), arguments)
        if obstacle := step.obstacle():
            warn(f"`{name}` {obstacle}, so activations are kept. Results are unchanged.")
            return self.keeping_activations(step.call)
        return _LeanScan(self, step, length).run()


class _LeanScan:
    """Segments count from step 1. `recorded` reads, for any step, what a replay cannot make."""

    def __init__(self, scan: GraphScan, step: TracedStep, length: int | None) -> None:
        self.scan, self.step = scan, step
        self.start, self.columns = _stopped(scan.carry), _stopped(list(scan.columns.values()))
        self.every_step = length == 1 or (length is None and _is_small(scan.carry, scan.first))
        self.length: Any = 1 if self.every_step else length or _root(scan.steps)
        self.segments = (scan.steps - 1 + self.length - 1) // self.length
        self.recorded: dict[int, Callable[[Tensor], Tensor]] = {}
        self.connected: set[int] = set()

    def run(self) -> tuple[Nest, Named]:
        scan, split = self.scan, len(self.start)
        graph = tf.compat.v1.get_default_graph()
        first = len(graph.get_operations())
        with pause_tape():
            results, starts = self.forward()
        real, refill = nests.split(results, differentiable, list)
        if real:
            sources = [*scan.carry, *scan.first, *self.step.sources, *scan.columns.values()]
            sources = [x for x in sources if differentiable(x)]

            def backward(_: list[Tensor], incoming: list[Tensor]) -> list[Tensor | None]:
                return self.step.rewound(functools.partial(self.backward, starts, incoming))

            real = attach(real, sources, backward)
            inner = set(graph.get_operations()[first:]) - {real[0].op}
            declare(real[0].op, Declaration(inner, len(real), self.footprint))
            results = refill(real)
        return scan.rebuild_carry(results[:split]), scan.rebuild_outputs(results[split:])

    def footprint(self, shape_of: ShapeOf) -> Footprint:
        scan, step, size = self.scan, self.step, functools.partial(bytes_of, shape_of=shape_of)
        steps = shape_of(scan.columns["tokens"])[1]
        length = self.length if isinstance(self.length, int) else _root(steps)
        activations = size(step.activations())
        held = math.ceil(steps / length) * size(self.start) + steps * size(step.unrepeatable)
        # A loop writes with the steps first, so what it makes is then copied in another order.
        scratch = held + steps * size(scan.first) + 2 * activations
        frames, weights = size(filter(differentiable, self.columns)), size(step.sources)
        backward = length * size(self.start) + frames + 2 * (activations + weights)
        kinds, repeats = {op.type for op in step.ops}, 1 if self.every_step else 2
        return Footprint(held, scratch, backward, steps * activations, kinds, repeats)

    def forward(self) -> tuple[list[Tensor], list[Tensor]]:
        """The last carry and the outputs, and the carry at each segment's start."""
        scan, split, unrepeatable = self.scan, len(self.start), self.step.unrepeatable

        def step(at: Tensor, loop: Any) -> Any:
            results, once = self.step.run(loop[0] + _at(self.columns, at))
            arrays, records = _written(loop[1], at, results[split:]), _written(loop[2], at, once)
            return conformed(results[:split], self.start), arrays, records

        def segment(index: Tensor, loops: Any) -> Any:
            loop, kept = loops
            kept = _written(kept, index, loop[0])
            if self.every_step:
                return step(index + 1, loop), kept
            return _repeat(*self.bounds(index), step, loop), kept

        arrays = _written(_arrays(scan.first, scan.steps), 0, _stopped(scan.first))
        loop = self.start, arrays, _arrays(unrepeatable, scan.steps)
        # One write ahead, so that no array is empty when there is a single step.
        kept = _written(_arrays(self.start, tf.maximum(self.segments, 1)), 0, self.start)
        (carry, arrays, records), kept = _repeat(0, self.segments, segment, (loop, kept))
        outputs = scan.stacked(arrays)
        self.recorded = {id(x): _reader(x, y) for x, y in zip(unrepeatable, records, strict=True)}
        # So that no near tie can fall otherwise in a replay.
        traced = scan.rebuild_outputs(self.step.outputs[split:]).get("predictions")
        if traced is not None:
            predictions = scan.rebuild_outputs(outputs)["predictions"]
            self.recorded[id(traced)] = functools.partial(tf.gather, predictions, axis=1)
        return carry + outputs, [array.stack() for array in kept]

    def bounds(self, index: Tensor) -> tuple[Tensor, Tensor]:
        start = 1 + index * self.length
        return start, tf.minimum(start + self.length, self.scan.steps)

    def backward(
        self, starts: list[Tensor], incoming: list[Tensor], constants: Substitutes
    ) -> list[Tensor | None]:
        scan, shared = self.scan, self.step.sources
        real_carry = [x for x in self.start if differentiable(x)]
        d_carry, d_outputs = incoming[: len(real_carry)], incoming[len(real_carry) :]

        def known_at(at: Tensor, carry: list[Tensor]) -> Substitutes:
            recorded = {key: functools.partial(read, at) for key, read in self.recorded.items()}
            arguments = given(self.step.inputs, carry + _at(self.columns, at))
            return {**constants, **recorded, **arguments}

        def segment(countdown: Tensor, loop: Any) -> Any:
            index = self.segments - 1 - countdown
            carry = conformed([tf.gather(kept, index) for kept in starts], self.start)
            if self.every_step:
                return self.step_back(index + 1, known_at(index + 1, carry), d_outputs, *loop)
            start, stop = self.bounds(index)

            def retrace(at: Tensor, loop: Any) -> Any:
                carry = self.step.replay(self.step.outputs[: len(starts)], known_at(at, loop[0]))
                return conformed(carry, self.start), _written(loop[1], at + 1 - start, carry)

            history = _written(_arrays(carry, self.length), 0, carry)
            _, history = _repeat(start, stop - 1, retrace, (carry, history))

            def back(countdown: Tensor, loop: Any) -> Any:
                at = stop - 1 - countdown
                known = known_at(at, [array.read(at - start) for array in history])
                return self.step_back(at, known, d_outputs, *loop)

            return _repeat(0, stop - start, back, loop)

        # Sums over many steps need float32, whatever the step computes in.
        totals = [tf.zeros_like(x, tf.float32 if x.dtype.size < 4 else x.dtype) for x in shared]
        # Step 0 is not of this loop.
        zeros = [tf.zeros_like(x) for x in _at(filter(differentiable, self.columns), 0)]
        loop = (
            conformed(d_carry, real_carry),
            totals,
            _written(_arrays(zeros, scan.steps), 0, zeros),
        )
        d_carry, totals, d_frames = _repeat(0, self.segments, segment, loop)
        d_first = [None if d is None else d[:, 0] for d in d_outputs]
        d_shared = [
            tf.cast(total, x.dtype) if at in self.connected else None
            for at, (total, x) in enumerate(zip(totals, shared, strict=True))
        ]
        return [*d_carry, *d_first, *d_shared, *(move_first_axis(d.stack(), 1) for d in d_frames)]

    def step_back(
        self,
        at: Tensor,
        known: Substitutes,
        d_outputs: list[Tensor],
        d_carry: list[Tensor],
        totals: list[Tensor],
        d_frames: list[Any],
    ) -> tuple[list[Tensor], list[Tensor], list[Any]]:
        later = iter([*d_carry, *(d if d is None else tf.gather(d, at, axis=1) for d in d_outputs)])
        incoming = [next(later) if differentiable(x) else None for x in self.step.outputs]
        d_inputs, d_shared = self.step.gradients(known, incoming)
        own = [
            tf.zeros_like(known[id(x)]()) if d is None else d
            for d, x in zip(d_inputs, self.step.inputs, strict=True)
            if differentiable(x)
        ]
        summed, split = list(totals), len(d_carry)
        for index, d in enumerate(d_shared):
            if d is not None:
                self.connected.add(index)
                summed[index] += tf.cast(d, totals[index].dtype)
        earlier = conformed(own[:split], d_carry)
        return earlier, conformed(summed, totals), _written(d_frames, at, own[split:])


def _reader(like: Tensor, array: Any) -> Callable[[Tensor], Tensor]:
    """A list cannot leave a function that XLA compiles. Elsewhere its elements may vary."""
    if not compiling_with_xla():
        return array.read  # type: ignore[no-any-return]
    stack = array.stack()
    return lambda at: conformed([tf.gather(stack, at)], [like])[0]


def _root(steps: Any) -> Any:
    if isinstance(steps, int):
        return segments.square_root(steps)
    return tf.cast(tf.math.ceil(tf.sqrt(tf.cast(steps, tf.float32))), tf.int32)


def _is_small(carry: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    def row_size(tensor: Tensor, unknown: float) -> float:
        size = tensor.shape[1:].num_elements() if tensor.shape.rank else 1
        return unknown if size is None else float(size)

    kept_anyway = sum(row_size(x, 0) for x in outputs)
    return sum(row_size(x, math.inf) for x in carry) <= _SMALL_CARRY * kept_anyway
