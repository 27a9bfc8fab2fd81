"""Running the shared kernels on TensorFlow's buffers, from inside a program that XLA compiles.

Outside XLA nothing can be written in place, so eager and graph execution keep the framework's ops.
"""

import ctypes
import functools
import itertools
import sys
import threading
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from slimskip.backends.frameworks import version_of
from slimskip.backends.kernels.runtime import selection
from slimskip.backends.kernels.runtime.launch import InPlace, Launcher, Runner
from slimskip.backends.kernels.runtime.selection import Obstacle, Results, Trial
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.devices import default_device, short_name
from slimskip.backends.tensorflow.internals import after, compiling_with_xla, is_saving
from slimskip.backends.tensorflow.tensors import shape_of

_TORCH_FREE_TRITON = (3, 8)
_UNSAVEABLE = (
    "This function was traced with slimskip's kernels, which exist only in this process. Save the "
    "`tf.function` itself, not a concrete function of it, or trace it with SLIMSKIP_KERNELS=off."
)
_registering = threading.Lock()


class XlaRunner:
    def run(self, launcher: Launcher, *operands: Any, **settings: Any) -> list[Tensor]:
        from slimskip.backends.kernels.runtime import xla_handler  # loads Triton
        from slimskip.backends.tensorflow.custom_call import Result, custom_call

        arguments, written, aliases = xla_handler.arguments_of(operands)
        results = [
            Result(self.shape(each.tensor), self.dtype(each.tensor))
            if isinstance(each, InPlace)
            else Result(each.shape, each.dtype)
            for each in written
        ]
        graph = tf.compat.v1.get_default_graph()
        if graph.building_function:
            graph.mark_as_unsaveable(_UNSAVEABLE)
        request = {xla_handler.ATTRIBUTE: xla_handler.encode(launcher, operands, settings)}
        tensors = [tf.convert_to_tensor(each) for each in arguments]
        return custom_call(xla_handler.TARGET, request, tensors, results, aliases)

    def shape(self, tensor: Tensor) -> tuple[Any, ...]:
        return tuple(shape_of(tensor, tf.int64))

    def dtype(self, tensor: Tensor) -> str:
        return str(tensor.dtype.name)


class Family(NamedTuple):
    """Kernels that are checked and used together."""

    trial: Trial

    def runner(self, tensor: Tensor, *options: Hashable) -> Runner | None:
        """A runner for the function being traced, or None where TensorFlow's ops are to be used.

        The first call for a device, a dtype and `options` runs the trial, which gets the options.
        """
        # `tf.saved_model.save` traces functions afresh, and those traces must hold no kernel.
        if selection.setting() != "on" or not compiling_with_xla() or is_saving():
            return None
        obstacle = self.obstacle(device_for(tensor), tensor.dtype.name, *options)
        if obstacle is None:
            return XlaRunner()
        selection.warn_once(obstacle)
        return None

    def obstacle(self, device: str, dtype: str, *options: Hashable) -> Obstacle | None:
        kind = device.partition(":")[0].lower().replace("gpu", "cuda")
        obstacle = selection.find_obstacle(kind, dtype, opt_in=True)
        if obstacle or (obstacle := _unfit(device)):
            return obstacle
        with _registering:
            if obstacle := _register():
                return obstacle
        evaluate = functools.partial(self._evaluate, device, dtype, options)
        return selection.check_once((self, device, dtype, options), dtype, evaluate)

    def _evaluate(
        self, device: str, dtype: str, options: Sequence[Hashable], with_kernels: bool
    ) -> Results:
        runner, seeds = XlaRunner() if with_kernels else None, itertools.count()

        def sample(shape: Sequence[int], dtype: str = dtype) -> Tensor:
            values = tf.cast(selection.normal_values(next(seeds), shape), dtype)
            return after([values], [])[0][0]  # or XLA would work the trial out as it compiles

        trial = functools.partial(self.trial, runner, sample, *options)
        with tf.device(device):
            found = tf.function(lambda: trial(), jit_compile=True, autograph=False)()
        return [each.numpy().astype("float64") for each in found]


def devices() -> list[str]:
    return list(filter(None, (short_name(each.name) for each in tf.config.list_logical_devices())))


def device_for(tensor: Tensor) -> str:
    """Such as "GPU:0": where the trace is pinned, or else where an eager op would run now."""
    return short_name(tf.identity(tensor).device) or default_device()


@functools.cache
def _unfit(device: str) -> Obstacle | None:
    if not device.startswith("GPU"):
        return None
    if version_of(sys.modules["triton"]) < _TORCH_FREE_TRITON and "torch" not in sys.modules:
        return Obstacle("before version 3.8, Triton cannot launch without torch", True)
    for card in tf.config.get_visible_devices("GPU"):
        details = tf.config.experimental.get_device_details(card)
        if details.get("compute_capability", (0, 0)) < (8, 0):
            return Obstacle(selection.UNFIT_CARD, True)
    return None


@functools.cache
def _register() -> Obstacle | None:
    from slimskip.backends.kernels.runtime import xla_abi, xla_handler

    try:
        library = ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")))
        library.XLA_FFI_GetApi.restype = ctypes.c_void_p
        xla_handler.register(library.XLA_FFI_GetApi())
    except (OSError, AttributeError, xla_abi.UnknownInterfaceError) as error:
        return Obstacle(f"TensorFlow {tf.__version__} cannot be bridged to ({error})", True)
    return None
