"""Choosing the dense primitives for a tensor."""

from slimskip.backends.protocol import Tensor
from slimskip.backends.tensorflow.dense_ops import TensorFlowDenseOps


def dense_ops_for(features: Tensor, channels: int) -> TensorFlowDenseOps:
    """For a store that starts with `features` and grows to `channels` channels."""
    return TensorFlowDenseOps(channels)
