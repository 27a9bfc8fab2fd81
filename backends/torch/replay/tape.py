"""The dispatch mode and the saved-tensor hooks that feed a recording."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from slimskip.backends.torch import internals
from slimskip.backends.torch.internals import version_of
from slimskip.backends.torch.replay import slots
from slimskip.backends.torch.replay.holding.aliases import alias_of, emptied
from slimskip.backends.torch.replay.holding.layouts import layout_of
from slimskip.backends.torch.replay.recording import Recording
from slimskip.backends.torch.replay.slots import Group, Slot
from slimskip.backends.torch.replay.traits import CUSTOM, Traits, traits_of

_TRAITS: dict[int, tuple[Any, Traits]] = {}  # by id, since an op's own hash is slow


class Tape(internals.DispatchMode):
    """Enter it to record. A subclass says which slots are filled together."""

    supports_higher_order_operators = True

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording
        self.deferred: list[tuple[Slot, Tensor]] | None = None

    def group_for(self, slot: Slot) -> Group:
        raise NotImplementedError

    def note_kept(self, slot: Slot) -> None:
        """`slot` holds a tensor that cannot be made again."""

    def __enter__(self) -> Self:
        hooks = saved_tensors_hooks(self.pack, _unpack)
        hooks.__enter__()
        return super().__enter__()  # type: ignore[no-any-return]

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        saved_tensors_hooks(self.pack, _unpack).__exit__()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(internals.has_own_ops, types)):
            return NotImplemented  # the subclass turns it into ops on plain tensors
        if types and op is torch.ops.prim.device.default:  # a fake tensor is asked where it is
            return op(*args)
        known = _TRAITS.get(id(op))
        if known is None:
            known = _TRAITS[id(op)] = op, traits_of(op)
        traits = known[1]
        if not traits.is_view:
            return self.recording.record(traits, args, kwargs or {})
        if traits.writes or traits.is_odd_view or not torch.is_grad_enabled():
            self.recording.look_at_view(traits, args[0])
        return traits.run(*args, **kwargs) if kwargs else traits.run(*args)

    def pack(self, tensor: Tensor) -> Slot:
        if self.deferred is not None:
            self.deferred.append((slot := Slot(), tensor))
            return slot
        if not internals.inside_an_op():
            self.recording.pin(self.recording.entry_of(tensor), CUSTOM)
        return self.place(Slot(), tensor)

    def place(self, slot: Slot, tensor: Tensor) -> Slot:
        entry, hooks = self.recording.entry_of(tensor), self.recording.hooks
        slot.version, slot.streams = version_of(tensor), self.recording.streams
        if entry is None:
            slot.witness = tensor.detach()
            return slot
        # What comes from outside is no result of the node that saves it, so it makes no cycle.
        as_it_is = entry.value is None and entry.obstacle is None and hooks is None
        slot.entry, slot.witness = entry, tensor if as_it_is else alias_of(tensor)
        if entry.value is not None:
            entry.saved, slot.layout = True, layout_of(tensor)
            slot.group = group = self.group_for(slot)
            group.slots.append(weakref.ref(slot))
            emptied(slot.witness)
            return slot
        if hooks is not None and entry.usual:
            slot.fixed = entry.fixed_view(tensor, layout_of(tensor), hooks)
            slot.fixed.is_saved = True
            emptied(slot.witness)
        self.note_kept(slot)
        return slot

    def before_unpack(self, slot: Slot) -> None:
        """Backward has begun while the tape still records."""


def _unpack(slot: Slot) -> Tensor:
    if not internals.mode_count.get()() or (tape := innermost_tape()) is None:
        return slots.unpack(slot)
    with paused(tape):
        tape.before_unpack(slot)
        return slots.unpack(slot)


for _callback in (Tape.__torch_dispatch__, Tape.pack, _unpack):
    internals.hide_from_compiler(_callback)


def innermost_tape() -> Tape | None:
    for level in reversed(range(internals.mode_count())):
        if isinstance(mode := internals.mode_at(level), Tape):
            return mode
    return None


def active_tape() -> Tape | None:
    """The tape that would get what is saved now. None under any other hooks."""
    hooks = internals.saved_tensor_hooks(False)
    owner = hooks and getattr(hooks[0], "__self__", None)
    return owner if isinstance(owner, Tape) and owner is innermost_tape() else None


@contextlib.contextmanager
def paused(tape: Tape) -> Iterator[bool]:
    """Stop recording, and yield True. That is only possible with no other mode on top."""
    if internals.mode_at(internals.mode_count() - 1) is not tape:
        yield False
        return
    with internals.without_top_mode():
        yield True
