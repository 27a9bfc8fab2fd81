"""Entering the ops of a traced call into a recording."""

import functools
from collections.abc import Sequence
from typing import Any

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import devices, internals
from slimskip.backends.tensorflow.ops import recurrent, traits
from slimskip.backends.tensorflow.planning import copies, custom_gradients, inner_graphs, own_passes
from slimskip.backends.tensorflow.planning.recording import Recording, TapedOp
from slimskip.backends.tensorflow.tensors import differentiable
from slimskip.backends.tensorflow.tracing.graph import GraphReader
from slimskip.backends.tensorflow.values import Value

MOST_OF_AN_ACTIVATION = 3  # its result, its argument and one setting


class GraphRecorder(GraphReader):
    """Enters a graph's ops into a recording, and follows where gradients will be wanted."""

    def __init__(
        self,
        recording: Recording,
        shapes: copies.LikelyShapes,
        results: Sequence[Tensor],
        inert: set[int],
        taping: bool,
    ) -> None:
        super().__init__(self._shape, lambda value: self._want(recording.add_input(value)))
        self._recording, self._shapes, self._inert, self._taping = recording, shapes, inert, taping
        self._results = set(map(id, results))
        self._wanted: set[Value] = set()
        self._placement = devices.Placement()

    def _shape(self, tensor: Tensor) -> Sequence[int]:
        return () if self._is_handed_on_unused(tensor) else self._shapes.of(tensor)

    def _is_handed_on_unused(self, tensor: Tensor) -> bool:
        is_used = id(tensor) in self._results or tensor.op.type != "IdentityN" or tensor.consumers()
        return not is_used

    def _want(self, value: Value) -> None:
        has_gradient = differentiable(value) or value.dtype in traits.HANDLES
        if id(value.identity) in self._inert or not has_gradient:
            return
        if not self._taping or internals.is_recorded([value.identity]):
            self._wanted.add(value)

    def held_by(self, op: Any) -> list[Value]:
        """A custom gradient is an op that hands on its results, and then its arguments, unused."""
        if op.type != "IdentityN":
            return [self.value_of(tensor) for tensor in op.inputs]
        pairs = zip(op.inputs, op.outputs, strict=True)
        return [self.value_of(given) for given, same in pairs if self._is_handed_on_unused(same)]

    def add_as(self, kind: str, inputs: list[Value], outputs: list[Value], run: Any) -> TapedOp:
        """An op that the graph does not show as such."""
        wanted = [value in self._wanted for value in inputs]
        for value in outputs if any(wanted) else ():
            self._want(value)
        return self._recording.add(kind, (), inputs, outputs, wanted, run, None)

    def hide(self, source: Any) -> TapedOp:
        """An op that a layer has taken over already."""
        op = self.read(source)
        taped = self.add_as(traits.HIDDEN, op.inputs, op.outputs, traits.RECOMPUTES_ITSELF)
        self._recording.pin(taped.inputs, traits.RECOMPUTES_ITSELF)
        return taped

    def _add_custom(self, source: Any, call: custom_gradients.CustomCall) -> TapedOp:
        inputs, count = list(map(self.value_of, call.inputs)), len(call.arguments)
        outputs = self.read(source).outputs[: len(call.results)]
        wanted = [at < count and x in self._wanted for at, x in enumerate(inputs)]
        for value in outputs if any(wanted) else ():
            self._want(value)
        run = functools.partial(_custom_again, source, count, len(outputs))
        device = self._placement.of(source.device)
        return self._recording.add(
            traits.CUSTOM, (), inputs, outputs, wanted, run, device, custom=call.gradient
        )

    def _add_own_pass(self, source: Any, declared: own_passes.Declaration) -> TapedOp:
        op, (_, count, footprint) = self.read(source), declared
        inputs, outputs = op.inputs[count:], op.outputs[:count]
        wanted = [value in self._wanted for value in inputs]
        for value in outputs if any(wanted) else ():
            self._want(value)
        size, device = footprint(self._shapes.of), self._placement.of(source.device)
        return self._recording.add_own_pass(inputs, outputs, wanted, size, device)

    def add(self, source: Any) -> TapedOp:
        if call := custom_gradients.call_in_graph(source):
            return self._add_custom(source, call)
        if declared := own_passes.declaration_of(source):
            return self._add_own_pass(source, declared)
        op = self.read(source)
        kind, inputs, outputs = op.kind, op.inputs, op.outputs
        run: Any = traits.why_not_pure(kind) or functools.partial(copies.copy_of, source)
        flowing, passed_on = inputs, []
        if kind == "IdentityN" and custom_gradients.is_custom(source):
            flowing = self.held_by(source)
            if len(inputs) > MOST_OF_AN_ACTIVATION:  # its ops may be many, or work in place
                run, passed_on, inputs = traits.HOLDS_IT, inputs, flowing
        wanted = [kind != "StopGradient" and x in flowing and x in self._wanted for x in inputs]
        for value in outputs if any(wanted) or kind == "Placeholder" else ():
            self._want(value)
        if self._wanted.isdisjoint(outputs):
            wanted = [False] * len(inputs)
        attrs = op.flat_attrs if (callable(run) and inputs) or kind in recurrent.KINDS else ()
        # An unplaced view is made where its tensor is.
        is_unplaced = kind in traits.VIEWS and not source.device
        device = None if is_unplaced else self._placement.of(source.device)
        taped = self._recording.add(kind, attrs, inputs, outputs, wanted, run, device, passed_on)
        if custom_gradients.is_unknown(source):
            self._recording.allow_for_unknown_gradient(taped)
        elif traits.runs_functions(kind) and any(wanted) and self._recording.has_budget:
            kept = inner_graphs.kept_bytes(source, self._shapes.of)
            self._recording.allow_for_unknown_gradient(taped, kept)
        return taped


def _custom_again(op: Any, arguments: int, results: int, inputs: list[Tensor]) -> Sequence[Tensor]:
    """A second derivative must find the custom gradient in the copy too."""
    given = [*inputs[arguments : arguments + results], *inputs[:arguments]]
    return copies.copy_of(op, given)[:results]
