"""The folded path's three large ops, each of which saves only what it was given.

Their backward passes are made of differentiable ops, so second derivatives hold.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.torch.skip_layout import memory_format_of

_TILE_ELEMENTS = {"cpu": 1 << 17}
_DEVICE_TILE_ELEMENTS = 1 << 23


def _channels_are_inner(x: Tensor, axis: int) -> bool:
    return axis == -1 or memory_format_of(x) != torch.contiguous_format


def _planes(x: Tensor, axis: int, inner: bool) -> Tensor:
    """x as [groups, channels, pixels]: a view, if x is dense and laid out as `inner` says."""
    if inner:
        return x.movedim(axis, -1).reshape(1, -1, x.shape[axis]).mT
    return x.flatten(2)


def _unplanes(planes: Tensor, like: torch.Size, axis: int, inner: bool) -> Tensor:
    if not inner:
        return planes.reshape(like[0], -1, *like[2:])
    others = like[:-1] if axis == -1 else (like[0], *like[2:])
    return planes.mT.reshape(*others, -1).movedim(-1, axis)


def _mix(matrix: Tensor, planes: Tensor, offset: Tensor | None, inner: bool) -> Tensor:
    """matrix · planes + offset, in the memory order of `planes`."""
    if inner:
        return torch.nn.functional.linear(planes.mT, matrix, offset).mT
    matrices = matrix.expand(len(planes), -1, -1)
    if offset is None:
        return torch.bmm(matrices, planes)
    return torch.baddbmm(offset[:, None], matrices, planes)


def _tiles(planes: Tensor) -> Iterator[Tensor]:
    limit = _TILE_ELEMENTS.get(planes.device.type, _DEVICE_TILE_ELEMENTS)
    _, channels, pixels = planes.shape
    # A tile has a product of channels² for each of its groups.
    for groups in planes.split(max(limit // (channels * max(pixels, channels)), 1)):
        yield from groups.split(max(limit // channels, 1), 2)


def _centred(planes: Tensor, centre: Tensor | None, dtype: torch.dtype) -> Tensor:
    if centre is not None:
        planes = planes - centre.to(torch.promote_types(planes.dtype, torch.float32))[:, None]
    return planes.to(dtype)


class Moments(torch.autograd.Function):
    """Channel mean and covariance in float64, a tile at a time: no wide copy of x exists."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        ctx.layout = axis, _channels_are_inner(x, axis)
        planes = _planes(x, *ctx.layout)
        groups, channels, pixels = planes.shape
        # One pass, about a rough mean: close enough that removing the rest cancels nothing.
        rough = planes.mean((0, 2)).double()
        rest = rough.new_zeros(channels)
        products = rough.new_zeros(channels, channels)
        for tile in _tiles(planes):
            wide = tile.to(torch.float64, copy=True).sub_(rough[:, None])
            rest += wide.sum((0, 2))
            products += torch.bmm(wide, wide.mT).sum(0)
        rest /= groups * pixels
        mean = rough + rest
        ctx.save_for_backward(x, mean)
        return mean, products.div_(groups * pixels).sub_(torch.outer(rest, rest))

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_covariance: Tensor) -> tuple[Tensor, None]:
        x, mean = ctx.saved_tensors
        planes, inner = _planes(x, *ctx.layout), ctx.layout[1]
        count = planes.shape[0] * planes.shape[2]
        mixing, shift = (of_covariance + of_covariance.T) / count, of_mean / count

        def of_tile(tile: Tensor) -> Tensor:
            return _mix(mixing, tile.to(torch.float64, copy=True).sub_(mean[:, None]), shift, inner)

        if torch.is_grad_enabled():
            gradient = of_tile(planes).to(x.dtype)
        else:
            gradient = torch.empty_like(planes)
            for tile, target in zip(_tiles(planes), _tiles(gradient), strict=True):
                target.copy_(of_tile(tile))
        return _unplanes(gradient, x.shape, *ctx.layout), None


class OutputMoments(torch.autograd.Function):
    """Wμ, which takes no gradient, and diag(WΣWᵀ), in float64."""

    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, mean: Tensor, covariance: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(matrix, covariance)
        wide = matrix.double()
        output_mean = wide @ mean
        ctx.mark_non_differentiable(output_mean)
        return output_mean, (wide @ covariance).mul_(wide).sum(1).clamp_min_(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor, of_variance: Tensor) -> tuple[Tensor | None, ...]:
        matrix, covariance = ctx.saved_tensors
        wide = matrix.double()
        weighted = wide * of_variance[:, None]
        of_matrix = (
            (weighted @ covariance).to(matrix.dtype) * 2 if ctx.needs_input_grad[0] else None
        )
        return of_matrix, None, wide.T @ weighted if ctx.needs_input_grad[2] else None


class Projection(torch.autograd.Function):
    """scale * matrix · (x − centre) + offset along `axis`, computed in `dtype`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        centre: Tensor | None,
        matrix: Tensor,
        scale: Tensor,
        offset: Tensor,
        axis: int,
        channels_last: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        inner = channels_last or _channels_are_inner(x, axis)
        ctx.layout = axis, inner
        ctx.save_for_backward(x, centre, matrix, scale)
        planes = _centred(_planes(x, axis, inner), centre, dtype)
        mixed = _mix(_scaled(matrix, scale, dtype), planes, offset.to(dtype), inner)
        # Detached, it is no view, and a block may write into it.
        return _unplanes(mixed, x.shape, axis, inner).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, centre, matrix, scale = ctx.saved_tensors
        wanted, dtype = ctx.needs_input_grad, gradient.dtype
        precise = torch.promote_types(dtype, torch.float32)
        incoming = _planes(gradient, *ctx.layout)
        of_offset = incoming.sum((0, 2), dtype=precise).double()
        of_x = of_centre = of_matrix = of_scale = None
        if wanted[0]:
            mixed = _mix(_scaled(matrix, scale, dtype).T, incoming, None, ctx.layout[1])
            of_x = _unplanes(mixed, x.shape, *ctx.layout)
        if wanted[1]:
            of_centre = -(of_offset * scale) @ matrix.double()
        if wanted[2] or wanted[3]:
            # Summed over every pixel, this would overflow float16.
            summing = precise if dtype == torch.float16 else dtype
            planes = _centred(_planes(x, *ctx.layout), centre, summing)
            of_product = _summed_products(incoming.to(summing), planes, precise)
            of_matrix = _scaled(of_product, scale, matrix.dtype)
            of_scale = (of_product * matrix).sum(1).double()
        return of_x, of_centre, of_matrix, of_scale, of_offset, None, None, None


def _scaled(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (matrix * scale.to(torch.promote_types(matrix.dtype, torch.float32))[:, None]).to(dtype)


def _summed_products(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Σ left[g] · right[g]ᵀ."""
    if right.shape[2] >= right.shape[1]:  # then the groups' products are no larger than `left`
        return torch.bmm(left, right.mT).sum(0, dtype=dtype)
    return (left.transpose(0, 1).flatten(1) @ right.transpose(0, 1).flatten(1).T).to(dtype)
