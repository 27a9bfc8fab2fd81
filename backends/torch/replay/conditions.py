"""What an op's result depends on besides its arguments: a generator, and global settings."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from slimskip.backends.torch.replay.draws import Draw, KeptDraw
from slimskip.backends.torch.replay.traits import Traits, argument

_cudnn, _cuda, _mkldnn = torch.backends.cudnn, torch.backends.cuda, torch.backends.mkldnn
_CPU_FLAGS = ((_mkldnn, "enabled"),)
_CUDA_FLAGS = (
    *((_cudnn, name) for name in ("enabled", "deterministic", "benchmark")),
    *((owner, "fp32_precision") for owner in (_cudnn.conv, _cuda.matmul)),  # type: ignore[attr-defined]
)
_ABRUPT = {
    *("amax", "amin", "aminmax", "median", "nanmedian", "scatter_reduce", "index_reduce"),
    *("round", "floor", "ceil", "trunc", "frac", "sign", "floor_divide", "remainder", "fmod"),
}
Flags = list[tuple[Any, str, Any]]


def product_flags(traits: Traits, on_cpu: bool) -> Flags | None:
    if on_cpu and "convolution" not in traits.name:
        return None
    return [(o, name, getattr(o, name)) for o, name in (_CPU_FLAGS if on_cpu else _CUDA_FLAGS)]


def flags_hold(flags: Flags) -> bool:
    return all(getattr(owner, name) == value for owner, name, value in flags)


@contextlib.contextmanager
def settings_as(dtype: torch.dtype, flags: Flags) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        for owner, name, value in flags:
            if (now := getattr(owner, name)) != value:
                stack.callback(setattr, owner, name, now)
                setattr(owner, name, value)
        yield


def may_vary(traits: Traits, args: Any) -> bool:
    """For an op whose traits say that it may: whether this call may round otherwise next time."""
    if not traits.is_product:
        return bool(args[0].is_floating_point() or args[0].is_complex())
    # cuDNN times its algorithms anew in each thread, and its transposed ones add in any order.
    is_transposed = args[6]
    return args[0].is_cuda and (_cudnn.benchmark or (is_transposed and not _cudnn.deterministic))


def needs_exact_input(traits: Traits, args: Any) -> bool:
    """Whether a last bit can change its result by a step, or its gradient altogether.

    The gradient of a maximum that gives no index looks for the result among the input.
    """
    if traits.name == "linalg_vector_norm":
        return len(args) > 1 and math.isinf(args[1])
    if traits.name in ("max", "min"):
        return len(args) == 1
    return traits.name.removesuffix("_") in _ABRUPT


def drawing(traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    """What runs a random op such that it can run again."""
    if traits.dropout is not None and not argument(traits.dropout, args, kwargs):
        return traits.run
    generator = _generator_of(traits, args, kwargs)
    return KeptDraw(traits) if generator is None else Draw(traits, generator)


def _generator_of(traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    """The generator that a random op will draw from, if its state can be read now."""
    tensors = (each.device for each in args if isinstance(each, torch.Tensor))
    device = torch.device(kwargs.get("device") or next(tensors, "cpu"))
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    if given := traits.generator and argument(traits.generator, args, kwargs):
        return given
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
