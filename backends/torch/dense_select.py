"""Choosing the dense primitives for a tensor."""

from torch import Tensor

from slimskip.backends.protocol import DenseOps
from slimskip.backends.torch.dense_ops import TorchDenseOps


def dense_ops_for(features: Tensor, kernel: Tensor) -> DenseOps:
    """`features` gives the device and the store's dtype, `kernel` the convolutions' dtype."""
    return TorchDenseOps()
