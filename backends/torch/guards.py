"""Questions that every lean layer asks before it leaves the framework's own path."""

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from slimskip.backends.frameworks import version_of

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# There `is_exporting()` is true under `torch.compile` too, which would lose the saving.
_COMPILES_AS_EXPORT = version_of(torch) < (2, 11)


def exporting() -> bool:
    """Whether the call is being recorded for another runtime, which needs plain ops."""
    if torch.compiler._is_exporting_flag if _COMPILES_AS_EXPORT else torch.compiler.is_exporting():
        return True
    if torch.compiler.is_compiling():
        return False
    return bool(
        torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch.onnx.is_in_onnx_export()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


def refuse_second_derivative(name: str) -> None:
    """Call first in a hand-written backward; `once_differentiable` often stays silent."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(
            f"{name} has a first derivative only, so its backward cannot be differentiated. "
            'Use mode="plain" for second derivatives. Received: create_graph=True'
        )


def refuse_transforms(name: str) -> None:
    """`torch.func` and forward-mode differentiation need rules that a hand-written pass lacks."""
    if torch.compiler.is_compiling():
        return
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        raise RuntimeError(
            f'{name} has a hand-written backward pass only. Use mode="plain" under `torch.func` '
            "transforms and forward-mode differentiation. Received: a call under one of them"
        )


def is_stock(module: nn.Module, *types: type) -> bool:
    """Whether reading `module`'s weights in place of calling it changes nothing.

    Subclasses do not count (parametrisation makes one), nor modules with hooks (pruning adds one)
    or with a patched `forward`.
    """
    return type(module) in types and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def has_global_hooks() -> bool:
    """Whether hooks are registered for all modules, so that every child must really be called."""
    return any(getattr(torch_module, f"_global{hooks}") for hooks in _HOOKS)
