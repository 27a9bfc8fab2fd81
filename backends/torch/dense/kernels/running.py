"""Running a dense pass through the Triton kernels: each is recorded and checked on first use."""

import functools
import itertools
import threading
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from slimskip.backends.kernels.runtime import selection
from slimskip.backends.kernels.runtime.launch import VECTOR_BYTES
from slimskip.backends.kernels.runtime.selection import Obstacle
from slimskip.backends.torch.dense.kernels import trial as dense_kernel_trial
from slimskip.backends.torch.dense.kernels.ops import TorchKernelDenseOps
from slimskip.backends.torch.dense.kernels.recording import LaunchRecorder, Recording, sizes_of
from slimskip.backends.torch.dense.operands import Operands, Pass, PassConfig
from slimskip.backends.torch.kernel_runner import TorchRunner, capturing

_MOST_KINDS = 1024
_recording = threading.Lock()


def run(
    runner: TorchRunner, function: Pass, config: PassConfig, operands: Operands, *, tf32: bool
) -> list[Any] | None:
    """The pass's results, or None, with a warning, if its kernels are not to be trusted."""
    known = recordings_of((runner, function, config, tf32, _kind(operands)))
    given = sizes_of(operands.features)
    if (found := _find(known, given)) is None:
        if obstacle := capturing(runner.device):
            selection.warn_once(obstacle)
            return None
        with _recording:
            if _find(known, given) is None:
                new = _record(runner, function, config, operands, tf32)
                known.append((new, dense_kernel_trial.check(new, function, config, operands)))
        found = _find(known, given)
    assert found is not None
    recording, obstacle, sizes = found
    if obstacle:
        selection.warn_once(obstacle)
        return None
    return recording.run(operands.flat(), sizes)


@functools.lru_cache(_MOST_KINDS)
def recordings_of(kind: Hashable) -> list[tuple[Recording, Obstacle | None]]:
    """The recordings for each class of sizes, with their checks' results. They hold no tensor."""
    return []


def _find(
    known: list[tuple[Recording, Obstacle | None]], given: list[int]
) -> tuple[Recording, Obstacle | None, tuple[int, ...]] | None:
    for recording, obstacle in known:
        if sizes := recording.evaluate(given, True):
            return recording, obstacle, sizes
    return None


def _kind(operands: Operands) -> tuple[Any, ...]:
    """What a recording assumes of its tensors. It runs before every pass, so it must be quick."""
    features, moments, weights, masks = operands
    fixed = [*moments, *(each for each in weights if each is not None)]
    return (
        *((x.dtype, x.device, x.ndim, x.shape[-1]) for x in features),
        *(each.dtype for each in fixed),
        *map(Tensor.get_device, fixed),
        *map(Tensor.numel, fixed),  # the config has the kernels' shapes
        *map(Tensor.stride, fixed),
        bytes([address % VECTOR_BYTES for address in map(Tensor.data_ptr, (*features, *fixed))]),
        bytes([each is None for each in (*weights, *masks)]),
    )


def _record(
    runner: TorchRunner, function: Pass, config: PassConfig, operands: Operands, tf32: bool
) -> Recording:
    features, moments, weights, masks = operands
    recorder = LaunchRecorder(runner, features, [*moments, *weights], masks)
    inputs = iter(recorder.inputs)
    stand_ins = Operands(*(list(itertools.islice(inputs, len(each))) for each in operands))
    return recorder.finish(function(TorchKernelDenseOps(recorder, tf32=tf32), config, stand_ins))
