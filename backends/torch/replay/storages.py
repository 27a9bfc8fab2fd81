"""Following a storage through a recording, and guarding what replays will read from it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.holding.aliases import alias_in_op, emptied
from slimskip.backends.torch.replay.holding.layouts import Layout, covers_storage, view_of
from slimskip.backends.torch.replay.holding.packing import Hooks, PackedView, are_of_checkpoint
from slimskip.backends.torch.replay.values import Fixed, Value

# Buffers up to this size are copied when read, since code changes them at any time and by any way.
_SMALL_BYTES = 1 << 14
# What any recording, finished or not, would read from each storage.
_readers: "weakref.WeakKeyDictionary[Any, list[weakref.ref[Fixed]]]" = weakref.WeakKeyDictionary()


# Storages that outlive the recording that made them.
_survivors: "weakref.WeakKeyDictionary[Any, weakref.ref[Entry]]" = weakref.WeakKeyDictionary()


class Entry(weakref.ref[torch.UntypedStorage]):
    """A storage as a recording knows it. Call it to get the storage, if that is still alive.

    Attributes:
        value: its present version, if that can be made again.
        obstacle: otherwise why not. None for a storage from outside.
        writes: the most that a version counter can show, if every write has been seen.
        usual: whether a layout describes each tensor on it.
        saved: whether a slot refers to it.
        kept: the storage, if a slot refers to it and it cannot be made again.
        views: what has been read of it since the last write, if it cannot be made again.
    """

    __slots__ = (
        *("device", "index", "kept", "key", "obstacle", "saved", "size", "usual", "value"),
        *("views", "writes", "__weakref__"),
    )
    device: torch.device
    index: int
    kept: torch.UntypedStorage
    key: int
    obstacle: str | None
    saved: bool
    size: int
    usual: bool
    value: Value | None
    views: dict[Layout, Callable[[], Fixed | None]] | None
    writes: int

    def overwrite(self, value: Value | None) -> None:
        """`value` is the next version, or None if that cannot be made again."""
        if self.value is not None:
            self.value.tensor, self.value.holdable = None, False
        self.value, self.views = value, None
        if value is None and self.saved and (storage := self()) is not None:
            self.kept = storage

    def fixed_view(self, tensor: Tensor, layout: Layout, hooks: Hooks | None) -> Fixed:
        if self.views is None:
            self.views = {}
        elif (known := self.views.get(layout)) and (found := known()) and found.is_current():
            return found
        if hooks is not None and not are_of_checkpoint(hooks) and _is_weight(tensor):
            hooks = None  # it stays in memory anyway
        alias = alias_in_op(tensor)
        fixed, storage = Fixed(alias, layout), alias.untyped_storage()
        small = self.size <= _SMALL_BYTES and not tensor.requires_grad and hooks is None
        with internals.without_dispatch():
            if small and not internals.is_fake(tensor) and covers_storage(alias):
                fixed.tensor = alias.clone()
                if storage.resizable():  # else NumPy shares it, and each read needs its own copy
                    self.views[layout] = _while_current(fixed, alias)
                fixed.replace(fixed.tensor)
                return fixed
        readers = _readers.setdefault(storage, [])
        if len(readers) & (len(readers) - 1) == 0:  # only now and then, as the list may be long
            readers[:] = [reader for reader in readers if reader()]
        readers.append(weakref.ref(fixed))
        self.views[layout] = readers[-1]
        if hooks is not None:
            fixed.tensor, fixed.witness = None, emptied(alias_in_op(tensor))
            # An outer checkpoint counts on the same sequence each time, whatever has been freed.
            self.views[layout] = lambda: fixed
            fixed.packed = PackedView(alias, hooks)
        return fixed


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(internals.base(tensor), nn.Parameter)


def _while_current(copy: Fixed, original: Tensor) -> Callable[[], Fixed | None]:
    reference, witness = weakref.ref(copy), emptied(original)
    version = internals.version_of(witness)
    return lambda: reference() if internals.version_of(witness) == version else None


def note_survivor(entry: Entry) -> None:
    if entry.value is not None and (storage := entry()) is not None:
        _survivors[storage] = weakref.ref(entry)


def copy_for_readers(storage: torch.UntypedStorage) -> int:
    """Call before a write. Replays get the old contents, slots the new. Gives the bytes copied."""
    if (survivor := _survivors.pop(storage, None)) and (entry := survivor()) is not None:
        entry.overwrite(None)
    readers = [fixed for reader in _readers.pop(storage, ()) if (fixed := reader())]
    readers = [fixed for fixed in readers if fixed.is_current()]
    if not readers:
        return 0
    copy = storage.clone()
    for fixed in readers:
        fixed.replace(view_of(copy, fixed.layout))
        fixed.successor = view_of(storage, fixed.layout) if fixed.is_saved else None
    return storage.nbytes()


def forget_readers(storage: torch.UntypedStorage) -> None:
    """For a storage that its owner empties, and fills again before backward reads it."""
    _readers.pop(storage, None)
