"""The dense primitives through the Triton kernels, with XLA for spatial convolutions."""

from collections.abc import Sequence
from typing import Protocol

from slimskip.backends.kernels import dense_trial
from slimskip.backends.kernels.launch import Runner
from slimskip.backends.kernels.selection import Sample
from slimskip.backends.protocol import DenseOps, GradientStore, Store, Tensor
from slimskip.backends.tensorflow.dense_ops import TensorFlowDenseOps
from slimskip.backends.tensorflow.kernel_runner import Family


class StoreOps(DenseOps, Protocol):
    """`DenseOps`, and the ways into and out of a store; see `TensorFlowDenseOps`."""

    def start(self, features: Tensor, *, measure: bool) -> Store: ...

    def contents(self, store: Store, start: int) -> Tensor: ...

    def reopen(self, parts: Sequence[Tensor]) -> Tensor: ...


def dense_ops(runner: Runner | None, channels: int, tf32: bool) -> StoreOps:
    if runner is None:
        return TensorFlowDenseOps(channels)
    # This loads Triton.
    from slimskip.backends.tensorflow.dense_kernel_ops import TensorFlowKernelDenseOps

    return TensorFlowKernelDenseOps(runner, channels, tf32=tf32)


def _trial(runner: Runner | None, sample: Sample, tf32: bool = False) -> list[Tensor]:
    ops, x = dense_ops(runner, dense_trial.STORE_SHAPE[-1], tf32), sample(dense_trial.INPUT_SHAPE)
    return dense_trial.run(
        ops,
        ops.start(x, measure=True),
        sample,
        x.dtype.name,
        outputs_first=False,
        joined=lambda store: ops.contents(store, 0),
        as_gradient=lambda gradient: GradientStore(ops.reopen([gradient])),
    )


FAMILY = Family("dense block and transition", _trial)
