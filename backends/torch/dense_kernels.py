"""The dense primitives through the Triton kernels, with cuDNN for spatial convolutions."""

from typing import Any

import torch
from torch import Tensor

from slimskip.backends.kernels import dense_trial
from slimskip.backends.kernels.launch import Runner
from slimskip.backends.kernels.selection import Sample
from slimskip.backends.protocol import DenseOps, GradientStore, Moments, Store
from slimskip.backends.torch.dense_ops import TorchDenseOps
from slimskip.backends.torch.kernel_runner import Family
from slimskip.backends.torch.tiles import empty_store


def dense_ops(runner: Runner | None, tf32: bool) -> DenseOps:
    if runner is None:
        return TorchDenseOps()
    from slimskip.backends.torch.dense_kernel_ops import TorchKernelDenseOps  # loads Triton

    return TorchKernelDenseOps(runner, tf32=tf32)


def _trial(
    runner: Runner | None,
    sample: Sample,
    kernel_dtype: Any = None,
    adjacent: bool = True,
    tf32: bool = False,
) -> list[Tensor]:
    ops, x = dense_ops(runner, tf32), sample(dense_trial.INPUT_SHAPE)
    x = empty_store(x.shape, x, x.dtype, adjacent).copy_(x)
    data = empty_store(dense_trial.STORE_SHAPE, x, x.dtype, adjacent)
    moments = Moments(*(x.new_empty(data.shape[-1], dtype=torch.float32) for _ in range(2)))
    return dense_trial.run(
        ops,
        ops.append(Store(data, 0, moments), x),
        sample,
        str(kernel_dtype or x.dtype).removeprefix("torch."),
        outputs_first=True,
        joined=lambda store: store.data,
        as_gradient=GradientStore,
    )


FAMILY = Family("dense block and transition", _trial)
