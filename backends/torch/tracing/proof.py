"""Following the image's axes through a recording, which shows whether tiles would be exact."""

import collections
import re
from collections.abc import Collection
from typing import Any

import torch

from slimskip.backends.algorithms.planning.inference import bytes_in_order
from slimskip.backends.algorithms.tracing.trace import (
    RANDOM,
    ImageTrace,
    Lines,
    Refusal,
    TraceStep,
    TraceValue,
    level_dims,
)
from slimskip.backends.structures import flatten, map_leaves
from slimskip.backends.torch.ops import bounds, reach
from slimskip.backends.torch.ops.operation import Memory, Operation, Traced, traced_in
from slimskip.backends.torch.tracing.constants import SMALL_CONSTANT
from slimskip.backends.torch.tracing.recorder import TracedRun

# These come and go with a tensor's strides, so two traces need not agree on them.
_LAYOUT_OPS = {"alias", "detach", "clone", "view", "_unsafe_view", "_reshape_alias", "expand"}
_SIZE_ARGUMENTS = {"size", "output_size", "end", "repeats"}
_FILLS = re.compile(r"(new_)?(zeros|ones|full|empty)")


def trace_of(run: TracedRun, axes: Collection[int]) -> ImageTrace:
    (image,) = run.inputs
    trace = ImageTrace(image.shape, image.dtype.itemsize, axes)
    proof = _Proof(trace, image)
    for op in run.operations:
        proof.follow(op)
    pairs = zip(run.graph.ops, run.operations, strict=True)
    ops = [op._replace(scratch=bounds.scratch_in_a_tile(operation)) for op, operation in pairs]
    trace.peak_bytes = bytes_in_order(run.graph._replace(ops=ops, extra=image.nbytes))
    trace.outputs += map(proof.value_of, run.results)
    trace.output_dtypes += (each.dtype for each in run.results)
    trace.steps.append(TraceStep("the model's result", proof.writers_of(run.results), ()))
    return trace


class _Proof:
    """Values are kept by memory and layout, since a write to one view changes all the others."""

    def __init__(self, trace: ImageTrace, image: Traced) -> None:
        self._trace = trace
        self._views = collections.defaultdict[Memory, dict[object, TraceValue]](dict)
        self._views[image.memory][image.layout] = trace.image
        self._writers: dict[Memory, int | None] = {}

    def value_of(self, tensor: Traced) -> TraceValue:
        views = self._views[tensor.memory]
        if (found := views.get(tensor.layout)) is None:
            found = TraceValue(tensor.shape, tensor.nbytes)
            if any(value.derived for value in views.values()):
                found.derived, found.refusal = True, "the model changes a tensor's shape in place"
        return found

    def writers_of(self, nest: Any) -> list[int | None]:
        """The step that last wrote to each tensor's memory.

        Whether `contiguous` and `reshape` copy depends on the layout. So two traces can have the
        same ops, and yet differ in which tensors a write changes.
        """
        return [self._writers.get(each.memory) for each in traced_in(nest)]

    def follow(self, op: Operation) -> None:
        trace, name, fills = self._trace, op.name, bool(_FILLS.fullmatch(op.name))
        unread = ("out", "self") if fills else ("out",)  # `self` then gives only its dtype
        read = {key: value for key, value in op.arguments.items() if key not in unread}
        named = map_leaves(lambda x: self.value_of(x) if isinstance(x, Traced) else x, read)
        inputs, outputs = (
            reach.values_in(named),
            [TraceValue(x.shape, x.nbytes) for x in op.results],
        )
        derived = any(value.derived for value in inputs)

        def place(output: TraceValue) -> Lines:
            if op.rule is None and op.traits.draws:
                raise Refusal(RANDOM)
            if not derived:
                return {}
            numbered = named | {"output_number": outputs.index(output)}
            return (op.rule or reach.refuse)(trace, name, numbered, output)

        trace.follow(op.where, inputs, outputs, place)
        broadcasts = fills or op.rule is reach.elementwise
        for tensor, output in zip(op.results, outputs, strict=True):
            if broadcasts and not derived:
                output.level_dims = level_dims(inputs, len(output.shape))
            if any(tensor.memory is each.memory for each in op.written):
                self._write(tensor, output, op.where)
            else:
                self._add(tensor, output)
        trace.writes_in_place |= bool(op.written)
        writers, memories = self.writers_of(read), [each.memory for each in op.results]
        if name in _LAYOUT_OPS:
            self._writers.update(dict.fromkeys(memories, writers[0]))
            return
        if not op.func.is_view:
            self._writers.update(dict.fromkeys(memories, len(trace.steps)))
        signature = [
            _fingerprint(leaf, any_shape=broadcasts or name in ("cat", "stack"))
            for key, value in named.items()
            if not ((derived or broadcasts) and key in _SIZE_ARGUMENTS)
            for leaf in flatten(value)
        ]
        if name == "lift_fresh" and op.first.real.numel() <= SMALL_CONSTANT:
            signature.append(repr(op.first.real.tolist()))
        trace.steps.append(TraceStep(op.where, (name, signature, writers), outputs))

    def _add(self, tensor: Traced, value: TraceValue) -> None:
        """A refused view that comes back to an earlier arrangement must not spoil that one."""
        views = self._views[tensor.memory]
        earlier = views.get(tensor.layout)
        if earlier is None or earlier.refusal or not value.refusal:
            views[tensor.layout] = value

    def _write(self, tensor: Traced, new: TraceValue, where: str) -> None:
        old, views = self.value_of(tensor), self._views[tensor.memory]
        successors = {line: new.lines.get(dim) for dim, line in old.lines.items()}
        for layout, value in views.items():
            view = TraceValue(
                value.shape, value.nbytes, dict(value.lines), value.derived or new.derived
            )
            view.refusal = value.refusal or new.refusal
            if set(value.lines.values()) == set(successors) and len(new.lines) == len(old.lines):
                view.lines = {dim: successors[line] or line for dim, line in value.lines.items()}
            else:
                view.refusal = view.refusal or f"{where} writes into a part of a larger tensor"
            views[layout] = view
        views[tensor.layout] = new


def _fingerprint(leaf: Any, any_shape: bool) -> str:
    if isinstance(leaf, TraceValue):
        return "tensor" if any_shape or leaf.derived else repr(leaf.shape)
    # A model may make a new generator in each call, and its `repr` holds its address.
    return "generator" if isinstance(leaf, torch.Generator) else repr(leaf)
