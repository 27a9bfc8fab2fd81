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
from slimskip.backends.structures import flatten
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops import costs
from slimskip.backends.torch.ops.traits import Traits, argument, traits_of
from slimskip.backends.torch.replay.planned import PlannedTape
from slimskip.conversion.goals import BudgetError, Scope
from slimskip.conversion.torch.slabs.variables import variables_of

_META = torch.device("meta")


class _WatchfulTape(PlannedTape):
    """It stops before any op that would break the budget, and notes how to undo each write."""

    def __init__(self, scope: Scope, model: nn.Module, undo: contextlib.ExitStack) -> None:
        super().__init__(scope.planner, model, scope.on_plan)
        self._max_bytes, self._undo = scope.planner.goal.max_bytes or 0, undo
        self._made = weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types or (traits := traits_of(op)).is_view:
            return super().__torch_dispatch__(op, types, args, kwargs)
        given = _dense((args, kwargs))
        self._prepare_undo(traits, args, kwargs or {})
        device = (kwargs or {}).get("device") or _device_of(given)
        self._check_room(device, _foresee(traits, args, kwargs or {}, given))
        result = super().__torch_dispatch__(op, types, args, kwargs)
        old = {x.untyped_storage() for x in given}
        self._made.update({x.untyped_storage() for x in _dense(result)} - old)
        self._check_room(device, 0)  # some ops cannot be foreseen
        return result

    def _check_room(self, device: torch.device, needed: int) -> None:
        """Each device has the whole budget."""
        here = (each for each in self._made if _is_same(each.device, device))
        if sum(each.nbytes() for each in here) + needed > self._max_bytes:
            raise BudgetError

    def _prepare_undo(self, traits: Traits, args: Any, kwargs: Any) -> None:
        places = (*traits.writes, *traits.statistics)
        for tensor in _dense([argument(place, args, kwargs) for place in places]):
            if tensor.untyped_storage() not in self._made:
                self._undo.callback(_put_back, tensor, tensor.clone())
        if traits.generator and (own := argument(traits.generator, args, kwargs)) is not None:
            self._undo.callback(own.set_state, own.get_state())


internals.hide_from_compiler(_WatchfulTape.__torch_dispatch__)


def _foresee(traits: Traits, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> int:
    """The bytes that an op is about to take, from a run on tensors without data. 0 if unknown."""
    if traits.is_foreign or len(given) != sum(map(torch.is_tensor, flatten((args, kwargs)))):
        return 0  # such an op or tensor may have effects even without data

    def blank(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(blank, x))
        if isinstance(x, Tensor):
            return torch.empty_like(x, device=_META)
        return _META if isinstance(x, torch.device) else x

    if not given and not kwargs.get("device"):
        return 0  # nothing would keep it off the default device
    try:
        with internals.without_dispatch_modes():
            blanks, options = blank(args), {name: blank(x) for name, x in kwargs.items()}
            made = _dense(traits.run(*blanks, **options))
            scratch = costs.cost_of(traits, args, given, made).scratch
    except Exception:  # it needs data, or else the real op has the better message
        return 0
    old = {x.untyped_storage() for x in _dense((blanks, options))}
    return scratch + sum(each.nbytes() for each in {x.untyped_storage() for x in made} - old)


def _device_of(given: list[Tensor]) -> torch.device:
    """An op on an accelerator may also read a scalar or an index on the CPU."""
    return next((x.device for x in given if not x.is_cpu), torch.device("cpu"))


def _is_same(own: torch.device, wanted: torch.device) -> bool:
    return own.type == wanted.type and wanted.index in (None, own.index)


def _dense(nest: Any) -> list[Tensor]:
    plain = (x for x in flatten(nest) if type(x) in (Tensor, nn.Parameter))
    return [x for x in plain if x.layout == torch.strided and not x.is_nested]


def _put_back(tensor: Tensor, old: Tensor) -> None:
    tensor.data.copy_(old)


def _point_back(tensor: Tensor, old: Tensor) -> None:
    if tensor.untyped_storage() is not old.untyped_storage():
        tensor.data = old


def _held_by(model: nn.Module, arguments: Any, named: list[Any]) -> list[Any]:
    """The Python objects that a step is likely to change."""
    (args, kwargs), attributes = arguments, [vars(each) for each in model.modules()]
    own = (value for each in attributes for value in each.values())
    return attributes + within([*own, *named, *args, *kwargs.values()], through_objects=True)


@contextlib.contextmanager
def undoing(
    model: nn.Module, arguments: Any, device: torch.device
) -> Iterator[contextlib.ExitStack]:
    """At its end Python's state and all random generators go back, unless the stack is emptied."""
    variables = variables_of(model)
    held = _held_by(model, arguments, [each.value for each in variables])
    generators = [*random_streams.GLOBAL_GENERATORS, *filter(random_streams.is_generator, held)]
    with contextlib.ExitStack() as undo:
        undo.callback(torch.clear_autocast_cache)  # or a second run would not see the weights cast
        undo.callback(Contents(held).restore)
        for variable in variables:
            undo.callback(variable.put_back)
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
