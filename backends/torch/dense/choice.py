"""Choosing the primitives that run a dense pass."""

from typing import Any

import torch
from torch import Tensor

from slimskip.backends import allocator
from slimskip.backends.protocols.dense import DenseOps
from slimskip.backends.torch.dense.chunked_ops import TorchDenseOps
from slimskip.backends.torch.dense.operands import Operands, Pass, PassConfig
from slimskip.backends.torch.dense.small_ops import SmallDenseOps, is_small
from slimskip.backends.torch.dense.whole_ops import WholeDenseOps
from slimskip.backends.torch.internals import cpu_bytes
from slimskip.backends.torch.kernel_runner import runner_for


def run_pass(function: Pass, config: PassConfig, operands: Operands) -> list[Any]:
    data, kernel = operands.features[0], operands.weights[0]
    allocator.make_room(cpu_bytes(data))
    runner = runner_for(data) if kernel.dtype != torch.float64 and data.numel() else None
    if runner is not None:
        from slimskip.backends.torch.dense.kernels import running  # loads Triton

        tf32 = kernel.dtype == torch.float32 and uses_tf32(data)
        if (results := running.run(runner, function, config, operands, tf32=tf32)) is not None:
            return results
    return function(_torch_ops_for(data, kernel), config, operands)


def on_accelerator(features: Tensor) -> bool:
    return not (features.is_cpu or features.is_meta)


def uses_tf32(features: Tensor) -> bool:
    """Whether the framework's own float32 convolutions would."""
    return features.is_cuda and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def _torch_ops_for(data: Tensor, kernel: Tensor) -> DenseOps:
    if is_small(data, kernel):
        return SmallDenseOps()
    return WholeDenseOps() if on_accelerator(data) and data.numel() else TorchDenseOps()
