"""The dtypes in which sums and products are taken, and casts to them."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to`, without its dispatch when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _autocasting(device: str) -> bool:
    known = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    return known and torch.is_autocast_enabled(device)


def compute_dtype(tensor: Tensor, dtype: torch.dtype | None = None) -> torch.dtype:
    """The dtype that a convolution or a matrix product of `tensor`, cast to `dtype`, runs in."""
    dtype = tensor.dtype if dtype is None else dtype
    device = "cuda" if tensor.is_cuda else tensor.device.type
    castable = dtype.is_floating_point and dtype != torch.float64
    return torch.get_autocast_dtype(device) if castable and _autocasting(device) else dtype


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    device = like.device.type
    return torch.autocast(device, enabled=False) if _autocasting(device) else nullcontext()
