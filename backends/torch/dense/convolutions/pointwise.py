"""1x1 convolutions, and the pool that may follow one."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from slimskip.backends.protocols.dense import Stage
from slimskip.backends.torch.chunks import empty_matrix
from slimskip.backends.torch.dense.convolutions.base import Convolution, product_in
from slimskip.backends.torch.dense.convolutions.spatial import convolution_backward
from slimskip.backends.torch.dense.reductions import contract_rows
from slimskip.backends.torch.dtypes import cast, statistics_dtype

_IMAGES = 16  # with fewer in a batch, torch takes a 1x1 convolution back to MKL
_FEWEST_POSITIONS = 512  # with fewer, a call of oneDNN costs more than it saves
_GEOMETRY = [1, 1], [0, 0], [1, 1], False, [0, 0], 1


class Pointwise(Convolution):
    """A 1x1 convolution as a matrix product. It commutes with the pool, which so goes first."""

    def __init__(self, stage: Stage, adjacent: bool) -> None:
        super().__init__(stage)
        self.adjacent = adjacent
        self.matrix: Tensor = stage.weights.kernel.flatten(1)

    @functools.cached_property
    def transposed(self) -> Tensor:
        return self.matrix.t().contiguous()  # a tenth faster than the view

    def whole(self, activated: Tensor) -> Tensor:
        batch, *sizes, _ = activated.shape
        output = functional.linear(self._rows(activated), self.matrix, self.stage.weights.bias)
        return output.view(batch, *(n // 2 if self.stage.spec.pool else n for n in sizes), -1)

    def forward(self, activated: Tensor, output: Tensor, margin: int) -> None:
        target = output.view(-1, output.shape[-1])
        if self.stage.weights.bias is None:
            torch.mm(self._rows(activated), self.transposed, out=target)
        else:
            torch.addmm(self.stage.weights.bias, self._rows(activated), self.transposed, out=target)

    def backward(
        self, activated: Tensor, upstream: Tensor, margin: int, room: Tensor | None = None
    ) -> Tensor:
        rows = cast(upstream.reshape(-1, upstream.shape[-1]), self.matrix.dtype)
        if not self.stage.frozen_kernel:
            self._add(self._contract(rows, self._rows(activated)))
        pool = self.stage.spec.pool
        if self.adjacent:
            gradient = self._carry_back(rows, None if pool else room)
        else:
            gradient = torch.mm(self.matrix.t(), rows.t()).t()
        gradient = cast(gradient.view(*upstream.shape[:-1], -1), activated.dtype)
        return self._unpool(gradient, activated, room) if pool else gradient

    def _contract(self, upstream: Tensor, rows: Tensor) -> Tensor:
        return contract_rows(upstream, rows)

    def _carry_back(self, upstream: Tensor, room: Tensor | None) -> Tensor:
        return product_in(upstream, self.matrix, room)

    def _as_kernel(self, total: Tensor) -> Tensor:
        return total.view_as(self.stage.weights.kernel)

    def _rows(self, activated: Tensor) -> Tensor:
        return cast(self._pool(activated).reshape(-1, activated.shape[-1]), self.matrix.dtype)

    def _pool(self, activated: Tensor) -> Tensor:
        if not self.stage.spec.pool:
            return activated
        axes = range(1, activated.ndim - 1)
        if not activated.is_cpu or activated.dtype != statistics_dtype(activated.dtype):
            # One launch, and one rounding. On a CPU the sums below are faster.
            for axis in reversed(axes):
                activated = _pairs(activated, axis)
            return activated.mean([2 * axis for axis in axes])
        for axis in axes:
            activated = torch.add(*_pairs(activated, axis).unbind(axis + 1))
        return activated.mul_(0.5 ** len(axes))

    def _unpool(self, pooled: Tensor, like: Tensor, room: Tensor | None) -> Tensor:
        gradient = windows = empty_matrix(like, like.dtype, self.adjacent) if room is None else room
        if any(size % 2 for size in like.shape[1:-1]):
            gradient.zero_()  # the pool leaves out an odd last row
        pooled *= 0.5 ** (like.ndim - 2)
        for axis in reversed(range(1, like.ndim - 1)):
            windows, pooled = _pairs(windows, axis), pooled.unsqueeze(axis + 1)
        windows.copy_(pooled)
        return gradient


class WidePointwise(Pointwise):
    """The same products as oneDNN's convolutions, for adjacent channels on a CPU with AVX-512.

    torch's matrix products go to MKL, which on AMD's processors leaves those vectors unused.
    """

    def forward(self, activated: Tensor, output: Tensor, margin: int) -> None:
        if not _fills_images(target := output.view(-1, output.shape[-1])):
            return super().forward(activated, output, margin)
        target.copy_(_convolve(self._rows(activated), self.matrix, self.stage.weights.bias))

    def _contract(self, upstream: Tensor, rows: Tensor) -> Tensor:
        if not _fills_images(rows):
            return super()._contract(upstream, rows)
        given = _as_images(upstream), _as_images(rows), _as_filters(self.matrix)
        share: Tensor = convolution_backward(*given, None, *_GEOMETRY, [False, True, False])[1]
        return share.flatten(1)

    def _carry_back(self, upstream: Tensor, room: Tensor | None) -> Tensor:
        if not _fills_images(upstream):
            return super()._carry_back(upstream, room)
        return _convolve(upstream, self.transposed, None)


def _fills_images(rows: Tensor) -> bool:
    return len(rows) >= _FEWEST_POSITIONS and len(rows) % _IMAGES == 0


def _as_images(rows: Tensor) -> Tensor:
    return rows.contiguous().view(_IMAGES, -1, 1, rows.shape[1]).permute(0, 3, 1, 2)


def _as_filters(matrix: Tensor) -> Tensor:
    return matrix[:, None, None].permute(0, 3, 1, 2)


def _convolve(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """rows·matrixᵀ + bias"""
    images = torch.convolution(_as_images(rows), _as_filters(matrix), bias, *_GEOMETRY)
    return images.permute(0, 2, 3, 1).contiguous().view(len(rows), -1)


def _pairs(features: Tensor, axis: int) -> Tensor:
    """A view with `axis` split into [size // 2, 2]."""
    half = features.shape[axis] // 2
    return torch.unflatten(features.narrow(axis, 0, 2 * half), axis, (half, 2))
