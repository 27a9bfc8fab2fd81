"""A convolution to few channels on a small input, in the fewest calls.

One matrix product applies every tap of the kernel at every position. An output is then a sum over
a strided view of those products, and backward writes through the same view. oneDNN takes longer
than that to set itself up.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from slimskip.backends.kernels.runtime.launch import dense_strides
from slimskip.backends.protocols.dense import Stage, StageSpec


class View(NamedTuple):
    """The arguments of `Tensor.as_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


class Products(NamedTuple):
    """The layout of [batch, *padded positions, out_channels, *taps]."""

    size: int
    padding: list[int]  # of the input, for `constant_pad_nd`
    by_output: View  # [*taps, batch, *positions, out_channels]
    by_input: View  # [batch, *positions, out_channels · taps]


def convolve_by_taps(stage: Stage, activated: Tensor) -> Tensor:
    layout = _layout(stage.spec, activated.shape)
    padded = torch.constant_pad_nd(activated, layout.padding)
    products = torch.nn.functional.linear(padded, _matrix(stage)).contiguous()
    output = products.as_strided(*layout.by_output).sum(tuple(range(activated.ndim - 2)))
    return (output if stage.weights.bias is None else output + stage.weights.bias).contiguous()


def convolve_by_taps_backward(
    stage: Stage, activated: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `activated`, as [positions, channels], and of the kernel."""
    spec, matrix = stage.spec, _matrix(stage)
    layout = _layout(spec, activated.shape)
    products = activated.new_zeros(layout.size)
    products.as_strided(*layout.by_output).copy_(upstream)
    products = products.as_strided(*layout.by_input).reshape(-1, matrix.shape[0])
    kernel = None
    if not stage.frozen_kernel:
        kernel = torch.mm(products.t(), activated.view(-1, spec.in_channels))
        kernel = kernel.as_strided(*_kernel_view(spec))
    return torch.mm(products, matrix), kernel


def _matrix(stage: Stage) -> Tensor:
    """The kernel as [out_channels · taps, in_channels]; a view, if it is channels-last."""
    kernel: Tensor = stage.weights.kernel
    return kernel.permute(0, *range(2, kernel.ndim), 1).reshape(-1, stage.spec.in_channels)


@functools.lru_cache(maxsize=1024)
def _kernel_view(spec: StageSpec) -> View:
    """The inverse of `_matrix`."""
    out, *taps, channel = dense_strides((spec.out_channels, *spec.kernel_size, spec.in_channels))
    return View((spec.out_channels, spec.in_channels, *spec.kernel_size), (out, channel, *taps))


@functools.lru_cache(maxsize=1024)
def _layout(spec: StageSpec, input_shape: tuple[int, ...]) -> Products:
    batch, *sizes, _ = input_shape
    dims, window = len(sizes), spec.out_channels * math.prod(spec.kernel_size)
    reaches = [(n - 1) * gap for n, gap in zip(spec.kernel_size, spec.dilation, strict=True)]
    padded = [size + reach for size, reach in zip(sizes, reaches, strict=True)]
    sample, *rest = dense_strides((batch, *padded, spec.out_channels, *spec.kernel_size))
    positions, channel, taps = rest[:dims], rest[dims], rest[dims + 1 :]
    # An output's next tap lies in the products of the next input that it reads.
    steps = [
        tap + gap * position
        for tap, gap, position in zip(taps, spec.dilation, positions, strict=True)
    ]
    corner = sum(reach // 2 * stride for reach, stride in zip(reaches, positions, strict=True))
    return Products(
        size=batch * sample,
        padding=[0, 0, *(n for reach in reversed(reaches) for n in (reach // 2, (reach + 1) // 2))],
        by_output=View(
            (*spec.kernel_size, batch, *sizes, spec.out_channels),
            (*steps, sample, *positions, channel),
        ),
        by_input=View((batch, *sizes, window), (sample, *positions, 1), corner),
    )
