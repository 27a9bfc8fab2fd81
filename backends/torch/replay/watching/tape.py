"""The dispatch mode and the saved-tensor hooks that feed a recording."""

import inspect
import itertools
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.torch import internals
from slimskip.backends.torch.internals import version_of
from slimskip.backends.torch.ops.traits import CHECKPOINT, Traits
from slimskip.backends.torch.replay import slots
from slimskip.backends.torch.replay.custom import functions, kernels
from slimskip.backends.torch.replay.holding.aliases import alias_of, emptied
from slimskip.backends.torch.replay.holding.layouts import layout_of
from slimskip.backends.torch.replay.holding.packing import are_of_checkpoint
from slimskip.backends.torch.replay.holding.seals import Owners
from slimskip.backends.torch.replay.recording import Recording
from slimskip.backends.torch.replay.slots import Group, Slot
from slimskip.backends.torch.replay.watching.watcher import Paused, Watcher, watchers


class Tape(Watcher):
    """Enter it to record. A subclass says which slots are filled together."""

    goal: Goal | None = None  # if it follows a plan

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording
        self.owners: Owners = ()
        self.deferred: list[tuple[Slot, Tensor]] | None = None

    def group_for(self, slot: Slot) -> Group:
        raise NotImplementedError

    def note_kept(self, slot: Slot) -> None:
        """`slot` holds a tensor that cannot be made again."""

    def begin(self) -> None:
        internals.push_hooks(self.pack, _unpack)
        super().begin()

    def end(self, failed: bool) -> None:
        super().end(failed)
        above = []  # hooks that the model has left on
        while (hooks := internals.saved_tensor_hooks(True)) is not None:
            internals.pop_hooks()
            if hooks[0] == self.pack:
                break
            above.append(hooks)
        for hooks in reversed(above):
            internals.push_hooks(*hooks)

    def watch(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if traits.pure_op is not None:
            return kernels.record_library_op(self.recording, traits, args, kwargs)
        if not traits.is_view:
            return self.recording.record(traits, args, kwargs)
        if traits.writes or traits.is_odd_view or not torch.is_grad_enabled():
            self.recording.look_at_view(traits, args[0])
        if traits.is_slice:
            self.recording.note_slice(args[0])
        result = traits.run(*args, **kwargs) if kwargs else traits.run(*args)
        if traits.counts_anew:
            self.recording.follow_counters(args[0], result)
        return result

    def note_access(self, tensor: Tensor, is_for_numpy: bool) -> None:
        self.recording.expose(tensor, is_for_numpy)

    def note_function(self, context: Any) -> None:
        functions.wrap_once(context, self)

    def pack(self, tensor: Tensor) -> Slot:
        if self.deferred is not None:
            self.deferred.append((slot := Slot(), tensor))
            return slot
        if is_custom := not internals.inside_an_op():
            self.recording.keep_unless_checked(tensor, CHECKPOINT if _is_checkpointing() else None)
        return self.place(Slot(is_custom), tensor)

    def place(self, slot: Slot, tensor: Tensor) -> Slot:
        entry, hooks = self.recording.entry_of(tensor), self.recording.hooks
        slot.version, slot.streams = version_of(tensor), self.recording.streams
        slot.owners, slot.is_checkpointed = self.owners, are_of_checkpoint(hooks)
        if entry is None:
            slot.witness = tensor.detach()
            return slot
        # What comes from outside is no result of the node that saves it, so it makes no cycle.
        as_it_is = entry.value is None and entry.obstacle is None and hooks is None
        slot.entry, slot.witness = entry, tensor if as_it_is else alias_of(tensor)
        entry.saved, slot.headroom = True, self.recording.headroom
        if entry.value is not None:
            slot.layout = layout_of(tensor)
            slot.group = group = self.group_for(slot)
            group.slots.append(weakref.ref(slot))
            emptied(slot.witness)
            return slot
        if hooks is not None and entry.usual:
            slot.layout = layout_of(tensor)
            slot.fixed = entry.fixed_view(tensor, slot.layout, hooks)
            slot.fixed.is_saved = True
            emptied(slot.witness)
        self.note_kept(slot)
        return slot

    def expect(self, nbytes: Callable[[], int], args: Any) -> None:
        """One of our own functions is about to take so much memory, in ops that no tape sees."""

    def before_unpack(self, slot: Slot) -> None:
        """Backward has begun while the tape still records."""


def _is_checkpointing() -> bool:
    """Whether it is `checkpoint` that saves a tensor. Subclasses' `pack` may lie in between."""
    frames = itertools.islice(traceback.walk_stack(inspect.currentframe()), 1, None)
    caller = next((frame for frame, _ in frames if frame.f_code.co_name != "pack"), None)
    return caller is not None and caller.f_globals.get("__name__") == "torch.utils.checkpoint"


def _unpack(slot: Slot) -> Tensor:
    if not internals.mode_count.call() or (tape := innermost_tape()) is None:
        return slots.unpack(slot)
    with Paused(tape):
        tape.before_unpack(slot)
        return slots.unpack(slot)


for _callback in (Tape.pack, _unpack):
    internals.hide_from_compiler(_callback)


def innermost_tape() -> Tape | None:
    return next((each for each in watchers() if isinstance(each, Tape)), None)


def active_tape() -> Tape | None:
    """The tape that would get what is saved now. None under any other hooks."""
    hooks = internals.saved_tensor_hooks(False)
    owner = hooks and getattr(hooks[0], "__self__", None)
    return owner if isinstance(owner, Tape) and owner is innermost_tape() else None
