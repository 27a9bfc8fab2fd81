"""A stage's convolution on one tile, forward and backward. Kernels are [out, in, *size]."""

import torch
from torch import Tensor

from slimskip.backends.protocol import Stage
from slimskip.backends.torch.tiles import channels_adjacent, empty_matrix


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to`, without its dispatch when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


class Pointwise:
    """A 1x1 convolution as a matrix product. It commutes with the pool, which so goes first."""

    halo = 0

    def __init__(self, stage: Stage, adjacent: bool) -> None:
        self.adjacent = adjacent
        self.stage = stage
        self.matrix: Tensor = stage.weights.kernel.flatten(1)
        self.kernel_gradient: Tensor | None = None

    def forward(self, activated: Tensor, output: Tensor, margin: int) -> None:
        target = output.view(-1, output.shape[-1])
        if self.stage.weights.bias is None:
            torch.mm(self._rows(activated), self.matrix.t(), out=target)
        else:
            torch.addmm(self.stage.weights.bias, self._rows(activated), self.matrix.t(), out=target)

    def backward(self, activated: Tensor, upstream: Tensor, margin: int) -> Tensor:
        """The gradient of `activated`, in its dtype and layout; the kernel's is added up here."""
        rows = cast(upstream.reshape(-1, upstream.shape[-1]), self.matrix.dtype)
        if not self.stage.frozen_kernel:
            share = torch.mm(rows.t(), self._rows(activated)).view_as(self.stage.weights.kernel)
            self.kernel_gradient = _add(self.kernel_gradient, share)
        if self.adjacent:
            gradient = torch.mm(rows, self.matrix)
        else:
            gradient = torch.mm(self.matrix.t(), rows.t()).t()
        gradient = cast(gradient.view(*upstream.shape[:-1], -1), activated.dtype)
        return self._unpool(gradient, activated) if self.stage.spec.pool else gradient

    def _rows(self, activated: Tensor) -> Tensor:
        if self.stage.spec.pool:
            axes = range(1, activated.ndim - 1)
            for axis in axes:
                activated = torch.add(*_pairs(activated, axis).unbind(axis + 1))
            activated *= 0.5 ** len(axes)
        return cast(activated.reshape(-1, activated.shape[-1]), self.matrix.dtype)

    def _unpool(self, pooled: Tensor, like: Tensor) -> Tensor:
        gradient = windows = empty_matrix(like, like.dtype, self.adjacent)
        if any(size % 2 for size in like.shape[1:-1]):
            gradient.zero_()  # the pool leaves out an odd last row
        pooled *= 0.5 ** (like.ndim - 2)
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
        # An even kernel wants one more after than before. Pad both alike, and skip one output.
        self.skips = [reach % 2 for reach in reaches]
        padding = [(reach + 1) // 2 for reach in reaches]
        self.halo = padding[0]
        self.kernel: Tensor = stage.weights.kernel
        dilation = list(spec.dilation)
        # torch's 1-D convolution would copy a channels-last input, so make it 2-D.
        self.lifted = len(padding) == 1
        if self.lifted:
            self.kernel, padding, dilation = self.kernel.unsqueeze(2), [0, *padding], [1, *dilation]
        layout = torch.channels_last if len(padding) == 2 else torch.channels_last_3d
        self.kernel = self.kernel.clone(memory_format=layout)  # once, and not for every tile
        self.geometry = ([1] * len(padding), padding, dilation, False, [0] * len(padding), 1)
        self.kernel_gradient: Tensor | None = None

    def forward(self, activated: Tensor, output: Tensor, margin: int) -> None:
        result = self.apply(activated)
        output.copy_(result if result.shape == output.shape else self._own(result, output, margin))

    def apply(self, activated: Tensor) -> Tensor:
        """The convolution with both sides padded alike."""
        source = self._to_torch(activated)
        result = torch.convolution(source, self.kernel, self.stage.weights.bias, *self.geometry)
        return self._from_torch(result)

    def backward(self, activated: Tensor, upstream: Tensor, margin: int) -> Tensor:
        """The gradient of `activated`, halo included; the kernel's is added up here."""
        sizes = [size + skip for size, skip in zip(activated.shape[1:-1], self.skips, strict=True)]
        if sizes != list(upstream.shape[1:-1]):
            padded = upstream.new_zeros((upstream.shape[0], *sizes, upstream.shape[-1]))
            self._own(padded, upstream, margin).copy_(upstream)
            upstream = padded
        gradient, share, _ = torch.ops.aten.convolution_backward.default(
            self._to_torch(upstream.contiguous()),
            self._to_torch(activated),
            self.kernel,
            None,
            *self.geometry,
            [True, not self.stage.frozen_kernel, False],
        )
        if not self.stage.frozen_kernel:
            share = share.squeeze(2) if self.lifted else share
            self.kernel_gradient = _add(self.kernel_gradient, share)
        return cast(self._from_torch(gradient), activated.dtype).contiguous()

    def _own(self, result: Tensor, like: Tensor, margin: int) -> Tensor:
        """A tile's own outputs within the result of `apply`, less halo and skipped rows."""
        first = margin + self.skips[0]
        others = (slice(skip, None) for skip in self.skips[1:])
        return result[(slice(None), slice(first, first + like.shape[1]), *others)]

    def _to_torch(self, features: Tensor) -> Tensor:
        features = cast(features, self.kernel.dtype)
        return (features.unsqueeze(1) if self.lifted else features).movedim(-1, 1)

    def _from_torch(self, features: Tensor) -> Tensor:
        features = features.movedim(1, -1)
        return features.squeeze(1) if self.lifted else features


def convolution_for(stage: Stage, data: Tensor) -> Pointwise | Spatial:
    return Pointwise(stage, channels_adjacent(data)) if stage.spec.pointwise else Spatial(stage)


def _pairs(features: Tensor, axis: int) -> Tensor:
    """A view with `axis` split into [size // 2, 2]."""
    half = features.shape[axis] // 2
    return torch.unflatten(features.narrow(axis, 0, 2 * half), axis, (half, 2))


def _add(total: Tensor | None, share: Tensor) -> Tensor:
    return share if total is None else cast(total, statistics_dtype(total.dtype)).add_(share)
