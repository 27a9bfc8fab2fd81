"""What layers that run users' own modules do under a compiler, an exporter or `torch.func`."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from slimskip.backends.frameworks import SlimskipWarning
from slimskip.backends.torch.guards import exporting

Function = TypeVar("Function", bound=Callable[..., Any])


def traced() -> bool:
    """Whether a compiler, an exporter or `torch.func` is at work, and needs ordinary ops."""
    return (
        torch.compiler.is_compiling() or exporting() or torch._C._are_functorch_transforms_active()
    )


def usable_mode(mode: str, subject: str) -> str:
    """`mode`, or "plain" where the call needs rules that a hand-written pass lacks."""
    if mode == "plain" or exporting():
        return "plain"
    if torch.compiler.is_compiling():
        return mode
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        warnings.warn(
            f"Under `torch.func` transforms and forward-mode differentiation, {subject} runs in "
            'plain mode; pass mode="plain" to say so yourself.',
            SlimskipWarning,
            stacklevel=3,
        )
        return "plain"
    return mode


def uncompiled(function: Function) -> Function:
    """Keep `torch.compile` out, which would choose for itself what to keep for backward."""
    if not torch.compiler.is_compiling():
        return function
    return cast(Function, torch.compiler.disable(function))
