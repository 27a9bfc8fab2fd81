"""Turns a model and a tile size, or a budget, into a cover that is known to be exact."""

import bisect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any

from slimskip.backends.algorithms.planning import fit
from slimskip.backends.algorithms.slabs.geometry import AxisLine
from slimskip.backends.algorithms.slabs.padding import Padding
from slimskip.backends.algorithms.tracing.trace import ImageTrace, TraceValue, find_difference
from slimskip.backends.frameworks import warn
from slimskip.backends.layers_seen import FailureAfterRefusal, TraceFailure
from slimskip.backends.runners import TileRunner, can_follow
from slimskip.backends.sizes import format_bytes
from slimskip.backends.structures import flatten
from slimskip.tiling.cover import Cover, make_cover, total_stride

MAX_TILES_PER_AXIS = 1_000_000
OVERHEAD_BYTES = 2**18  # for the trace, and the cover or the program
_USUAL_STRIDES = (2, 4, 8, 16, 32, 64, 128)
_WORTH_A_WARNING = 64 * 2**20


class Inexact(ValueError):
    def __init__(self, reason: str, inputs: int = 1) -> None:
        remedy = " To run this one anyway, with an unverified result, pass `halo=`." * (inputs == 1)
        super().__init__(
            f"`tiled` needs a model that it can cut without changing the result.{remedy} "
            f"Received: {reason}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


class OverBudget(ValueError):
    def __init__(self, least: int, result: int, what: str, remedy: str, max_bytes: int) -> None:
        share = f", of which {format_bytes(result)} is the result (see `out=`)" if result else ""
        super().__init__(
            f"`max_bytes` must be at least {least} ({format_bytes(least)}{share}) for this "
            f"model's {what}. {remedy} allows smaller tiles, with an unverified result. "
            f"Received: max_bytes={max_bytes}"
        )
        self.least_bytes = least

    __reduce__ = Inexact.__reduce__


def padding_advice(
    shape: Sequence[int],
    axes: Sequence[int],
    takes: Callable[[Mapping[int, int]], bool],
    failure: str,
) -> ValueError | None:
    """The error for a model that `takes` its input only if that is padded to some multiples."""
    tried = {tuple(shape)}
    for multiple in _USUAL_STRIDES:
        padded = Padding(shape, multiples := dict.fromkeys(axes, multiple)).shape
        if padded not in tried and takes(multiples):
            return ValueError(
                f"The model does not take the shape of `x`, but it takes {padded}. Pass "
                f"`pad={multiple}` to pad `x` to that and crop the result; `halo=` would not "
                f"help. Received: {failure}"
            )
        tried.add(padded)
    return None


def is_worth_a_warning(peak: int, sizes: Mapping[int, int], shape: Sequence[int]) -> bool:
    """Whether tiles of these `sizes` were meant to save much of a large `peak`."""
    asked = math.prod(min(1, size / shape[axis]) for axis, size in sizes.items())
    return asked < 0.5 and peak > _WORTH_A_WARNING


def _unfollowed(reason: str) -> ValueError:
    return ValueError(
        "`tiled` needs a model that takes the shape and dtype of `x`, and can be followed on a "
        "tensor without data. If it needs a multiple of some size, pass that as `pad=`. If "
        "`model(x)` would run, pass `halo=` for an unverified result. "
        f"Received: {reason}"
    )


class CoverSearch:
    def __init__(
        self,
        runner: TileRunner,
        shape: Sequence[int],
        axes: Sequence[int],
        halos: Mapping[int, int] | None,
    ) -> None:
        self._runner = runner
        self._shape = tuple(shape)
        self._axes = axes
        self._halos = halos
        self._tile_traces: dict[tuple[int, ...], ImageTrace] = {}
        self.whole: ImageTrace | None = None
        self.doubt: str | None = None
        try:
            self.whole = self._tile_traces[self._shape] = runner.trace(shape, axes)
            self.doubt = self._find_refusal(self.whole)
        except TraceFailure as failure:
            self.doubt = str(failure)
            if halos is None:
                raise self._explain(failure) from failure.__cause__
        if self.doubt and halos is None:
            raise Inexact(self.doubt)

    def _explain(self, failure: TraceFailure) -> ValueError:
        if isinstance(failure, FailureAfterRefusal):
            return Inexact(str(failure))

        def takes(multiples: Mapping[int, int]) -> bool:
            return can_follow(self._runner, Padding(self._shape, multiples).shape)

        advice = padding_advice(self._shape, self._axes, takes, str(failure))
        return advice or _unfollowed(str(failure))

    def _find_refusal(self, trace: ImageTrace) -> str | None:
        refusal = next((output.refusal for output in trace.outputs if output.refusal), None)
        if refusal is None and not _keeps_axes(
            trace, trace.image.lines.keys() - trace.uncut.keys()
        ):
            return "the model has a result that lacks an axis of the image"
        return refusal

    def by_size(self, sizes: Mapping[int, int]) -> Cover:
        whole = self.whole
        if whole is None or (self._halos is not None and not _keeps_axes(whole, whole.image.lines)):
            return make_cover(self._measure_scales(sizes), sizes, self._halos)
        for axis, reason in whole.uncut.items():
            if reason and self._halos is None and sizes[axis] < self._shape[axis]:
                raise Inexact(reason)
        cover = make_cover(whole, sizes, self._halos)
        self._verify(whole, cover)
        return cover

    def warn_if_uncut(self, cover: Cover, sizes: Mapping[int, int]) -> None:
        peak = self.whole.peak_bytes if self.whole else 0
        if len(cover) == 1 and is_worth_a_warning(peak, sizes, self._shape):
            warn("With its halo, one tile covers the whole input, so `tiled` saves no memory.")

    def by_budget(
        self, max_bytes: int, result_bytes: Callable[[Sequence[TraceValue]], int]
    ) -> Cover:
        """The largest tiles that fit. Each try costs a trace, so it is aimed from the last two."""
        whole = self.whole
        if whole is None or (self._halos is not None and not _keeps_axes(whole, whole.image.lines)):
            raise ValueError(
                "`max_bytes` needs a model whose memory can be worked out; with `halo=`, give "
                f"`tile_size` instead. Received: {self.doubt}"
            )
        kept = result_bytes(whole.outputs)

        def cover_for(size: int) -> Cover:
            return make_cover(whole, dict.fromkeys(self._axes, size), self._halos)

        def pixels(size: int) -> int:
            return math.prod(cover_for(size).tile_shape)

        size = max(self._shape[axis] for axis in self._axes)
        smallest = math.ceil(size / MAX_TILES_PER_AXIS)
        previous = (0, kept + OVERHEAD_BYTES)
        while True:
            cover = cover_for(size)
            tile = self._trace_tile(cover)
            # The kept part of a result is copied once, and `per_tile` may make two more like it.
            busy = max(tile.peak_bytes, 4 * sum(output.nbytes for output in tile.outputs))
            busy = max(busy, 3 * tile.image.nbytes)  # while it is read, and padded along each axis
            needed = kept + OVERHEAD_BYTES + fit.peak_of(busy)
            if fit.fits(needed, max_bytes):
                self._verify(whole, cover)
                return cover
            if size == smallest:
                break
            now = math.prod(cover.tile_shape)
            slope = (needed - previous[1]) / (now - previous[0]) if now != previous[0] else 0
            aim = now - (needed - max_bytes) / slope if slope > 0 else now / 2
            fitting = bisect.bisect_right(range(smallest, size), aim, key=pixels)
            size = smallest + max(0, fitting - 1)
            previous = (now, needed)
        reason = next(filter(None, whole.uncut.values()), None)
        if reason and self._halos is None:
            raise Inexact(reason)
        remedy = "A narrow `halo=`" if self._halos is None else "A narrower `halo=`"
        what = f"smallest tile, of shape {cover.tile_shape}"
        raise OverBudget(needed, kept, what, remedy, max_bytes)

    def tile_bytes(self, cover: Cover) -> int:
        return self._trace_tile(cover).peak_bytes

    def _trace_tile(self, cover: Cover) -> ImageTrace:
        if cover.tile_shape not in self._tile_traces:
            try:
                trace = self._runner.trace(cover.tile_shape, self._axes)
            except TraceFailure as failure:
                raise ValueError(
                    "`tiled` needs a model that takes a tile as well as the whole input, also "
                    f"with `halo=`. Received: for a tile of shape {cover.tile_shape}, {failure}"
                ) from failure.__cause__
            self._tile_traces[cover.tile_shape] = trace
        return self._tile_traces[cover.tile_shape]

    def _verify(self, whole: ImageTrace, cover: Cover) -> None:
        tile = self._trace_tile(cover)
        if self._halos is None and (difference := find_difference(whole, tile)):
            raise Inexact(difference)

    def _measure_scales(self, sizes: Mapping[int, int]) -> ImageTrace:
        """Learn the outputs' scales from real runs, for a model that could not be followed."""
        halos, shape = self._halos or {}, self._shape
        trace = ImageTrace(shape, 0, self._axes)
        strides = {a: total_stride(self.whole, a) if self.whole else 1 for a in trace.image.lines}

        def run() -> tuple[list[int], list[tuple[int, ...]]]:
            lengths = list(shape)
            for axis, stride in strides.items():
                spare = max(0, shape[axis] - sizes[axis] - 2 * halos[axis])
                lengths[axis] -= spare // stride * stride
            with self._runner.running():
                result = self._runner.call(tuple(slice(length) for length in lengths))
            shapes = [tuple(leaf.shape) for leaf in flatten(result)]
            if any(len(each) != len(shape) for each in shapes):
                raise ValueError(
                    "With `halo=`, each result must have the input's dimensions, in their order. "
                    f"Received: shapes {shapes} for a tile of shape {tuple(lengths)}"
                )
            return lengths, shapes

        lengths, shapes = run()
        scales = [{a: _simple_ratio(each[a], lengths[a]) for a in strides} for each in shapes]
        for axis, line in trace.image.lines.items():
            strides[axis] = math.lcm(strides[axis], *(each[axis].denominator for each in scales))
            trace.lines.append(AxisLine(axis, line.length, Fraction(1, strides[axis])))
        if any((shape[axis] - lengths[axis]) % stride for axis, stride in strides.items()):
            lengths, shapes = run()
        for measured, scale in zip(shapes, scales, strict=True):
            lines = {
                a: AxisLine(a, measured[a] + int((shape[a] - lengths[a]) * scale[a]), scale[a])
                for a in strides
            }
            trace.lines += lines.values()
            full = tuple(lines[d].length if d in lines else n for d, n in enumerate(measured))
            trace.outputs.append(TraceValue(full, 0, lines))
        return trace


def _keeps_axes(trace: ImageTrace, axes: Collection[int]) -> bool:
    return bool(trace.outputs) and all(
        {line.axis for line in output.lines.values()}.issuperset(axes) for output in trace.outputs
    )


def _simple_ratio(result: int, source: int) -> Fraction:
    if result * 3 >= source * 2:
        return Fraction(round(result / source))
    return Fraction(1, round(source / result))
