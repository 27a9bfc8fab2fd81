"""Finding code that writes an activation with no op and no call into Python, as C++ may.

Only a checksum of each result at each read shows that, which is too slow for every step. So it is
done in the first step of each model or layer, and goes on only where it has found such a write.
"""

import weakref

import torch
from torch import Tensor

from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.holding.layouts import view_of
from slimskip.backends.torch.replay.holding.seals import Seal, can_seal, is_captured

_has_written: "weakref.WeakKeyDictionary[object, bool]" = weakref.WeakKeyDictionary()


class Probation:
    """Of one run of `subject`. Storages go by their ids."""

    def __init__(self, subject: object) -> None:
        self._subject, self._seals = subject, dict[int, Seal]()

    def seal(self, tensor: Tensor) -> None:
        if can_seal(tensor) and not is_captured(tensor):
            self._seals[id(tensor.untyped_storage())] = Seal(_whole_storage(tensor))

    def forget(self, key: int) -> None:
        self._seals.pop(key, None)

    def finds_write(self, tensor: Tensor) -> bool:
        seal = self._seals.get(id(tensor.untyped_storage()))
        if seal is None or not seal.is_broken(_whole_storage(tensor)):
            return False
        _has_written[self._subject] = True
        return True

    @property
    def has_found_write(self) -> bool:
        return _has_written.get(self._subject, False)

    def finish(self) -> None:
        _has_written.setdefault(self._subject, False)


def probation_of(subject: object) -> Probation | None:
    return Probation(subject) if _has_written.get(subject, True) else None


def _whole_storage(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    with internals.without_dispatch():
        return view_of(storage, ((storage.nbytes(),), (1,), 0, torch.uint8))
