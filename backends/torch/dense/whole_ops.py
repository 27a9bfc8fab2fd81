"""The dense primitives in the fewest calls, for an accelerator that cannot run the kernels.

Chunks and deferred batch-norm terms save passes over memory, at the price of many calls. Here each
stage calls torch's own batch norm on its whole input, in the input's dtype. What is kept for
backward is the same.

A stage whose input exceeds the workspace runs a group of input channels at a time. A norm does not
mix channels, and a convolution only adds up their shares.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from slimskip.backends.algorithms.stage import moments_read_by
from slimskip.backends.protocols.dense import (
    GradientStore,
    Moments,
    Stage,
    StageSpec,
    StageWeights,
    Store,
)
from slimskip.backends.torch.chunks import channels_adjacent, empty_matrix, empty_store
from slimskip.backends.torch.dense.chunked_ops import (
    TorchDenseOps,
    activate_in_place,
    bias_gradient,
    channels_of,
    deactivate_in_place,
)
from slimskip.backends.torch.dense.convolutions.choice import convolution_for
from slimskip.backends.torch.dtypes import statistics_dtype

# A stage reads this many elements at once, or half of its store if that is more. Its backward needs
# three times as many.
WORKSPACE_ELEMENTS = 1 << 25
CHANNEL_MULTIPLE = 8  # of a group's width, as tensor cores need

Statistics = tuple[Tensor | None, ...]


class Activation(NamedTuple):
    """A stage up to its convolution. Both tensors are laid out as `_for_norm` views them."""

    stage: Stage
    source: Tensor
    statistics: Statistics
    result: Tensor


class WholeDenseOps(TorchDenseOps):
    """The primitives on whole tensors. Each pass makes an instance of its own."""

    # Backward recomputes a bottleneck shortly before it needs that stage's activation itself.
    _latest: Activation | None = None
    _measuring = False  # backward must not write to the moments that forward saved

    def append(self, store: Store, features: Tensor) -> Store:
        if store.moments is not None and not store.filled:
            self._measuring = True
            for each in store.moments:
                each.zero_()
        return (
            super().append(store._replace(moments=None), features)._replace(moments=store.moments)
        )

    def measure(self, features: Tensor) -> Moments:
        """Zeros for the moments. A stage's norm measures its input anyway, and fills them in."""
        self._measuring, dtype = True, statistics_dtype(features.dtype)
        return Moments(*(features.new_zeros(features.shape[-1], dtype=dtype) for _ in range(2)))

    def convolve(self, store: Store, stage: Stage) -> Tensor:
        self._latest, positions = None, store.data.shape[:-1]
        groups = self._groups(store.data, stage.spec.in_channels)
        if len(groups) == 1:
            self._latest = self._activation(store, stage)
            return self._convolution(stage, self._latest.result, positions)
        output = None
        for group in groups:
            part, reader = _part(store, group), _reading(stage, group)
            share = self._convolution(reader, self._activation(part, reader).result, positions)
            output = share if output is None else output.add_(share)
            del share
        assert output is not None
        return output

    def convolve_backward(
        self, store: Store, gradient: GradientStore | None, stage: Stage, upstream: Tensor
    ) -> tuple[GradientStore, StageWeights]:
        data, channels = store.data, stage.spec.in_channels
        groups = self._groups(data, channels)
        if len(groups) > 1:
            target = _like(data).zero_() if gradient is None else gradient.data
            found = self._backward_in_groups(store, target, stage, upstream, groups)
        else:
            target, found = self._stage_backward(store, stage, upstream)
            if gradient is not None:
                channels_of(gradient.data, 0, channels).add_(target)
                target = gradient.data
            elif not channels_adjacent(data):
                target = _like(data).copy_(target)
        return GradientStore(target), found._replace(bias=bias_gradient(stage, upstream))

    def _groups(self, data: Tensor, channels: int) -> list[slice]:
        """The first `channels` of a store, in equal groups that fit the workspace."""
        room = max(WORKSPACE_ELEMENTS, (data.numel() + 1) // 2)
        count = -(-self.rows(data) * channels // room)
        width = -(-channels // (count * CHANNEL_MULTIPLE)) * CHANNEL_MULTIPLE
        return [slice(at, min(at + width, channels)) for at in range(0, channels, width)]

    def _backward_in_groups(
        self, store: Store, target: Tensor, stage: Stage, upstream: Tensor, groups: list[slice]
    ) -> StageWeights:
        shares = []
        for group in groups:
            part, reader = _part(store, group), _reading(stage, group)
            share, found = self._stage_backward(part, reader, upstream)
            target[..., group].add_(share)
            shares.append(found)
            del share
        kernels, _, *vectors = zip(*shares, strict=True)
        kernel = None if stage.frozen_kernel else torch.cat(kernels, 1)
        joined = [None if each[0] is None else torch.cat(each) for each in vectors]
        return StageWeights(kernel, None, *joined)

    def _stage_backward(
        self, store: Store, stage: Stage, upstream: Tensor
    ) -> tuple[Tensor, StageWeights]:
        """The finished gradient of the channels that the stage reads, and of its weights."""
        spec, positions = stage.spec, store.data.shape[:-1]
        if self._latest is not None and self._latest.stage is stage:
            (_, source, statistics, activated), self._latest = self._latest, None
        else:
            _, source, statistics, activated = self._activation(store, stage)
        share, kernel = self._convolution_backward(stage, activated, positions, upstream)
        deactivate_in_place(share, activated, spec.slope)
        del activated
        gamma = beta = None
        if spec.eps is not None:
            weight, statistics = _gamma(stage, source), self._for_backward(statistics, spec)
            share, gamma, beta = torch.ops.aten.native_batch_norm_backward.default(
                share, source, weight, *statistics, spec.batch_statistics, spec.eps, [True] * 3
            )
        return _as_features(share, positions), StageWeights(kernel, None, gamma, beta)

    def _activation(self, store: Store, stage: Stage) -> Activation:
        spec, source = stage.spec, self._source(store.data, stage)
        if spec.eps is None:
            return Activation(stage, source, (), activate_in_place(source.clone(), spec.slope))
        normalised, statistics = self._normalise(source, store, stage)
        return Activation(stage, source, statistics, activate_in_place(normalised, spec.slope))

    def _source(self, data: Tensor, stage: Stage) -> Tensor:
        """The channels that the stage reads, dense. A matrix product takes either layout."""
        source = channels_of(data, 0, stage.spec.in_channels)
        if channels_adjacent(data) or not stage.spec.pointwise:
            return _for_norm(source.contiguous(), adjacent=True)
        return _for_norm(empty_matrix(source, source.dtype, False).copy_(source), adjacent=False)

    def _normalise(self, source: Tensor, store: Store, stage: Stage) -> tuple[Tensor, Statistics]:
        """The batch is measured again, since only a device's own forward knows what its backward
        expects: CUDA saves an inverse deviation, and MPS a variance."""
        spec, weights = stage.spec, stage.weights
        assert spec.eps is not None
        gamma, measures = _gamma(stage, source), spec.batch_statistics
        running: tuple[Tensor | None, Tensor | None] = (None, None)
        if self._measuring or not measures:
            running = moments_read_by(stage, store)
        # With a momentum of 1, running statistics become the batch's, but for Bessel's factor.
        normalised, *saved = torch.native_batch_norm(
            source, gamma, weights.beta, *running, measures, 1.0, spec.eps
        )
        if measures and running[1] is not None:
            running[1].mul_(1 - 1 / self.rows(store.data))
        return normalised, (*((None, None) if measures else running), *saved)

    def _for_backward(self, statistics: Statistics, spec: StageSpec) -> Statistics:
        """The four that `native_batch_norm_backward` takes, from those of `_normalise`."""
        return statistics

    def _convolution(self, stage: Stage, activated: Tensor, positions: torch.Size) -> Tensor:
        convolution = convolution_for(stage, activated.ndim == 2)
        return convolution.whole(_as_features(activated, positions))

    def _convolution_backward(
        self, stage: Stage, activated: Tensor, positions: torch.Size, upstream: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of `activated`, in its layout, and of the kernel."""
        adjacent = activated.ndim == 2
        convolution = convolution_for(stage, adjacent, backward=True)
        gradient = convolution.backward(_as_features(activated, positions), upstream, 0)
        return _for_norm(gradient, adjacent=adjacent), convolution.kernel_gradient()


def _for_norm(features: Tensor, *, adjacent: bool) -> Tensor:
    """What `empty_matrix` makes, as [positions, channels] or else [1, channels, positions]."""
    if adjacent:
        return features.view(-1, features.shape[-1])
    return features.movedim(-1, 0).view(1, features.shape[-1], -1)


def _as_features(matrix: Tensor, positions: torch.Size) -> Tensor:
    if matrix.ndim == 2:
        return matrix.view(*positions, -1)
    return matrix.view(-1, *positions).movedim(0, -1)


def _like(data: Tensor) -> Tensor:
    return empty_store(data.shape, data, data.dtype, channels_adjacent(data))


def _gamma(stage: Stage, source: Tensor) -> Tensor:
    """Batch norm takes the dtype and the shape of its sums from this, so there must be one."""
    gamma: Tensor | None = stage.weights.gamma
    if gamma is None:
        return source.new_ones(stage.spec.in_channels, dtype=statistics_dtype(source.dtype))
    return gamma


def _part(store: Store, channels: slice) -> Store:
    moments = store.moments and Moments(*(each[channels] for each in store.moments))
    return Store(store.data[..., channels], channels.stop - channels.start, moments)


def _reading(stage: Stage, channels: slice) -> Stage:
    """The stage for those of its input channels alone. The first group brings the bias."""
    kernel, bias, *vectors = stage.weights
    parts = [None if each is None else each[channels] for each in vectors]
    spec = stage.spec._replace(in_channels=channels.stop - channels.start)
    weights = StageWeights(kernel[:, channels], None if channels.start else bias, *parts)
    return Stage(spec, weights, stage.frozen_kernel)
