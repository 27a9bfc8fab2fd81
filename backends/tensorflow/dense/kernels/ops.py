"""What `KernelDenseOps` needs from TensorFlow. A store is one buffer, written in place by XLA."""

from collections.abc import Sequence

import tensorflow as tf

from slimskip.backends.kernels.dense.ops import KernelDenseOps
from slimskip.backends.kernels.runtime.launch import Runner
from slimskip.backends.protocols.dense import GradientStore, Stage, StageWeights, Store
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.dense import convolutions
from slimskip.backends.tensorflow.dense.ops import TensorFlowDenseOps


class TensorFlowKernelDenseOps(KernelDenseOps):
    """For a store that will hold `channels` channels."""

    outputs_first = False

    def __init__(self, runner: Runner, channels: int, *, tf32: bool) -> None:
        super().__init__(runner, tf32=tf32)
        self._channels = channels
        self._plain = TensorFlowDenseOps(channels)

    def start(self, features: Tensor, *, measure: bool) -> Store:
        return self.allocate(features, self._channels, measure=measure)

    def contents(self, store: Store, start: int) -> Tensor:
        return store.data[..., start:] if start else store.data

    def reopen(self, parts: Sequence[Tensor]) -> Tensor:
        return tf.concat(list(parts), -1) if parts[1:] else parts[0]

    def convolution(self, activated: Tensor, stage: Stage) -> Tensor:
        result = convolutions.convolve(activated, stage.weights.kernel, stage.spec)
        return result if stage.weights.bias is None else result + stage.weights.bias

    def convolution_backward(
        self, activated: Tensor, stage: Stage, upstream: Tensor
    ) -> tuple[Tensor, Tensor]:
        kernel = stage.weights.kernel
        return convolutions.convolve_backward(
            activated,
            kernel,
            tf.cast(upstream, kernel.dtype),
            stage.spec,
            frozen=stage.frozen_kernel,
        )

    def channel_sums(self, features: Tensor) -> Tensor:
        return tf.reduce_sum(tf.cast(features, tf.float32), list(range(features.shape.rank - 1)))

    def apply_mask(self, features: Tensor, mask: Tensor, scale: float) -> Tensor:
        return self._plain.drop(features, mask, scale)

    def wait(
        self, store: Store, gradient: GradientStore, done: Sequence[StageWeights]
    ) -> tuple[Store, GradientStore, list[StageWeights]]:
        store, gradient, done = self._plain.wait(store._replace(data=[store.data]), gradient, done)
        return store._replace(data=store.data[0]), gradient, done
