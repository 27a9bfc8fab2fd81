"""Running a Keras model, and the layers inside it, lean.

Those layers are the original's too, so they are changed only for the length of a call, and only
for its thread.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, cast

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.frameworks import warn
from slimskip.backends.keras import internals
from slimskip.conversion.findings import BITWISE, PLAIN_MODE, Finding
from slimskip.conversion.goals import Scope
from slimskip.conversion.keras.graph import functional_of
from slimskip.conversion.keras.lean_graph import Functional, LeanGraph
from slimskip.conversion.keras.stand_ins import StandIns, own_call
from slimskip.conversion.policy import run_step
from slimskip.layers.checks import Mode
from slimskip.layers.keras.dispatch import backend, keras, runs_lean, shortfall

_DEFAULT_BATCH = 32


class Conversion:
    """The plans and the graphs of one converted model. Neither is saved with it."""

    def __init__(self, goal: Goal, *, is_part: bool = False) -> None:
        self.goal, self._is_part = goal, is_part
        self._scopes: weakref.WeakKeyDictionary[Any, Scope] = weakref.WeakKeyDictionary()
        self._graphs: weakref.WeakKeyDictionary[Any, LeanGraph] = weakref.WeakKeyDictionary()
        self._batch_size: int | None = None
        self._largest_batch = 0

    def call(self, model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`stock(model, ...)`, which is the `call` that `model` had, under a plan."""
        if not self._is_lean():
            return stock(model, *args, **kwargs)
        run = self._through_graph if stock is Functional.call else stock
        with StandIns(self._stand_ins(model)):
            return self._planned(model, True, partial(run, model), *args, **kwargs)

    def inside(self, model: Any) -> StandIns:
        """For a method that calls the model's parts itself. Each call of one gets its own plan."""
        return StandIns(self._stand_ins(model) if self._is_lean() else {})

    def check_step(self, model: Any) -> None:
        if not self._scopes and self._is_lean():
            warn(
                f"The `train_step` of `{model.name}` calls neither the model nor a block of it, so "
                "no memory is saved. Move its layers' calls into `call` or into an inner model."
            )

    def fit(self, model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """TensorFlow may trace the step for any batch size, and a budget needs the largest."""
        given = dict(zip(("x", "y", "batch_size"), args, strict=False)) | kwargs
        are_arrays = all(hasattr(x, "shape") for x in keras.tree.flatten(given.get("x")))
        if are_arrays and type(model).train_step is keras.Model.train_step:
            self._batch_size = size = given.get("batch_size") or _DEFAULT_BATCH
            if size > self._largest_batch and self.goal.max_bytes is not None:
                self._largest_batch, model.train_function = size, None
        try:
            return stock(model, *args, **kwargs)
        finally:
            self._batch_size = None

    def plan(self) -> Summary | None:
        """That of the latest step. If parts were planned on their own, that of the largest."""
        plans = [scope.plan for scope in self._scopes.values() if scope.plan]
        return max(plans, key=lambda plan: plan.plain_peak_bytes, default=None)

    def findings(self, model: Any) -> Iterator[Finding]:
        """How the dense blocks would run now, or else how the whole model would."""
        lack, is_plain = shortfall("plan"), self.goal.mode == "plain"
        found = [
            (prefix + part.name, part.kind, reason)
            for prefix, layer in _blocks_in(model)
            if (graph := functional_of(layer)) is not None
            for part, reason in self._graph_of(graph).parts()
        ]
        for name, kind, reason in found or [(model.name, "model", BITWISE * self.goal.bitwise)]:
            if is_plain:
                yield Finding(name, kind, *PLAIN_MODE)
            elif lack:
                yield Finding(name, kind, "plain", lack)
            else:
                yield Finding(name, kind, "fused" if reason is None else "planned", reason or "")

    def _is_lean(self) -> bool:
        return runs_lean(self.goal.mode, "plan")

    def _stand_ins(self, model: Any) -> Mapping[Any, Callable[..., Any]]:
        """An inner plan runs only where no outer one reaches, as in a loop's body."""
        calls = {}
        for _, layer in _blocks_in(model):
            graph = functional_of(layer)
            if graph is not None and getattr(own_call(graph), "__func__", None) is Functional.call:
                calls[graph] = partial(self._through_graph, graph)
            if layer is not model:
                calls[layer] = partial(
                    self._planned, layer, False, calls.get(layer, own_call(layer))
                )
        return calls

    def _through_graph(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._graph_of(model).call(model, cast(Mode, self.goal.mode), *args, **kwargs)

    def _graph_of(self, model: Any) -> LeanGraph:
        graph = self._graphs.get(model)
        if graph is None or graph.bitwise != self.goal.bitwise:
            graph = self._graphs[model] = LeanGraph(model, bitwise=self.goal.bitwise)
        return graph

    def _planned(
        self, layer: Any, is_whole: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        scope = self._scopes.get(layer)
        if scope is None or scope.planner.goal != self.goal:
            warns = is_whole and not self._saves_anyway(layer)
            is_model = is_whole and not self._is_part
            scope = self._scopes[layer] = Scope(
                self.goal, f"`{layer.name}`", warns=warns, is_part=not is_model, is_model=is_model
            )
        scope.batch_size = self._batch_size if is_whole else None
        return run_step(scope, backend, layer, call, args, kwargs)

    def _saves_anyway(self, model: Any) -> bool:
        is_fused = any(finding.path == "fused" for finding in self.findings(model))
        return is_fused or any(map(_saves_by_itself, internals.flatten_layers(model)))


def _saves_by_itself(layer: Any) -> bool:
    """Our other layers read the layers inside them, and must find those unchanged."""
    is_ours = any(cls.__module__.startswith("slimskip.") for cls in type(layer).__mro__)
    return is_ours and not hasattr(layer, "_slimskip_conversion")


def _blocks_in(model: Any) -> Iterator[tuple[str, Any]]:
    """`model` and each layer in it that has layers of its own, with the names that lead there."""
    waiting, seen = [("", model)], {model}
    while waiting:
        yield (found := waiting.pop())
        prefix, layer = found
        seen.add(functional_of(layer))  # a Sequential model lists its graph among its layers
        for inner in reversed(internals.sublayers(layer)):
            if internals.sublayers(inner) and inner not in seen and not _saves_by_itself(inner):
                seen.add(inner)
                waiting.append((f"{prefix}{inner.name}/", inner))
