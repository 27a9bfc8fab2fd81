"""A planned step in which wide tensors are deferred."""

import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.algorithms.planning.planner import Known, Planner
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.algorithms.rows import choice
from slimskip.backends.algorithms.rows.expression import NotRowWise, Site
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops.traits import Traits
from slimskip.backends.torch.replay.planned import PlannedTape
from slimskip.backends.torch.replay.planned_recording import PlannedRecording
from slimskip.backends.torch.replay.slots import Slot
from slimskip.backends.torch.replay.tracking import in_custom_function
from slimskip.backends.torch.rows import rules
from slimskip.backends.torch.rows.dispatch import DeferredTensor, watch_assignments
from slimskip.backends.torch.rows.nodes import DeferredMemory, thread
from slimskip.backends.torch.rows.rules import computing, moving
from slimskip.backends.torch.rows.rules.op_call import OpCall
from slimskip.backends.torch.rows.step import RowsOfStep
from slimskip.backends.torch.rows.tensor import Deferred

_OVERLOADS = dict.fromkeys(rules.PRODUCTS | rules.BLANKS, "default") | {"empty": "memory_format"}
_OPS = [getattr(getattr(torch.ops.aten, name), overload) for name, overload in _OVERLOADS.items()]
_STARTS = {id(internals.bare_op(op)): op for op in _OPS}  # by the id of what the tape would run


class DeferringTape(PlannedTape):
    def __init__(
        self, planner: Planner, owner: object, on_plan: Callable[[Summary, bool], None]
    ) -> None:
        super().__init__(planner, owner, on_plan)
        self._rows = RowsOfStep(planner, self)
        self._handed_over = -1  # the number of autograd's next node when a subclass last got an op

    def note_handover(self, types: Any) -> None:
        if any(kind is not DeferredTensor for kind in types):
            self._handed_over = internals.next_node_number()

    def watch(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        op = _STARTS.get(id(traits.run))
        if op is not None and (site := self._site_of(traits.name, args)):
            with contextlib.suppress(NotRowWise):
                return self._defer(op, site, args, kwargs)
        return self.run_op(traits, args, kwargs)

    run_op = PlannedTape.watch

    def _site_of(self, name: str, args: Any) -> Site | None:
        """None if the op is to run at once."""
        if name in rules.BLANKS:
            shape = args[name.startswith("new_")]
            is_buffer = len(shape) == 3 and shape[1] != shape[2]  # a square one is a mask
            rows, inner, width = (shape[0] * shape[1], 0, shape[2]) if is_buffer else (0, 0, 0)
            is_candidate = width >= choice.LEAST_CLASSES and 4 * rows * width >= choice.LEAST_BYTES
            is_candidate = is_candidate and self._rows.may_fill(width)
        else:
            left, weight = computing.factors(name, args)
            inner, width = weight.shape[-2:]
            rows = left.numel() // max(inner, 1)
            is_candidate = choice.is_candidate(inner, width, rows * width * left.itemsize)
            is_candidate = is_candidate and inner > 0 and left.is_floating_point()
        if not is_candidate or not self._may_defer(args):
            return None
        site = Site(width, inner, torch.is_grad_enabled())
        return site if self._rows.choices.defers(site, rows) else None

    def _defer(self, op: Any, site: Site, args: Any, kwargs: dict[str, Any]) -> Tensor:
        watch_assignments()
        with internals.without_functions():
            call = OpCall(op, args, kwargs, self._rows, DeferredTensor)
            if not site.inner:
                return moving.blank(call, site)
            self._rows.name(site, computing.factors(call.name, args)[1])
            return computing.product(call, site)

    def _may_defer(self, args: Any) -> bool:
        """An inner `checkpoint` must see the same ops when it runs again."""
        hooks = internals.saved_tensor_hooks(False)
        is_ours = hooks is not None and hooks[0] == self.pack
        tensors = (each for each in args if isinstance(each, Tensor))
        is_plain = all(type(x) in (Tensor, nn.Parameter) and not x.is_meta for x in tensors)
        # A subclass turns its op into others, of which autograd makes no node.
        is_inner = torch.is_grad_enabled() and internals.next_node_number() == self._handed_over
        is_forward = internals.backward_pass() == -1 and not in_custom_function()
        return is_ours and is_plain and is_forward and not is_inner and not thread.is_busy

    def pack(self, tensor: Tensor) -> Slot:
        if not isinstance(tensor, Deferred):
            return super().pack(tensor)
        if not (tensor.is_pending and internals.inside_an_op()):  # a custom function may need it
            return super().pack(tensor.plain(None))
        slot = Slot()
        with internals.without_functions():
            slot.witness = witness = tensor.detach()
            slot.version, slot.streams = internals.version_of(tensor), self.recording.streams
        assert isinstance(witness, Deferred)
        witness.memory = DeferredMemory(tensor.memory.node, {}, tensor.memory.owner)
        witness.memory.on_made = partial(_place, weakref.ref(self), weakref.ref(slot))
        slot.owners = self.owners
        return slot

    def before_plan(self) -> None:
        self._rows.before_plan(self.recording)

    def summary_of(self, recording: PlannedRecording, known: Known, is_new: bool) -> Summary:
        return self._rows.after_plan(
            super().summary_of(recording, known, is_new),
            known.plan,
            recording.graph if is_new else None,
        )

    def end(self, failed: bool) -> None:
        try:
            super().end(failed)
        finally:
            self._rows.close()


internals.hide_from_compiler(DeferringTape.pack)


def tape_for(
    planner: Planner, owner: object, on_plan: Callable[[Summary, bool], None]
) -> PlannedTape:
    return (PlannedTape if planner.goal.bitwise else DeferringTape)(planner, owner, on_plan)


def _place(tape_reference: weakref.ref[DeferringTape], slot_reference: weakref.ref[Slot]) -> None:
    """What autograd has saved exists after all, so the plan may drop it like any other."""
    tape, slot = tape_reference(), slot_reference()
    if tape is not None and tape.is_on and slot is not None:
        assert isinstance(slot.witness, Deferred)
        version = slot.version
        with internals.excluding.call(internals.VIEW_TRACKING, False):  # to share its counter
            tape.place(slot, slot.witness.plain(None))
        slot.version = version
