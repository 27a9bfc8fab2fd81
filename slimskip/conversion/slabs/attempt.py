"""The first try at a kind of step, under recomputing. If that cannot fit, the try is taken back.

A trace runs the user's Python once more. So no model is traced while recomputing meets its budget.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.algorithms import random_streams
from slimskip.backends.algorithms.contents import Contents, within
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay import costs
from slimskip.backends.torch.replay.planned import PlannedTape
from slimskip.backends.torch.replay.traits import Traits, argument, traits_of
from slimskip.layers.goals import BudgetError, Scope
from slimskip.structures import flatten

# The ops that can take much more than they are given.
_LARGE = ("convolution", "_convolution", "upsample", "cat")


class _WatchfulTape(PlannedTape):
    """It stops before an op that would break the budget, and notes how to undo each write."""

    def __init__(self, scope: Scope, model: nn.Module, undo: contextlib.ExitStack) -> None:
        super().__init__(scope.planner, model, scope.on_plan)
        self._max_bytes, self._undo = scope.planner.goal.max_bytes or 0, undo
        self._made = weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types or (traits := traits_of(op)).is_view:
            return super().__torch_dispatch__(op, types, args, kwargs)
        given = _dense((args, kwargs))
        self._prepare_undo(traits, args, kwargs or {})
        if traits.name.startswith(_LARGE) and not self._fits(traits, args, kwargs or {}, given):
            raise BudgetError
        result = super().__torch_dispatch__(op, types, args, kwargs)
        old = {x.untyped_storage() for x in given}
        self._made.update({x.untyped_storage() for x in _dense(result)} - old)
        return result

    def _fits(self, traits: Traits, args: Any, kwargs: Any, given: list[Tensor]) -> bool:
        def blank(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return list(map(blank, x))
            return torch.empty_like(x, device="meta") if torch.is_tensor(x) else x

        try:
            made = _dense(traits.run(*blank(args), **kwargs))
            scratch = costs.cost_of(traits, args, given, made).scratch
        except (RuntimeError, TypeError):  # the real op has the better message
            return True
        alive = sum(each.nbytes() for each in self._made)
        return alive + sum(each.nbytes for each in made) + scratch <= self._max_bytes

    def _prepare_undo(self, traits: Traits, args: Any, kwargs: Any) -> None:
        places = (*traits.writes, *traits.statistics)
        for tensor in _dense([argument(place, args, kwargs) for place in places]):
            if tensor.untyped_storage() not in self._made:
                self._undo.callback(_put_back, tensor, tensor.clone())
        if traits.generator and (own := argument(traits.generator, args, kwargs)) is not None:
            self._undo.callback(own.set_state, own.get_state())


internals.hide_from_compiler(_WatchfulTape.__torch_dispatch__)


def _dense(nest: Any) -> list[Tensor]:
    plain = (x for x in flatten(nest) if type(x) in (Tensor, nn.Parameter))
    return [x for x in plain if x.layout == torch.strided and not x.is_nested]


def _put_back(tensor: Tensor, old: Tensor) -> None:
    tensor.data.copy_(old)


def _point_back(tensor: Tensor, old: Tensor) -> None:
    if tensor.untyped_storage() is not old.untyped_storage():
        tensor.data = old


def _held_by(model: nn.Module, arguments: Any) -> list[Any]:
    """The Python objects that a step is likely to change."""
    (args, kwargs), attributes = arguments, [vars(each) for each in model.modules()]
    own = (value for each in attributes for value in each.values())
    return attributes + within([*own, *args, *kwargs.values()], through_objects=True)


@contextlib.contextmanager
def undoing(
    model: nn.Module, arguments: Any, device: torch.device
) -> Iterator[contextlib.ExitStack]:
    """At its end Python's state and all random generators go back, unless the stack is emptied."""
    held = _held_by(model, arguments)
    generators = [*random_streams.GLOBAL_GENERATORS, *filter(random_streams.is_generator, held)]
    with contextlib.ExitStack() as undo:
        undo.callback(Contents(held).restore)
        for tensor in _dense(list(filter(torch.is_tensor, held))):  # `.data = ...` is not an op
            undo.callback(_point_back, tensor, tensor.data)
        for stream in map(random_streams.stream_of, generators):
            undo.callback(stream.put, stream.before)
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type not in ("cpu", "meta"):
            module = torch.get_device_module(device)
            undo.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield undo


def attempt(
    scope: Scope, model: nn.Module, run: Callable[..., Any], arguments: Any, device: torch.device
) -> list[Any]:
    """The result in a list, or nothing if recomputing cannot meet the budget."""
    args, kwargs = arguments
    with undoing(model, arguments, device) as undo:
        try:
            with _WatchfulTape(scope, model, undo):
                result = run(*args, **kwargs)
        except BudgetError:
            return []
        except BaseException:
            undo.pop_all()
            raise
        undo.pop_all()
        return [result]
