"""What autograd holds in place of a saved tensor.

Plain autograd holds the memory itself, and so reads its last version. A slot does the same: it
refers to a storage's entry, and not to the value at the time of saving.
"""

import weakref

from torch import Tensor

from slimskip.backends.allocator import Headroom
from slimskip.backends.torch.internals import cpu_bytes, version_of
from slimskip.backends.torch.replay.holding.layouts import Layout, layout_of, view_of, viewed
from slimskip.backends.torch.replay.holding.seals import Owners, described, modified
from slimskip.backends.torch.replay.holding.streams import Streams
from slimskip.backends.torch.replay.storages import Entry, storage_of
from slimskip.backends.torch.replay.values import Fixed, Replay, Value


class Slot:
    """`witness` is the tensor itself if `group` is None, and otherwise only counts its versions.

    `is_custom`: a custom function saved it, whose backward may write over it unseen.
    """

    __slots__ = (
        *("__weakref__", "entry", "fixed", "group", "is_checkpointed", "is_custom", "layout"),
        *("headroom", "owners", "streams", "tensor", "version", "witness"),
    )
    entry: Entry
    headroom: Headroom
    is_checkpointed: bool
    layout: Layout
    owners: Owners
    streams: Streams
    version: int
    witness: Tensor

    def __init__(self, is_custom: bool = False) -> None:
        self.is_custom = is_custom
        self.group: Group | None = None
        self.fixed: Fixed | None = None
        self.tensor: Tensor | None = None

    def in_memory(self) -> Tensor | None:
        """What the user's code could reach comes first, as plain autograd would see any edit."""
        value, storage = self.entry.value, self.entry.kept_storage()
        if storage is not None:
            return view_of(storage, self.layout)
        if value and isinstance(value.tensor, Tensor) and (held := value.held()) is not None:
            return viewed(held, value.layout, self.layout)
        storage = None if self.is_checkpointed else self.entry.storage()
        return None if storage is None else view_of(storage, self.layout)


class Group:
    """Slots that backward wants at about the same time, and that one replay fills."""

    __slots__ = ("owners", "slots")

    def __init__(self, owners: Owners) -> None:
        self.owners = owners  # weak, since a module may hold a result, and so this group
        self.slots: list[weakref.ref[Slot]] = []

    def fill(self, streams: Streams) -> None:
        missing = []
        for reference in self.slots:
            slot = reference()
            if slot is not None and slot.tensor is None:
                slot.tensor = slot.in_memory()
                if slot.tensor is None and slot.entry.value is not None:
                    missing.append((slot, slot.entry.value))
        made = self.make([value for _, value in missing], streams)
        for slot, value in missing:
            slot.tensor = viewed(made[value], value.layout, slot.layout)

    def make(self, values: list[Value], streams: Streams) -> dict[Value, Tensor]:
        return Replay(values, streams, self.owners).run()


def unpack(slot: Slot) -> Tensor:
    slot.streams.wait()
    tensor = _tensor_of(slot)
    if slot.group is not None or slot.fixed is not None:
        slot.streams.borrow(tensor)
        slot.headroom.make_room(cpu_bytes(tensor))  # for the gradients, which are about as large
    return tensor


def _tensor_of(slot: Slot) -> Tensor:
    group, witness = slot.group, slot.witness
    if version_of(witness) != slot.version:
        is_whole = group is None and slot.fixed is None
        storage = storage_of(witness) if is_whole else slot.entry.storage()
        shape = witness.shape if is_whole else slot.layout[0]
        raise modified(storage, described(shape, witness.dtype), slot.owners)
    if slot.fixed is not None:
        return slot.fixed.held() if slot.fixed.successor is None else slot.fixed.successor
    if group is None:
        return witness
    if slot.tensor is None:
        group.fill(slot.streams)
    tensor, slot.tensor = slot.tensor, None
    assert tensor is not None
    if slot.is_custom and slot.entry.is_held_by_plan_alone():
        return view_of(tensor.untyped_storage().clone(), layout_of(tensor))
    return tensor
