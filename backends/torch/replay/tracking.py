"""Knowing at each moment of a forward pass which storages hold a value that can be made again.

Anything that may have written a storage out of the tape's sight *pins* it. From then on it is kept.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.torch import internals
from slimskip.backends.torch.internals import version_of
from slimskip.backends.torch.lifetimes import StorageFollower
from slimskip.backends.torch.ops.traits import CUSTOM, UNTRACKED, UNUSUAL, Traits
from slimskip.backends.torch.replay import storages
from slimskip.backends.torch.replay.custom.calls import FunctionCall, shared_with_numpy
from slimskip.backends.torch.replay.holding.aliases import alias_in_op, emptied
from slimskip.backends.torch.replay.holding.packing import Hooks
from slimskip.backends.torch.replay.holding.probation import Probation
from slimskip.backends.torch.replay.storages import Entry, storage_of
from slimskip.backends.torch.replay.values import results_of

EXPOSED = "NumPy shares it, or it was written out of torch's sight"


def in_custom_function() -> bool:
    return not torch.is_grad_enabled() and not internals.forward_mode_enabled()


class StorageTracker(StorageFollower[Entry]):
    """`hooks` are the saved-tensor hooks round it, through which whatever it keeps has to go."""

    def __init__(self, hooks: Hooks | None) -> None:
        super().__init__()
        self.hooks = hooks
        self.probation: Probation | None = None
        self.function: FunctionCall | None = None

    def entry_of(self, tensor: Tensor) -> Entry | None:
        if (storage := storage_of(tensor)) is None:
            return None
        entry = self.known_entry(storage)
        if entry is None:
            entry = self.new_entry(storage, tensor)
            self.note_input(entry, tensor)
        elif entry.value is None:
            if tensor.is_conj() or tensor.is_neg():
                entry.usual = False
        elif (
            version_of(tensor) > entry.writes
            or not storage.resizable()
            or (self.probation and self.probation.finds_write(tensor))
        ):
            self.pin(entry, self._exposure())
        return entry

    def new_entry(self, storage: torch.UntypedStorage, tensor: Tensor) -> Entry:
        entry = self.entries[id(storage)] = Entry(self.follow(storage), storage.nbytes(), tensor)
        return entry

    def forget(self, entry: Entry) -> None:
        entry.copies = None
        if self.probation:
            self.probation.forget(entry.key)
        del self.entries[entry.key]

    def pin(self, entry: Entry | None, obstacle: str) -> None:
        """From here on the storage may hold anything. Earlier readers still get what they got."""
        if entry is not None and entry.value is not None and entry.storage() is not None:
            entry.overwrite(None, self.hooks)
            entry.obstacle = obstacle
            if self.probation:
                self.probation.forget(entry.key)
            self.note_pin(entry)

    def expose(self, tensor: Tensor, is_for_numpy: bool) -> None:
        """Code that runs no op is about to get the tensor's address, and may write there."""
        if (storage := storage_of(tensor)) is None:
            return
        if is_for_numpy and self.function is not None and self.in_visible_function():
            self.function.exposure = shared_with_numpy(self.function.name)
        if (entry := self.known_entry(storage)) is not None:
            self.pin(entry, self._exposure())
            entry.views = None
        if is_for_numpy:
            self.note_copy(storages.copy_before_numpy(storage))

    def _exposure(self) -> str:
        if self.function is not None and self.function.is_open:
            return self.function.exposure
        return CUSTOM if in_custom_function() else EXPOSED

    def check_held(self, keys: Sequence[int]) -> set[Entry]:
        """Look for edits in those storages that only the plan holds, as no op reads them again."""
        held = set()
        for entry in filter(None, map(self.entries.get, keys)):
            tensor = entry.value and entry.value.tensor
            if isinstance(tensor, Tensor) and not entry.is_held_by_user():
                with internals.without_functions():
                    self.entry_of(tensor)
                held.add(entry)
        return held

    def in_visible_function(self) -> bool:
        """Whether a custom function is running whose ops are replayed."""
        function = self.function
        return function is not None and function.is_open and not function.obstacle

    def untracked_reason(self) -> str | None:
        """Why an op that runs now is not replayed, if that is for want of gradients."""
        if torch.is_grad_enabled():
            return None
        if not in_custom_function() or torch.is_inference_mode_enabled():
            return UNTRACKED
        return self.function.obstacle if self.function and self.function.is_open else CUSTOM

    def keep_unless_checked(self, tensor: Tensor, obstacle: str | None = None) -> None:
        """For a tensor that a custom function saves or passes on."""
        entry, function = self.entry_of(tensor), self.function
        if function is None or function.last_node not in (None, internals.next_node_number()):
            self.pin(entry, obstacle or CUSTOM)
        elif obstacle := obstacle or function.obstacle:
            self.pin(entry, obstacle)
        elif not function.is_open and entry not in function.checked:
            self.pin(entry, CUSTOM)

    def follow_counters(self, tensor: Tensor, views: Any) -> None:
        """An edit of one of `views` would not move the counter of the tensor that is held."""
        if (entry := self.entry_of(tensor)) and (value := entry.value) and value.tensor is not None:
            counters = (emptied(alias_in_op(view)) for view in results_of(views))
            value.counters += tuple((each, version_of(each)) for each in counters)

    def look_at_view(self, traits: Traits, tensor: Tensor) -> None:
        """A view needs no replay, as its readers note their layouts. But it may give access."""
        if (entry := self.entry_of(tensor)) is None:
            return
        if traits.is_odd_view:
            self.pin(entry, UNUSUAL)
        elif in_custom_function():
            self.keep_unless_checked(tensor)
        if (
            traits.name == "record_stream"
            and self.probation
            and self.probation.is_marked(entry.key)
        ):
            self.pin(entry, EXPOSED)  # CUDA's allocator would not know the memory for its own
        entry.usual &= not traits.is_odd_view
        entry.writes += bool(traits.writes)  # a change of shape counts as a version

    def close(self) -> None:
        self.forget_dead()
        for entry in self.entries.values():
            entry.views = entry.copies = None
            if entry.value is not None:
                storages.note_survivor(entry)
                entry.hand_over(self.hooks)
            if self.probation:
                self.probation.forget(entry.key)
        self.probation = self.function = None
        self.entries.clear()

    # A recording that is to be planned also keeps an account of the step.

    def note_input(self, entry: Entry, tensor: Tensor) -> None: ...

    def note_pin(self, entry: Entry) -> None: ...

    def note_copy(self, size: int) -> None: ...
