"""A gated sum's arithmetic: by the kernels where they can run, and else by torch's operations."""

from functools import partial

import torch
from torch import Tensor

from slimskip.backends.kernels.dispatch import gate_trial
from slimskip.backends.kernels.runtime.launch import VECTOR_BYTES, Runner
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
    """The kernels walk both tensors as one flat, aligned run of memory."""
    alike = all(
        type(each) is Tensor and each.layout == torch.strided and each.is_floating_point()
        for each in (first, second)
    )
    if not alike or (first.dtype, first.device) != (second.dtype, second.device):
        return None
    runner = FAMILY.runner(first) if first.numel() else None
    if runner is None or first.data_ptr() % VECTOR_BYTES or second.data_ptr() % VECTOR_BYTES:
        return None
    order = first.dim_order()
    return runner if all(each.permute(order).is_contiguous() for each in (first, second)) else None


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


def _add_scaled(runner: Runner | None, total: Tensor, term: Tensor, gate: Tensor) -> Tensor:
    gate = gate.to(total.device)
    if runner is None:
        return total.addcmul_(term, gate)
    from slimskip.backends.kernels import gated_sum  # loads Triton

    gated_sum.add_scaled(runner, _flat(total), _flat(term), gate.float().reshape(1))
    return total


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


FAMILY = Family(partial(gate_trial, _add_scaled, _gate_gradients))
