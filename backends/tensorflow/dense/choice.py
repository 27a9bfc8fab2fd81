"""Choosing the dense primitives for a tensor."""

import tensorflow as tf

from slimskip.backends.kernels.runtime.launch import Runner
from slimskip.backends.kernels.runtime.selection import Sample, interpreting, trial_rows
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.dense.kernels import trial
from slimskip.backends.tensorflow.dense.ops import StoreOps, TensorFlowDenseOps
from slimskip.backends.tensorflow.kernel_runner import Family, device_for
from slimskip.backends.tensorflow.tensors import LIKELY_BATCH


def dense_ops_for(features: Tensor, channels: int) -> StoreOps:
    """For a store that starts with `features` and grows to `channels` channels."""
    tf32 = (
        features.dtype == tf.float32
        and tf.config.experimental.tensor_float_32_execution_enabled()
        and bool(tf.config.get_visible_devices("GPU"))
    )
    if (runner := FAMILY.runner(features, tf32)) is not None:
        return _dense_ops(runner, channels, tf32)
    rows = (features.shape[0] or LIKELY_BATCH) * (features.shape[1:-1].num_elements() or 0)
    on_cpu = device_for(features).startswith("CPU")
    return TensorFlowDenseOps(channels, rows, accelerator=not on_cpu)


def _dense_ops(runner: Runner | None, channels: int, tf32: bool) -> StoreOps:
    if runner is None:
        return TensorFlowDenseOps(channels)
    # This loads Triton.
    from slimskip.backends.tensorflow.dense.kernels.ops import TensorFlowKernelDenseOps

    return TensorFlowKernelDenseOps(runner, channels, tf32=tf32)


def _trial(runner: Runner | None, sample: Sample, tf32: bool = False) -> list[Tensor]:
    """The batch is not known while tracing, so both heights of the product's panels are tried."""
    results = []
    for rows in (trial_rows(), 8 * trial_rows())[: 1 if interpreting() else 2]:
        x = sample(trial.input_shape(rows))
        ops = _dense_ops(runner, x.shape[-1] + trial.GROWTH, tf32)
        results += trial.run(ops, x, sample, x.dtype.name)
    return results


FAMILY = Family(_trial)
