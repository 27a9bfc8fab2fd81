"""Convolutions to few channels on a CPU, at which oneDNN is slow."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from slimskip.backends.protocols.dense import Stage, StageSpec, StageWeights
from slimskip.backends.torch.dense.convolutions.base import product_in
from slimskip.backends.torch.dense.convolutions.spatial import (
    Spatial,
    channels_last,
    convolve,
    gradients_of,
)
from slimskip.backends.torch.dense.reductions import contract_rows
from slimskip.backends.torch.dtypes import cast

VECTOR_FILTERS = 8


class Rounded(Spatial):
    """The forward of a convolution whose filters do not fill oneDNN's vectors.

    With AVX2 and filters of zeros added, 12 of them take a quarter less time.
    """

    def __init__(self, stage: Stage) -> None:
        weights, extra = stage.weights, -stage.spec.out_channels % VECTOR_FILTERS
        kernel = functional.pad(weights.kernel, [0, 0] * (weights.kernel.ndim - 1) + [0, extra])
        bias = None if weights.bias is None else functional.pad(weights.bias, [0, extra])
        super().__init__(stage._replace(weights=StageWeights(kernel, bias)))

    def _padded_alike(self, activated: Tensor) -> Tensor:
        return super()._padded_alike(activated)[..., : self.stage.spec.out_channels]


class Swapped(Spatial):
    """The backward of a convolution to few channels, on a CPU with wide vectors.

    oneDNN vectorises a kernel's gradient over the outputs, which would not fill a vector. The
    input's gradient is itself a convolution, of the upstream one with the mirrored kernel. That has
    many outputs, and its own kernel's gradient is the mirror of the one that is wanted.
    """

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.mirrored = channels_last(_mirror(self.kernel))

    def _gradients(self, upstream: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        wanted = [False, not self.stage.frozen_kernel, False]
        _, share, _ = gradients_of(source, upstream, self.mirrored, self.geometry, wanted)
        return convolve(upstream, self.mirrored, None, self.geometry), share

    def _as_kernel(self, total: Tensor) -> Tensor:
        return super()._as_kernel(_mirror(total))


class Narrowing(Spatial):
    """The backward of a convolution to few channels, as a dense layer's last one is.

    Its upstream gradient is thin, so unfolding that into windows is cheap, and then each gradient
    is one matrix product. With AVX2 that takes a quarter less time than oneDNN's backward.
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
        return product_in(windows, self.matrix, room).view_as(activated)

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


def narrows(spec: StageSpec) -> bool:
    """Whether the outputs are few, and a window of them is not much wider than the input."""
    return max(9, math.prod(spec.kernel_size)) * spec.out_channels <= 3 * spec.in_channels


def _mirror(kernel: Tensor) -> Tensor:
    return kernel.flip(tuple(range(2, kernel.ndim))).transpose(0, 1)
