"""Whether recomputing would meet a budget, found before the step runs and without its Python."""

import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.structures import flatten, rebuild
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.planned import PlannedTape
from slimskip.backends.torch.tracing.following import Call


class _Name(int):
    """Stands for a tensor."""


class _Op(NamedTuple):
    func: Any
    arguments: Any
    results: list[_Name]
    tracks: bool


class Script:
    """The ops of a step as they were called, and the moments at which it let go of each tensor."""

    def __init__(self) -> None:
        self._events: list[_Op | _Name] = []
        self._real: dict[_Name, Tensor] = {}
        self._names, self._numbers = WeakIdKeyDictionary(), itertools.count()
        self._watches: list[weakref.finalize[Any, Any]] = []

    def stand_for(self, fake: Tensor, real: Tensor) -> None:
        self._names[fake] = self._name_of(real)

    def _name_of(self, tensor: Tensor) -> _Name:
        if tensor not in self._names:
            self._names[tensor] = name = _Name(next(self._numbers))
            self._real[name] = tensor
        return self._names[tensor]  # type: ignore[no-any-return]

    def add(self, call: Call) -> None:
        given = call.args, call.kwargs
        names = (self._name_of(x) if torch.is_tensor(x) else x for x in flatten(given))
        arguments = rebuild(given, names)
        for tensor in call.tensors:
            if tensor not in self._names:
                self._names[tensor] = name = _Name(next(self._numbers))
                self._watches.append(weakref.finalize(tensor, self._events.append, name))
        results = [self._names[tensor] for tensor in call.tensors]
        self._events.append(_Op(call.func, arguments, results, torch.is_grad_enabled()))

    def end(self) -> None:
        """What is alive now outlives the forward pass."""
        for watch in self._watches:
            watch.detach()

    def plan(self, goal: Goal) -> Summary | None:
        """The plan that recomputing would follow. None if the step keeps nothing for backward."""
        mode, plans = internals.fake_mode(), []
        held = {name: mode.from_tensor(_leaf(x)) for name, x in self._real.items()}
        tape = PlannedTape(Planner(goal), None, lambda plan, _: plans.append(plan))
        with internals.without_autocast(), mode, tape:
            for event in self._events:
                if isinstance(event, _Op):
                    _perform(event, held)
                else:
                    held.pop(event, None)
        return next(iter(plans), None)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_leaf else tensor.detach().requires_grad_()


def _perform(op: _Op, held: dict[_Name, Tensor]) -> None:
    leaves = (held[x] if isinstance(x, _Name) else x for x in flatten(op.arguments))
    args, kwargs = rebuild(op.arguments, leaves)
    with torch.set_grad_enabled(op.tracks):
        results = [x for x in flatten(op.func(*args, **kwargs)) if torch.is_tensor(x)]
    held.update(zip(op.results, results, strict=False))
