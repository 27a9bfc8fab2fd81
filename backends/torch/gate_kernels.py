"""A gated sum's arithmetic: by the kernels where they can run, and else by torch's operations."""

from typing import Any

import torch
from torch import Tensor

from slimskip.backends.kernels.launch import Runner
from slimskip.backends.torch.kernel_runner import Family


def add_scaled(total: Tensor, term: Tensor, gate: Tensor) -> None:
    """total += gate * term."""
    _add_scaled(_runner(total, term), total, term, gate)


def gate_gradients(gradient: Tensor, term: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    """(gate * gradient, Σ gradient * term); the sum is taken in at least float32."""
    runner = None if torch.is_grad_enabled() else _runner(gradient, term)
    of_term, of_gate = _gate_gradients(runner, gradient, term, gate)
    return of_term, of_gate.to(gate.device, gate.dtype)


def _runner(first: Tensor, second: Tensor) -> Runner | None:
    """The kernels walk both tensors as one flat run of memory."""
    alike = all(
        type(each) is Tensor and each.layout == torch.strided and each.is_floating_point()
        for each in (first, second)
    )
    if not alike or (first.dtype, first.device) != (second.dtype, second.device):
        return None
    runner = FAMILY.runner(first) if first.numel() else None
    if runner is None:
        return None
    order = first.dim_order()
    return runner if all(each.permute(order).is_contiguous() for each in (first, second)) else None


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


def _add_scaled(runner: Runner | None, total: Tensor, term: Tensor, gate: Tensor) -> None:
    gate = gate.to(total.device)
    if runner is None:
        total.addcmul_(term, gate)
        return
    from slimskip.backends.kernels import gated_sum  # loads Triton

    gated_sum.add_scaled(runner, _flat(total), _flat(term), gate.float().reshape(1))


def _gate_gradients(
    runner: Runner | None, gradient: Tensor, term: Tensor, gate: Tensor
) -> tuple[Tensor, Tensor]:
    if runner is None:
        precise = torch.promote_types(gradient.dtype, torch.float32)
        return gradient * gate, (gradient.to(precise) * term.conj()).sum().real
    from slimskip.backends.kernels import gated_sum  # loads Triton

    gate = gate.to(gradient.device, torch.float32).reshape(1)
    of_term, of_gate = gated_sum.gate_gradients(runner, _flat(gradient), _flat(term), gate)
    return of_term.as_strided(gradient.shape, gradient.stride()), of_gate[0]


def _trial(runner: Runner | None, sample: Any) -> list[Tensor]:
    """An odd length within one block, and an aligned one of several."""
    results: list[Tensor] = []
    for count in (37, 9000):
        total, term, gate = sample((count,)), sample((count,)), sample((1,), "float32")[0]
        _add_scaled(runner, total, term, gate)
        results += [total, *_gate_gradients(runner, term, term, gate)]
    return results


FAMILY = Family("gated sum", _trial)
