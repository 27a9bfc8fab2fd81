"""A convolution that is given just the positions that it reads, and pads only at true borders."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from slimskip.backends.algorithms.slabs.program import Node, Part, Scratch
from slimskip.backends.torch.ops.reach import per_axis

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
# Below this, in the first four dimensions of a batch of one, torch unfolds the image instead.
_FEWEST_FOR_ONEDNN = 20480
_BLOCK = 16  # channels, in the layouts of oneDNN


def _is_direct(device: torch.device, dtype: torch.dtype, rank: int) -> bool:
    onednn = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return onednn and device.type == "cpu" and dtype == torch.float32 and rank in _LAYOUTS


class _Convolution(torch.autograd.Function):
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
        if _is_direct(x.device, x.dtype, x.ndim):
            return torch.mkldnn_convolution(x, kernel, bias, padding, strides, dilations, groups)
        return torch.convolution(
            x, kernel, bias, strides, padding, dilations, False, [0] * len(strides), groups
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, kernel), (strides, padding, dilations, groups) = ctx.saved_tensors, ctx.settings
        (upstream,), wanted = gradients, list(ctx.needs_input_grad[:3])
        is_thin = len(x) == 1 and math.prod(x.shape[:4]) <= _FEWEST_FOR_ONEDNN
        if is_thin and _is_direct(x.device, x.dtype, x.ndim):
            x, upstream, kernel = x.to_mkldnn(), upstream.to_mkldnn(), kernel.contiguous()
        geometry = strides, padding, dilations, False, [0] * len(strides), groups
        found = torch.ops.aten.convolution_backward(
            upstream, x, kernel, [len(kernel)], *geometry, wanted
        )
        pairs = zip(found, wanted, strict=True)
        return *(each.to_dense() if wish else None for each, wish in pairs), None, None


def describe(node: Node, op: str, arguments: dict[str, Any]) -> None:
    """Give a convolution's node its costs and, where that is possible, a run without waste."""
    x, kernel = arguments["input"], arguments["weight"]
    count, taps = kernel.ndim - 2, math.prod(kernel.shape[2:])
    strides, dilations = (per_axis(arguments[name], count) for name in ("stride", "dilation"))
    is_transposed = "transpose" in op or arguments.get("transposed")
    inputs, filters = x.shape[-count - 1], node.shape[-count - 1]
    reads = taps * inputs / (math.prod(strides) if is_transposed else 1)
    node.work = math.ceil(2 * reads / arguments["groups"])
    per_result = 2 * _BLOCK / filters
    if is_transposed:
        per_result += taps / math.prod(strides)
    elif x.is_cpu and not _is_direct(x.device, x.dtype, x.ndim):
        per_result += reads / filters
    node.scratch = Scratch(1.5, per_result * node.itemsize, 2 * kernel.nbytes)
    if is_transposed or not node.links or x.ndim != kernel.ndim:
        return
    reaches = [(size - 1) * gap for size, gap in zip(kernel.shape[2:], dilations, strict=True)]
    if arguments["padding"] == "same":
        own = [(reach // 2, reach - reach // 2) for reach in reaches]
    else:
        amounts = 0 if arguments["padding"] == "valid" else arguments["padding"]
        own = [(amount, amount) for amount in per_axis(amounts, count)]
    if all(after <= reach for (_, after), reach in zip(own, reaches, strict=True)):
        node.pads_itself, node.run = True, _run(strides, own, dilations, arguments["groups"])


def _run(
    strides: list[int], own: Sequence[tuple[int, int]], dilations: list[int], groups: int
) -> Callable[[list[Tensor], Part], Tensor]:
    def run(inputs: list[Tensor], part: Part) -> Tensor:
        x, kernel, bias = (*inputs, None)[:3]
        assert x is not None
        sides = [part.padding.get(dim, usual) for dim, usual in enumerate(own, start=2)]
        if _is_direct(x.device, x.dtype, x.ndim):  # in any other layout, oneDNN copies twice
            x = x.contiguous(memory_format=_LAYOUTS[x.ndim])
        # An op pads both ends alike. So the end gets the rest by hand, or results to spare.
        if any(after > before for before, after in sides):
            x = functional.pad(x, [n for a, b in reversed(sides) for n in (0, max(b - a, 0))])
        settings = strides, [before for before, _ in sides], dilations, groups
        result: Tensor = _Convolution.apply(x, kernel, bias, settings, part.is_read)
        return result if result.shape == part.shape else result[tuple(map(slice, part.shape))]

    return run
