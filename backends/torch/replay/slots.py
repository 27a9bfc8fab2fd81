"""What autograd holds in place of a saved tensor.

Plain autograd holds the memory itself, and so reads its last version. A slot does the same: it
refers to a storage's entry, and not to the value at the time of saving.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from slimskip.backends import allocator
from slimskip.backends.torch.internals import cpu_bytes, version_of
from slimskip.backends.torch.replay.holding.layouts import Layout, view_of, viewed
from slimskip.backends.torch.replay.holding.streams import Streams
from slimskip.backends.torch.replay.storages import Entry
from slimskip.backends.torch.replay.values import Changed, Fixed, Replay, Value

_MODIFIED = (
    "One of the variables needed for gradient computation has been modified by an inplace "
    "operation. Change it after backward, or change a copy. Received: a change to "
)


class Slot:
    """`witness` is the tensor itself if `group` is None, and otherwise only counts its versions."""

    __slots__ = (
        *("__weakref__", "entry", "fixed", "group", "layout", "streams", "tensor", "version"),
        "witness",
    )
    entry: Entry
    layout: Layout
    streams: Streams
    version: int
    witness: Tensor

    def __init__(self) -> None:
        self.group: Group | None = None
        self.fixed: Fixed | None = None
        self.tensor: Tensor | None = None

    def in_memory(self) -> Tensor | None:
        value = self.entry.value
        if value and isinstance(value.tensor, Tensor) and (held := value.held()) is not None:
            return viewed(held, value.layout, self.layout)
        storage = self.entry()
        return None if storage is None else view_of(storage, self.layout)


class Group:
    """Slots that backward wants at about the same time, and that one replay fills."""

    __slots__ = ("owners", "slots")

    def __init__(self, owners: Sequence[Callable[[], Any]]) -> None:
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
        return Replay(values, streams).run()


def unpack(slot: Slot) -> Tensor:
    slot.streams.wait()
    tensor = _tensor_of(slot)
    if slot.group is not None or slot.fixed is not None:
        slot.streams.borrow(tensor)
        allocator.make_room(cpu_bytes(tensor))  # for the gradients, which are about as large
    return tensor


def _tensor_of(slot: Slot) -> Tensor:
    group = slot.group
    try:
        if version_of(slot.witness) != slot.version:
            raise Changed(slot.witness, slot.witness.shape if group is None else slot.layout[0])
        if slot.fixed is not None:
            return slot.fixed.held() if slot.fixed.successor is None else slot.fixed.successor
        if group is None:
            return slot.witness
        if slot.tensor is None:
            group.fill(slot.streams)
    except Changed as error:
        owners = (owner() for owner in (group.owners if group else ()))
        raise RuntimeError(_MODIFIED + _name(error.args[0], error.args[1], owners)) from None
    tensor, slot.tensor = slot.tensor, None
    assert tensor is not None
    return tensor


def _name(tensor: Tensor, shape: Sequence[int], owners: Iterable[Any]) -> str:
    for owner in (each for each in owners if isinstance(each, nn.Module)):
        for path, module in owner.named_modules(prefix=type(owner).__name__):
            own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            for name, each in [*own, *vars(module).items()]:
                usual = type(each) in (Tensor, nn.Parameter) and not each.is_sparse
                if usual and each.untyped_storage() is tensor.untyped_storage():
                    return f"`{path}.{name}`"
    return f"a tensor of shape {tuple(shape)}"
