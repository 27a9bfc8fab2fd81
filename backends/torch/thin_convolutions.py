"""Convolutions of one thin image, which stay with oneDNN.

torch would unfold such an image, which for a volume takes 27 times its memory, and more time.
`geometry` is the last arguments of `torch.convolution`, which must not transpose.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.torch.ops.convolution_costs import FEWEST_FOR_ONEDNN, has_onednn


def is_thin(x: Tensor) -> bool:
    is_few = len(x) == 1 and x.ndim > 3 and math.prod(x.shape[:4]) <= FEWEST_FOR_ONEDNN
    return is_few and has_onednn(x.device, x.dtype)


def forward(x: Tensor, kernel: Tensor, bias: Tensor | None, geometry: Sequence[Any]) -> Tensor:
    strides, padding, dilations, *_, groups = geometry
    return torch.mkldnn_convolution(x, kernel, bias, padding, strides, dilations, groups)


def backward(
    upstream: Tensor, x: Tensor, kernel: Tensor, geometry: Sequence[Any], wanted: Sequence[bool]
) -> list[Any]:
    """The gradients of `x`, the kernel and the bias, or None where one is not `wanted`."""
    given = upstream.to_mkldnn(), x.to_mkldnn(), kernel.contiguous()
    found = torch.ops.aten.convolution_backward(*given, [len(kernel)], *geometry, wanted)
    del given
    return [each.to_dense() if wish else None for each, wish in zip(found, wanted, strict=True)]
