"""Questions that every lean layer asks before it leaves the framework's own path."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from slimskip.backends.frameworks import warn_of_plain_mode
from slimskip.backends.torch import internals

Function = TypeVar("Function", bound=Callable[..., Any])


def exporting() -> bool:
    """Whether the call is being recorded for another runtime, which needs plain ops."""
    if internals.under_export():
        return True
    if torch.compiler.is_compiling():
        return False
    traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return bool(traced or torch.onnx.is_in_onnx_export() or internals.under_fx())


def traced() -> bool:
    """Whether a compiler, an exporter or `torch.func` is at work, and needs ordinary ops."""
    return torch.compiler.is_compiling() or exporting() or internals.under_transform()


def uncompiled(function: Function) -> Function:
    """Keep `torch.compile` out, which would choose for itself what to keep for backward."""
    if not torch.compiler.is_compiling():
        return function
    return cast(Function, torch.compiler.disable(function))


def transformed() -> bool:
    """`torch.func` and forward-mode differentiation need rules that a hand-written pass lacks."""
    return not torch.compiler.is_compiling() and (
        internals.under_transform() or internals.forward_mode_level(torch.autograd.forward_ad) >= 0
    )


def usable_mode(mode: str, subject: str) -> str:
    """`mode`, or "plain" under an exporter or a transform."""
    if mode == "plain" or exporting():
        return "plain"
    if not transformed():
        return mode
    warn_of_plain_mode(f"{subject} is under `torch.func` or forward-mode differentiation")
    return "plain"


def refuse_transforms(name: str) -> None:
    if transformed():
        raise RuntimeError(
            f'{name} has a hand-written backward pass only. Use mode="plain" under `torch.func` '
            "transforms and forward-mode differentiation. Received: a call under one of them"
        )


def refuse_second_derivative(name: str) -> None:
    """Call first in a hand-written backward; `once_differentiable` often stays silent."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(
            f"{name} has a first derivative only, so its backward cannot be differentiated. "
            'Use mode="plain" for second derivatives. Received: create_graph=True'
        )


def is_intercepted(module: nn.Module) -> bool:
    """Whether a hook (pruning adds one) or a patched `forward` joins in its calls."""
    return internals.has_hooks(module) or "forward" in module.__dict__


def is_compiled(module: nn.Module) -> bool:
    return bool(internals.compiled_call(module)) or internals.is_compiled_wrapper(module)


def is_ordinary(tensor: Tensor) -> bool:
    """Quantised, sharded and fake tensors are of subclasses, which define their own ops."""
    return type(tensor) in (nn.Parameter, Tensor)
