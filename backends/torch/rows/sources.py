"""The tensors that a deferred one is made from, as they were when plain code would have read them.

An activation is copied, which costs little as it is narrow. A weight is sealed, and so is any other
tensor from outside that all rows share. It is copied only if the deferred tensor is still held when
a weight is likely to change: at the end of backward, before an optimiser's step, and before FSDP
frees it.
"""

import functools
import sys
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from slimskip.backends.torch import internals
from slimskip.backends.torch.lifetimes import StorageReference
from slimskip.backends.torch.ops.traits import traits_of
from slimskip.backends.torch.replay import storages
from slimskip.backends.torch.replay.holding.aliases import alias_in_op
from slimskip.backends.torch.replay.holding.copies import most_bytes
from slimskip.backends.torch.replay.holding.layouts import Layout, layout_of, view_of, viewed
from slimskip.backends.torch.replay.holding.seals import Owners, can_compare_at_once, name_of
from slimskip.backends.torch.replay.recording import Recording
from slimskip.backends.torch.replay.values import Fixed, Replay, Value

_CLONE = traits_of(torch.ops.aten.clone.default)
_CAST = traits_of(internals.cast_op.get()).run
_TRANSPOSES = {"TBackward0", "PermuteBackward0", "TransposeBackward0"}

_held_weights: set[weakref.ref["Held"]] = set()
# The latest private copies of a recording's values, which two products of one input share.
Copies = dict[tuple[Value, Layout], tuple[StorageReference, Layout]]


class Source:
    """It holds no activation that a plan could drop, and no graph.

    `identity` is equal for sources with the same numbers and the same way for their gradients.
    """

    __slots__ = ("identity", "layout", "owners", "streams", "value")

    def __init__(
        self, value: Value, layout: Layout, origin: object, recording: Recording, owners: Owners
    ) -> None:
        self.value, self.layout = value, layout
        self.identity: Hashable = value, layout, id(origin)
        self.streams, self.owners = recording.streams, owners

    def remake(self) -> Tensor:
        """For a backward pass, when no deferred tensor holds it any more."""
        if isinstance(self.value, Fixed):
            return self.value.as_forward_saw_it(self.owners)
        made = Replay([self.value], self.streams, self.owners).run()[self.value]
        return viewed(made, self.value.layout, self.layout)

    def verify(self) -> None:
        if isinstance(self.value, Fixed):
            self.value.as_forward_saw_it(self.owners)


class Held:
    """A source for as long as a deferred tensor lives, with its place in autograd's graph."""

    __slots__ = ("__weakref__", "_entry", "_origin", "_tensor", "_version", "source")

    def __init__(self, source: Source, tensor: Tensor, origin: object, entry: Any) -> None:
        self.source, self._tensor, self._origin = source, tensor, origin
        self._entry, self._version = entry, internals.version_of(tensor)

    @property
    def is_trained(self) -> bool:
        is_weight = isinstance(self.source.value, Fixed) and self.source.value.seal is not None
        return is_weight and self._tensor.requires_grad

    @property
    def storage(self) -> torch.UntypedStorage:
        value = self.source.value
        return (value.held() if isinstance(value, Fixed) else self._tensor).untyped_storage()

    def tensor(self, may_wait: bool) -> Tensor:
        """Unless the host `may_wait` for an accelerator, its seal is left for backward."""
        value = self.source.value
        if not isinstance(value, Fixed):
            is_written = internals.version_of(self._tensor) != self._version
            if is_written or self._entry.value is not value:
                with internals.without_dispatch():
                    self._tensor.data = self.source.remake()
            return self._tensor
        data, seal = value.held(), value.seal
        is_due = seal is not None and (may_wait or data.is_cpu) and can_compare_at_once(data)
        if seal is not None and is_due and seal.is_broken(data):
            name = name_of(self._tensor.untyped_storage(), self.source.owners) or seal.subject
            raise RuntimeError(
                "This tensor was too wide to be made in the forward pass, and a weight that it is "
                "made from has changed since. Read it before the change, or pass `bitwise=True`. "
                f"Received: a change to {name}"
            )
        if data.untyped_storage() is not self._tensor.untyped_storage():
            with internals.without_dispatch():
                self._tensor.data = data
        return self._tensor


