"""Dropout masks at one bit a value.

Keeping the mask costs a 32nd of the features it covers. Drawing it again from a saved generator
state would cost nothing, but goes silently wrong when another thread draws in between.
"""

import torch
from torch import Tensor


def pack(kept: Tensor) -> Tensor:
    """Eight truth values to a byte, in index order."""
    flat = kept.reshape(-1).to(torch.uint8)
    groups = torch.nn.functional.pad(flat, (0, -flat.numel() % 8)).view(8, -1)
    return (groups << _shifts(kept)).sum(0, dtype=torch.uint8)


def apply(features: Tensor, bits: Tensor, scale: float) -> Tensor:
    """Scale what the mask keeps and zero the rest, in place."""
    kept = (bits >> _shifts(bits)).bitwise_and_(1).view(-1)[: features.numel()]
    return features.mul_(kept.view(features.shape)).mul_(scale)


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device).unsqueeze(1)
