"""What `KernelDenseOps` needs from torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from slimskip.backends.kernels.dense import KernelDenseOps
from slimskip.backends.kernels.launch import merged_stride
from slimskip.backends.protocol import GradientStore, Stage, StageWeights, Store
from slimskip.backends.torch import masks
from slimskip.backends.torch.convolutions import Spatial

# cuDNN needs its input in memory. Without a bottleneck that is as wide as the store, so beyond
# this many elements it is made for a few samples at a time.
WORKSPACE_ELEMENTS = 1 << 25


class TorchKernelDenseOps(KernelDenseOps):
    outputs_first = True

    def convolution(self, activated: Tensor, stage: Stage) -> Tensor:
        return Spatial(stage).whole(activated)

    def convolution_backward(
        self, activated: Tensor, stage: Stage, upstream: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        convolution = Spatial(stage)
        return convolution.backward(activated, upstream, 0), convolution.kernel_gradient()

    def channel_sums(self, features: Tensor) -> Tensor:
        return features.sum(tuple(range(features.ndim - 1)))

    def apply_mask(self, features: Tensor, mask: Tensor, scale: float) -> Tensor:
        return features.mul_(masks.unpack(mask, features)).mul_(scale)

    def wait(
        self, store: Store, gradient: GradientStore, done: Sequence[StageWeights]
    ) -> tuple[Store, GradientStore, list[StageWeights]]:
        return store, gradient, list(done)

    def addressable(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or tensor.is_contiguous():
            return tensor
        if tensor.ndim > 1 and merged_stride(tensor.shape[1:-1], tensor.stride()[1:-1]) is not None:
            return tensor
        return tensor.contiguous()

    def convolve(self, store: Store, stage: Stage) -> Tensor:
        parts = [] if self.is_fused(stage) else _sample_groups(store, stage)
        if not parts:
            return super().convolve(store, stage)  # type: ignore[no-any-return]
        shape = (*store.data.shape[:-1], stage.spec.out_channels)
        output: Tensor = stage.weights.kernel.new_empty(shape)
        for samples in parts:
            output[samples] = super().convolve(store._replace(data=store.data[samples]), stage)
        return output

    def convolve_backward(
        self, store: Store, gradient: GradientStore | None, stage: Stage, upstream: Tensor
    ) -> tuple[GradientStore, StageWeights]:
        parts = [] if self.is_fused(stage) else _sample_groups(store, stage)
        if gradient is None or not parts:
            return super().convolve_backward(store, gradient, stage, upstream)
        whole, totals = gradient.data, StageWeights()
        for samples in parts:
            gradient, shares = super().convolve_backward(
                store._replace(data=store.data[samples]),
                gradient._replace(data=whole[samples]),
                stage,
                upstream[samples],
            )
            totals = StageWeights(*map(_add, totals, shares))
        return gradient._replace(data=whole), totals


def _sample_groups(store: Store, stage: Stage) -> list[slice]:
    """Nothing, if the whole batch can go at once."""
    batch = len(store.data)
    elements = store.data.numel() // store.data.shape[-1] * stage.spec.in_channels
    if elements <= WORKSPACE_ELEMENTS or stage.spec.pool:
        return []
    step = max(1, batch * WORKSPACE_ELEMENTS // elements)
    return [slice(start, start + step) for start in range(0, batch, step)]


def _add(total: Tensor | None, share: Tensor | None) -> Tensor | None:
    return share if total is None or share is None else total.to(torch.float32).add_(share)
