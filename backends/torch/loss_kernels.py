"""A chunk's loss and gradient: by the kernel where it can run, and else by torch's operations."""

from typing import Any

import torch
from torch import Tensor

from slimskip.backends.kernels.launch import Runner
from slimskip.backends.torch.kernel_runner import Family


def softmax_loss(
    logits: Tensor, targets: Tensor, scales: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor | None]:
    return _compute(FAMILY.runner(logits), logits, targets, scales, smoothing)


def _compute(
    runner: Runner | None, logits: Tensor, targets: Tensor, scales: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor | None]:
    if runner is None or not logits.numel():
        return _with_torch_ops(logits, targets, scales, smoothing)
    from slimskip.backends.kernels import cross_entropy  # loads Triton

    return cross_entropy.softmax_loss(runner, logits, targets, scales, smoothing)


def _with_torch_ops(
    logits: Tensor, targets: Tensor, scales: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor | None]:
    dtype = logits.dtype
    logits = logits.to(torch.promote_types(dtype, torch.float32))
    columns = targets.clamp_min(0)[:, None]
    top = logits.amax(1)
    loss = (1 - smoothing) * (top - logits.gather(1, columns)[:, 0])
    if smoothing:
        loss += smoothing * (top - logits.mean(1))
    # The top probability is 1 / Σ exp(z − top), which spares a second pass of exponentials.
    gradient = torch.softmax(logits, 1, out=logits) if logits.is_cpu else logits.softmax(1)
    loss = torch.where(targets < 0, 0.0, loss - gradient.amax(1).log())
    if scales is None:
        return loss, None
    gradient.scatter_(1, columns, gradient.gather(1, columns) - (1 - smoothing))
    if smoothing:
        gradient -= smoothing / logits.shape[1]
    return loss, gradient.mul_(scales[:, None]).to(dtype)


def _trial(runner: Runner | None, sample: Any) -> list[Tensor]:
    """A vocabulary within one block and one of several, each with a row of padding."""
    results: list[Any] = []
    for classes, smoothing in ((37, 0.0), (4200, 0.1)):
        logits = sample((3, classes)) * 4
        targets = torch.tensor([classes - 1, -1, 0], device=logits.device)
        scales = sample((3,), "float32") * (targets >= 0)
        results += _compute(runner, logits, targets, scales, smoothing)
    return results


FAMILY = Family("decoder loss", _trial)
