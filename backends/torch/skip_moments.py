"""Channel mean and covariance in float64, a tile at a time, so that no wide copy of x exists."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_TILE_ELEMENTS = {"cpu": 1 << 17}
_DEVICE_TILE_ELEMENTS = 1 << 23


def moments(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    return _Moments.apply(x.movedim(axis, -1))  # type: ignore[no-any-return]


def _tiles(x: Tensor) -> Iterator[Tensor]:
    """Views that cover x [..., C], cut along the leading axes."""
    limit = _TILE_ELEMENTS.get(x.device.type, _DEVICE_TILE_ELEMENTS)
    each = x.numel() // len(x)
    if each > limit and x.dim() > 2:
        for index in range(len(x)):
            yield from _tiles(x[index])
    else:
        step = max(limit // each, 1)
        for start in range(0, len(x), step):
            yield x[start : start + step]


def _centred_rows(tile: Tensor, centre: Tensor) -> Tensor:
    """[pixels, C] in float64, in the tile's own memory order."""
    return tile.to(torch.float64, copy=True).sub_(centre).reshape(-1, tile.shape[-1])


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        channels = x.shape[-1]
        count = x.numel() // channels
        # One pass, about a rough mean: close enough that removing the rest cancels nothing.
        rough = x.mean(tuple(range(x.dim() - 1))).double()
        rest = rough.new_zeros(channels)
        products = rough.new_zeros(channels, channels)
        for tile in _tiles(x):
            rows = _centred_rows(tile, rough)
            rest += rows.sum(0)
            products.addmm_(rows.T, rows)
        rest /= count
        mean = rough + rest
        ctx.save_for_backward(x, mean)
        return mean, products.div_(count).sub_(torch.outer(rest, rest))

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_covariance: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        count = x.numel() // x.shape[-1]
        mixing, shift = (of_covariance + of_covariance.T) / count, of_mean / count
        if torch.is_grad_enabled():  # for a second derivative
            return ((x.double() - mean) @ mixing + shift).to(x.dtype)  # type: ignore[no-any-return]
        gradient = torch.empty_like(x)
        for tile, target in zip(_tiles(x), _tiles(gradient), strict=True):
            target.copy_(torch.addmm(shift, _centred_rows(tile, mean), mixing).view(tile.shape))
        return gradient
