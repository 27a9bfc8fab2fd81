"""The dense primitives through the Triton kernels, with XLA for spatial convolutions."""

from slimskip.backends.kernels.runtime.launch import Runner
from slimskip.backends.kernels.runtime.selection import Sample, interpreting, trial_rows
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.dense.kernels import trial as dense_trial
from slimskip.backends.tensorflow.dense.ops import StoreOps, TensorFlowDenseOps
from slimskip.backends.tensorflow.kernel_runner import Family


def dense_ops(runner: Runner | None, channels: int, tf32: bool) -> StoreOps:
    if runner is None:
        return TensorFlowDenseOps(channels)
    # This loads Triton.
    from slimskip.backends.tensorflow.dense.kernels.ops import TensorFlowKernelDenseOps

    return TensorFlowKernelDenseOps(runner, channels, tf32=tf32)


def _trial(runner: Runner | None, sample: Sample, tf32: bool = False) -> list[Tensor]:
    """The batch is not known while tracing, so both heights of the product's panels are tried."""
    results = []
    for rows in (trial_rows(), 8 * trial_rows())[: 1 if interpreting() else 2]:
        x = sample(dense_trial.input_shape(rows))
        ops = dense_ops(runner, x.shape[-1] + dense_trial.GROWTH, tf32)
        results += dense_trial.run(ops, x, sample, x.dtype.name)
    return results


FAMILY = Family(_trial)