class _StandIn(internals.AutogradFunction):
    """The numbers of `data`, with a gradient that goes where that of `tensor` would go now."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, data: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return alias_in_op(data[0])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None]:
        return gradients[0], None


def capture(
    tensor: Tensor,
    data: Tensor,
    is_for_all_rows: bool,
    recording: Recording,
    copies: Copies,
    owners: Owners,
) -> Held:
    """Call it inside the op that reads `tensor`."""
    with internals.without_dispatch():
        value, data = _guarded(data, is_for_all_rows, recording, copies)
        origin = tensor.grad_fn if torch.is_grad_enabled() else None
        while origin is not None and origin.name() in _TRANSPOSES:  # made anew for each product
            origin = origin.next_functions[0][0]
        place = tensor if origin is None and tensor.requires_grad else origin
        source = Source(value, layout_of(data), place, recording, owners)
        held = Held(source, _StandIn.apply(tensor, [data]), place, recording.entry_of(data))
    if isinstance(value, Fixed) and value.seal is not None:
        _held_weights.add(weakref.ref(held, _held_weights.discard))
        _watch_optimisers()
        if "torch.distributed.fsdp" in sys.modules:
            _watch_resizing()
    return held


def _guarded(
    tensor: Tensor, is_for_all_rows: bool, recording: Recording, copies: Copies
) -> tuple[Value, Tensor]:
    entry, layout = recording.entry_of(tensor), layout_of(tensor)
    assert entry is not None
    is_weight = is_for_all_rows or storages.is_weight(tensor)
    if entry.value is None and (is_weight or tensor.nbytes <= most_bytes(tensor)):
        fixed, size = entry.read(tensor, layout, None)
        recording.note_copy(size)
        return fixed, fixed.held()
    if entry.value is not None and _is_cast_of_weight(entry.value):
        return entry.value, tensor
    earlier, own = copies.get((entry.value, layout), (None, layout))  # type: ignore[arg-type]
    if earlier is not None and (storage := earlier()) is not None:
        copy = view_of(storage, own)
    else:
        copy = recording.record(_CLONE, (tensor,), {})
    if entry.value is not None:
        copies[entry.value, layout] = StorageReference(copy.untyped_storage()), layout_of(copy)
    made = recording.entry_of(copy)
    return (made and made.value) or Fixed(copy, layout_of(copy)), copy


def _is_cast_of_weight(value: Value) -> bool:
    """Such as autocast's. It is too large to be copied once more, and can be made again."""
    call = value.call
    is_cast = call is not None and call.run is _CAST
    return is_cast and all(isinstance(read, Fixed) and read.is_weight for read in call.reads)  # type: ignore[union-attr]


def copy_trained_weights(*_: object) -> None:
    """Those that a deferred tensor would still read."""
    for held in filter(None, [reference() for reference in _held_weights.copy()]):
        if held.is_trained:
            storages.copy_for_readers(held.storage)


@functools.cache
def _watch_optimisers() -> None:
    register_optimizer_step_pre_hook(copy_trained_weights)


@functools.cache
def _watch_resizing() -> None:
    """FSDP frees a weight by resizing its storage, which is no op."""
    resize = torch.UntypedStorage.resize_

    def resize_(self: torch.UntypedStorage, size: int) -> Any:
        readers = filter(None, [reference() for reference in _held_weights.copy()])
        if size < self.nbytes() and any(held.storage is self for held in readers):
            storages.copy_for_readers(self)
        return resize(self, size)

    torch.UntypedStorage.resize_ = resize_  # type: ignore[assignment, method-assign]


internals.hide_from_compiler(copy_trained_weights)
