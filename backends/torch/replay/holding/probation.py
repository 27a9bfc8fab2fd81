"""Finding code that writes an activation with no op and no call into Python, as C++ may.

A checksum of each result at each read shows that, but takes time. So it is done in the first step
of each model or layer. It goes on if it has found such a write, and for as long as an extension is
loaded that could start one later. Inside a custom autograd function it is done at every step.

On an accelerator each comparison would stop the host, which only a first step can afford. For
all steps, a result is marked as copy-on-write there. Nothing shares it, so nothing is copied,
but torch takes the mark off when any code asks for an address that it may write to. A CPU cannot
use this, since extensions may ask for the address from several threads at once.
"""

import ctypes
import functools
import importlib.machinery
import os
import sys
import weakref
from pathlib import Path

import torch
from torch import Tensor

from slimskip.backends.torch import internals
from slimskip.backends.torch.lifetimes import StorageReference
from slimskip.backends.torch.replay.holding.layouts import view_of
from slimskip.backends.torch.replay.holding.seals import Seal, can_seal, is_captured

_has_written: "weakref.WeakKeyDictionary[object, bool]" = weakref.WeakKeyDictionary()


class Probation:
    """Of one run of `subject`. Storages go by their ids."""

    def __init__(self, subject: object, uses_marks: bool) -> None:
        self._subject, self._uses_marks = subject, uses_marks
        self._seals: dict[int, Seal] = {}
        self._marked: dict[int, StorageReference] = {}

    def watch(self, tensor: Tensor) -> None:
        """For a result that an op has just made."""
        if not can_seal(tensor) or not (storage := tensor.untyped_storage()).nbytes():
            return
        if self._uses_marks and takes_marks(tensor):
            self._marked[id(storage)] = StorageReference(storage)
            self.mark_again(tensor)
        elif not is_captured(tensor):
            self._seals[id(storage)] = Seal(_whole(storage))

    def has_seal(self, tensor: Tensor) -> bool:
        return id(tensor.untyped_storage()) in self._seals

    def is_marked(self, key: int) -> bool:
        return key in self._marked

    def mark_again(self, tensor: Tensor) -> None:
        """For what an op has just read, since its kernel may have taken the mark off."""
        if self._marked and self.is_marked(id(tensor.untyped_storage())):
            with internals.without_dispatch():
                internals.lazy_clone(tensor)

    def forget(self, key: int) -> None:
        self._seals.pop(key, None)
        if (marked := self._marked.pop(key, None)) and (storage := marked()) is not None:
            storage.data_ptr()  # which takes the mark off

    def watched(self) -> list[int]:
        return [*self._seals, *self._marked]

    def end(self) -> list[int]:
        """Stop watching. Returns the storages that were still watched."""
        keys = self.watched()
        for key in keys:
            self.forget(key)
        return keys

    def finds_write(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        if self.is_marked(id(storage)):
            return not internals.is_copy_on_write(tensor)
        seal = self._seals.get(id(storage))
        if seal is None or not seal.is_broken(_whole(storage)):
            return False
        _has_written[self._subject] = True
        return True

    @property
    def has_found_write(self) -> bool:
        return _has_written.get(self._subject, False)

    def finish(self) -> None:
        _has_written.setdefault(self._subject, False)


def probation_of(subject: object) -> Probation | None:
    has_extension = is_extension_loaded()
    is_due = has_extension or _has_written.get(subject, True)
    return Probation(subject, has_extension) if is_due else None


def takes_marks(tensor: Tensor) -> bool:
    return tensor.is_cuda


def is_extension_loaded() -> bool:
    """Whether Python can hand a tensor to C++ that is not torch's own, without calling an op."""
    built = getattr(sys.modules.get("torch.utils.cpp_extension"), "JIT_EXTENSION_VERSIONER", None)
    return bool(built and built.entries) or _is_extension_among(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _is_extension_among(module_count: int) -> bool:
    """The count is the key of the cache."""
    others = (x for name, x in list(sys.modules.items()) if not name.startswith("torch."))
    paths = (getattr(module, "__dict__", {}).get("__file__") for module in others)
    suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    return any(_unpacks_tensors(x) for x in paths if isinstance(x, str) and x.endswith(suffixes))


@functools.cache
def _unpacks_tensors(path: str) -> bool:
    """Such a module is linked to torch's Python bindings, and so finds their symbols."""
    if not hasattr(os, "RTLD_NOLOAD"):  # as on Windows, where only a library's own are found
        return b"torch_python" in Path(path).read_bytes()
    try:
        return hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), "THPVariableClass")
    except OSError:
        return False


def _whole(storage: torch.UntypedStorage) -> Tensor:
    with internals.without_dispatch():
        return view_of(storage, ((storage.nbytes(),), (1,), 0, torch.uint8))
