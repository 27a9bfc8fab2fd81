"""The decoder's loop as a `tf.while_loop`, so that tracing takes the same time for any length.

The first step runs ahead of the loop as ordinary ops, which settles the types of the carry and the
outputs. The lean loop keeps the carry at the start of each segment. Its backward is a second loop:
for each segment it finds the carry of every step again, then recomputes and differentiates one
step at a time. A small carry is kept at every step, which spares that middle pass.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms import nests
from slimskip.backends.protocols.decoder import Advance, Named
from slimskip.backends.protocols.types import Nest, Tensor
from slimskip.backends.tensorflow.gradients import attach
from slimskip.backends.tensorflow.replay.recompute import Replay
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


class GraphScan:
    """The steps after the first, which has given `carry` and `outputs`."""

    def __init__(
        self, advance: Advance, carry: Nest, outputs: Named, context: Nest, columns: Named
    ) -> None:
        self.advance = advance
        self.columns = columns
        # A step gets those that may need a gradient as arguments, after the context.
        self.frames = {name: x for name, x in columns.items() if differentiable(x)}
        self.static_steps = columns["tokens"].shape[1]
        self.steps = self.static_steps or tf.shape(columns["tokens"])[1]
        self.carry, self.rebuild_carry = flatten(carry)
        self.first, self.rebuild_outputs = flatten(outputs)
        self.context, self.rebuild_context = flatten(context)

    def step_at(self, at: Tensor, predictions: Tensor | None = None) -> Callable[..., list[Tensor]]:
        """One step, from the flat carry, context and frames to the flat carry and outputs."""

        def step(*tensors: Tensor) -> list[Tensor]:
            split, end = len(self.carry), len(self.carry) + len(self.context)
            column = {
                name: tf.gather(x, at, axis=1)
                for name, x in self.columns.items()
                if name not in self.frames
            }
            carry, outputs = self.advance(
                self.rebuild_carry(tensors[:split]),
                self.rebuild_context(tensors[split:end]),
                column | dict(zip(self.frames, tensors[end:], strict=True)),
                None if predictions is None else tf.gather(predictions, at, axis=1),
            )
            return conformed(flatten(carry)[0] + flatten(outputs)[0], self.carry + self.first)

        return step

    def stacked(self, arrays: Sequence[Any]) -> list[Tensor]:
        stacks = [move_first_axis(array.stack(), 1) for array in arrays]
        for stack, first in zip(stacks, self.first, strict=True):
            stack.set_shape([first.shape[0], self.static_steps, *first.shape[1:]])
        return stacks

    def keeping_activations(self) -> tuple[Nest, Named]:
        def body(at: Tensor, carry: list[Tensor], arrays: list[Any]) -> tuple[Any, ...]:
            results = self.step_at(at)(*carry, *self.context, *_at(self.frames.values(), at))
            return at + 1, results[: len(carry)], _written(arrays, at, results[len(carry) :])

        _, carry, arrays = tf.while_loop(
            lambda at, *_: at < self.steps,
            body,
            (1, self.carry, _written(_arrays(self.first, self.steps), 0, self.first)),
            maximum_iterations=self.steps,  # XLA sizes what the gradient needs by this
        )
        return self.rebuild_carry(carry), self.rebuild_outputs(self.stacked(arrays))

    def recomputing(self, layers: Sequence[Any], length: int | None) -> tuple[Nest, Named]:
        """Raises `CannotReplay`, before anything has changed, if the step must not run twice."""
        return _LeanScan(self, Replay(layers), length).run()


class _LeanScan:
    """A `position` is the carry, followed by the variables that a step assigns to (seeds, moving
    statistics). Segments count from step 1.
    """

    def __init__(self, scan: GraphScan, replay: Replay, length: int | None) -> None:
        self.scan, self.replay = scan, replay
        # A trial, pruned from the graph, finds obstacles and tells which variables are assigned.
        trial = scan.step_at(tf.constant(0))
        self.frames = _stopped(list(scan.frames.values()))
        given = scan.carry + scan.context + _at(self.frames, 0)
        replay.run(trial, given, replay.weights, replay.state)
        self.assigned = [
            at for at, v in enumerate(replay.state_variables) if id(v) in replay.written
        ]
        self.context, self.weights = _stopped(scan.context), _stopped(replay.weights)
        self.start = _stopped(scan.carry + [replay.state[at] for at in self.assigned])
        self.every_step = length == 1 or (length is None and _is_small(scan.carry, scan.first))
        self.length: Any = 1 if self.every_step else length or _root(scan.steps)
        self.segments = (scan.steps - 1 + self.length - 1) // self.length
        self.predictions: Tensor | None = None
        self.connected: set[int] = set()

    def run(self) -> tuple[Nest, Named]:
        scan = self.scan
        first = _stopped(scan.first)

        def step(at: Tensor, loop: Any) -> Any:
            position, outputs = self.forward(at, loop[0])
            return position, _written(loop[1], at, outputs)

        def segment(index: Tensor, loop: Any) -> Any:
            position, arrays, kept = loop
            kept = _written(kept, index, position)
            if self.every_step:
                return *step(index + 1, (position, arrays)), kept
            return *_repeat(*self.bounds(index), step, (position, arrays)), kept

        arrays = _written(_arrays(first, scan.steps), 0, first)
        # One write ahead, so that no array is empty when there is a single step.
        kept = _written(_arrays(self.start, tf.maximum(self.segments, 1)), 0, self.start)
        position, arrays, kept = _repeat(0, self.segments, segment, (self.start, arrays, kept))
        carry, state = self.parted(position)
        self.replay.commit(state)
        outputs = scan.stacked(arrays)
        self.predictions = scan.rebuild_outputs(outputs).get("predictions")
        starts = [array.stack() for array in kept]

        results = carry + outputs
        sources = scan.carry + scan.first + scan.context + self.replay.weights
        sources += scan.frames.values()
        real, refill = nests.split(results, differentiable, list)
        if real:
            sources = [x for x in sources if differentiable(x)]
            results = refill(attach(real, sources, lambda _, given: self.backward(starts, given)))
        split = len(carry)
        return scan.rebuild_carry(results[:split]), scan.rebuild_outputs(results[split:])

    def bounds(self, index: Tensor) -> tuple[Tensor, Tensor]:
        start = 1 + index * self.length
        return start, tf.minimum(start + self.length, self.scan.steps)

    def parted(self, position: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The carry, and the values of all state variables."""
        split = len(self.scan.carry)
        changed = dict(zip(self.assigned, position[split:], strict=True))
        return list(position[:split]), [changed.get(*x) for x in enumerate(self.replay.state)]

    def forward(self, at: Tensor, position: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        carry, state = self.parted(position)
        step = self.scan.step_at(at, self.predictions)
        given = carry + self.context + _at(self.frames, at)
        results, state = self.replay.run(step, given, self.weights, state)
        moved = results[: len(carry)] + [state[index] for index in self.assigned]
        return conformed(moved, self.start), results[len(carry) :]

    def backward(self, starts: list[Tensor], incoming: list[Tensor]) -> list[Tensor | None]:
        scan = self.scan
        real_carry = [x for x in self.start[: len(scan.carry)] if differentiable(x)]
        d_carry, d_outputs = incoming[: len(real_carry)], incoming[len(real_carry) :]
        shared = [x for x in self.context + self.weights if differentiable(x)]

        def segment(countdown: Tensor, loop: Any) -> Any:
            index = self.segments - 1 - countdown
            position = conformed([tf.gather(kept, index) for kept in starts], self.start)
            if self.every_step:
                return self.step_back(index + 1, position, d_outputs, *loop)
            start, stop = self.bounds(index)

            def retrace(at: Tensor, loop: Any) -> Any:
                position, _ = self.forward(at, loop[0])
                return position, _written(loop[1], at + 1 - start, position)

            history = _written(_arrays(position, self.length), 0, position)
            _, history = _repeat(start, stop - 1, retrace, (position, history))

            def back(countdown: Tensor, loop: Any) -> Any:
                at = stop - 1 - countdown
                position = [array.read(at - start) for array in history]
                return self.step_back(at, position, d_outputs, *loop)

            return _repeat(0, stop - start, back, loop)

        # Sums over many steps need float32, whatever the step computes in.
        totals = [tf.zeros_like(x, tf.float32 if x.dtype.size < 4 else x.dtype) for x in shared]
        zeros = [tf.zeros_like(x) for x in _at(self.frames, 0)]  # step 0 is not of this loop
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
        position: list[Tensor],
        d_outputs: list[Tensor],
        d_carry: list[Tensor],
        totals: list[Tensor],
        d_frames: list[Any],
    ) -> tuple[list[Tensor], list[Tensor], list[Any]]:
        frames = _at(self.frames, at)
        carry, state = self.parted(position)
        given = iter([*d_carry, *(d if d is None else tf.gather(d, at, axis=1) for d in d_outputs)])
        incoming = [next(given) if differentiable(x) else None for x in carry + self.scan.first]
        d_inputs, d_weights = self.replay.gradients(
            self.scan.step_at(at, self.predictions),
            carry + self.context + frames,
            self.weights,
            state,
            incoming,
        )
        end = len(carry) + len(self.context)
        d_inputs, d_own = d_inputs[:end], d_inputs[end:]
        d_own = [tf.zeros_like(x) if d is None else d for d, x in zip(d_own, frames, strict=True)]
        sources = zip(d_inputs + d_weights, carry + self.context + self.weights, strict=True)
        found = [d for d, source in sources if differentiable(source)]
        split = len(d_carry)
        pairs = zip(found[:split], d_carry, strict=True)
        earlier = [tf.zeros_like(later) if d is None else d for d, later in pairs]
        summed = list(totals)
        for index, d in enumerate(found[split:]):
            if d is not None:
                self.connected.add(index)
                summed[index] += tf.cast(d, totals[index].dtype)
        return conformed(earlier, d_carry), conformed(summed, totals), _written(d_frames, at, d_own)


def _root(steps: Any) -> Any:
    if isinstance(steps, int):
        return math.ceil(math.sqrt(steps))
    return tf.cast(tf.math.ceil(tf.sqrt(tf.cast(steps, tf.float32))), tf.int32)


def _is_small(carry: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    def row_size(tensor: Tensor, unknown: float) -> float:
        size = tensor.shape[1:].num_elements() if tensor.shape.rank else 1
        return unknown if size is None else float(size)

    kept_anyway = sum(row_size(x, 0) for x in outputs)
    return sum(row_size(x, math.inf) for x in carry) <= _SMALL_CARRY * kept_anyway
