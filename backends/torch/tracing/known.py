"""What is known about each tensor of a trace.

It is kept by memory and not by tensor, since writing to a view, or assigning to `.data`, changes
a tensor without any op on it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from slimskip.backends.algorithms.tracing.trace import Value
from slimskip.backends.structures import flatten, rebuild
from slimskip.backends.torch import internals
from slimskip.backends.torch.internals import is_fake
from slimskip.backends.torch.tracing.memory import nbytes_of

SMALL_CONSTANT = 2**16
_WRITTEN = "written"


def blank(tensor: torch.Tensor) -> Value:
    return Value(tuple(tensor.shape), nbytes_of(tensor))


class _ByMemory:
    def __init__(self) -> None:
        self._storages = WeakIdKeyDictionary()

    def views_of(self, tensor: torch.Tensor) -> dict[object, Any]:
        owner = tensor.untyped_storage() if tensor.layout == torch.strided else tensor
        return self._storages.setdefault(owner, {})  # type: ignore[no-any-return]


def _place(tensor: torch.Tensor) -> object:
    if tensor.layout != torch.strided:
        return None
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype


class Values(_ByMemory):
    def of(self, tensor: torch.Tensor) -> Value:
        views = self.views_of(tensor)
        if (found := views.get(_place(tensor))) is None:
            found = blank(tensor)
            if any(value.derived for value in views.values()):
                found.derived, found.refusal = True, "the model changes a tensor's shape in place"
        return found

    def set(self, tensor: torch.Tensor, value: Value) -> None:
        self.views_of(tensor)[_place(tensor)] = value

    def add(self, tensor: torch.Tensor, value: Value) -> None:
        """A refused view that comes back to an earlier arrangement must not spoil that one."""
        earlier = self.views_of(tensor).get(_place(tensor))
        if earlier is None or earlier.refusal or not value.refusal:
            self.set(tensor, value)

    def write(self, tensor: torch.Tensor, new: Value, where: str) -> None:
        """An op wrote into `tensor`, and so into every other view of its memory."""
        old, views = self.of(tensor), self.views_of(tensor)
        successors = {line: new.lines.get(dim) for dim, line in old.lines.items()}
        for place, value in views.items():
            view = Value(value.shape, value.nbytes, dict(value.lines), value.derived or new.derived)
            view.refusal = value.refusal or new.refusal
            if set(value.lines.values()) == set(successors) and len(new.lines) == len(old.lines):
                view.lines = {dim: successors[line] or line for dim, line in value.lines.items()}
            else:
                view.refusal = view.refusal or f"{where} writes into a part of a larger tensor"
            views[place] = view
        self.set(tensor, new)


class Makers(_ByMemory):
    """The step that last wrote to each tensor's memory.

    Whether `contiguous` and `reshape` copy depends on the layout. So two traces can have the same
    ops, and yet differ in which tensors a write changes.
    """

    def of(self, tensor: torch.Tensor) -> int | None:
        return self.views_of(tensor).get(_WRITTEN)

    def set(self, tensors: Sequence[torch.Tensor], step: int | None) -> None:
        for tensor in tensors:
            self.views_of(tensor)[_WRITTEN] = step


class Constants(_ByMemory):
    """Small tensors that owe nothing to the image are also computed, since code may test them."""

    def compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The real result of an op that writes nothing, or None if that is not known."""
        if func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags:
            return None
        leaves = [self._real(x) if torch.is_tensor(x) else x for x in flatten((args, kwargs))]
        if any(leaf is None for leaf in leaves):
            return None
        args, kwargs = rebuild((args, kwargs), iter(leaves))
        with internals.without_dispatch_modes():
            return func(*args, **kwargs)

    def follow(self, func: Any, args: Any, kwargs: Any, results: Sequence[torch.Tensor]) -> None:
        if all(tensor.numel() <= SMALL_CONSTANT for tensor in results):
            for tensor, real in zip(
                results, flatten(self.compute(func, args, kwargs)), strict=False
            ):
                self.views_of(tensor)[_place(tensor)] = real

    def write(self, func: Any, args: Any, kwargs: Any, written: Sequence[torch.Tensor]) -> None:
        """A trace leaves real tensors as they are, so the op runs on a copy, if it can."""
        new = None
        if args and written[0] is args[0] and (old := self._real(args[0])) is not None:
            if len(written) == 1:
                with internals.without_dispatch_modes():
                    new = self.compute(func, (copy := old.clone(), *args[1:]), kwargs)
                new = None if new is None else copy
            self.views_of(old)[_WRITTEN] = True  # it may be a view of a real tensor
        for tensor in written:
            self.views_of(tensor).clear()
            self.views_of(tensor).update({_WRITTEN: True, _place(tensor): new})

    def present_value(self, given: Any) -> Any:
        """What a real tensor would hold by now. Anything else stays as it is."""
        if not torch.is_tensor(given) or _WRITTEN not in self.views_of(given):
            return given
        if (found := self._real(given)) is None:
            raise RuntimeError("it reads the value of a tensor that it has changed")
        return found

    def _real(self, tensor: torch.Tensor) -> torch.Tensor | None:
        views = self.views_of(tensor)
        found = views.get(_place(tensor)) if is_fake(tensor) or _WRITTEN in views else tensor
        is_known = found is not None and _WRITTEN not in self.views_of(found)
        return found if is_known and tensor.numel() <= SMALL_CONSTANT else None
