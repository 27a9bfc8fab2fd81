"""Following a storage through a recording, and guarding what replays will read from it.

What is known of a storage is kept on the storage itself. A weak dictionary would run Python when
one dies, and Python swallows a Ctrl-C that strikes there.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

from slimskip.backends.torch import internals
from slimskip.backends.torch.internals import version_of
from slimskip.backends.torch.lifetimes import StorageReference
from slimskip.backends.torch.replay.holding import copies
from slimskip.backends.torch.replay.holding.aliases import alias_in_op, emptied
from slimskip.backends.torch.replay.holding.copies import Copy, Window
from slimskip.backends.torch.replay.holding.layouts import (
    ALIGNMENT,
    Layout,
    laid_out,
    may_overlap,
    span_of,
    view_of,
    with_narrow_gaps,
)
from slimskip.backends.torch.replay.holding.packing import (
    Hooks,
    PackedStorage,
    PackedView,
    are_of_checkpoint,
)
from slimskip.backends.torch.replay.holding.seals import Seal, can_seal
from slimskip.backends.torch.replay.values import Fixed, Value

_READERS = "slimskip_readers"  # what any recording, finished or not, would read from the storage
_MAKER = "slimskip_maker"  # its entry, if it outlives the recording that made it
_all_readers: set[weakref.ref[Fixed]] = set()


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """None for a sparse tensor, and for a subclass that takes over its ops."""
    kind = type(tensor)
    if kind is not Tensor and kind is not nn.Parameter and internals.has_own_ops(kind):
        return None
    try:
        return tensor.untyped_storage()
    except NotImplementedError:
        return None


def is_usual(tensor: Tensor) -> bool:
    """Whether a storage and a layout say all there is to say of it."""
    lazy = tensor.is_conj() or tensor.is_neg() or internals.is_lazy_zero.call(tensor)
    return not (lazy or tensor.is_nested or tensor.is_quantized or tensor.is_meta)


class Entry:
    """A storage as a recording knows it.

    Attributes:
        storage: a weak reference to it, and `key` its id.
        index: the number of its present version in a planned step.
        value: its present version, if that can be made again.
        obstacle: otherwise why not. None for a storage from outside.
        writes: the most that a version counter can show, if every write has been seen.
        usual: whether a layout describes each tensor on it.
        saved: whether a slot refers to it.
        kept: the storage, if a slot refers to it and other code may have written it. Under the
            user's hooks, it is what they made of it before the write.
        views: what has been read of it since the last write, if it cannot be made again.
        copies: the latest copy of each small window that has been read, with its views.
    """

    __slots__ = (
        *("copies", "device", "index", "kept", "key", "obstacle", "saved", "size", "storage"),
        *("usual", "value", "views", "writes", "__weakref__"),
    )

    def __init__(self, reference: StorageReference, size: int, tensor: Tensor) -> None:
        self.storage, self.key, self.size = reference, reference.key, size
        self.device, self.writes, self.usual = tensor.device, version_of(tensor), is_usual(tensor)
        self.index, self.saved = -1, False
        self.value: Value | None = None
        self.obstacle: str | None = None
        self.kept: torch.UntypedStorage | PackedStorage | None = None
        self.views: dict[Layout, Callable[[], Fixed | None]] | None = None
        self.copies: dict[Window, tuple[Copy | None, dict[Layout, Fixed]]] | None = None

    def overwrite(self, value: Value | None, hooks: Hooks | None = None) -> None:
        """`value` is the next version, or None if that cannot be made again."""
        if value is None:
            self._keep_if_saved(hooks)
        if self.value is not None:
            self.value.tensor, self.value.holdable = None, False
        self.value, self.views = value, None

    def _keep_if_saved(self, hooks: Hooks | None) -> None:
        """Plain autograd would hold the memory, and read whatever is written to it."""
        storage, value = self.storage(), self.value
        if not self.saved or storage is None or value is None or self.kept is not None:
            return
        if hooks is None or are_of_checkpoint(hooks) or storage.device.type == "meta":
            self.kept = storage
            return
        with internals.without_dispatch():
            tensor = view_of(storage, value.layout)
        self.kept = PackedStorage(tensor, hooks)

    def kept_storage(self) -> torch.UntypedStorage | None:
        if isinstance(self.kept, PackedStorage):
            self.kept = self.kept.unpack().untyped_storage()
        return self.kept

    def is_held_by_user(self) -> bool:
        """For one that can be made again: whether any tensor but the plan's own lies on it."""
        storage, is_kept = self.storage(), self.value and isinstance(self.value.tensor, Tensor)
        return storage is not None and _holders_of(storage) > bool(is_kept)

    def is_held_by_plan_alone(self) -> bool:
        """Then a later replay may start from it, and no seal would show an edit."""
        value = self.value
        is_held = value is not None and value.tensor is not None and value.seal is None
        return is_held and self.kept is None

    def hand_over(self, hooks: Hooks | None) -> None:
        """The forward pass has ended. What the user's code still holds, it may edit unseen."""
        value, storage = self.value, self.storage()
        if value is None or storage is None or not self.is_held_by_user():
            return
        if not are_of_checkpoint(hooks):  # which would make it again, with no edit
            self._keep_if_saved(hooks)
        if value.tensor is not None and storage.device.type != "meta":  # as a fake tensor's is
            with internals.without_dispatch():
                value.seal = Seal(view_of(storage, value.layout))

    def copy_if_returned(self) -> int:
        """For a result that is kept. The caller may edit it, unless plain autograd saved it too."""
        if self.value is not None or self.obstacle is None or self.saved:
            return 0
        storage = self.storage()
        readers = [] if storage is None else _readers_of(storage)
        if storage is None or _holders_of(storage) <= len(readers):
            return 0
        return copy_for_readers(storage)

    def read(self, tensor: Tensor, layout: Layout, hooks: Hooks | None) -> tuple[Fixed, int]:
        """What a replay will read in place of `tensor`, and the bytes that it takes to guard it."""
        storage = tensor.untyped_storage()
        is_shared = self.device.type == "cpu" and not storage.resizable()  # as with NumPy
        size = storage.nbytes()  # which may have changed
        if size <= copies.most_bytes(tensor) or (is_shared and self._is_scratch(tensor)):
            return self._copied(tensor, layout, (0, size))
        if self._has_room_for(tensor, window := copies.window_round(layout)):
            return self._copied(tensor, layout, window)
        fixed = self.fixed_view(tensor, layout, hooks)
        if fixed.seal is not None and is_shared and fixed.seal.is_broken(tensor):
            self.views = None
            fixed = self.fixed_view(tensor, layout, hooks)
        if fixed.seal is not None or not can_seal(tensor):
            return fixed, 0
        fixed.seal = Seal(tensor)
        return fixed, fixed.seal.expected.nbytes

    def _is_scratch(self, tensor: Tensor) -> bool:
        """Such as a mask that the model has made, and fills again and again."""
        return self.obstacle is not None and not tensor.requires_grad

    def _has_room_for(self, tensor: Tensor, window: Window) -> bool:
        if window[1] - window[0] > copies.most_bytes(tensor) + ALIGNMENT:
            return False
        windows = {window, *(self.copies or ())}
        return sum(stop - start for start, stop in windows) <= copies.MOST_BYTES_OF_A_STORAGE

    def _copied(self, tensor: Tensor, layout: Layout, window: Window) -> tuple[Fixed, int]:
        self.copies, storage, size = self.copies or {}, tensor.untyped_storage(), 0
        copy, views = self.copies.get(window, (None, {}))
        if not views or (copy is not None and not copy.equals(storage)):
            copy = Copy(tensor, layout, window) if can_seal(tensor) else None
            views, size = {}, window[1] - window[0]
            self.copies[window] = copy, views
        if layout not in views:
            views[layout] = Fixed(copy.view(layout) if copy else alias_in_op(tensor), layout)
        return views[layout], size

    def fixed_view(self, tensor: Tensor, layout: Layout, hooks: Hooks | None) -> Fixed:
        if self.views is None:
            self.views = {}
        elif (known := self.views.get(layout)) and (found := known()) and found.is_current():
            return found
        alias = alias_in_op(tensor)
        fixed = Fixed(alias, layout, is_weight(tensor))
        self.views[layout] = weakref.ref(fixed)
        # A weight stays in memory anyway, but a checkpoint counts all that it is given.
        if hooks is not None and (are_of_checkpoint(hooks) or not fixed.is_weight):
            fixed.tensor, fixed.witness = None, emptied(alias_in_op(tensor))
            # An outer checkpoint counts on the same sequence each time, whatever has been freed.
            self.views[layout] = lambda: fixed
            fixed.packed = PackedView(alias, hooks)
        _note_reader(tensor.untyped_storage(), fixed)
        return fixed


