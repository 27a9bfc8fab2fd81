"""Sums over the positions of [batch, *spatial, channels] chunks.

Left to itself, torch on a CPU reduces a short row at a time, and its threads either divide the
channels or write to the same cache lines. So several positions are viewed as one long row, each
thread gets a run of rows, and the partial sums are added at the end.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from slimskip.backends.algorithms.stage import Affine
from slimskip.backends.protocols.dense import Moments
from slimskip.backends.torch.chunks import Chunking
from slimskip.backends.torch.dtypes import statistics_dtype

POSITIONS_IN_A_ROW = 8
MANY_ROWS = 1024


def moments_of(features: Tensor) -> Moments:
    """Two passes, so that a large mean costs no accuracy."""
    channels, dtype = features.shape[-1], statistics_dtype(features.dtype)
    parts = Chunking(features, channels).cut(features)
    fold, rows = 1, features.numel() // channels
    if features.is_cpu and features.is_contiguous():
        fold = _fold_for(parts)
        parts = [_by_thread(part.view(-1, fold * channels)) for part in parts]
        axes: tuple[int, ...] = (1,)
    else:
        axes = tuple(range(features.ndim - 1))

    def average(sums: list[Tensor]) -> Tensor:
        return torch.cat(sums).view(-1, channels).sum(0) / rows

    mean = average([part.sum(axes, dtype=dtype) for part in parts])
    centre = torch.cat([mean] * fold)
    return Moments(mean, average([(part - centre).square_().sum(axes) for part in parts]))


class NormSums:
    """Σd·x̂ and Σd over a stage's chunks. Batch norm's own backward takes both in one pass."""

    def __init__(self, affine: Affine, chunks: Sequence[Tensor], adjacent: bool) -> None:
        self.adjacent, self.channels = adjacent, affine.mean.shape[0]
        self.fold = _fold_for(chunks) if adjacent and affine.mean.is_cpu else 1
        self.statistics = [
            torch.cat([each] * self.fold) for each in (affine.mean, affine.inverse_deviation)
        ]
        self.totals: list[Tensor] = []

    def add(self, gradient: Tensor, part: Tensor) -> None:
        """Both are laid out as `empty_matrix` makes them."""
        if self.adjacent:
            gradient, part = (each.view(-1, self.fold * self.channels) for each in (gradient, part))
        else:
            gradient, part = (each.movedim(-1, 0).unsqueeze(0) for each in (gradient, part))
        weight = self.statistics[1]  # any will do, since only the input's gradient depends on it
        _, *sums = torch.ops.aten.native_batch_norm_backward.default(
            gradient, part, weight, None, None, *self.statistics, True, 0.0, [False, True, True]
        )
        self.totals = list(map(Tensor.add_, self.totals, sums)) or sums

    def finish(self) -> list[Tensor]:
        return [total.view(-1, self.channels).sum(0) for total in self.totals]


def contract_rows(left: Tensor, right: Tensor) -> Tensor:
    """leftᵀ·right, for matrices with the same rows."""
    if not left.is_cpu or left.shape[0] < MANY_ROWS:
        return torch.mm(left.t(), right)
    if left.shape[1] <= 64 and left.shape[1] < right.shape[1]:
        return contract_rows(right, left).t()  # a tenth faster with the short axis last
    exact = left.dtype == statistics_dtype(left.dtype)
    if torch.get_num_threads() > 1 and exact and left.is_contiguous() and right.is_contiguous():
        return torch.bmm(_by_thread(left).mT, _by_thread(right)).sum(0)
    return torch.mm(left.t(), right)


def _fold_for(chunks: Sequence[Tensor]) -> int:
    return math.gcd(POSITIONS_IN_A_ROW, *(chunk.numel() // chunk.shape[-1] for chunk in chunks))


def _by_thread(matrix: Tensor) -> Tensor:
    """[runs, rows in a run, columns]"""
    return matrix.view(math.gcd(matrix.shape[0], torch.get_num_threads()), -1, matrix.shape[1])
