"""Private copies of small tensors, which code may change at any time and by any way."""

import ctypes
import functools

import torch
from torch import Tensor, nn

from slimskip.backends.torch import internals
from slimskip.backends.torch.layouts import is_dense
from slimskip.backends.torch.replay.holding.layouts import (
    ALIGNMENT,
    Layout,
    span_of,
    view_of,
)

SMALL_BYTES = 1 << 14
# Of a large storage only so much is copied, or a loop over its rows would copy all of it.
MOST_BYTES_OF_A_STORAGE = 2 * SMALL_BYTES

Window = tuple[int, int]  # a start and a stop, in bytes


def most_bytes(tensor: Tensor) -> int:
    """Weights and activations are many, and seldom change. Buffers are few, and often do."""
    return SMALL_BYTES // 4 if tensor.requires_grad else SMALL_BYTES


@functools.lru_cache(maxsize=1024)
def window_round(layout: Layout) -> Window:
    """It starts early enough for a copy to have the same alignment."""
    start, width = layout[2] * layout[3].itemsize, layout[3].itemsize
    return start - start % ALIGNMENT, start + max(span_of(layout), 0) * width


class Copy:
    """The bytes in a window of a storage, as they are now."""

    __slots__ = ("_copy", "_layout", "_window")

    def __init__(self, tensor: Tensor, layout: Layout, window: Window) -> None:
        """`tensor` lies in the window, with that layout."""
        self._window, (start, stop) = window, window
        with internals.without_dispatch.call():
            is_plain = type(tensor) is Tensor or type(tensor) is nn.Parameter
            # Most are whole weights, which take one op.
            if is_plain and not layout[2] and stop == tensor.nbytes and is_dense(*layout[:2]):
                self._layout, self._copy = layout, tensor.detach().clone()
            else:
                self._layout = (stop - start,), (1,), start, torch.uint8
                self._copy = view_of(tensor.untyped_storage(), self._layout).clone()

    def equals(self, storage: torch.UntypedStorage) -> bool:
        """False if that is not known. Another device would have to be waited for."""
        if not self._copy.is_cpu:
            return False
        start, stop = self._window
        own = internals.bytes_of(self._copy)
        return own == ctypes.string_at(storage.data_ptr() + start, stop - start)

    def view(self, layout: Layout) -> Tensor:
        if layout is self._layout and self._copy.stride() == layout[1]:
            return self._copy
        shape, strides, offset, dtype = layout
        offset -= self._window[0] // dtype.itemsize
        with internals.without_dispatch():
            return view_of(self._copy.untyped_storage(), (shape, strides, offset, dtype))
