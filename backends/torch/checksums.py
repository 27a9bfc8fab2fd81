"""Checksums of every byte of a tensor, which show the writes that move no version counter.

The bytes are read as a square table of integers, and its rows and its columns are summed. A change
to one word moves two sums, and so does a swap of two words. The sums are taken on the tensor's own
device, by two ops, and are about as many as the square root of its size.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from slimskip.backends.torch import internals
from slimskip.backends.torch.layouts import is_dense, order_of

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_ROW_STEPS_TRIED = 64


def checksum(tensor: Tensor) -> Tensor:
    """For a strided tensor with data. No mode sees its ops."""
    with internals.without_dispatch(), internals.without_functions():
        words = _words_of(tensor.detach())
        if not (count := words.numel()):
            return words.long()
        rows, columns, step = _table(count)
        table = words.as_strided((rows, columns), (step, 1))
        # Summing into a wider type would first copy the table.
        return torch.cat([table.sum(axis, dtype=words.dtype) for axis in (0, 1)]).long()


def _words_of(tensor: Tensor) -> Tensor:
    if not is_dense(tensor.shape, tensor.stride()):
        once = tuple(slice(None if step else 1) for step in tensor.stride())  # if it is expanded
        tensor = tensor[once].permute(order_of(tensor.stride())).contiguous()
    flat = tensor.as_strided((tensor.numel(),), (1,))
    # The address is left out, so that the table is the same wherever the storage is allocated.
    width = math.gcd(8, flat.nbytes, flat.storage_offset() * flat.itemsize)
    if flat.is_conj() or flat.is_neg() or internals.address_of(flat) % width:
        flat = flat.clone()
    return flat.view(_WORDS[width])


@functools.lru_cache(maxsize=1024)
def _table(count: int) -> tuple[int, int, int]:
    """Rows, columns, and the step from row to row. Rows overlap a little, so that none is short.

    A row has an odd length if it can, since an even number of flipped sign bits would cancel.
    """
    root = math.isqrt(count)
    steps = range(root, min(root + _ROW_STEPS_TRIED, count + 1))
    step = min(steps, key=lambda step: ((step + count % step) % 2 == 0, count % step))
    return count // step, step + count % step, step


def differing(expected: Sequence[Tensor], found: Sequence[Tensor]) -> list[int]:
    """The positions at which two lists of checksums differ. If none does, a device waits once."""
    with internals.without_dispatch():
        by_device: dict[torch.device, list[int]] = {}
        for at, each in enumerate(expected):
            by_device.setdefault(each.device, []).append(at)
        changed = []
        for places in by_device.values():
            if not torch.equal(*(torch.cat([x[at] for at in places]) for x in (expected, found))):
                changed += [at for at in places if not torch.equal(expected[at], found[at])]
        return sorted(changed)
