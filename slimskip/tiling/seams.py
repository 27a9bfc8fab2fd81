"""A check of the proof: along each axis, the first two tiles must agree where they overlap."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from slimskip.backends.algorithms.slabs.executor import Index
from slimskip.backends.frameworks import dtype_name
from slimskip.tiling.cover import Cover

# Shares of a value's scale. They allow for TF32, and for positions that are computed in float32.
_TOLERANCES = {"float64": 1e-4, "float32": 1e-2, "float16": 5e-2, "bfloat16": 5e-2}
_SPREAD = 8  # the scale is at most this many times the value, or its channel's median
_FLIPPED = 0.02  # rounding may flip a few results of an argmax or a threshold


class Seams:
    def __init__(self, cover: Cover, to_numpy: Callable[[Any], Any]) -> None:
        self._cover, self._to_numpy = cover, to_numpy
        counts = [len(cuts.starts) for cuts in cover.cuts.values()]
        self._seconds = {math.prod(counts[at + 1 :]): axis for at, axis in enumerate(cover.cuts)}
        self._firsts: dict[int, list[Any]] = {}

    def check(self, number: int, tensors: Sequence[Any], keeps: Sequence[Index]) -> None:
        """Call this for each tile in turn."""
        if number == 0:
            self._firsts = {a: self._strips(a, 0, tensors, keeps) for a in self._cover.cuts}
        elif (axis := self._seconds.get(number)) is not None:
            seconds = self._strips(axis, 1, tensors, keeps)
            for which, first in enumerate(self._firsts.pop(axis)):
                tolerance = _TOLERANCES.get(dtype_name(tensors[which]), 1e-2)
                dims = tuple(self._cover.outputs[which].lines)
                _compare(first, seconds[which], tolerance, dims, axis)

    def _strips(
        self, axis: int, tile: int, tensors: Sequence[Any], keeps: Sequence[Index]
    ) -> list[Any]:
        cuts, strips = self._cover.cuts[axis], []
        for which, output in enumerate(self._cover.outputs):
            dim, line = next(pair for pair in output.lines.items() if pair[1].axis == axis)
            low, high = map(int, cuts.bounds[which][1:3])
            start = low - int(int(cuts.starts[tile]) * line.scale)
            index = list(keeps[which])
            index[dim] = slice(start, start + min(cuts.overlaps[which], high - low))
            strips.append(np.array(self._to_numpy(tensors[which][tuple(index)])))
        return strips


def _compare(first: Any, second: Any, tolerance: float, dims: tuple[int, ...], axis: int) -> None:
    """`dims` are the image's. Huge values, such as a mask's, must not set the others' scale."""
    if not first.size:
        return
    first, second = (x if x.dtype.kind == "c" else x.astype(np.float64) for x in (first, second))
    sizes = np.where(np.isfinite(first), np.abs(first), 0)
    is_counted = (sizes > 0) | ~sizes.any(dims, keepdims=True)  # zeros count only if all are
    usual = np.nanmedian(np.where(is_counted, sizes, np.nan), dims, keepdims=True)
    scale = _SPREAD * np.maximum(sizes, np.where(usual > 0, usual, np.inf))
    scale = np.minimum(scale, sizes.max())
    apart = ~np.isclose(first, second, 0, tolerance * scale, equal_nan=True)
    if apart.sum() > _FLIPPED * apart.size:
        raise ValueError(
            "The first two tiles differ where they overlap, so the model does something that "
            "`tiled` could not see, or gives other results from call to call. To run it anyway, "
            f"with an unverified result, pass `halo=`. Received: {apart.mean():.0%} of the values "
            f"differ at the first cut along axis {axis}"
        )
