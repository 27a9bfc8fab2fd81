"""A stage's convolution on one tile, forward and backward. Kernels are [out, in, *size]."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from slimskip.backends.protocol import Stage, StageSpec, StageWeights
from slimskip.backends.torch.dtypes import cast, statistics_dtype
from slimskip.backends.torch.reductions import contract_rows
from slimskip.backends.torch.tiles import empty_matrix

VECTOR_FILTERS = 8
_convolution_backward = torch.ops.aten.convolution_backward.default
# `movedim` takes the host twice as long as `permute` does.
_CHANNELS_FIRST = {4: (0, 3, 1, 2), 5: (0, 4, 1, 2, 3)}
_CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


class Convolution(ABC):
    """Lives for one pass over a stage's tiles, and adds up the kernel's gradient."""

    adjacent = True  # the layout in which it wants its input
    halo = 0

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.backward_width = stage.spec.in_channels  # of the widest tensor that backward makes
        self._total: Tensor | None = None

    @abstractmethod
    def whole(self, activated: Tensor) -> Tensor:
        """The output, with its channels adjacent, for an input that is not cut into strips."""

    @abstractmethod
    def forward(self, activated: Tensor, output: Tensor, margin: int) -> None:
        """Write a tile's output; its input starts with `margin` rows of halo."""

    @abstractmethod
    def backward(
        self, activated: Tensor, upstream: Tensor, margin: int, room: Tensor | None = None
    ) -> Tensor:
        """The gradient of `activated`, in its dtype and layout, halo included.

        It may be made in `room`, a contiguous tensor of the kernel's dtype.
        """

    def kernel_gradient(self) -> Tensor | None:
        return None if self._total is None else self._as_kernel(self._total)

    @abstractmethod
    def _as_kernel(self, total: Tensor) -> Tensor: ...

    def _add(self, share: Tensor) -> None:
        total = self._total
        self._total = (
            share if total is None else cast(total, statistics_dtype(total.dtype)).add_(share)
        )


