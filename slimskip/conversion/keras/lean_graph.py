"""Running a Functional model's graph with its dense blocks fused, and no tensor held too long.

Keras holds every layer's result until the model returns, which would leave a plan nothing to save.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from slimskip.backends.algorithms import liveness
from slimskip.backends.frameworks import warn
from slimskip.backends.keras import internals
from slimskip.backends.keras.skips import has_mask
from slimskip.conversion.findings import BITWISE
from slimskip.conversion.keras import graph as graphs
from slimskip.conversion.keras.fusing.parts import Part
from slimskip.conversion.keras.fusing.search import Search
from slimskip.conversion.keras.graph import Functional, Graph, LayerNode, Values
from slimskip.conversion.keras.heads import capture
from slimskip.layers.checks import Mode
from slimskip.layers.keras.dispatch import keras, shortfall, supports

_REORDERS = "it shares a layer with another part, and their order would change"


class LeanGraph:
    """The order in which a graph's fused parts and its remaining calls run."""

    def __init__(self, model: Any, *, bitwise: bool) -> None:
        self._graph = graph = Graph(model)
        self.bitwise = bitwise
        self._reasons = {
            part: BITWISE if bitwise else part.why_not_fused() for part in Search(graph).parts
        }
        while True:
            parts = [part for part, reason in self._reasons.items() if reason is None]
            self._steps = _schedule(graph, parts)
            if not (disturbed := _reordered(self._steps)):
                break
            dropped = [part for part in parts if not disturbed.isdisjoint(part.calls)]
            # If no part calls that layer, it was put off to wait for some part's tap.
            self._reasons |= dict.fromkeys(dropped or parts, _REORDERS)
        self._dying = graphs.last_uses(self._steps, graph.outputs)

    def parts(self) -> Iterator[tuple[Part, str | None]]:
        """Each part, with the reason why a call would not fuse it now."""
        for part in sorted(self._reasons, key=lambda part: part.position):
            yield part, self._reasons[part] or part.why_not_fused() or shortfall("dense")

    def call(
        self, model: Any, mode: Mode, inputs: Any, training: bool | None = None, mask: Any = None
    ) -> Any:
        """In place of `Functional.call`."""
        if cause := self._obstacle(training):
            warn(f"`{model.name}` {cause}, so less memory is saved. Results are unchanged.")
            return Functional.call(model, inputs, training=training, mask=mask)
        flat = internals.standardise_inputs(model)(inputs)
        for tensor, each in zip(flat, keras.tree.flatten(mask), strict=False):
            if each is not None:
                internals.set_mask(tensor, each)
        with graphs.call_context(model):
            if graphs.overrides(training):
                graphs.set_training(model, training)
            outputs = self._run(model, mode, flat)
        return internals.unpack_singleton(keras.tree.pack_sequence_as(model.output, outputs))

    def _obstacle(self, training: bool | None) -> str | None:
        if not self._graph.last_pin:
            return None
        if internals.MODEL_OVERRIDES:
            return "has a call with `training=True`, but got none" if training is None else None
        # Outside `__call__`, an explicit `training=` holds for its own layer alone.
        return None if graphs.has_call_context() else "was run through `call`, not called"

    def _run(self, model: Any, mode: Mode, inputs: Sequence[Any]) -> list[Any]:
        graph, training = self._graph, graphs.get_training(model)
        values: Values = dict(zip(map(id, graph.inputs), inputs, strict=True))
        for step, dying in zip(self._steps, self._dying, strict=True):
            if isinstance(step, LayerNode):
                with capture.around(step):
                    step.run(values, model, training)
            else:
                _run_part(step, model, mode, training, values)
            for key in dying:
                values.pop(key, None)
        if graph.last_pin and not graphs.overrides(training):
            graphs.set_training(model, *graph.last_pin)
        return [values[id(symbol)] for symbol in graph.outputs]


def _run_part(part: Part, model: Any, mode: Mode, training: bool | None, values: Values) -> None:
    x = values[id(part.source)]
    # Keras finds shapes by calling a model on torch's meta device.
    is_real = x is not None and not getattr(x, "is_meta", False) and 0 not in x.shape
    if is_real and not has_mask([x]) and supports("dense"):
        is_given = part.calls[0].graph_has_pins or graphs.overrides(training)
        if results := part.compute(mode, training if is_given else graphs.get_training(model), x):
            values.update(zip(map(id, part.outputs), results, strict=True))
            return
    for call, dying in zip(part.calls, part.dying, strict=True):
        call.run(values, model, training)
        for key in dying:
            values.pop(key, None)


def _schedule(graph: Graph, parts: Sequence[Part]) -> list[Any]:
    """The graph's own order, except that what reads a part's taps waits for the whole part."""
    claimed = {call for part in parts for call in part.calls}
    steps: list[Any] = [*parts, *(call for call in graph.calls if call not in claimed)]
    steps.sort(key=lambda step: step.position)
    makers = {id(symbol): at for at, step in enumerate(steps) for symbol in step.outputs}
    needs = [{makers[id(s)] for s in step.inputs if id(s) in makers} for step in steps]
    return [steps[at] for at in liveness.earliest_first(needs)]


def _reordered(steps: Sequence[Any]) -> set[LayerNode]:
    """The calls of shared layers with state, if `steps` would make them in another order."""
    uses = defaultdict(list)
    for step in steps:
        for call in step.sequence if isinstance(step, Part) else [step]:
            if getattr(call.operation, "non_trainable_variables", None):
                uses[id(call.operation)].append(call)
    return {
        call
        for calls in uses.values()
        if calls != sorted(calls, key=lambda call: call.position)
        for call in calls
    }
