"""A convolution that is given just the positions that it reads, and pads only at true borders."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from slimskip.backends.algorithms.slabs.program import NodePart, SlabNode
from slimskip.backends.torch import internals, thin_convolutions
from slimskip.backends.torch.ops.convolution_costs import has_onednn
from slimskip.backends.torch.ops.onednn_buffers import pads_directly
from slimskip.backends.torch.ops.operation import Operation
from slimskip.backends.torch.ops.reach import is_transposed, padding_of, per_axis

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _is_direct(x: Tensor) -> bool:
    return has_onednn(x.device, x.dtype) and x.ndim in _LAYOUTS


class _Convolution(internals.AutogradFunction):
    """Without `is_read` the result is a blank, so backward need not run a stage's last op again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor | None, settings: Any, is_read: bool
    ) -> Tensor:
        strides, padding, dilations, groups = ctx.settings = settings
        ctx.save_for_backward(x, kernel)
        if not is_read:
            spans = zip(x.shape[2:], kernel.shape[2:], strides, padding, dilations, strict=True)
            sizes = [(n + 2 * p - gap * (k - 1) - 1) // step + 1 for n, k, step, p, gap in spans]
            return x.new_empty(()).expand(len(x), len(kernel), *sizes)
        if _is_direct(x):
            return torch.mkldnn_convolution(x, kernel, bias, padding, strides, dilations, groups)
        return torch.convolution(
            x, kernel, bias, strides, padding, dilations, False, [0] * len(strides), groups
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, kernel), (strides, padding, dilations, groups) = ctx.saved_tensors, ctx.settings
        (upstream,), wanted = gradients, list(ctx.needs_input_grad[:3])
        geometry = strides, padding, dilations, False, [0] * len(strides), groups
        if thin_convolutions.is_thin(x):
            return *thin_convolutions.backward(upstream, x, kernel, geometry, wanted), None, None
        found = torch.ops.aten.convolution_backward(
            upstream, x, kernel, [len(kernel)], *geometry, wanted
        )
        pairs = zip(found, wanted, strict=True)
        return *(each if wish else None for each, wish in pairs), None, None


def pad_only_at_borders(node: SlabNode, op: Operation) -> None:
    """Give a convolution's node a run without waste, where that is possible."""
    arguments = op.arguments
    x, kernel = arguments["input"], arguments["weight"]
    if is_transposed(op.name, arguments) or not node.links or x.ndim != kernel.ndim:
        return
    count = kernel.ndim - 2
    strides, dilations = (per_axis(arguments[name], count) for name in ("stride", "dilation"))
    reaches = [(size - 1) * gap for size, gap in zip(kernel.shape[2:], dilations, strict=True)]
    own = padding_of(arguments)
    if all(after <= reach for (_, after), reach in zip(own, reaches, strict=True)):
        node.pads_itself, node.run = True, _run(strides, own, dilations, arguments["groups"])


def _run(
    strides: list[int], own: Sequence[tuple[int, int]], dilations: list[int], groups: int
) -> Callable[[list[Tensor], NodePart], Tensor]:
    def run(inputs: list[Tensor], part: NodePart) -> Tensor:
        x, kernel, bias = (*inputs, None)[:3]
        assert x is not None and kernel is not None
        sides = [part.padding.get(dim, usual) for dim, usual in enumerate(own, start=2)]
        if _is_direct(x):  # in any other layout, oneDNN copies twice
            x = x.contiguous(memory_format=_LAYOUTS[x.ndim])
        # An op pads both ends alike. So an end gets the rest by hand, or results to spare. Those
        # would take too much memory where torch unfolds the image.
        unfolds = x.is_cpu and not _is_direct(x)
        alike = [min(ends) if unfolds else ends[0] for ends in sides]
        if _is_direct(x):  # oneDNN too would unfold it, if it had to pad some axes
            fits = pads_directly(x.shape[2:], kernel.shape, alike)
            alike = [amount * does_fit for amount, does_fit in zip(alike, fits, strict=True)]
        rest = [[max(n - done, 0) for n in ends] for ends, done in zip(sides, alike, strict=True)]
        if any(map(any, rest)):
            x = functional.pad(x, [n for ends in reversed(rest) for n in ends])
        settings = strides, alike, dilations, groups
        result: Tensor = _Convolution.apply(x, kernel, bias, settings, part.is_read)
        return result if result.shape == part.shape else result[tuple(map(slice, part.shape))]

    return run
