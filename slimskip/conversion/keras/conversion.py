"""Running a Keras model, and the layers inside it, lean.

Those layers are the original's too, so they are changed only for the length of a call, and only
for its thread.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, cast

from slimskip.backends.algorithms.budget_corrections import compiled_within
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.frameworks import warn
from slimskip.backends.interface import CompiledStep
from slimskip.backends.keras import internals
from slimskip.conversion.findings import BITWISE, PLAIN_MODE, Finding, Path
from slimskip.conversion.keras import traced_budget
from slimskip.conversion.keras.graph import Functional, functional_of
from slimskip.conversion.keras.heads.planner import HeadPlanner
from slimskip.conversion.keras.heads.sizes import DEFAULT_BATCH
from slimskip.conversion.keras.heads.step import Step, current_step
from slimskip.conversion.keras.lean_graph import LeanGraph
from slimskip.conversion.keras.recurrent import RecurrentLayers, is_recurrent
from slimskip.conversion.keras.stand_ins import StandIns, overridden, own_method
from slimskip.conversion.policy import run_step
from slimskip.conversion.scope import Scope
from slimskip.layers.checks import Mode
from slimskip.layers.keras.dispatch import backend, keras, runs_lean, shortfall


class Conversion:
    """The plans and the graphs of one converted model. Neither is saved with it.

    `call`, `step` and `fit` each replace a method of the model, which they get as `stock`.
    """

    def __init__(self, goal: Goal, *, is_part: bool = False) -> None:
        self.goal, self._is_part = goal, is_part
        self._scopes: weakref.WeakKeyDictionary[Any, Scope] = weakref.WeakKeyDictionary()
        self._graphs: weakref.WeakKeyDictionary[Any, LeanGraph] = weakref.WeakKeyDictionary()
        self._recurrent = RecurrentLayers()
        self._heads: dict[str, list[Finding]] = {}  # of the latest step of each kind
        self._batch_size: int | None = None
        self._largest_batch = 0
        self._aim: int | None = None  # stands in for the budget while a compiled step is traced
        self._name = object()  # under which the model's parts share a budget

    def call(self, model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The model's forward pass, under a plan."""
        if not self._is_lean():
            return stock(model, *args, **kwargs)
        return backend.between_graphs(self._lean_call, model.name)(model, stock, args, kwargs)

    def _lean_call(self, model: Any, stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        run = partial(self._through_graph if stock is Functional.call else stock, model)
        scope = self._scope_of(model, is_outermost=True)
        step = current_step(model)
        scope.is_alone = step is not None and not overridden(model, step.method)
        with self.inside(model):
            if step:
                return step.forward(scope, run, args, kwargs)
            return run_step(scope, backend, model, run, args, kwargs)

    def step(
        self, model: Any, method: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """`train_step` or `test_step`, which may do without the logits."""
        if backend.compiled_heads is None or not self._is_lean():
            return stock(model, *args, **kwargs)

        def run(*args: Any) -> Any:
            step = Step(model, method, args[0] if args else None)
            with step.running():
                result = stock(model, *args, **kwargs)
            self._heads[method] = list(step.findings.values())
            return result

        is_measured = method == "train_step" and len(args) == 1 and self.goal.max_bytes is not None
        make = backend.compiled_step(args[0]) if is_measured else None
        compiled = make and self._compiled_step(model, partial(make, run, args[0]))
        return compiled.run() if compiled else run(*args)

    def make_train_function(self, model: Any, stock: Callable[..., Any], force: bool) -> None:
        is_new = force or model.train_function is None
        stock(model, force)
        is_traced = backend.traces_steps and not model.run_eagerly
        is_simple = is_traced and model.steps_per_execution == 1 and not _is_distributed(model)
        if is_new and is_simple and self.goal.max_bytes is not None:
            traced_budget.trace_for_each_shape(model, partial(stock, model, True))

    def _compiled_step(self, model: Any, make: Callable[[], CompiledStep]) -> CompiledStep | None:
        """One that keeps the budget by the compiler's own count. None if that does not tell."""

        def trace(aim: int) -> tuple[CompiledStep, Summary | None]:
            self._aim = aim
            try:
                return make(), self.plan()
            finally:
                self._aim = None

        assert backend.memory is not None
        scope = self._scope_of(model, is_outermost=True)
        scope.is_alone = True
        scope.begin_call(backend.memory, model)
        self._scopes.clear()
        found = compiled_within(scope.planner.goal.max_bytes or 0, trace)
        self._scopes.clear()
        if found is None:
            return None
        self._scopes[model] = scope
        scope.on_plan(found[1], False)
        return found[0]

    @contextlib.contextmanager
    def inside(self, model: Any) -> Iterator[None]:
        """Meanwhile the model's parts run lean. One that no plan covers gets its own."""
        blocks = [layer for _, layer in _blocks_in(model)] if self._is_lean() else []
        calls = StandIns(self._stand_ins(model, blocks))
        with calls, self._recurrent.in_segments(blocks, self.goal):
            yield

    def warn_if_nothing_was_planned(self, model: Any) -> None:
        if not self._scopes and self._is_lean():
            warn(
                f"The `train_step` of `{model.name}` calls neither the model nor a block of it, so "
                "no memory is saved. Move its layers' calls into `call` or into an inner model."
            )

    def fit(self, model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """TensorFlow may trace the step for any batch size, and a budget needs the largest."""
        given = dict(zip(("x", "y", "batch_size"), args, strict=False)) | kwargs
        are_arrays = all(hasattr(x, "shape") for x in keras.tree.flatten(given.get("x")))
        is_usual = stock.__module__.startswith("keras")  # a user's own may batch in any way
        if are_arrays and is_usual and not overridden(model, "train_step"):
            self._batch_size = size = given.get("batch_size") or DEFAULT_BATCH
            if size > self._largest_batch and self.goal.max_bytes is not None:
                self._largest_batch, model.train_function = size, None
        if (scope := self._scopes.get(model)) and scope.goal.is_automatic and backend.memory:
            planner = scope.planner
            scope.begin_call(backend.memory, model)
            if scope.planner is not planner:  # the free memory has changed since the trace
                model.train_function = None
        try:
            return stock(model, *args, **kwargs)
        finally:
            self._batch_size = None

    def plan(self) -> Summary | None:
        return Scope.latest_plan(self._scopes.values())

    def findings(self, model: Any) -> Iterator[Finding]:
        """How the dense blocks, or else the whole model, would run now, and how the heads ran."""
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
        for prefix, layer in () if is_plain or lack else _blocks_in(model):
            if is_recurrent(layer):
                reason = self._recurrent.why_not_in_segments(layer, self.goal)
                path: Path = "planned" if reason else "segmented"
                yield Finding(prefix[:-1] or layer.name, "recurrent layer", path, reason or "")
        if not is_plain:
            yield from self._heads.get("train_step") or self._heads.get("test_step", [])

    def _is_lean(self) -> bool:
        return runs_lean(self.goal.mode, "plan")

    def _stand_ins(self, model: Any, blocks: list[Any]) -> Mapping[Any, Callable[..., Any]]:
        """A lean `call` for each inner block, whose plan serves where the model's cannot reach.

        That is so in a loop's body, and if the model's own method calls the block.
        """
        calls = {}
        for layer in blocks:
            graph = functional_of(layer)
            runs = None if graph is None else getattr(own_method(graph), "__func__", None)
            if runs is Functional.call:
                calls[graph] = partial(self._through_graph, graph)
            if layer is not model:
                calls[layer] = partial(self._planned, layer, calls.get(layer, own_method(layer)))
        return calls

    def _through_graph(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._graph_of(model).call(model, cast(Mode, self.goal.mode), *args, **kwargs)

    def _graph_of(self, model: Any) -> LeanGraph:
        graph = self._graphs.get(model)
        if graph is None or graph.bitwise != self.goal.bitwise:
            graph = self._graphs[model] = LeanGraph(model, bitwise=self.goal.bitwise)
        return graph

    def _planned(self, layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scope = self._scope_of(layer, is_outermost=False)
        run = backend.between_graphs(run_step, layer.name)
        return run(scope, backend, layer, call, args, kwargs)

    def _scope_of(self, layer: Any, *, is_outermost: bool) -> Scope:
        scope = self._scopes.get(layer)
        aim = self._aim
        goal = self.goal if aim is None else self.goal._replace(max_bytes=aim, is_automatic=False)
        if scope is None or scope.goal != goal:
            warns = is_outermost and not self._saves_anyway(layer)
            is_model = is_outermost and not self._is_part
            scope = self._scopes[layer] = Scope(
                goal,
                f"`{layer.name}`",
                warns=warns,
                is_part=not is_model,
                is_model=is_model,
                part_of=None if is_outermost else self._name,
            )
            if is_model and backend.compiled_heads is not None:
                scope.planner = HeadPlanner(goal)
        scope.batch_size = self._batch_size if is_outermost else None
        scope.is_measured = aim is not None
        return scope

    def _saves_anyway(self, model: Any) -> bool:
        """Whether it saves memory even if its plan does not."""
        is_fused = any(finding.path == "fused" for finding in self.findings(model))
        return is_fused or any(map(_saves_by_itself, internals.flatten_layers(model)))


def _is_distributed(model: Any) -> bool:
    return bool(model.distribute_strategy.num_replicas_in_sync > 1)


def _saves_by_itself(layer: Any) -> bool:
    """Whether it is a layer of slimskip's. Those read their inner layers, so get no stand-ins."""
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
