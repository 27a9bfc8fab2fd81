"""Choosing the dense primitives for a tensor."""

import tensorflow as tf

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.dense.kernels.running import FAMILY, dense_ops
from slimskip.backends.tensorflow.dense.ops import StoreOps, TensorFlowDenseOps
from slimskip.backends.tensorflow.kernel_runner import device_for


def dense_ops_for(features: Tensor, channels: int) -> StoreOps:
    """For a store that starts with `features` and grows to `channels` channels."""
    tf32 = (
        features.dtype == tf.float32
        and tf.config.experimental.tensor_float_32_execution_enabled()
        and bool(tf.config.get_visible_devices("GPU"))
    )
    if (runner := FAMILY.runner(features, tf32)) is not None:
        return dense_ops(runner, channels, tf32)
    return TensorFlowDenseOps(channels, accelerator=not device_for(features).startswith("CPU"))
