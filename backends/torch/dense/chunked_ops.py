"""The dense primitives in torch ops.

A store is one buffer in either memory layout. It is read a chunk at a time, so that the normalised
features stay in cache and never exist whole.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from slimskip.backends.algorithms.stage import Affine, Line, StageMaths
from slimskip.backends.protocols.dense import GradientStore, Moments, Stage, StageWeights, Store
from slimskip.backends.torch.chunks import Chunking, Workspace, channels_adjacent, empty_store
from slimskip.backends.torch.dense import masks
from slimskip.backends.torch.dense.convolutions.choice import convolution_for
from slimskip.backends.torch.dense.reductions import NormSums, moments_of
from slimskip.backends.torch.dtypes import statistics_dtype

aten = torch.ops.aten


class TorchDenseOps(StageMaths):
    """The primitives, a chunk at a time. Each pass makes an instance of its own."""

    def __init__(self) -> None:
        self._workspace = Workspace()

    def wrap(self, features: Tensor, *, measure: bool) -> Store:
        return Store(features, features.shape[-1], self.measure(features) if measure else None)

    def append(self, store: Store, features: Tensor) -> Store:
        channels = slice(store.filled, store.filled + features.shape[-1])
        store.data[..., channels] = features
        if store.moments is not None:
            store.moments.mean[channels], store.moments.variance[channels] = self.measure(features)
        return store._replace(filled=channels.stop)

    def measure(self, features: Tensor) -> Moments:
        return moments_of(features)

    def drop(self, features: Tensor, mask: Tensor, scale: float) -> Tensor:
        return masks.apply(features, mask, scale)

    def wait(
        self, store: Store, gradient: GradientStore, done: Sequence[StageWeights]
    ) -> tuple[Store, GradientStore, list[StageWeights]]:
        return store, gradient, list(done)

    def rows(self, data: Tensor) -> int:
        return data.numel() // data.shape[-1]

    def apply(self, data: Tensor, affine: Affine | None, stage: Stage) -> Tensor:
        spec = stage.spec
        convolution = convolution_for(stage, channels_adjacent(data))
        chunking = Chunking(data, spec.in_channels, convolution.halo)
        sizes = [size // 2 if spec.pool else size for size in data.shape[1:-1]]
        shape = (data.shape[0], *sizes, spec.out_channels)
        output = data.new_empty(shape, dtype=stage.weights.kernel.dtype)
        for part, target, margin in zip(
            chunking.cut(channels_of(data, 0, spec.in_channels), halo=True),
            chunking.cut(output, pooled=spec.pool),
            chunking.margins(),
            strict=True,
        ):
            activated = self._activate(part, affine, spec.slope, convolution.adjacent)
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
        convolution = convolution_for(stage, channels_adjacent(data), backward=True)
        chunking = Chunking(data, convolution.backward_width, convolution.halo)
        # A new gradient store is written outright, unless halos make chunks overlap.
        overwrite = gradient is None and affine is not None and not any(chunking.margins())
        if gradient is None:
            gradient = empty_store(data.shape, data, data.dtype, channels_adjacent(data))
            gradient = gradient if overwrite else gradient.zero_()
        dtype = stage.weights.kernel.dtype
        takes_room = convolution.adjacent and dtype == statistics_dtype(data.dtype)
        # Then the convolution can leave its result there, which spares a pass through memory.
        in_place = overwrite and gradient.is_contiguous() and gradient.dtype == dtype
        parts = chunking.cut(channels_of(data, 0, spec.in_channels), halo=True)
        sums = NormSums(affine, parts, convolution.adjacent) if affine else None
        for part, target, above, margin in zip(
            parts,
            chunking.cut(channels_of(gradient, 0, spec.in_channels), halo=True),
            chunking.cut(upstream, pooled=spec.pool),
            chunking.margins(),
            strict=True,
        ):
            part = self._as_matrix(part, convolution.adjacent) if affine else part
            activated = self._activate(part, affine, spec.slope, convolution.adjacent)
            room = None
            if takes_room:
                room = target if in_place else self._workspace.matrix("behind", part, True)
            behind = convolution.backward(activated, above, margin, room)
            deactivate_in_place(behind, activated, spec.slope)
            del activated
            if affine is None or sums is None:
                target.add_(behind)
                continue
            sums.add(behind, part)
            if overwrite and behind.data_ptr() == target.data_ptr():
                target.mul_(affine.scale)
            elif overwrite:
                torch.mul(behind, affine.scale, out=target)
            else:
                target.addcmul_(behind, affine.scale)
            del behind
        gamma, beta = sums.finish() if sums else (None, None)
        bias = bias_gradient(stage, upstream)
        return gradient, StageWeights(convolution.kernel_gradient(), bias, gamma, beta)

    def subtract_line(
        self, data: Tensor, gradient: Tensor, start: int, stop: int, line: Line | None
    ) -> Tensor:
        settled = channels_of(gradient, start, stop)
        if settled is not gradient:
            settled = settled.clone()  # as a view it would keep the whole gradient store alive
        if line is None:
            return settled
        chunking = Chunking(data, stop - start)
        sources = chunking.cut(channels_of(data, start, stop))
        for part, target in zip(sources, chunking.cut(settled), strict=True):
            if target.dtype == line.slope.dtype:
                target.addcmul_(part, line.slope, value=-1).sub_(line.intercept)
            else:  # half precision may be rounded only once
                target.sub_(torch.addcmul(line.intercept, part, line.slope))
        return settled

    def _as_matrix(self, part: Tensor, adjacent: bool) -> Tensor:
        if adjacent and part.dtype == statistics_dtype(part.dtype) and part.is_contiguous():
            return part
        return self._workspace.matrix("source", part, adjacent).copy_(part)

    def _activate(
        self, part: Tensor, affine: Affine | None, slope: float, adjacent: bool
    ) -> Tensor:
        activated = self._workspace.matrix("activated", part, adjacent)
        if affine is None:
            activated.copy_(part)
        else:
            torch.addcmul(affine.shift, part, affine.scale, out=activated)
        return activate_in_place(activated, slope)


def bias_gradient(stage: Stage, upstream: Tensor) -> Tensor | None:
    return None if stage.weights.bias is None else upstream.sum(tuple(range(upstream.ndim - 1)))


def activate_in_place(features: Tensor, slope: float) -> Tensor:
    return torch.nn.functional.leaky_relu_(features, slope) if slope else features.relu_()


def channels_of(features: Tensor, start: int, stop: int) -> Tensor:
    whole = stop - start == features.shape[-1]
    return features if whole else features.narrow(-1, start, stop - start)


def deactivate_in_place(gradient: Tensor, activated: Tensor, slope: float) -> None:
    if slope:
        aten.leaky_relu_backward.grad_input(gradient, activated, slope, True, grad_input=gradient)
    else:
        aten.threshold_backward.grad_input(gradient, activated, 0, grad_input=gradient)
