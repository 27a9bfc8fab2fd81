"""A Functional model that runs its own graph lean.

The graph and the layers are the original's, untouched. So the weights' order, their files and the
config are the original's too, and the stored format adds only this class's name and `mode`. What
to fuse or replay is worked out again from the graph whenever a model is made or loaded.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from slimskip.backends.algorithms import liveness
from slimskip.backends.frameworks import warn_of_plain_mode
from slimskip.backends.keras import internals
from slimskip.backends.keras.skips import has_mask
from slimskip.layers.checks import Mode, check_mode
from slimskip.layers.conversion_findings import PLAIN_MODE, Finding
from slimskip.layers.keras.converted import graph as graphs
from slimskip.layers.keras.converted.graph import Call, Graph, Values
from slimskip.layers.keras.converted.parts import Part
from slimskip.layers.keras.converted.search import Search
from slimskip.layers.keras.dispatch import backend, keras, supports
from slimskip.layers.keras.stock import alteration

Functional = internals.functional_class()


@keras.saving.register_keras_serializable(package="slimskip")
class ConvertedModel(Functional):  # type: ignore[valid-type, misc]
    """What `slimskip.convert` returns for a Keras model. `mode` is read on every call."""

    # With no other signature does every version of Keras save and load a subclass as a graph.
    def __init__(self, *args: Any, mode: Mode = "lean", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.mode = check_mode(mode)
        self._lean = LeanGraph(self)

    @classmethod
    def over(cls, model: Any, mode: Mode) -> "ConvertedModel":
        """A model with the graph and the layers of `model`."""
        graph = graphs.functional_of(model)
        lean = cls(graph.input, graph.output, model.name, mode=mode)
        # The setters would reach into the layers, which are the original's too.
        internals.own_trainable.set(lean, model.trainable)
        internals.own_policy.set(lean, model.dtype_policy)
        return lean

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if not self._runs_lean(training):
            return super().call(inputs, training=training, mask=mask)
        flat = internals.standardise_inputs(self)(inputs)
        for tensor, each in zip(flat, keras.tree.flatten(mask), strict=False):
            if each is not None:
                internals.set_mask(tensor, each)
        with graphs.call_context(self):
            if graphs.overrides(training):
                graphs.set_training(self, training)
            outputs = self._lean.run(self, flat)
        return internals.unpack_singleton(keras.tree.pack_sequence_as(self.output, outputs))

    def _runs_lean(self, training: bool | None) -> bool:
        if check_mode(self.mode) == "plain" or backend.exporting():
            return False
        cause = None
        if self._lean.graph.last_pin and internals.MODEL_OVERRIDES:
            cause = training is None and "has a call with `training=True`, but got none"
        elif self._lean.graph.last_pin:
            # Outside `__call__`, an explicit `training=` holds for its own layer alone.
            cause = not graphs.has_call_context() and "was run through `call`, not called"
        if cause:
            warn_of_plain_mode(f"`{self.name}` {cause}")
        return not cause and (backend.dense is not None or supports("skips"))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mode": self.mode}


class LeanGraph:
    """The order in which a graph's parts and its remaining calls run."""

    def __init__(self, model: Any) -> None:
        self.graph = graph = Graph(model)
        # A nested model stays in the graph, and a converted twin is called in its place.
        self._twins: dict[int, ConvertedModel] = {}
        self._nested: list[tuple[int, Finding | ConvertedModel]] = []
        for call in {id(call.operation): call for call in graph.calls}.values():
            self._look_inside(call)
        search = Search(graph, [call for call in graph.calls if id(call.operation) in self._twins])
        self.parts, self._left = search.parts, search.left
        self.steps = _schedule(graph, self.parts)
        while disturbed := _reordered(self.steps):
            reason = "it shares a layer with another part, and their order would change"
            dropped = [part for part in self.parts if not disturbed.isdisjoint(part.calls)]
            dropped = dropped or self.parts  # the shared layer waits for a tap of one of them
            self._left += [(p.position, Finding(p.name, p.kind, "left", reason)) for p in dropped]
            self.parts = [part for part in self.parts if part not in dropped]
            self.steps = _schedule(graph, self.parts)
        self._dying = graphs.last_uses(self.steps, graph.outputs)

    def _look_inside(self, call: Call) -> None:
        inner = call.operation
        if not isinstance(inner, keras.Model):
            return
        if reason := why_closed(inner):
            self._nested.append((call.position, Finding(inner.name, "model", "left", reason)))
            return
        twin = ConvertedModel.over(inner, "lean")
        self._nested.append((call.position, twin))
        if twin._lean.parts or twin._lean._twins:
            self._twins[id(inner)] = twin

    def findings(self, mode: Mode, prefix: str = "") -> Iterator[Finding]:
        found: list[tuple[int, Any]] = [*self._left, *self._nested]
        for part in self.parts:
            path, reason = PLAIN_MODE if mode == "plain" else part.explain()
            found.append((part.position, Finding(part.name, part.kind, path, reason)))
        for _, item in sorted(found, key=lambda pair: pair[0]):
            if isinstance(item, Finding):
                yield item._replace(name=prefix + item.name)
            else:
                yield from item._lean.findings(mode, f"{prefix}{item.name}/")

    def run(self, model: Any, inputs: Sequence[Any]) -> list[Any]:
        training = graphs.get_training(model)
        values: Values = dict(zip(map(id, self.graph.inputs), inputs, strict=True))
        for step, dying in zip(self.steps, self._dying, strict=True):
            if isinstance(step, Call):
                twin = self._twins.get(id(step.operation))
                if twin is not None:
                    twin.mode = model.mode
                step.run(values, model, training, twin)
            else:
                _run_part(step, model, training, values)
            for key in dying:
                values.pop(key, None)
        if self.graph.last_pin and not graphs.overrides(training):
            graphs.set_training(model, *self.graph.last_pin)
        return [values[id(symbol)] for symbol in self.graph.outputs]


