"""A chunk's loss and gradient: by the kernel where it can run, and else by torch's operations."""

import torch
from torch import Tensor

from slimskip.backends.kernels.dispatch import SoftmaxLoss
from slimskip.backends.torch.kernel_runner import Family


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


def _padded_rows(targets: list[int], scales: Tensor) -> tuple[Tensor, Tensor]:
    made = torch.tensor(targets, device=scales.device)
    return made, scales * (made >= 0)


softmax_loss = SoftmaxLoss(Family, _with_torch_ops, _padded_rows)
