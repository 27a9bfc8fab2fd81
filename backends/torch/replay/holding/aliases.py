"""Second handles on a tensor, which share its version counter and have no graph."""

import torch
from torch import Tensor, nn

from slimskip.backends.torch import internals

_NOTHING: dict[tuple[torch.device, torch.dtype], Tensor] = {}


def alias_of(tensor: Tensor) -> Tensor:
    """The same memory and version counter with no graph. No mode or subclass sees it made."""
    if internals.is_fake(tensor):
        with internals.without_dispatch_modes():
            return tensor.detach()
    with internals.without_dispatch.call():
        if type(tensor) is Tensor or type(tensor) is nn.Parameter:
            return tensor.detach()
        with internals.without_functions():
            return tensor.detach()


def alias_in_op(tensor: Tensor) -> Tensor:
    """`alias_of` inside a dispatch mode, where views are otherwise not tracked."""
    with internals.excluding.call(internals.VIEW_TRACKING, False):
        return alias_of(tensor)


def emptied(alias: Tensor) -> Tensor:
    """`alias` without its memory. It still shares the version counter."""
    if internals.is_fake(alias):
        with internals.without_dispatch_modes():
            alias.data = alias.new_empty(0)
        return alias
    kind = alias.device, alias.dtype
    if (nothing := _NOTHING.get(kind)) is None:
        with internals.without_dispatch():
            nothing = _NOTHING[kind] = torch.empty(0, device=kind[0], dtype=kind[1])
    alias.data = nothing
    return alias