def why_closed(model: Any) -> str | None:
    """Why `model`'s graph cannot be run in place of calling it."""
    stock_calls = (Functional.call, keras.Sequential.call, ConvertedModel.call)
    if graphs.functional_of(model) is None:
        built = not isinstance(model, keras.Sequential)
        return "it is subclassed, and so has no graph" if built else "it has no input shape yet"
    if type(model).call not in stock_calls:
        return f"{type(model).__name__} overrides `call`"
    return f"it {odd}" if (odd := alteration(model)) else None


def _run_part(part: Part, model: Any, training: bool | None, values: Values) -> None:
    inputs = [values[id(symbol)] for symbol in part.sources]
    masked = has_mask(inputs)
    if masked:
        warn_of_plain_mode(f"`{part.name}` was given a Keras mask")
    # Keras finds shapes by calling a model on torch's meta device.
    if masked or any(x is None or getattr(x, "is_meta", False) or 0 in x.shape for x in inputs):
        for call in part.calls:
            call.run(values, model, training)
        return
    if not part.calls[0].steered and not graphs.overrides(training):
        training = graphs.get_training(model)
    results = part.compute(model.mode, training, inputs)
    values.update(zip(map(id, part.outputs), results, strict=True))


def _schedule(graph: Graph, parts: Sequence[Part]) -> list[Any]:
    """Keep the graph's order, but that readers of a part's taps wait for the whole part."""
    claimed = {call for part in parts for call in part.calls}
    steps: list[Any] = [*parts, *(call for call in graph.calls if call not in claimed)]
    steps.sort(key=lambda step: step.position)
    makers = {id(symbol): at for at, step in enumerate(steps) for symbol in step.outputs}
    needs = [{makers[id(s)] for s in step.inputs if id(s) in makers} for step in steps]
    return [steps[at] for at in liveness.earliest_first(needs)]


def _reordered(steps: Sequence[Any]) -> set[Call]:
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
