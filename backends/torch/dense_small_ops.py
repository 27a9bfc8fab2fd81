"""The dense primitives for inputs so small that the time goes to calls, not to arithmetic.

Tiles and deferred batch-norm terms save passes over memory, at the price of many calls on
per-channel vectors. Here each stage calls torch's own batch norm on its whole input. What is kept
for backward is the same.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from slimskip.backends.algorithms.stage import moments_read_by
from slimskip.backends.protocol import GradientStore, Moments, Stage, StageSpec, StageWeights, Store
from slimskip.backends.torch.convolutions import convolution_for, narrows
from slimskip.backends.torch.dense_ops import (
    TorchDenseOps,
    activate_in_place,
    bias_gradient,
    channels_of,
    deactivate_in_place,
)
from slimskip.backends.torch.small_convolution import convolve_by_taps, convolve_by_taps_backward
from slimskip.backends.torch.tiles import channels_adjacent, empty_store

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


class Activation(NamedTuple):
    """A stage up to its convolution. Both tensors are [positions, channels]."""

    stage: Stage
    source: Tensor
    moments: Moments | None
    result: Tensor


class SmallDenseOps(TorchDenseOps):
    """Lives for one pass."""

    # Backward recomputes a bottleneck shortly before it needs that stage's activation itself.
    _latest: Activation | None = None

    def measure(self, features: Tensor) -> Moments:
        if self.rows(features) > FEW_ROWS:
            return super().measure(features)
        if features.is_contiguous():
            features = features.view(-1, features.shape[-1])
        else:
            features = features.movedim(-1, 1)
        return Moments(*torch.batch_norm_update_stats(features, None, None, 0.0))

    def convolve(self, store: Store, stage: Stage) -> Tensor:
        self._latest = _activate(store, stage)
        spec, weights, positions = stage.spec, stage.weights, store.data.shape[:-1]
        if spec.pointwise and not spec.pool:
            matrix = weights.kernel.flatten(1)
            output = torch.nn.functional.linear(self._latest.result, matrix, weights.bias)
            return output.view(*positions, -1)
        activated = self._latest.result.view(*positions, -1)
        if _goes_by_taps(spec):
            return convolve_by_taps(stage, activated)
        return convolution_for(stage, True).whole(activated)

    def convolve_backward(
        self, store: Store, gradient: GradientStore | None, stage: Stage, upstream: Tensor
    ) -> tuple[GradientStore, StageWeights]:
        spec, data, activation = stage.spec, store.data, self._latest
        if activation is None or activation.stage is not stage:
            activation = _activate(store, stage)
        shape = (*data.shape[:-1], spec.in_channels)
        share, kernel = _convolution_backward(stage, activation.result, shape, upstream)
        deactivate_in_place(share, activation.result, spec.slope)
        share, gamma, beta = _norm_backward(activation, share)
        share = share.view(shape)
        if gradient is not None:
            channels_of(gradient.data, 0, spec.in_channels).add_(share)
        elif channels_adjacent(data):
            gradient = GradientStore(share)
        else:
            gradient = GradientStore(empty_store(shape, data, data.dtype, False).copy_(share))
        return gradient, StageWeights(kernel, bias_gradient(stage, upstream), gamma, beta)


def _activate(store: Store, stage: Stage) -> Activation:
    spec, weights, source = stage.spec, stage.weights, store.data
    if source.shape[-1] > spec.in_channels and source.is_contiguous():
        source = torch.narrow_copy(source, -1, 0, spec.in_channels)
    source = channels_of(source, 0, spec.in_channels).contiguous().view(-1, spec.in_channels)
    if spec.eps is None:
        return Activation(stage, source, None, activate_in_place(source.clone(), spec.slope))
    moments = moments_read_by(stage, store)
    normalised, _, _ = torch.native_batch_norm(
        source, weights.gamma, weights.beta, *moments, False, 0.0, spec.eps
    )
    return Activation(stage, source, moments, activate_in_place(normalised, spec.slope))


def _goes_by_taps(spec: StageSpec) -> bool:
    """Dilation would multiply the padded positions, each of which costs a full product."""
    return not spec.pointwise and narrows(spec) and max(spec.dilation) == 1


def _convolution_backward(
    stage: Stage, rows: Tensor, shape: tuple[int, ...], upstream: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the input, which is `rows` in that `shape`, and of the kernel."""
    spec, kernel = stage.spec, stage.weights.kernel
    if spec.pointwise and not spec.pool:
        upstream = upstream.reshape(-1, spec.out_channels)
        found = None if stage.frozen_kernel else torch.mm(upstream.t(), rows).view(kernel.shape)
        return torch.mm(upstream, kernel.flatten(1)), found
    if _goes_by_taps(spec):
        return convolve_by_taps_backward(stage, rows.view(shape), upstream)
    convolution = convolution_for(stage, True, backward=True)
    gradient = convolution.backward(rows.view(shape), upstream, 0)
    return gradient.view(rows.shape), convolution.kernel_gradient()


def _norm_backward(
    activation: Activation, upstream: Tensor
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the stage's input, γ and β."""
    (spec, weights, _), source, moments, _ = activation
    if moments is None:
        return upstream, None, None
    statistics = (*moments, None, None)
    if spec.batch_statistics:
        statistics = (None, None, moments.mean, (moments.variance + spec.eps).rsqrt_())
    return torch.ops.aten.native_batch_norm_backward.default(  # type: ignore[no-any-return]
        upstream, source, weights.gamma, *statistics, spec.batch_statistics, spec.eps, [True] * 3
    )
