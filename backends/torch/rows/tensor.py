"""A tensor with a shape and a place in autograd's graph, whose numbers may never be made."""

from typing import Any, Self

import torch
from torch import Tensor

from slimskip.backends.algorithms.rows.expression import RowView
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.holding.aliases import alias_in_op
from slimskip.backends.torch.replay.holding.layouts import Layout, layout_of, viewed
from slimskip.backends.torch.rows.nodes import DeferredMemory


class Deferred(Tensor):
    """Once it is made it has the memory itself, and its ops give ordinary tensors.

    `is_tracked`: gradients go from it to its op, as they do unless it was detached.
    """

    __slots__ = ("_has_data", "is_tracked", "memory")
    _has_data: bool
    is_tracked: bool
    memory: DeferredMemory

    def __new__(
        cls, memory: DeferredMemory, layout: Layout, device: torch.device, is_tracked: bool
    ) -> Self:
        shape, strides, offset, dtype = layout
        self: Self = internals.wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=device, storage_size=memory.node.nbytes
        )
        self.memory, self.is_tracked, self._has_data = memory, is_tracked, False
        with internals.without_functions():
            internals.refuse_address(self)  # or C++ that calls no op might write to a null pointer
        return self

    def __init__(self, *_: Any) -> None: ...

    @property
    def is_pending(self) -> bool:
        return self.memory.data is None

    def window(self) -> tuple[RowView, int | None]:
        """Its rows, and its axis of columns. Raises `NotRowWise`."""
        shape, strides, offset, _ = layout_of(self)
        return self.memory.node.window(shape, strides, offset, self.is_tracked)

    def make(self, cause: str | None, alone: bool = False) -> None:
        if self._has_data:
            return
        with internals.without_functions():
            data = self.memory.make(cause, alone)
            with internals.outside_inference_mode(), internals.without_dispatch():
                self.data = viewed(data, self.memory.node.layout, layout_of(self))
        self._has_data = True

    def plain(self, cause: str | None) -> Tensor:
        """An ordinary tensor with its memory, version counter and `requires_grad`, and no graph."""
        self.make(cause)
        with internals.without_functions(), internals.outside_inference_mode():
            return alias_in_op(self).requires_grad_(self.requires_grad)
