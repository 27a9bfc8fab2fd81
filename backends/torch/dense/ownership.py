"""Telling whether a backward pass may overwrite the gradient that it was handed.

Copying that gradient costs a whole feature store. It may be overwritten only if nothing else can
see it: no caller, hook, second reader or view. Reference counts prove that. Their values for an
unshared gradient differ between versions of torch and Python, so they are measured once, together
with a check that each kind of sharing does raise them.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.frameworks import warn
from slimskip.backends.private import MissingInternal
from slimskip.backends.torch import internals

Holders = tuple[int, ...]


def count_holders(gradient: Tensor) -> Holders | None:
    """Call as the first statement of `backward(ctx, gradient, *others)`, like the probe below."""
    try:
        if type(gradient) is not Tensor or internals.base(gradient) is not None:
            return None
        storage = gradient.untyped_storage()
        # Memory that NumPy, DLPack or another process owns has holders that nothing here counts.
        if not storage.resizable() or (gradient.is_cpu and storage.is_shared()):
            return None
        return (
            sys.getrefcount(gradient),
            internals.use_count(gradient)(),
            sys.getrefcount(storage),
            internals.storage_use_count(internals.handle(storage)),
        )
    except (MissingInternal, NotImplementedError):
        return None


class _Probe(internals.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seen: list[Holders | None]) -> Tensor:
        ctx.seen = seen
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *others: Tensor) -> tuple[None, None]:
        holders = count_holders(gradient)
        ctx.seen.append(holders)
        return None, None


def _probe(hold: Callable[[Tensor], object] | None = None, *, capture: bool = False) -> Any:
    seen: list[Holders | None] = []
    held: list[object] = []
    x = torch.ones(2, device="cpu", requires_grad=True)
    y = _Probe.apply(x, seen)
    if hold is not None:
        y.register_hook(lambda gradient: held.append(hold(gradient)))
    torch.autograd.grad((y * 2).sum(), [x, y] if capture else [x], allow_unused=True)
    return seen[0]


@functools.cache
def sole_holder() -> Holders | None:
    """What `count_holders` gives for an unshared gradient; None if counts prove nothing here."""
    with torch.inference_mode(False), torch.enable_grad():
        alone: Holders | None = _probe()
        shared = [_probe(hold) for hold in (lambda g: g, Tensor.detach, Tensor.untyped_storage)]
        shared.append(_probe(capture=True))
    if alone is not None and alone not in shared:
        return alone
    warn(
        f"torch {torch.__version__} does not show who holds a gradient. Results are unchanged, but "
        "each dense block's backward needs one more copy of its output.",
        stacklevel=2,
    )
    return None
