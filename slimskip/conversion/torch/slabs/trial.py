"""A try at recomputing, which stops before it breaks the budget, and can be taken back."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.structures import flatten, map_leaves
from slimskip.backends.torch import internals
from slimskip.backends.torch.checksums import checksum
from slimskip.backends.torch.ops import costs
from slimskip.backends.torch.ops.traits import Traits, argument
from slimskip.backends.torch.replay.slots import Slot
from slimskip.backends.torch.replay.storages import Entry, storage_of
from slimskip.backends.torch.rows.tape import DeferringTape

OWN_BACKWARD = "it uses a custom autograd function, saved-tensor hooks or `checkpoint`"
_META = torch.device("meta")


class OutOfRoom(BaseException):
    """The next op would break the budget. No `except Exception` on the way may catch this."""


class TrialTape(DeferringTape):
    """`obstacle` says why the step cannot run in slabs. From then on it only records.

    Attributes:
        plans: what `on_plan` would have been given.
        is_in_a_call: whether one of torch's functions is running, so that a script has its ops.
        is_idle: whether the step has left it, for fake tensors.
        with_data: gives the real tensor for one that a custom function saves.
    """

    def __init__(self, planner: Planner, model: nn.Module, is_new_work: bool) -> None:
        self.plans = plans = list[tuple[Summary, bool]]()
        self.is_new_work = is_new_work
        super().__init__(planner, model, lambda *plan: plans.append(plan))
        self.recording.forecast.follow(None)  # what an old plan keeps may not fit beside the rest
        self.obstacle, self.is_in_a_call, self.is_idle = "", False, False
        self.with_data: Callable[[Tensor], Tensor] = lambda tensor: tensor
        self._max_bytes, self._undo = planner.goal.max_bytes or 0, contextlib.ExitStack()
        self._states: dict[int, tuple[Any, object]] = {}  # as of the latest call that read each

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def take_back(self) -> None:
        """Put back the tensors and the generators that it changed, and forget its ops."""
        self.before_call(self._watched())
        with internals.without_dispatch_modes():
            self._undo.close()
            self.recording.slots.clear()  # so there is nothing to plan
            self._plan()
        torch.clear_autocast_cache()  # or the weights' casts would not be made again
        self.after_call(self._watched())

    def pack(self, tensor: Tensor) -> Slot:
        if self.is_in_a_call:
            return super().pack(tensor)
        self.refuse(OWN_BACKWARD)
        tensor = self.with_data(tensor)
        with internals.without_functions():
            return super().pack(tensor)

    def end(self, failed: bool) -> None:
        super().end(failed or self.is_idle)

    def note_assignment(self, tensor: Tensor) -> None:
        """Before `tensor.data = ...`, which is no op."""
        if not self._is_own(tensor):
            with internals.without_dispatch():
                self._undo.callback(setattr, tensor, "data", tensor.data)

    def before_call(self, given: Iterable[Any]) -> None:
        """A call that is made later would miss what Python now does to a generator or an array."""
        for leaf in filter(_changes_without_ops, given):
            if id(leaf) not in self._states and _is_generator(leaf):
                self._undo.callback(leaf.set_state, leaf.get_state())
            elif id(leaf) in self._states and self._states[id(leaf)][1] != _state_of(leaf):
                change = "seeds a generator" if _is_generator(leaf) else "changes an array"
                self.refuse(f"it {change} that torch reads in the same step")

    def after_call(self, given: Iterable[Any]) -> None:
        self._states |= {id(x): (x, _state_of(x)) for x in filter(_changes_without_ops, given)}

    def after_last_call(self) -> None:
        self.before_call(self._watched())
        self._states.clear()
        self._check_unseen_writes()

    def _watched(self) -> list[Any]:
        return [leaf for leaf, _ in self._states.values()]

    def run_op(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_in_a_call:
            if traits.name != "lift_fresh":  # of `from_numpy`
                self.refuse(f"`{traits.name}` runs outside torch's functions, as in compiled code")
            with internals.without_functions():
                return super().run_op(traits, args, kwargs)
        given = [] if self.obstacle else _dense((args, kwargs))
        if traits.is_foreign and given:
            self.refuse(f"`{traits.name}` is an op of another library, or a collective")
        if self.obstacle:
            return super().run_op(traits, args, kwargs)
        self._prepare_undo(traits, args, kwargs, given)
        if traits.is_view:
            return super().run_op(traits, args, kwargs)
        device = torch.device(kwargs.get("device") or _device_of(given))
        self._check_room(device, _foresee(traits, args, kwargs, given))
        result = super().run_op(traits, args, kwargs)
        self._check_room(device, 0)  # some ops cannot be foreseen
        return result

    def _check_unseen_writes(self) -> None:
        if self._probation and self._probation.has_found_write:
            self.refuse("it writes into a tensor out of torch's sight")

    def _is_own(self, tensor: Tensor) -> bool:
        entry = self.recording.known_entry(tensor.untyped_storage())
        return entry is not None and _is_made(entry)

    def _check_room(self, device: torch.device, needed: int) -> None:
        """Each device has the whole budget. The planner counts all this too, and more."""
        self.recording.forget_dead()
        made = filter(_is_made, self.recording.entries.values())
        if sum(x.size for x in made if _is_same(x.device, device)) + needed > self._max_bytes:
            self._check_unseen_writes()
            if not self.obstacle:
                raise OutOfRoom

    def _prepare_undo(self, traits: Traits, args: Any, kwargs: Any, given: list[Tensor]) -> None:
        places = (*traits.writes, *traits.statistics)
        for tensor in _dense([argument(place, args, kwargs) for place in places]):
            if self._is_own(tensor):
                continue
            joins_graph = torch.is_grad_enabled() and any(each.requires_grad for each in given)
            if traits.is_view or (traits.writes and joins_graph):
                self.refuse("it writes into an input, a weight or a view of one")
            else:
                self._undo.callback(_put_back, tensor, tensor.clone())


internals.hide_from_compiler(TrialTape.pack)


def _is_generator(leaf: Any) -> bool:
    return hasattr(leaf, "get_state")


def _changes_without_ops(leaf: Any) -> bool:
    """A storage that NumPy shares cannot be resized."""
    if torch.is_tensor(leaf):
        with internals.without_functions():
            return any(not each.untyped_storage().resizable() for each in _dense(leaf))
    return isinstance(leaf, np.ndarray) or _is_generator(leaf)


def _state_of(leaf: Any) -> object:
    if isinstance(leaf, np.ndarray):
        return hash(leaf.tobytes())
    with internals.without_dispatch():
        return checksum(leaf if torch.is_tensor(leaf) else leaf.get_state()).tolist()


def _is_made(entry: Entry) -> bool:
    return entry.value is not None or entry.obstacle is not None


def _foresee(traits: Traits, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> int:
    """The bytes that an op is about to take, from a run on tensors without data. 0 if unknown."""
    if traits.is_foreign or len(given) != sum(map(torch.is_tensor, flatten((args, kwargs)))):
        return 0  # such an op or tensor may have effects even without data
    if not given and not kwargs.get("device"):
        return 0  # nothing would keep it off the default device

    def blank(x: Any) -> Any:
        if isinstance(x, Tensor):
            return torch.empty_like(x, device=_META)
        return _META if isinstance(x, torch.device) else x

    try:
        with internals.without_dispatch_modes():
            blanks, options = map_leaves(blank, (args, kwargs))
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
    """The real tensors that a storage and a layout describe."""
    plain = (x for x in flatten(nest) if torch.is_tensor(x) and not internals.has_own_ops(type(x)))
    with internals.without_functions():
        real = (x for x in plain if not internals.is_fake(x) and not x.is_nested)
        return [x for x in real if storage_of(x) is not None]


def _put_back(tensor: Tensor, old: Tensor) -> None:
    tensor.data.copy_(old)
