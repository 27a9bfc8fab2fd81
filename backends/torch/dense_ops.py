"""The dense primitives in torch ops.

A store is one buffer in either memory layout. It is read a tile at a time, so that the normalised
features stay in cache and never exist whole.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from slimskip.backends.algorithms.stage import Affine, Line, StageMaths
from slimskip.backends.protocol import GradientStore, Moments, Stage, StageWeights, Store
from slimskip.backends.torch import masks
from slimskip.backends.torch.convolutions import convolution_for, statistics_dtype
from slimskip.backends.torch.tiles import Tiling, channels_adjacent, empty_matrix, empty_store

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
        convolution = convolution_for(stage, data)
        tiling = Tiling(data, spec.in_channels, convolution.halo)
        sizes = [size // 2 if spec.pool else size for size in data.shape[1:-1]]
        shape = (data.shape[0], *sizes, spec.out_channels)
        output = data.new_empty(shape, dtype=stage.weights.kernel.dtype)
        for part, target, margin in zip(
            tiling.cut(_channels(data, 0, spec.in_channels), halo=True),
            tiling.cut(output, pooled=spec.pool),
            tiling.margins(),
            strict=True,
        ):
            activated = _activate(part, affine, spec.slope, convolution.adjacent)
            convolution.forward(activated, target, margin)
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
        convolution = convolution_for(stage, data)
        tiling = Tiling(data, spec.in_channels, convolution.halo)
        # A new gradient store is written outright, unless halos make tiles overlap.
        overwrite = gradient is None and affine is not None and not any(tiling.margins())
        if gradient is None:
            gradient = empty_store(data.shape, data, data.dtype, channels_adjacent(data))
            gradient = gradient if overwrite else gradient.zero_()
        gamma = beta = bias = None
        for part, target, above, margin in zip(
            tiling.cut(_channels(data, 0, spec.in_channels), halo=True),
            tiling.cut(_channels(gradient, 0, spec.in_channels), halo=True),
            tiling.cut(upstream, pooled=spec.pool),
            tiling.margins(),
            strict=True,
        ):
            part = _as_matrix(part, convolution.adjacent) if affine else part
            activated = _activate(part, affine, spec.slope, convolution.adjacent)
            behind = convolution.backward(activated, above, margin)
            _deactivate(behind, activated, spec.slope)
            del activated
            if affine is None:
                target.add_(behind)
                continue
            if overwrite:
                torch.mul(behind, affine.scale, out=target)
            else:
                target.addcmul_(behind, affine.scale)
            tile_gamma, tile_beta = _norm_sums(behind, part, affine, convolution.adjacent)
            gamma = tile_gamma if gamma is None else gamma.add_(tile_gamma)
            beta = tile_beta if beta is None else beta.add_(tile_beta)
            del behind
        if stage.weights.bias is not None:
            bias = upstream.sum(_positions(upstream))
        return gradient, StageWeights(convolution.kernel_gradient, bias, gamma, beta)

    def subtract_line(
        self, data: Tensor, gradient: Tensor, start: int, stop: int, line: Line | None
    ) -> Tensor:
        source, settled = _channels(data, start, stop), _channels(gradient, start, stop)
        if settled is not gradient:
            settled = settled.clone()  # as a view it would keep the whole gradient store alive
        if line is None:
            return settled
        if settled.dtype == line.slope.dtype:
            return settled.addcmul_(source, line.slope, value=-1).sub_(line.intercept)
        tiling = Tiling(data, stop - start)  # half precision may be rounded only once
        for part, target in zip(tiling.cut(source), tiling.cut(settled), strict=True):
            target.sub_(torch.addcmul(line.intercept, part, line.slope))
        return settled


def _channels(features: Tensor, start: int, stop: int) -> Tensor:
    whole = stop - start == features.shape[-1]
    return features if whole else features.narrow(-1, start, stop - start)


def _positions(features: Tensor) -> tuple[int, ...]:
    return tuple(range(features.ndim - 1))


def _moments(features: Tensor) -> Moments:
    """Two passes, so that a large mean costs no accuracy."""
    axes, dtype = _positions(features), statistics_dtype(features.dtype)
    parts = Tiling(features, features.shape[-1]).cut(features)
    rows = features.numel() // features.shape[-1]
    mean = functools.reduce(torch.add, (part.sum(axes, dtype=dtype) for part in parts)) / rows
    squares = ((part - mean).square_().sum(axes) for part in parts)
    return Moments(mean, functools.reduce(torch.add, squares) / rows)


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
    if adjacent:
        gradient, part = gradient.view(-1, part.shape[-1]), part.view(-1, part.shape[-1])
    else:
        gradient, part = (each.movedim(-1, 0).unsqueeze(0) for each in (gradient, part))
    statistics = (None, None, affine.mean, affine.inverse_deviation)
    _, gamma, beta = aten.native_batch_norm_backward.default(
        gradient, part, affine.scale, *statistics, True, 0.0, [False, True, True]
    )
    return gamma, beta