def is_weight(tensor: Tensor) -> bool:
    if type(tensor) is nn.Parameter or type(base := internals.base(tensor)) is nn.Parameter:
        return True  # as the line below would find, but slowly
    return isinstance(tensor, nn.Parameter) or isinstance(base, nn.Parameter)


def _holders_of(storage: torch.UntypedStorage) -> int:
    """How many tensors lie on it."""
    return internals.storage_use_count(internals.handle(storage)) - 1  # type: ignore[no-any-return]


def _readers_of(storage: torch.UntypedStorage) -> list[Fixed]:
    return [fixed for reader in vars(storage).get(_READERS, ()) if (fixed := reader())]


def _note_reader(storage: torch.UntypedStorage, fixed: Fixed) -> None:
    readers = vars(storage).setdefault(_READERS, [])
    if len(readers) & (len(readers) - 1) == 0:  # only now and then, as the list may be long
        readers[:] = [reader for reader in readers if reader()]
    readers.append(weakref.ref(fixed, _all_readers.discard))
    _all_readers.add(readers[-1])


def has_readers() -> bool:
    """Whether any replay is yet to read memory that other code can reach."""
    return bool(_all_readers)


def note_survivor(entry: Entry) -> None:
    if entry.value is not None and (storage := entry.storage()) is not None:
        vars(storage)[_MAKER] = weakref.ref(entry)


