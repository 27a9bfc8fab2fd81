"""Convolutions that are left to the framework."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.protocols.dense import Stage, StageSpec, StageWeights
from slimskip.backends.torch import thin_convolutions
from slimskip.backends.torch.dense.convolutions.base import Convolution
from slimskip.backends.torch.dtypes import cast

convolution_backward = torch.ops.aten.convolution_backward.default
# `movedim` takes the host twice as long as `permute` does.
_CHANNELS_FIRST = {4: (0, 3, 1, 2), 5: (0, 4, 1, 2, 3)}
_CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None, geometry: Any) -> Tensor:
    if x.ndim == 5 and thin_convolutions.is_thin(x):
        return thin_convolutions.forward(x, kernel, bias, geometry)
    return torch.convolution(x, kernel, bias, *geometry)


def gradients_of(
    upstream: Tensor, x: Tensor, kernel: Tensor, geometry: Any, wanted: list[bool]
) -> Any:
    if x.ndim == 5 and thin_convolutions.is_thin(x):
        return thin_convolutions.backward(upstream, x, kernel, geometry, wanted)
    return convolution_backward(upstream, x, kernel, None, *geometry, wanted)


class Spatial(Convolution):
    """Any other convolution, left to the framework (oneDNN, cuDNN) in channels-last memory."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.skips, self.padding, self.geometry = geometry_of(stage.spec)
        self.halo, self.uneven = self.padding[0], any(self.skips)
        self.lifted = len(self.padding) == 1
        kernel = stage.weights.kernel
        self.kernel = channels_last(kernel.unsqueeze(2) if self.lifted else kernel)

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
        gradient, share = self._gradients(
            self._to_torch(upstream.contiguous()), self._to_torch(activated)
        )
        if not self.stage.frozen_kernel:
            self._add(share)
        return cast(self._from_torch(gradient), activated.dtype).contiguous()

    def _gradients(self, upstream: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        wanted = [True, not self.stage.frozen_kernel, False]
        found = gradients_of(upstream, source, self.kernel, self.geometry, wanted)
        return found[0], found[1]

    def _as_kernel(self, total: Tensor) -> Tensor:
        return total.squeeze(2) if self.lifted else total

    def _padded_alike(self, activated: Tensor) -> Tensor:
        source = self._to_torch(activated)
        result = convolve(source, self.kernel, self.stage.weights.bias, self.geometry)
        return self._from_torch(result)

    def _own(self, result: Tensor, like: Tensor, margin: int) -> Tensor:
        """The part of `result` that belongs to this chunk, without halo and skipped rows."""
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


def whole_convolution(spec: StageSpec) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """`Spatial.whole` as a function of an input, a kernel and a bias, prepared for `spec`."""
    skips, _, geometry = geometry_of(spec)
    if any(skips) or len(skips) == 1:
        return lambda x, kernel, bias: Spatial(Stage(spec, StageWeights(kernel, bias))).whole(x)
    first, last = _CHANNELS_FIRST[len(skips) + 2], _CHANNELS_LAST[len(skips) + 2]

    def forward(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        result = convolve(x.permute(first), channels_last(kernel), bias, geometry)
        return result.permute(last).contiguous()

    return forward


def whole_backward(spec: StageSpec, frozen: bool) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """The backward of `whole_convolution`, from the input, the kernel and the upstream gradient."""
    skips, _, geometry = geometry_of(spec)
    wanted = [True, not frozen, False]

    def in_general(x: Tensor, kernel: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        convolution = Spatial(Stage(spec, StageWeights(kernel), frozen))
        return convolution.backward(x, upstream, 0), convolution.kernel_gradient()

    if any(skips) or len(skips) == 1:
        return in_general
    first, last = _CHANNELS_FIRST[len(skips) + 2], _CHANNELS_LAST[len(skips) + 2]

    def backward(x: Tensor, kernel: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        upstream = cast(upstream.contiguous(), x.dtype).permute(first)
        gradient, share, _ = gradients_of(
            upstream, x.permute(first), channels_last(kernel), geometry, wanted
        )
        return gradient.permute(last).contiguous(), share

    return backward


@functools.lru_cache(maxsize=1024)
def geometry_of(spec: StageSpec) -> tuple[list[int], list[int], tuple[Any, ...]]:
    """Outputs to skip and padding for each axis, and the last arguments of `torch.convolution`."""
    reaches = [(n - 1) * gap for n, gap in zip(spec.kernel_size, spec.dilation, strict=True)]
    # A kernel of even size needs one more padded position after than before. So both sides get the
    # larger padding, and the first output is skipped.
    skips, padding = [reach % 2 for reach in reaches], [(reach + 1) // 2 for reach in reaches]
    # torch's 1-D convolution would copy a channels-last input, so make it 2-D.
    sides, gaps = (
        ([0, *padding], [1, *spec.dilation]) if len(skips) == 1 else (padding, spec.dilation)
    )
    return skips, padding, ([1] * len(sides), sides, gaps, False, [0] * len(sides), 1)


def channels_last(kernel: Tensor) -> Tensor:
    layout = torch.channels_last if kernel.ndim == 4 else torch.channels_last_3d
    # An axis of size 1 can pass for either layout.
    if 1 in kernel.shape or not kernel.is_contiguous(memory_format=layout):
        return kernel.clone(memory_format=layout)
    return kernel
