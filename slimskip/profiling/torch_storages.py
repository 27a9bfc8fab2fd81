"""Counts torch's storages on a device whose allocator tells the profiler nothing, such as MPS.

Each op's results are looked at as it returns, so a kernel's own scratch is not seen.
"""

import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.frameworks import dtype_name
from slimskip.backends.torch import internals

MARK = "slimskip.storage."  # and the number of a change

_REPORTING = {"cpu", "cuda"}


@dataclass(frozen=True, eq=False)
class Storage:
    device: str
    nbytes: int
    shape: tuple[int, ...]
    dtype: str


def silent_kinds(wanted: str | None) -> set[str]:
    """The kinds of device to count. Counting slows each op, so it is done only where it helps."""
    if wanted is not None and (kind := wanted.lower().partition(":")[0]) in ("cpu", "meta"):
        return {kind} - _REPORTING
    built_for = torch.accelerator.current_accelerator()
    if built_for is None or built_for.type in _REPORTING or not torch.accelerator.is_available():
        return set()
    return {built_for.type}


class StorageCounter(internals.DispatchMode):
    """`changes` has each storage twice: when it is made, and when it is freed.

    Each change leaves a mark among the profiler's events, which gives it a time and a layer.
    """

    supports_higher_order_operators = True

    def __init__(self, kinds: Collection[str]) -> None:
        super().__init__()
        self._kinds = kinds
        self.changes: list[Storage] = []
        self._ends: dict[int, weakref.finalize[Any, Any]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(internals.has_own_ops, types)):
            return NotImplemented  # the subclass turns it into ops on plain tensors
        # `torch.tensor` fills its result out of sight, and then shows it to this op.
        given = () if op is torch.ops.aten.lift_fresh.default else (args, kwargs)
        before = {storage: storage.nbytes() for _, storage in self._storages(given)}
        # `set_` is given a bare storage.
        before |= {x: x.nbytes() for x in args if isinstance(x, torch.UntypedStorage)}
        result = op(*args, **(kwargs or {}))
        for tensor, storage in self._storages(result):
            if storage.nbytes() != before.get(storage, 0):  # new, or resized
                before[storage] = storage.nbytes()
                self._count(tensor, storage)
        return result

    def _storages(self, nest: Any) -> Iterator[tuple[Tensor, torch.UntypedStorage]]:
        for leaf in internals.tree_leaves(nest) if self._kinds else ():
            if not isinstance(leaf, Tensor) or internals.is_fake(leaf):
                continue
            is_plain = leaf.layout == torch.strided and not internals.has_own_ops(type(leaf))
            if is_plain and not leaf.is_nested and leaf.device.type in self._kinds:
                yield leaf, leaf.untyped_storage()

    def _count(self, tensor: Tensor, storage: torch.UntypedStorage) -> None:
        made = Storage(
            str(tensor.device), storage.nbytes(), tuple(tensor.shape), dtype_name(tensor)
        )
        self._note(made)
        if (end_before_resizing := self._ends.get(id(storage))) is not None:
            end_before_resizing()
        self._ends[id(storage)] = weakref.finalize(storage, self._note, made)

    def _note(self, storage: Storage) -> None:
        with internals.profiler_scope(f"{MARK}{len(self.changes)}"):
            self.changes.append(storage)

    def stop(self) -> None:
        """It may still be entered, since another mode may lie on top of it."""
        self._kinds = ()
        for end in self._ends.values():
            end.detach()
        self._ends.clear()


internals.hide_from_compiler(StorageCounter.__torch_dispatch__)
