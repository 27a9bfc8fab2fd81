"""Small tensors that owe nothing to the image, which a trace computes since code may test them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from slimskip.backends.structures import flatten, rebuild
from slimskip.backends.torch import internals
from slimskip.backends.torch.internals import is_fake

SMALL_CONSTANT = 2**16
_WRITTEN = "written"


def storage_or_self(tensor: torch.Tensor) -> Any:
    """A sparse tensor has none, and stands for its own memory."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _place(tensor: torch.Tensor) -> object:
    if tensor.layout != torch.strided:
        return None
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype


class Constants:
    """Their values are kept by memory and layout, since a write to one view changes all."""

    def __init__(self) -> None:
        self._storages = WeakIdKeyDictionary()

    def _views_of(self, tensor: torch.Tensor) -> dict[object, Any]:
        return self._storages.setdefault(storage_or_self(tensor), {})  # type: ignore[no-any-return]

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
                self._views_of(tensor)[_place(tensor)] = real

    def write(self, func: Any, args: Any, kwargs: Any, written: Sequence[torch.Tensor]) -> None:
        """A trace leaves real tensors as they are, so the op runs on a copy, if it can."""
        new = None
        if args and written[0] is args[0] and (old := self._real(args[0])) is not None:
            if len(written) == 1:
                with internals.without_dispatch_modes():
                    new = self.compute(func, (copy := old.clone(), *args[1:]), kwargs)
                new = None if new is None else copy
            self._views_of(old)[_WRITTEN] = True  # it may be a view of a real tensor
        for tensor in written:
            self._views_of(tensor).clear()
            self._views_of(tensor).update({_WRITTEN: True, _place(tensor): new})

    def present_value(self, given: Any) -> Any:
        """What a real tensor would hold by now. Anything else stays as it is."""
        if not torch.is_tensor(given) or _WRITTEN not in self._views_of(given):
            return given
        if (found := self._real(given)) is None:
            raise RuntimeError("it reads the value of a tensor that it has changed")
        return found

    def _real(self, tensor: torch.Tensor) -> torch.Tensor | None:
        views = self._views_of(tensor)
        found = views.get(_place(tensor)) if is_fake(tensor) or _WRITTEN in views else tensor
        is_known = found is not None and _WRITTEN not in self._views_of(found)
        return found if is_known and tensor.numel() <= SMALL_CONSTANT else None
