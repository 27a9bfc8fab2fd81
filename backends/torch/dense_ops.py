"""The dense primitives in torch ops.

A store is one buffer in either memory layout. It is read a tile at a time, so that the normalised
features stay in cache and never exist whole.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from slimskip.backends.algorithms.stage import Affine, Line, StageMaths
from slimskip.backends.protocol import GradientStore, Moments, Stage, StageWeights, Store
from slimskip.backends.torch import masks
from slimskip.backends.torch.convolutions import Pointwise, Spatial, statistics_dtype
from slimskip.backends.torch.tiles import channels_adjacent, empty_matrix, empty_store, tiles

aten = torch.ops.aten


class TorchDenseOps(StageMaths):
    def wrap(self, features: Tensor, *, measure: bool) -> Store:
        return Store(features, features.shape[-1], _moments(features) if measure else None)

    def append(self, store: Store, features: Tensor) -> Store:
        channels = slice(store.filled, store.filled + features.shape[-1])
        store.data[..., channels] = features
        if store.moments is not None:
            store.moments.mean[channels], store.moments.variance[channels] = _moments(features)
        return store._replace(filled=channels.stop)

    def drop(self, features: Tensor, mask: Tensor, scale: float) -> Tensor:
        return features.mul_(masks.unpack(mask, features)).mul_(scale)

    def wait(
        self, store: Store, gradient: GradientStore, done: Sequence[StageWeights]
    ) -> tuple[Store, GradientStore, list[StageWeights]]:
        return store, gradient, list(done)

    def rows(self, data: Tensor) -> int:
        return data.numel() // data.shape[-1]

    def apply(self, data: Tensor, affine: Affine | None, stage: Stage) -> Tensor:
        spec = stage.spec
        source = data[..., : spec.in_channels]
        convolution = _convolution(stage, data)
        sizes = [size // 2 if spec.pool else size for size in data.shape[1:-1]]
        shape = (data.shape[0], *sizes, spec.out_channels)
        output = data.new_empty(shape, dtype=stage.weights.kernel.dtype)
        for tile in tiles(data, spec.in_channels, convolution.halo):
            part = source[tile.samples, tile.padded_rows]
            activated = _activate(part, affine, spec.slope, convolution.adjacent)
            convolution.forward(activated, output, tile)
        return output

    def apply_backward(
        self,
        data: Tensor,
        gradient: Tensor | None,
        affine: Affine | None,
        stage: Stage,
        upstream: Tensor,
    ) -> tuple[Tensor, StageWeights]:
        spec = stage.spec
        if gradient is None:
            gradient = empty_store(data.shape, data, data.dtype, channels_adjacent(data)).zero_()
        source, target = data[..., : spec.in_channels], gradient[..., : spec.in_channels]
        convolution = _convolution(stage, data)
        gamma = beta = bias = None
        for tile in tiles(data, spec.in_channels, convolution.halo):
            index = (tile.samples, tile.padded_rows)
            part = _as_matrix(source[index], convolution.adjacent) if affine else source[index]
            activated = _activate(part, affine, spec.slope, convolution.adjacent)
            behind = convolution.backward(activated, upstream, tile)
            _deactivate(behind, activated, spec.slope)
            if affine is None:
                target[index].add_(behind)
                continue
            target[index].addcmul_(behind, affine.scale)
            tile_gamma, tile_beta = _norm_sums(behind, part, affine, convolution.adjacent)
            gamma = tile_gamma if gamma is None else gamma.add_(tile_gamma)
            beta = tile_beta if beta is None else beta.add_(tile_beta)
        if stage.weights.bias is not None:
            bias = upstream.sum(_positions(upstream))
        return gradient, StageWeights(convolution.kernel_gradient, bias, gamma, beta)

    def subtract_line(
        self, data: Tensor, gradient: Tensor, start: int, stop: int, line: Line | None
    ) -> Tensor:
        source, owed = data[..., start:stop], gradient[..., start:stop]
        # A slice must be copied out: as a view it would keep the whole gradient store alive.
        settled = owed
        if stop - start < gradient.shape[-1]:
            settled = empty_store(owed.shape, owed, owed.dtype, channels_adjacent(gradient))
        if line is None:
            return settled.copy_(owed)
        for samples, rows, _ in tiles(data, stop - start):
            centred = source[samples, rows] - line.mean
            torch.addcmul(line.intercept, centred, line.slope, out=centred)
            torch.sub(owed[samples, rows], centred, out=settled[samples, rows])
        return settled


def _convolution(stage: Stage, data: Tensor) -> Pointwise | Spatial:
    return Pointwise(stage, channels_adjacent(data)) if stage.spec.pointwise else Spatial(stage)


def _positions(features: Tensor) -> tuple[int, ...]:
    return tuple(range(features.ndim - 1))


def _moments(features: Tensor) -> Moments:
    """Two passes over each tile, so that a large mean costs no accuracy."""
    axes, dtype = _positions(features), statistics_dtype(features.dtype)
    means, variances, sizes = [], [], []
    for samples, rows, _ in tiles(features, features.shape[-1]):
        part = features[samples, rows].to(dtype)
        means.append(part.mean(axes))
        variances.append((part - means[-1]).square_().mean(axes))
        sizes.append(part.numel())
    if len(sizes) == 1:
        return Moments(means[0], variances[0])
    # Python scalars, because a tensor of sizes would be a blocking copy to the device.
    shares = [size / features.numel() for size in sizes]
    mean = means[0] + _weighted_sum([each - means[0] for each in means], shares)
    spreads = [
        torch.addcmul(variance, each - mean, each - mean)
        for each, variance in zip(means, variances, strict=True)
    ]
    return Moments(mean, _weighted_sum(spreads, shares))


def _weighted_sum(vectors: Sequence[Tensor], shares: Sequence[float]) -> Tensor:
    return torch.stack(torch._foreach_mul(list(vectors), list(shares))).sum(0)


def _as_matrix(part: Tensor, adjacent: bool) -> Tensor:
    dtype = statistics_dtype(part.dtype)
    if adjacent and part.dtype == dtype and part.is_contiguous():
        return part
    return empty_matrix(part, dtype, adjacent).copy_(part)


def _activate(part: Tensor, affine: Affine | None, slope: float, adjacent: bool) -> Tensor:
    activated = empty_matrix(part, statistics_dtype(part.dtype), adjacent)
    if affine is None:
        activated.copy_(part)
    else:
        torch.addcmul(affine.shift, part, affine.scale, out=activated)
    return torch.nn.functional.leaky_relu_(activated, slope) if slope else activated.relu_()


def _deactivate(gradient: Tensor, activated: Tensor, slope: float) -> None:
    if slope:
        aten.leaky_relu_backward.grad_input(gradient, activated, slope, True, grad_input=gradient)
    else:
        aten.threshold_backward.grad_input(gradient, activated, 0, grad_input=gradient)


def _norm_sums(
    gradient: Tensor, part: Tensor, affine: Affine, adjacent: bool
) -> tuple[Tensor, Tensor]:
    """Σd·x̂ and Σd. Batch norm's own backward takes both in one pass, given dense operands."""
    channels = part.shape[-1]
    gradient, part = gradient.reshape(-1, channels), part.reshape(-1, channels)
    if not adjacent:
        gradient, part = gradient.t().unsqueeze(0), part.t().unsqueeze(0)
    statistics = (None, None, affine.mean, affine.inverse_deviation)
    _, gamma, beta = aten.native_batch_norm_backward.default(
        gradient, part, affine.scale, *statistics, True, 0.0, [False, True, True]
    )
    return gamma, beta
