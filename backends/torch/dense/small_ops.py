"""The whole-tensor primitives on a CPU, for inputs so small that the time goes to calls."""

import torch
from torch import Tensor

from slimskip.backends.algorithms.stage import moments_read_by
from slimskip.backends.protocols.dense import Moments, Stage, StageSpec, Store
from slimskip.backends.torch.dense.chunked_ops import TorchDenseOps, channels_of
from slimskip.backends.torch.dense.convolutions.narrow import narrows
from slimskip.backends.torch.dense.convolutions.small import (
    convolve_by_taps,
    convolve_by_taps_backward,
)
from slimskip.backends.torch.dense.reductions import moments_of
from slimskip.backends.torch.dense.whole_ops import Statistics, WholeDenseOps

# The most elements in a store that these primitives take.
SMALL_ELEMENTS = 1 << 18
# torch's own mean is one running sum, which loses digits over more rows than these.
FEW_ROWS = 256


def is_small(features: Tensor, kernel: Tensor) -> bool:
    """Half precision is left out: it needs float32 between the norm and the convolution."""
    return (
        features.is_cpu
        and 0 < features.numel() <= SMALL_ELEMENTS
        and features.dtype == kernel.dtype
        and kernel.dtype in (torch.float32, torch.float64)
    )


class SmallDenseOps(WholeDenseOps):
    """Every activation is [positions, channels], and every norm uses the store's moments."""

    append = TorchDenseOps.append

    def measure(self, features: Tensor) -> Moments:
        if self.rows(features) > FEW_ROWS:
            return moments_of(features)
        if features.is_contiguous():
            features = features.view(-1, features.shape[-1])
        else:
            features = features.movedim(-1, 1)
        return Moments(*torch.batch_norm_update_stats(features, None, None, 0.0))

    def _groups(self, data: Tensor, channels: int) -> list[slice]:
        return [slice(0, channels)]

    def _source(self, data: Tensor, stage: Stage) -> Tensor:
        channels = stage.spec.in_channels
        if data.shape[-1] > channels and data.is_contiguous():
            data = torch.narrow_copy(data, -1, 0, channels)
        return channels_of(data, 0, channels).contiguous().view(-1, channels)

    def _normalise(self, source: Tensor, store: Store, stage: Stage) -> tuple[Tensor, Statistics]:
        spec, weights, moments = stage.spec, stage.weights, moments_read_by(stage, store)
        assert spec.eps is not None
        normalised, _, _ = torch.native_batch_norm(
            source, weights.gamma, weights.beta, *moments, False, 0.0, spec.eps
        )
        return normalised, moments

    def _convolution(self, stage: Stage, activated: Tensor, positions: torch.Size) -> Tensor:
        spec, weights = stage.spec, stage.weights
        if spec.pointwise and not spec.pool:
            output = torch.nn.functional.linear(activated, weights.kernel.flatten(1), weights.bias)
            return output.view(*positions, -1)
        if _goes_by_taps(spec):
            return convolve_by_taps(stage, activated.view(*positions, -1))
        return super()._convolution(stage, activated, positions)

    def _convolution_backward(
        self, stage: Stage, activated: Tensor, positions: torch.Size, upstream: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        spec, kernel = stage.spec, stage.weights.kernel
        if spec.pointwise and not spec.pool:
            rows = upstream.reshape(-1, spec.out_channels)
            found = None if stage.frozen_kernel else rows.t().mm(activated).view(kernel.shape)
            return torch.mm(rows, kernel.flatten(1)), found
        if _goes_by_taps(spec):
            return convolve_by_taps_backward(stage, activated.view(*positions, -1), upstream)
        return super()._convolution_backward(stage, activated, positions, upstream)

    def _for_backward(self, statistics: Statistics, spec: StageSpec) -> Statistics:
        mean, variance = statistics
        if not spec.batch_statistics:
            return mean, variance, None, None
        assert variance is not None and spec.eps is not None
        return None, None, mean, (variance + spec.eps).rsqrt_()


def _goes_by_taps(spec: StageSpec) -> bool:
    """Whether to use `convolve_by_taps`. Dilation adds padding, which costs it a full product."""
    return not spec.pointwise and narrows(spec) and max(spec.dilation) == 1
