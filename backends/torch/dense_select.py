"""Choosing the dense primitives for a tensor."""

import torch
from torch import Tensor

from slimskip.backends.protocol import DenseOps
from slimskip.backends.torch.dense_kernels import FAMILY, dense_ops
from slimskip.backends.torch.dense_small_ops import SmallDenseOps, is_small
from slimskip.backends.torch.dense_whole_ops import WholeDenseOps
from slimskip.backends.torch.tiles import channels_adjacent


def dense_ops_for(features: Tensor, kernel: Tensor) -> DenseOps:
    """`features` gives the store's device, dtype and layout; `kernel` the convolutions' dtype."""
    runner, tf32 = None, False
    if kernel.dtype != torch.float64 and features.numel():
        tf32 = kernel.dtype == torch.float32 and features.is_cuda and _cudnn_uses_tf32()
        runner = FAMILY.runner(features, kernel.dtype, channels_adjacent(features), tf32)
    if runner is None and is_small(features, kernel):
        return SmallDenseOps()
    if runner is None and on_accelerator(features) and features.numel():
        return WholeDenseOps()
    return dense_ops(runner, tf32)


def on_accelerator(features: Tensor) -> bool:
    return not (features.is_cpu or features.is_meta)


def _cudnn_uses_tf32() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]
