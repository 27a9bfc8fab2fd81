"""The folded path's three large ops, each of which saves only what it was given.

Their backward passes are made of differentiable ops, so second derivatives hold.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.algorithms.skip_fold import float64_of_card
from slimskip.backends.protocols.skips import Float64
from slimskip.backends.torch import internals
from slimskip.backends.torch.dtypes import cast, statistics_dtype
from slimskip.backends.torch.skips.layout import memory_format_of

_CHUNK_ELEMENTS = {"cpu": 1 << 17}
_DEVICE_CHUNK_ELEMENTS = 1 << 23


@functools.cache
def float64_of(device: torch.device) -> Float64:
    if device.type == "cuda" and torch.cuda.is_available():  # a fake tensor may claim a card
        return float64_of_card(torch.cuda.get_device_capability(device))
    return "fast" if device.type in ("cpu", "meta") else "missing"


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
    matrices = matrix.expand(planes.shape[0], -1, -1)
    if offset is None:
        return torch.bmm(matrices, planes)
    return torch.baddbmm(offset.unsqueeze(1), matrices, planes)


def _chunks(planes: Tensor) -> Iterator[Tensor]:
    limit = _CHUNK_ELEMENTS.get(planes.device.type, _DEVICE_CHUNK_ELEMENTS)
    groups, channels, pixels = planes.shape
    # A chunk has a product of channels² for each of its groups.
    some, span = max(limit // (channels * max(pixels, channels)), 1), max(limit // channels, 1)
    for group in range(0, groups, some):
        for pixel in range(0, pixels, span):
            yield planes[group : group + some, :, pixel : pixel + span]


def _centred(planes: Tensor, centre: Tensor | None, dtype: torch.dtype) -> Tensor:
    return cast(planes if centre is None else planes - centre.unsqueeze(1), dtype)


class Moments(internals.AutogradFunction):
    """Channel mean, and covariance in float64, a chunk at a time: no wide copy of x exists."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        ctx.layout = axis, _channels_are_inner(x, axis)
        planes = _planes(x, *ctx.layout)
        groups, channels, pixels = planes.shape
        # Sums are taken about an approximate mean, so that correcting it later loses no digits.
        rough = planes.mean((0, 2)).double()
        rest = rough.new_zeros(channels)
        products = rough.new_zeros(channels, channels)
        for chunk in _chunks(planes):
            wide = chunk.to(torch.float64, copy=True).sub_(rough[:, None])
            rest += wide.sum((0, 2))
            products += torch.bmm(wide, wide.mT).sum(0)
        rest /= groups * pixels
        mean = cast(rough + rest, statistics_dtype(x.dtype))
        ctx.save_for_backward(x, mean)
        return mean, products.div_(groups * pixels).sub_(torch.outer(rest, rest))

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_covariance: Tensor) -> tuple[Tensor, None]:
        x, mean = ctx.saved_tensors
        planes, inner = _planes(x, *ctx.layout), ctx.layout[1]
        count = planes.shape[0] * planes.shape[2]
        mixing, shift = (of_covariance + of_covariance.T) / count, of_mean.double() / count

        def of_chunk(chunk: Tensor) -> Tensor:
            return _mix(
                mixing, chunk.to(torch.float64, copy=True).sub_(mean[:, None]), shift, inner
            )

        if torch.is_grad_enabled():
            gradient = of_chunk(planes).to(x.dtype)
        else:
            gradient = torch.empty_like(planes)
            for chunk, target in zip(_chunks(planes), _chunks(gradient), strict=True):
                target.copy_(of_chunk(chunk))
        return _unplanes(gradient, x.shape, *ctx.layout), None


class OutputMoments(internals.AutogradFunction):
    """Wμ, which takes no gradient, and diag(WΣWᵀ), which is found in float64."""

    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, mean: Tensor, covariance: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(matrix, covariance)
        wide, dtype = matrix.double(), statistics_dtype(matrix.dtype)
        output_mean = cast(torch.mv(wide, mean.double()), dtype)
        ctx.mark_non_differentiable(output_mean)
        ctx.set_materialize_grads(False)
        return output_mean, cast(wide.mm(covariance).mul_(wide).sum(1).clamp_min_(0), dtype)

    @staticmethod
    def backward(ctx: Any, _: None, of_variance: Tensor | None) -> tuple[Tensor | None, ...]:
        if of_variance is None:
            return None, None, None
        matrix, covariance = ctx.saved_tensors
        wanted, wide = ctx.needs_input_grad, matrix.double()
        weighted = wide * of_variance.unsqueeze(1)
        of_matrix = cast(weighted.mm(covariance), matrix.dtype) * 2 if wanted[0] else None
        return of_matrix, None, wide.T.mm(weighted) if wanted[2] else None


class Projection(internals.AutogradFunction):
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
        mixed = _mix(cast(matrix * scale.unsqueeze(1), dtype), planes, cast(offset, dtype), inner)
        # Detached so that autograd does not take it for a view, which no block could write into.
        return _unplanes(mixed, x.shape, axis, inner).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, centre, matrix, scale = ctx.saved_tensors
        wanted, dtype = ctx.needs_input_grad, gradient.dtype
        precise, column = statistics_dtype(dtype), scale.unsqueeze(1)
        incoming = _planes(gradient, *ctx.layout)
        of_offset = incoming.sum((0, 2), dtype=precise)
        of_x = of_centre = of_matrix = of_scale = None
        if wanted[0] or wanted[1]:
            transposed = (matrix * column).T
        if wanted[0]:
            mixed = _mix(cast(transposed, dtype), incoming, None, ctx.layout[1])
            of_x = _unplanes(mixed, x.shape, *ctx.layout)
        if wanted[1]:
            of_centre = (transposed * of_offset).sum(1).neg()  # no product: autocast would round it
        if wanted[2] or wanted[3]:
            # Summed over every pixel, this would overflow float16.
            summing = precise if dtype == torch.float16 else dtype
            planes = _centred(_planes(x, *ctx.layout), centre, summing)
            of_product = _summed_products(cast(incoming, summing), planes, precise)
            of_matrix, of_scale = of_product * column, (of_product * matrix).sum(1)
        return of_x, of_centre, of_matrix, of_scale, of_offset, None, None, None


def _summed_products(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Σ left[g] · right[g]ᵀ."""
    if right.shape[2] >= right.shape[1]:  # then the groups' products are no larger than `left`
        return torch.bmm(left, right.mT).sum(0, dtype=dtype)
    return cast(left.transpose(0, 1).flatten(1).mm(right.mT.flatten(0, 1)), dtype)
