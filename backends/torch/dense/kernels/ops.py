"""What `KernelDenseOps` needs from torch. Its tensors are the stand-ins of a recording."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.kernels.dense.ops import KernelDenseOps
from slimskip.backends.kernels.runtime.launch import New, merged_stride
from slimskip.backends.kernels.runtime.sizes import fixed, larger, reaches
from slimskip.backends.protocols.dense import GradientStore, Stage, StageWeights, Store
from slimskip.backends.torch.dense import masks
from slimskip.backends.torch.dense.convolutions.spatial import whole_backward, whole_convolution
from slimskip.backends.torch.dense.kernels.recording import LaunchRecorder, StandIn

# cuDNN needs its input in memory. Without a bottleneck that is as wide as the store, so beyond
# this many elements it is made for a few samples at a time.
WORKSPACE_ELEMENTS = 1 << 25


class TorchKernelDenseOps(KernelDenseOps):
    outputs_first = True
    runner: LaunchRecorder

    def wrap(self, features: Any, *, measure: bool) -> Store:
        store = super().wrap(features, measure=measure)
        self.runner.show(store.data)
        return store

    def convolution(self, activated: StandIn, stage: Stage) -> StandIn:
        output = New((*activated.shape[:-1], stage.spec.out_channels), self.runner.dtype(activated))
        function = whole_convolution(stage.spec)
        return self.runner.call(function, activated, *stage.weights[:2], results=[output])[0]

    def convolution_backward(
        self, activated: StandIn, stage: Stage, upstream: StandIn
    ) -> tuple[StandIn, StandIn | None]:
        behind, kernel = self.runner.call(
            whole_backward(stage.spec, stage.frozen_kernel),
            *(activated, stage.weights.kernel, upstream),
            results=[New(activated.shape, self.runner.dtype(activated)), None],
        )
        return behind, None if stage.frozen_kernel else kernel

    def channel_sums(self, features: StandIn) -> StandIn:
        function = partial(torch.sum, dim=tuple(range(len(features.shape) - 1)))
        return self.runner.call(function, features, results=[None])[0]

    def apply_mask(self, features: StandIn, mask: StandIn, scale: float) -> StandIn:
        self.runner.call(partial(masks.apply, scale=scale), features, mask)
        return features

    def addressable(self, tensor: StandIn | None) -> StandIn | None:
        if tensor is None:
            return None
        shape, strides = tensor.shape, tensor.described.strides
        if len(shape) == 1 and 1 in (*shape, *strides):
            return tensor
        if len(shape) > 1 and merged_stride(shape[1:-1], strides[1:-1]) is not None:
            return tensor
        copy = New(shape, self.runner.dtype(tensor))
        return self.runner.call(Tensor.contiguous, tensor, results=[copy])[0]

    def convolve(self, store: Store, stage: Stage) -> Any:
        groups = self._sample_groups(store, stage)
        if not groups:
            return super().convolve(store, stage)
        shape = (*store.data.shape[:-1], stage.spec.out_channels)
        output = self.runner.new(New(shape, self.runner.dtype(stage.weights.kernel)))
        for group in groups:
            part = store._replace(data=self.runner.samples(store.data, *group))
            share = super().convolve(part, stage)
            self.runner.call(Tensor.copy_, self.runner.samples(output, *group), share)
        return output

    def convolve_backward(
        self, store: Store, gradient: GradientStore | None, stage: Stage, upstream: StandIn
    ) -> tuple[GradientStore, StageWeights]:
        if gradient is None or not (groups := self._sample_groups(store, stage)):
            return super().convolve_backward(store, gradient, stage, upstream)
        whole, totals = gradient.data, StageWeights()
        for group in groups:
            gradient, shares = super().convolve_backward(
                store._replace(data=self.runner.samples(store.data, *group)),
                gradient._replace(data=self.runner.samples(whole, *group)),
                stage,
                self.runner.samples(upstream, *group),
            )
            totals = StageWeights(*map(self._sum, totals, shares))
        return gradient._replace(data=whole), totals

    def _sample_groups(self, store: Store, stage: Stage) -> list[tuple[int, int]]:
        """Nothing, if the whole batch can go at once."""
        elements = math.prod(store.data.shape[:-1]) * stage.spec.in_channels
        if self.is_fused(stage) or stage.spec.pool or not reaches(elements, WORKSPACE_ELEMENTS + 1):
            return []
        batch = fixed(store.data.shape[0])
        step = fixed(larger(1, batch * WORKSPACE_ELEMENTS // elements), choice=True)
        return [(start, min(start + step, batch)) for start in range(0, batch, step)]

    def _sum(self, total: StandIn | None, share: StandIn | None) -> StandIn | None:
        if total is None or share is None:
            return share
        return self.runner.call(_add_in_float32, total, share, results=[None])[0]


def _add_in_float32(total: Tensor, share: Tensor) -> Tensor:
    return total.to(torch.float32).add_(share)