class Pointwise(Convolution):
    """A 1x1 convolution as a matrix product. It commutes with the pool, which so goes first."""

    def __init__(self, stage: Stage, adjacent: bool) -> None:
        super().__init__(stage)
        self.adjacent = adjacent
        self.matrix: Tensor = stage.weights.kernel.flatten(1)

    def whole(self, activated: Tensor) -> Tensor:
        batch, *sizes, _ = activated.shape
        output = functional.linear(self._rows(activated), self.matrix, self.stage.weights.bias)
        return output.view(batch, *(n // 2 if self.stage.spec.pool else n for n in sizes), -1)

    def forward(self, activated: Tensor, output: Tensor, margin: int) -> None:
        target = output.view(-1, output.shape[-1])
        if self.stage.weights.bias is None:
            torch.mm(self._rows(activated), self.matrix.t(), out=target)
        else:
            torch.addmm(self.stage.weights.bias, self._rows(activated), self.matrix.t(), out=target)

    def backward(
        self, activated: Tensor, upstream: Tensor, margin: int, room: Tensor | None = None
    ) -> Tensor:
        rows = cast(upstream.reshape(-1, upstream.shape[-1]), self.matrix.dtype)
        if not self.stage.frozen_kernel:
            self._add(contract_rows(rows, self._rows(activated)))
        pool = self.stage.spec.pool
        if self.adjacent:
            gradient = _product(rows, self.matrix, None if pool else room)
        else:
            gradient = torch.mm(self.matrix.t(), rows.t()).t()
        gradient = cast(gradient.view(*upstream.shape[:-1], -1), activated.dtype)
        return self._unpool(gradient, activated, room) if pool else gradient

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


class Spatial(Convolution):
    """Any other convolution, left to the framework (oneDNN, cuDNN) in channels-last memory."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.skips, self.padding, self.geometry = _geometry(stage.spec)
        self.halo, self.uneven = self.padding[0], any(self.skips)
        self.lifted = len(self.padding) == 1
        kernel = stage.weights.kernel
        self.kernel = _channels_last(kernel.unsqueeze(2) if self.lifted else kernel)

    def whole(self, activated: Tensor) -> Tensor:
        result = self._padded_alike(activated)
        return (self._own(result, activated, 0) if self.uneven else result).contiguous()

    def forward(self, activated: Tensor, output: Tensor, margin: int) -> None:
        result = self._padded_alike(activated)
        output.copy_(result if result.shape == output.shape else self._own(result, output, margin))

    def backward(
        self, activated: Tensor, upstream: Tensor, margin: int, room: Tensor | None = None
    ) -> Tensor:
        if self.uneven or activated.shape[1] != upstream.shape[1]:
            sizes = [n + skip for n, skip in zip(activated.shape[1:-1], self.skips, strict=True)]
            padded = upstream.new_zeros((upstream.shape[0], *sizes, upstream.shape[-1]))
            self._own(padded, upstream, margin).copy_(upstream)
            upstream = padded
        gradient, share, _ = _convolution_backward(
            self._to_torch(upstream.contiguous()),
            self._to_torch(activated),
            self.kernel,
            None,
            *self.geometry,
            [True, not self.stage.frozen_kernel, False],
        )
        if not self.stage.frozen_kernel:
            self._add(share)
        return cast(self._from_torch(gradient), activated.dtype).contiguous()

    def _as_kernel(self, total: Tensor) -> Tensor:
        return total.squeeze(2) if self.lifted else total

    def _padded_alike(self, activated: Tensor) -> Tensor:
        source = self._to_torch(activated)
        result = torch.convolution(source, self.kernel, self.stage.weights.bias, *self.geometry)
        return self._from_torch(result)

    def _own(self, result: Tensor, like: Tensor, margin: int) -> Tensor:
        """A tile's own outputs within `_padded_alike`'s, less halo and skipped rows."""
        first = margin + self.skips[0]
        others = (slice(skip, None) for skip in self.skips[1:])
        return result[(slice(None), slice(first, first + like.shape[1]), *others)]

    def _to_torch(self, features: Tensor) -> Tensor:
        features = cast(features, self.kernel.dtype)
        features = features.unsqueeze(1) if self.lifted else features
        return features.permute(_CHANNELS_FIRST[features.ndim])

    def _from_torch(self, features: Tensor) -> Tensor:
        features = features.permute(_CHANNELS_LAST[features.ndim])
        return features.squeeze(1) if self.lifted else features


class Rounded(Spatial):
    """The forward of a convolution whose filters do not fill oneDNN's vectors.

    With filters of zeros added, 12 of them take a quarter less time.
    """

    def __init__(self, stage: Stage) -> None:
        weights, extra = stage.weights, -stage.spec.out_channels % VECTOR_FILTERS
        kernel = functional.pad(weights.kernel, [0, 0] * (weights.kernel.ndim - 1) + [0, extra])
        bias = None if weights.bias is None else functional.pad(weights.bias, [0, extra])
        super().__init__(stage._replace(weights=StageWeights(kernel, bias)))

    def _padded_alike(self, activated: Tensor) -> Tensor:
        return super()._padded_alike(activated)[..., : self.stage.spec.out_channels]


class Narrowing(Spatial):
    """The backward of a convolution to few channels, as a dense layer's last one is.

    Its upstream gradient is thin, so unfolding that into windows is cheap, and then each gradient
    is one matrix product. On a CPU that takes a quarter less time than oneDNN's backward.
    """

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        spec = stage.spec
        self.window = math.prod(spec.kernel_size) * spec.out_channels
        self.backward_width = max(spec.in_channels, self.window)
        self.taps = tuple(range(len(spec.kernel_size)))
        taps_first = stage.weights.kernel.movedim((0, 1), (-2, -1))
        self.matrix = taps_first.flip(self.taps).reshape(self.window, -1)

    def backward(
        self, activated: Tensor, upstream: Tensor, margin: int, room: Tensor | None = None
    ) -> Tensor:
        windows = self._unfold(cast(upstream, activated.dtype), activated, margin)
        if not self.stage.frozen_kernel:
            self._add(contract_rows(windows, activated.view(-1, activated.shape[-1])))
        return _product(windows, self.matrix, room).view_as(activated)

    def _as_kernel(self, total: Tensor) -> Tensor:
        spec = self.stage.spec
        taps_first = total.view(*spec.kernel_size, spec.out_channels, spec.in_channels)
        return taps_first.flip(self.taps).movedim((-2, -1), (0, 1))

    def _unfold(self, upstream: Tensor, activated: Tensor, margin: int) -> Tensor:
        """For each position of `activated`, the outputs that read it, last tap first."""
        spec = self.stage.spec
        sides = [0, 0]
        for before, skip in zip(reversed(self.padding), reversed(self.skips), strict=True):
            sides += [before, before - skip]
        sides[-2] += margin
        sides[-1] += activated.shape[1] - upstream.shape[1] - margin
        padded = torch.constant_pad_nd(upstream, sides)
        *positions, channel = padded.stride()
        taps = [stride * gap for stride, gap in zip(positions[1:], spec.dilation, strict=True)]
        shape = (*activated.shape[:-1], *spec.kernel_size, spec.out_channels)
        return padded.as_strided(shape, (*positions, *taps, channel)).reshape(-1, self.window)


def convolution_for(stage: Stage, adjacent: bool, *, backward: bool = False) -> Convolution:
    """`adjacent` is the layout of the features that the stage reads."""
    spec, kernel = stage.spec, stage.weights.kernel
    if spec.pointwise:
        return Pointwise(stage, adjacent)
    if not kernel.is_cpu or kernel.dtype != statistics_dtype(kernel.dtype):
        return Spatial(stage)
    if backward:
        return Narrowing(stage) if narrows(spec) else Spatial(stage)
    return Rounded(stage) if spec.out_channels % VECTOR_FILTERS else Spatial(stage)


def whole_convolution(spec: StageSpec) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """`Spatial.whole` from an input, a kernel and a bias, with what can be settled in advance."""
    skips, _, geometry = _geometry(spec)
    if any(skips) or len(skips) == 1:
        return lambda x, kernel, bias: Spatial(Stage(spec, StageWeights(kernel, bias))).whole(x)
    first, last = _CHANNELS_FIRST[len(skips) + 2], _CHANNELS_LAST[len(skips) + 2]

    def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        result = torch.convolution(x.permute(first), _channels_last(kernel), bias, *geometry)
        return result.permute(last).contiguous()

    return convolve


def whole_backward(spec: StageSpec, frozen: bool) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """Likewise, the gradients of the input and the kernel, from those two and the upstream one."""
    skips, _, geometry = _geometry(spec)
    settings = (None, *geometry, [True, not frozen, False])

    def in_general(x: Tensor, kernel: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        convolution = Spatial(Stage(spec, StageWeights(kernel), frozen))
        return convolution.backward(x, upstream, 0), convolution.kernel_gradient()

    if any(skips) or len(skips) == 1:
        return in_general
    first, last = _CHANNELS_FIRST[len(skips) + 2], _CHANNELS_LAST[len(skips) + 2]

    def backward(x: Tensor, kernel: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        upstream = cast(upstream.contiguous(), x.dtype).permute(first)
        gradient, share, _ = _convolution_backward(
            upstream, x.permute(first), _channels_last(kernel), *settings
        )
        return gradient.permute(last).contiguous(), share

    return backward


def narrows(spec: StageSpec) -> bool:
    """Whether the outputs are few, and a window of them is not much wider than the input."""
    return max(9, math.prod(spec.kernel_size)) * spec.out_channels <= 3 * spec.in_channels


@functools.lru_cache(maxsize=1024)
def _geometry(spec: StageSpec) -> tuple[list[int], list[int], tuple[Any, ...]]:
    """Outputs to skip and padding for each axis, and the last arguments of `torch.convolution`."""
    reaches = [(n - 1) * gap for n, gap in zip(spec.kernel_size, spec.dilation, strict=True)]
    # An even kernel wants one more after than before. Pad both alike, and skip one output.
    skips, padding = [reach % 2 for reach in reaches], [(reach + 1) // 2 for reach in reaches]
    # torch's 1-D convolution would copy a channels-last input, so make it 2-D.
    sides, gaps = (
        ([0, *padding], [1, *spec.dilation]) if len(skips) == 1 else (padding, spec.dilation)
    )
    return skips, padding, ([1] * len(sides), sides, gaps, False, [0] * len(sides), 1)


def _channels_last(kernel: Tensor) -> Tensor:
    layout = torch.channels_last if kernel.ndim == 4 else torch.channels_last_3d
    # An axis of size 1 can pass for either layout.
    if 1 in kernel.shape or not kernel.is_contiguous(memory_format=layout):
        return kernel.clone(memory_format=layout)
    return kernel


def _product(rows: Tensor, matrix: Tensor, room: Tensor | None) -> Tensor:
    return torch.mm(rows, matrix, out=None if room is None else room.view(-1, matrix.shape[1]))


def _pairs(features: Tensor, axis: int) -> Tensor:
    """A view with `axis` split into [size // 2, 2]."""
    half = features.shape[axis] // 2
    return torch.unflatten(features.narrow(axis, 0, 2 * half), axis, (half, 2))
