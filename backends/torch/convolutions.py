"""A stage's convolution on one tile, forward and backward. Kernels are [out, in, *size]."""

import torch
from torch import Tensor

from slimskip.backends.protocol import Stage
from slimskip.backends.torch.tiles import Tile, empty_matrix


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Pointwise:
    """A 1x1 convolution as a matrix product. It commutes with the pool, which so goes first."""

    halo = 0

    def __init__(self, stage: Stage, adjacent: bool) -> None:
        self.adjacent = adjacent
        self.stage = stage
        self.matrix: Tensor = stage.weights.kernel.flatten(1)
        self.kernel_gradient: Tensor | None = None

    def forward(self, activated: Tensor, output: Tensor, tile: Tile) -> None:
        target = self._part(output, tile).view(-1, output.shape[-1])
        if self.stage.weights.bias is None:
            torch.mm(self._rows(activated), self.matrix.t(), out=target)
        else:
            torch.addmm(self.stage.weights.bias, self._rows(activated), self.matrix.t(), out=target)

    def backward(self, activated: Tensor, upstream: Tensor, tile: Tile) -> Tensor:
        """The gradient of `activated`, in its dtype and layout; the kernel's is added up here."""
        part = self._part(upstream, tile)
        rows = part.reshape(-1, part.shape[-1]).to(self.matrix.dtype)
        if not self.stage.frozen_kernel:
            share = torch.mm(rows.t(), self._rows(activated)).view_as(self.stage.weights.kernel)
            self.kernel_gradient = _add(self.kernel_gradient, share)
        shape = (*part.shape[:-1], activated.shape[-1])
        if self.adjacent:
            gradient = torch.mm(rows, self.matrix).view(shape)
        else:
            gradient = torch.mm(self.matrix.t(), rows.t()).t().view(shape)
        if self.stage.spec.pool:
            return self._unpool(gradient, activated)
        return gradient.to(activated.dtype)

    def _part(self, output: Tensor, tile: Tile) -> Tensor:
        step = 2 if self.stage.spec.pool else 1
        return output[tile.samples, tile.rows.start // step : tile.rows.stop // step]

    def _rows(self, activated: Tensor) -> Tensor:
        if self.stage.spec.pool:
            axes = range(1, activated.ndim - 1)
            for axis in axes:
                activated = torch.add(*_pairs(activated, axis).unbind(axis + 1))
            activated *= 0.5 ** len(axes)
        return activated.reshape(-1, activated.shape[-1]).to(self.matrix.dtype)

    def _unpool(self, pooled: Tensor, like: Tensor) -> Tensor:
        gradient = windows = empty_matrix(like, like.dtype, self.adjacent)
        if any(size % 2 for size in like.shape[1:-1]):
            gradient.zero_()  # the pool leaves out an odd last row
        pooled = pooled.to(like.dtype).mul_(0.5 ** (like.ndim - 2))
        for axis in reversed(range(1, like.ndim - 1)):
            windows, pooled = _pairs(windows, axis), pooled.unsqueeze(axis + 1)
        windows.copy_(pooled)
        return gradient


class Spatial:
    """Any other convolution, left to the framework (oneDNN, cuDNN) in channels-last memory."""

    adjacent = True

    def __init__(self, stage: Stage) -> None:
        spec = stage.spec
        self.stage = stage
        reaches = [(n - 1) * gap for n, gap in zip(spec.kernel_size, spec.dilation, strict=True)]
        # An even kernel wants one more after than before. Pad both alike, and skip the first output.
        self.skips = [reach % 2 for reach in reaches]
        padding = [(reach + 1) // 2 for reach in reaches]
        self.halo = padding[0]
        self.kernel: Tensor = stage.weights.kernel
        dilation = list(spec.dilation)
        # torch's 1-D convolution would copy a channels-last input, so make it 2-D.
        self.lifted = len(padding) == 1
        if self.lifted:
            self.kernel, padding, dilation = self.kernel.unsqueeze(2), [0, *padding], [1, *dilation]
        self.geometry = ([1] * len(padding), padding, dilation, False, [0] * len(padding), 1)
        self.kernel_gradient: Tensor | None = None

    def forward(self, activated: Tensor, output: Tensor, tile: Tile) -> None:
        output[tile.samples, tile.rows] = self.apply(activated)[self._window(tile)]

    def apply(self, activated: Tensor) -> Tensor:
        """The convolution with both sides padded alike."""
        source = self._to_torch(activated)
        result = torch.convolution(source, self.kernel, self.stage.weights.bias, *self.geometry)
        return self._from_torch(result)

    def backward(self, activated: Tensor, upstream: Tensor, tile: Tile) -> Tensor:
        """The gradient of `activated`, halo included; the kernel's is added up here."""
        part = upstream[tile.samples, tile.rows]
        sizes = [size + skip for size, skip in zip(activated.shape[1:-1], self.skips, strict=True)]
        if sizes != list(part.shape[1:-1]):
            padded = part.new_zeros((part.shape[0], *sizes, part.shape[-1]))
            padded[self._window(tile)] = part
            part = padded
        gradient, share, _ = torch.ops.aten.convolution_backward.default(
            self._to_torch(part.contiguous()),
            self._to_torch(activated),
            self.kernel,
            None,
            *self.geometry,
            [True, not self.stage.frozen_kernel, False],
        )
        if not self.stage.frozen_kernel:
            share = share.squeeze(2) if self.lifted else share
            self.kernel_gradient = _add(self.kernel_gradient, share)
        return self._from_torch(gradient).to(activated.dtype).contiguous()

    def _window(self, tile: Tile) -> tuple[slice, ...]:
        """Where the tile's own outputs lie in the result of `apply`."""
        first = tile.rows.start - tile.padded_rows.start + self.skips[0]
        rows = slice(first, first + tile.rows.stop - tile.rows.start)
        return (slice(None), rows, *(slice(skip, None) for skip in self.skips[1:]))

    def _to_torch(self, features: Tensor) -> Tensor:
        features = features.to(self.kernel.dtype)
        return (features.unsqueeze(1) if self.lifted else features).movedim(-1, 1)

    def _from_torch(self, features: Tensor) -> Tensor:
        features = features.movedim(1, -1)
        return features.squeeze(1) if self.lifted else features


def _pairs(features: Tensor, axis: int) -> Tensor:
    """A view with `axis` split into [size // 2, 2]."""
    half = features.shape[axis] // 2
    return features.narrow(axis, 0, 2 * half).unflatten(axis, (half, 2))


def _add(total: Tensor | None, share: Tensor) -> Tensor:
    return share if total is None else total.to(statistics_dtype(total.dtype)).add_(share)