def copy_for_readers(storage: torch.UntypedStorage) -> int:
    """Call before a write. Replays get the old contents, slots the new. Gives the bytes copied."""
    if (maker := vars(storage).pop(_MAKER, None)) and (entry := maker()) is not None:
        entry.overwrite(None)
    if not (readers := _readers_of(storage)):
        return 0
    forget_readers(storage)
    narrow = [with_narrow_gaps(fixed.layout) for fixed in readers]
    size = sum(span_of(layout) * layout[3].itemsize for layout in narrow)
    # Readers of a few rows of a buffer get copies of only those.
    is_whole = 2 * size > storage.nbytes() or any(may_overlap(x.layout) for x in readers)
    if storage.device.type != "meta":  # as a fake tensor's is
        with internals.without_dispatch():
            copy = storage.clone() if is_whole else storage
            for fixed, layout in zip(readers, narrow, strict=True):
                view = view_of(copy, fixed.layout)
                fixed.replace(view if is_whole else laid_out(view, layout))
                fixed.successor = view_of(storage, fixed.layout) if fixed.is_saved else None
    return storage.nbytes() if is_whole else max(size, 0)


def copy_before_numpy(storage: torch.UntypedStorage) -> int:
    """NumPy may write or only read. Weights, as for a histogram, are too many to copy in case."""
    if any(fixed.is_weight for fixed in _readers_of(storage)) or internals.inside_an_op():
        return 0  # inside an op, it is a hook that offloads the tensor
    return copy_for_readers(storage)


def forget_readers(storage: torch.UntypedStorage) -> None:
    vars(storage).pop(_READERS, None)
