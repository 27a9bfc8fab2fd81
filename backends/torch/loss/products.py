"""The product of a chunk's rows and a large matrix, by the faster of torch's two CPU libraries.

torch gives a float32 product to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses
it, and there takes half the time.
"""

import torch
from torch import Tensor, nn

from slimskip.backends.torch import chunks, internals
from slimskip.backends.torch.ops.convolution_costs import has_onednn

# oneDNN keeps 0.6 MiB of code for each shape, so it gets only the usual sizes of a whole chunk.
_USUAL_ROWS = range(32, 513, 32)
_LEAST_ELEMENTS = 1 << 17  # with a smaller matrix, the call costs more than it saves


def product(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """rows·matrix + bias"""
    if not _suits_onednn(rows, matrix):
        return rows @ matrix if bias is None else torch.addmm(bias, rows, matrix)
    result: Tensor = internals.onednn_linear(rows, matrix.t(), None, "none", [], "")
    return result if bias is None else result.add_(bias)


def _suits_onednn(rows: Tensor, matrix: Tensor) -> bool:
    """A pass that runs again must round alike, so this does not ask whether a tape is watching."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():  # the op has no derivative
        return False
    return (
        chunks.WIDE_VECTORS
        and internals.onednn_linear.found is not None
        and all(type(each) in (Tensor, nn.Parameter) for each in (rows, matrix))
        and all(has_onednn(each.device, each.dtype) for each in (rows, matrix))
        and len(rows) in _USUAL_ROWS
        and matrix.numel() >= _LEAST_ELEMENTS
        and (matrix.is_contiguous() or matrix.t().is_contiguous())
    )
