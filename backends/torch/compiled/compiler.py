"""The user's backend, wrapped so that the graphs that it compiles follow a plan."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from torch import fx, nn

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.torch.compiled import internals
from slimskip.backends.torch.compiled.graphs import CompiledGraph
from slimskip.backends.torch.compiled.heads import split_at_head

# For each traced graph, the uncompiled rest from its head on, or None if it has no head.
_tails: "weakref.WeakKeyDictionary[fx.GraphModule, Any]" = weakref.WeakKeyDictionary()


class Owner(Protocol):
    """The calls of converted models that one traced graph holds."""

    @property
    def is_part(self) -> bool: ...

    def goal_for(self, weights: Sequence[nn.Parameter]) -> Goal: ...

    def on_plan(self, plan: Summary) -> None: ...

    def run(self, call: Callable[[], Any], weights: Sequence[nn.Parameter], on_tape: bool) -> Any:
        """`on_tape`: the call is more than one planned graph, so a tape has to add up its parts."""


@dataclass
class UnderTape:
    """For graphs that are parts of a taped step. `goal` is None in a region.

    The compiler keeps the code of unequal backends apart, so no call without a tape gets this code.
    """

    backend: Any = field(compare=False)
    goal: Goal | None
    original: Any = field(init=False)

    def __post_init__(self) -> None:
        self.original = internals.innermost_backend(self.backend)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        return _compile(partial(self.backend, **options), module, inputs, self.goal, None)[0]


internals.expect_a_mode_for(UnderTape)


@dataclass
class Claimed:
    """For one graph, which holds whole calls of converted models.

    Without a `backend` the graph's ops run one by one, under the same plan as uncompiled code.
    """

    backend: Any
    owner: Owner

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        owner = self.owner
        places = [at for at, each in enumerate(inputs) if isinstance(each, nn.Parameter)]
        goal = owner.goal_for([inputs[at] for at in places])
        compiled, whole = _compile(self.backend, module, inputs, goal, owner)
        if whole is not None and whole.has_backward:
            whole.on_plan = owner.on_plan

        def run(*args: Any) -> Any:
            return owner.run(partial(compiled, *args), [args[at] for at in places], whole is None)

        return run


def _compile(
    backend: Any, module: fx.GraphModule, inputs: Any, goal: Goal | None, owner: Owner | None
) -> tuple[Callable[..., Any], CompiledGraph | None]:
    """The compiled code, and its one graph if that is all of it.

    DDP splits a graph into several, and a backend that only runs the ops gives none.
    """
    if backend is None:
        return module.forward, None
    if module not in _tails:  # torch may compile a graph again, for special sizes
        _tails[module] = None if goal is None or goal.bitwise else split_at_head(module)
    tail = _tails[module]
    whole: list[CompiledGraph] = []

    def compile_aot(aot: Any, part: Any, part_inputs: Any, **options: Any) -> Any:
        is_alone = owner is not None and tail is None and part is module
        is_part = owner is None or owner.is_part or not is_alone
        graph = CompiledGraph(goal, is_part=is_part, is_alone=is_alone)
        if is_alone:
            whole.append(graph)
        return graph.compile(aot, part, part_inputs, **options)

    with internals.compiling_with(compile_aot):
        compiled = backend(module, inputs)
    if tail is None:
        return compiled, next(iter(whole), None)
    return lambda *args: tail(*args, *compiled(*args)), None


def owner_of_traced_graph(new_owner: Callable[[], Owner], compiles: bool) -> Owner | None:
    """Of the graph that is being traced now. None if it is part of a taped step."""
    graph = internals.present_tracer().output
    backend = internals.graph_backend(graph)
    if isinstance(internals.innermost_backend(backend), UnderTape):
        return None
    if not isinstance(backend, Claimed):
        backend = Claimed(backend if compiles else None, new_owner())
        internals.graph_backend.set(graph, backend)
    return backend.owner
