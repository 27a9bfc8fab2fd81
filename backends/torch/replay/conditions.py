"""What an op's result depends on besides its arguments: a generator, and global settings."""

import contextlib
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from slimskip.backends.interrupts import Undoing
from slimskip.backends.torch.internals import Setting, precisions, switches
from slimskip.backends.torch.ops.traits import Traits, argument
from slimskip.backends.torch.replay.draws import Draw, KeptDraw

_SMALLEST = sys.float_info.min
_ANYWHERE = [
    Setting(torch.get_default_dtype, torch.set_default_dtype),
    *switches("deterministic_algorithms", "deterministic_algorithms_warn_only"),
]
_POINTWISE_ON_A_CPU = [
    *_ANYWHERE,
    Setting(torch.get_num_threads, torch.set_num_threads),
    Setting(lambda: not _SMALLEST / 2, torch.set_flush_denormal),  # which has no getter
    *switches("mkldnn_enabled"),
]
_ON_A_CPU = [
    *_POINTWISE_ON_A_CPU,
    *switches("mkldnn_deterministic", "nnpack_enabled"),
    *switches("cpu_allow_fp16_reduced_precision_reduction"),
    *precisions("mkldnn", "matmul", "conv", "rnn"),
]
_ON_A_CARD = [
    *_ANYWHERE,
    *switches("cudnn_enabled", "cudnn_deterministic", "cudnn_benchmark", "cudnn_depthwise_kernel"),
    *switches(*(f"cublas_allow_{x}_reduced_precision_reduction" for x in ("fp16", "bf16"))),
    *switches("cublas_allow_fp16_accumulation", "blas_preferred_backend"),
    *switches("linalg_preferred_backend", "miopen_immediate"),
    *precisions("cuda", "matmul", "conv"),
]
# By whether an op runs on a CPU, and whether it is pointwise. Few switches reach such an op.
_TABLES = {
    (True, True): _POINTWISE_ON_A_CPU,
    (True, False): _ON_A_CPU,
    (False, True): _ANYWHERE,
    (False, False): _ON_A_CARD,
}
_ABRUPT = {
    *("amax", "amin", "aminmax", "median", "nanmedian", "scatter_reduce", "index_reduce"),
    *("round", "floor", "ceil", "trunc", "frac", "sign", "floor_divide", "remainder", "fmod"),
}


class Settings:
    """The global switches that choose an op's kernel on one kind of device, as they are now."""

    __slots__ = ("_getters", "_switches", "_values")

    def __init__(self, table: list[Setting]) -> None:
        self._switches, self._getters = table, [each.get for each in table]
        self._values = list(map(operator.call, self._getters))

    def hold(self) -> bool:
        return list(map(operator.call, self._getters)) == self._values

    def apply(self) -> None:
        for switch, value in zip(self._switches, self._values, strict=True):
            if switch.get() != value:
                switch.set(value)

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.hold():
            return function(*args, **kwargs)
        with Undoing(Settings(self._switches).apply):
            self.apply()
            return function(*args, **kwargs)


_latest: dict[tuple[bool, bool], Settings] = {}  # which nearly all calls share


def present_settings(on_cpu: bool = True, is_pointwise: bool = False) -> Settings:
    settings = _latest.get(kind := (on_cpu, is_pointwise))
    if settings is None or not settings.hold():
        settings = _latest[kind] = Settings(_TABLES[kind])
    return settings


def may_vary(traits: Traits, args: Any) -> bool:
    """For an op whose traits say that it may: whether this call may round otherwise next time."""
    if "convolution" not in traits.name:
        return bool(args[0].is_floating_point() or args[0].is_complex())
    # cuDNN times its algorithms anew in each thread, and its transposed ones add in any order.
    is_transposed, cudnn = args[6], torch.backends.cudnn
    return args[0].is_cuda and (cudnn.benchmark or (is_transposed and not cudnn.deterministic))


def needs_exact_input(traits: Traits, args: Any) -> bool:
    """Whether a last bit can change its result by a step, or its gradient altogether.

    The gradient of a maximum that gives no index looks for the result among the input.
    """
    if traits.name == "linalg_vector_norm":
        return len(args) > 1 and math.isinf(args[1])
    if traits.name in ("max", "min"):
        return len(args) == 1
    return traits.name.removesuffix("_") in _ABRUPT


def under_autocast(
    dtypes: dict[str, torch.dtype], run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with contextlib.ExitStack() as stack:
        for kind, dtype in dtypes.items():
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        return run(*args, **kwargs)


def without_gradients(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return run(*args, **kwargs)


def draws(traits: Traits, args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention draws only if it has dropout."""
    return traits.draws and (traits.dropout is None or bool(argument(traits.dropout, args, kwargs)))


def drawing(traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    """What runs a random op such that it can run again."""
    generator = _generator_of(traits, args, kwargs)
    return KeptDraw(traits) if generator is None else Draw(traits, generator)


def _generator_of(traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    """The generator that a random op will draw from, if its state can be read now."""
    tensors = (each.device for each in args if isinstance(each, torch.Tensor))
    device = torch.device(kwargs.get("device") or next(tensors, "cpu"))
    if (default := default_generator(device)) is None and device.type == "cuda":
        return None
    return (traits.generator and argument(traits.generator, args, kwargs)) or default


def default_generator(device: torch.device) -> Any:
    """None if its state cannot be read now."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    if device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.cuda.default_generators[index]
    if device.type in ("mps", "xpu"):
        return _DeviceGenerator(device)
    return torch.default_generator if device.type == "cpu" else None


class _DeviceGenerator:
    """The default generator of a device that shows only its state."""

    def __init__(self, device: torch.device) -> None:
        self.device, module = device, torch.get_device_module(device)
        self.get_state = lambda: module.get_rng_state(device)
        self.set_state = lambda state: module.set_rng_state(state, device)
