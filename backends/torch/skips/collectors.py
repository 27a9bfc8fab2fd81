"""A concatenation whose pieces are written straight into the result.

Each piece lives on as an alias of its slice, which carries its place in the autograd graph. The
aliases share the result's version counter, so changing the result in place raises in backward.

A user's layer does not declare its width, so the buffer is sized from a guess. If a piece does not
fit (in width, dtype or layout), the result is an ordinary `cat`, and the next call knows better.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.torch import internals
from slimskip.backends.torch.skips.layout import memory_format_of


class ListCollector:
    """Plain ops: a list and one `cat`."""

    def __init__(self, axis: int, reverse: bool, dtype: torch.dtype | None) -> None:
        self.axis, self.reverse, self.dtype = axis, reverse, dtype
        self.pieces: list[Tensor] = []

    def append(self, piece: Tensor) -> Tensor:
        self.pieces.append(piece if self.dtype is None else piece.to(self.dtype))
        return self.pieces[-1]

    def finish(self) -> Tensor:
        return torch.cat(self.pieces[::-1] if self.reverse else self.pieces, self.axis)


class BufferCollector(ListCollector):
    def __init__(
        self,
        axis: int,
        reverse: bool,
        dtype: torch.dtype | None,
        widths: list[int | None],
        on_write: Callable[[Tensor, Tensor], object] | None,
    ) -> None:
        super().__init__(axis, reverse, dtype)
        self.widths = widths
        self.on_write = on_write
        self.buffer: Tensor | None = None
        self.filled = 0

    def append(self, piece: Tensor) -> Tensor:
        if not self.pieces:
            self.buffer = self._allocate(piece)
        if self.buffer is None or not self._fits(self.buffer, piece):
            self.buffer = None
            return super().append(piece)
        width = piece.shape[self.axis]
        start = self.buffer.shape[self.axis] - self.filled - width if self.reverse else self.filled
        self.filled += width
        self.pieces.append(_Write.apply(piece, self.buffer.narrow(self.axis, start, width)))
        if self.on_write is not None:
            self.on_write(piece, self.pieces[-1])
        return self.pieces[-1]

    def finish(self) -> Tensor:
        self.widths[:] = [piece.shape[self.axis] for piece in self.pieces]
        if self.buffer is None or self.filled != self.buffer.shape[self.axis]:
            return super().finish()
        pieces = self.pieces[::-1] if self.reverse else self.pieces
        return _Adopt.apply(self.buffer, self.axis, *pieces)  # type: ignore[no-any-return]

    def _allocate(self, first: Tensor) -> Tensor | None:
        if type(first) is not Tensor or first.layout != torch.strided:
            return None
        shape = list(first.shape)
        width = shape[self.axis]
        for guess in self.widths[1:]:
            width = width if guess is None else guess
            shape[self.axis] += width
        return torch.empty(
            shape,
            dtype=self.dtype or first.dtype,
            device=first.device,
            memory_format=memory_format_of(first),
        )

    def _fits(self, buffer: Tensor, piece: Tensor) -> bool:
        """Whether `cat` would give the buffer's dtype and layout too."""
        return (
            self.filled + piece.shape[self.axis] <= buffer.shape[self.axis]
            and (type(piece), piece.device) == (Tensor, buffer.device)
            and (self.dtype or torch.promote_types(buffer.dtype, piece.dtype)) == buffer.dtype
            and memory_format_of(buffer) in (torch.contiguous_format, memory_format_of(piece))
        )


class _Write(internals.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, piece: Tensor, slot: Tensor) -> Tensor:
        # Slots are disjoint and written once, so a write must not count against the earlier ones.
        slot.data.copy_(piece)
        return slot.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Adopt(internals.AutogradFunction):
    """Declares the filled buffer to be the concatenation of its pieces."""

    @staticmethod
    def forward(ctx: Any, buffer: Tensor, axis: int, *pieces: Tensor) -> Tensor:
        ctx.axis, ctx.widths = axis, [piece.shape[axis] for piece in pieces]
        return buffer.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *gradient.split(ctx.widths, ctx.axis)
