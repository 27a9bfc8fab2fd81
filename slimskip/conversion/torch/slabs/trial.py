"""A try at recomputing, which stops before it breaks the budget, and can be taken back."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.algorithms.planning import fit
from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.structures import flatten, map_leaves
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops import costs, measuring
from slimskip.backends.torch.ops.traits import Traits, argument
from slimskip.backends.torch.replay.slots import Slot
from slimskip.backends.torch.replay.storages import Entry, storage_of
from slimskip.backends.torch.rows.tape import DeferringTape
from slimskip.backends.torch.tracing.recorder import without_data

OWN_BACKWARD = "it uses a custom autograd function, saved-tensor hooks or `checkpoint`"


class OutOfRoom(BaseException):
    """The next op would break the budget. No `except Exception` on the way may catch this."""


class TrialTape(DeferringTape):
    """`obstacle` says why the step cannot run in slabs. From then on it only records.

    Attributes:
        obstacles: the first, and all that followed it.
        first_states: of each generator, from before the step drew from it.
        plans: what `on_plan` would have been given.
        is_in_a_call: whether one of torch's functions is running, so that a script has its ops.
        is_idle: whether the step has left it, for fake tensors.
        with_data: gives the real tensor for one that a custom function saves.
    """

    watches_views = True

    def __init__(self, planner: Planner, model: nn.Module, is_new_work: bool) -> None:
        self.plans = plans = list[tuple[Summary, bool]]()
        self.is_new_work = is_new_work
        super().__init__(planner, model, lambda *plan: plans.append(plan))
        self.recording.forecast.follow(None)  # what an old plan keeps may not fit beside the rest
        self.obstacle, self.is_in_a_call, self.is_idle = "", False, False
        self.obstacles, self.first_states = set[str](), dict[Any, Tensor]()
        self.with_data: Callable[[Tensor], Tensor] = lambda tensor: tensor
        self._goal, self._undo = planner.goal, contextlib.ExitStack()

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
        self.obstacles |= {obstacle} - {""}

    def take_back(self) -> None:
        """Put back the tensors that it changed, and forget its ops."""
        with internals.without_dispatch_modes():
            self._undo.close()
            self.recording.ops.clear()  # so there is nothing to plan
            self._plan()
        torch.clear_autocast_cache()  # or the weights' casts would not be made again

    def pack(self, tensor: Tensor) -> Slot:
        if self.is_in_a_call:
            return super().pack(tensor)
        self.refuse(OWN_BACKWARD)
        tensor = self.with_data(tensor)
        with internals.without_functions():
            return super().pack(tensor)

    def note_access(self, tensor: Tensor, is_for_numpy: bool) -> None:
        if not self.is_in_a_call:
            self.refuse("it gives a tensor's memory to NumPy or to a kernel")
        super().note_access(tensor, is_for_numpy)

    def end(self, failed: bool) -> None:
        super().end(failed or self.is_idle)

    def note_assignment(self, tensor: Tensor) -> None:
        """Before `tensor.data = ...`, which is no op."""
        if not self._is_own(tensor):
            with internals.without_dispatch():
                self._undo.callback(setattr, tensor, "data", tensor.data)

    def note_buffers(self, modules: list[nn.Module]) -> None:
        """Before fused or compiled kernels run, which may update them without any op."""
        if not self.is_idle and not self.obstacle:
            with internals.without_dispatch_modes():
                for tensor in real_tensors([list(each.buffers(False)) for each in modules]):
                    self._undo.callback(_put_back, tensor, tensor.detach().clone())

    def run_op(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_in_a_call:
            if traits.name != "lift_fresh":  # of `from_numpy`
                self.refuse(f"`{traits.name}` runs outside torch's functions, as in compiled code")
            with internals.without_functions():
                return super().run_op(traits, args, kwargs)
        given = [] if self.obstacle else real_tensors((args, kwargs))
        if traits.is_foreign and given:
            self.refuse(f"`{traits.name}` is an op of another library, or a collective")
        if self.obstacle:
            return super().run_op(traits, args, kwargs)
        self._prepare_undo(traits, args, kwargs, given)
        if traits.is_view:
            return super().run_op(traits, args, kwargs)
        device = torch.device(kwargs.get("device") or _device_of(given))
        self._check_room(device, _foresee(self._goal, traits, args, kwargs, given))
        result = super().run_op(traits, args, kwargs)
        self._check_room(device, 0)  # some ops cannot be foreseen
        return result

    def expect(self, nbytes: Callable[[], int], args: Any) -> None:
        if self.is_in_a_call and not self.obstacle:
            self._check_room(_device_of(real_tensors(args)), nbytes())

    def check_unseen_writes(self) -> None:
        if self._probation and self._probation.has_found_write:
            self.refuse("it writes into a tensor out of torch's sight")

    def _is_own(self, tensor: Tensor) -> bool:
        entry = self.recording.known_entry(tensor.untyped_storage())
        return entry is not None and _is_made(entry)

    def _check_room(self, device: torch.device, needed: int) -> None:
        """No plan can take less than what is alive now. Each device has the whole budget."""
        self.recording.forget_dead()
        made = filter(_is_made, self.recording.entries.values())
        held = self.recording.forecast.extra + sum(x.size for x in made if _is_on(device, x.device))
        if not fit.fits(fit.peak_of(held + needed), self._goal.max_bytes):
            self.check_unseen_writes()
            if not self.obstacle:
                raise OutOfRoom

    def _prepare_undo(self, traits: Traits, args: Any, kwargs: Any, given: list[Tensor]) -> None:
        own = traits.generator and argument(traits.generator, args, kwargs)
        if own and own not in self.first_states:  # it is drawn from inside a lean layer
            self.first_states[own] = own.get_state()
        places = (*traits.writes, *traits.statistics)
        for tensor in real_tensors([argument(place, args, kwargs) for place in places]):
            if self._is_own(tensor):
                continue
            joins_graph = torch.is_grad_enabled() and any(each.requires_grad for each in given)
            if traits.is_view or (traits.writes and joins_graph):
                self.refuse("it writes into an input, a weight or a view of one")
            else:
                self._undo.callback(_put_back, tensor, tensor.clone())


internals.hide_from_compiler(TrialTape.pack)


def _is_made(entry: Entry) -> bool:
    return entry.value is not None or entry.obstacle is not None


def _foresee(
    goal: Goal, traits: Traits, args: Any, kwargs: dict[str, Any], given: list[Tensor]
) -> int:
    """The bytes that an op is about to take, from a run on tensors without data. 0 if unknown."""
    if traits.is_foreign or len(given) != sum(map(torch.is_tensor, flatten((args, kwargs)))):
        return 0  # such an op or tensor may have effects even without data

    def blank(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    try:  # meta tensors would not do, since a result's layout depends on the device
        with internals.without_dispatch_modes(), without_data(), internals.fake_mode():
            blanks, options = map_leaves(blank, (args, kwargs))
            made = list(filter(torch.is_tensor, flatten(traits.run(*blanks, **options))))
            old = {x.untyped_storage() for x in flatten((blanks, options)) if torch.is_tensor(x)}
            new = {x.untyped_storage() for x in made} - old
            cost = costs.cost_of(traits, blanks, given, made)
        cost = measuring.corrected(cost, goal, traits, args, kwargs, made)
    except Exception:  # it needs data, or else the real op has the better message
        return 0
    return cost.scratch + cost.allowance + sum(each.nbytes() for each in new)


def _device_of(given: list[Tensor]) -> torch.device:
    """An op on an accelerator may also read a scalar or an index on the CPU."""
    return next((x.device for x in given if not x.is_cpu), torch.device("cpu"))


def _is_on(wanted: torch.device, own: torch.device) -> bool:
    return own.type == wanted.type and wanted.index in (None, own.index)


def real_tensors(nest: Any) -> list[Tensor]:
    """Those with data that a storage and a layout describe."""
    plain = (x for x in flatten(nest) if torch.is_tensor(x) and not internals.has_own_ops(type(x)))
    with internals.without_functions():
        real = (x for x in plain if not internals.is_fake(x) and not x.is_nested)
        return [x for x in real if storage_of(x) is not None]


def _put_back(tensor: Tensor, old: Tensor) -> None:
    tensor.data.copy_(old)
