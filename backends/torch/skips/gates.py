"""total += gate * term, split so that a replay can redo one half without the other.

`Gated` runs inside a recomputed branch. It multiplies nothing, but saves the term and owns both
gradients. `accumulate` runs outside, does the arithmetic in place, and saves nothing.
"""

from typing import Any

import torch
from torch import Tensor

from slimskip.backends.torch import internals
from slimskip.backends.torch.dtypes import statistics_dtype
from slimskip.backends.torch.replay import functions
from slimskip.backends.torch.skips.gate_kernels import add_scaled, gate_gradients


def accumulate(total: Tensor | None, term: Tensor, gate: Tensor | None) -> Tensor:
    """Add into `total`, or start a new one. With a gate, `term` must come from `Gated`."""
    if gate is None:
        if total is None:
            return term.clone()
        return total.add_(term) if _holds(total, term.dtype) else total + term
    gate = _beside(gate.detach(), term)
    if total is not None and not _holds(total, dtype := torch.result_type(term, gate)):
        total = total.to(torch.promote_types(total.dtype, dtype))
    return functions.apply(_Accumulate, total, term, gate, in_place=total is not None)  # type: ignore[no-any-return]


def _beside(gate: Tensor, term: Tensor) -> Tensor:
    """The gate on the term's device. It is made by a fill, since a copy would wait for a GPU."""
    if term.is_cpu or not gate.is_cpu or type(gate) is not Tensor or gate.is_complex():
        return gate
    dtype = statistics_dtype(term.dtype.to_real())
    return torch.full((), gate.item(), dtype=dtype, device=term.device)


def _holds(total: Tensor, dtype: torch.dtype) -> bool:
    return total.dtype == dtype or torch.promote_types(total.dtype, dtype) == total.dtype


class Gated(internals.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, term: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(gate, *([term] if ctx.needs_input_grad[1] else []))
        if not term.is_floating_point() and not term.is_complex():
            return term.to(gate.dtype)  # an integer result would cut the gate's gradient
        return term.view_as(term)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        gate, *term = ctx.saved_tensors
        of_term, of_gate = (
            gate_gradients(gradient, term[0], gate) if term else (gradient * gate, None)
        )
        return of_term if ctx.needs_input_grad[0] else None, of_gate


class _Accumulate(internals.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, total: Tensor | None, term: Tensor, gate: Tensor) -> Tensor:
        if total is None:
            return term * gate
        ctx.mark_dirty(total)
        add_scaled(total, term, gate)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        return gradient if ctx.needs_input_grad[0] else None, gradient, None
