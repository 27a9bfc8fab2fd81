"""Which dtype sums are taken in, and getting there."""

import torch
from torch import Tensor


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to`, without its dispatch when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
