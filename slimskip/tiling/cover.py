"""Where to cut, and how much of the input each tile needs.

All tiles of a run have one shape: those at a border reach inwards instead. So one trace vouches
for them all, a compiled model compiles once, and the allocator reuses its blocks.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from slimskip.backends.algorithms.slabs.executor import Index
from slimskip.backends.algorithms.slabs.geometry import AxisLine, Positions
from slimskip.backends.algorithms.tracing.trace import ImageTrace, TraceValue


@dataclass(frozen=True)
class Cuts:
    """The tiles along one axis."""

    length: int  # of each tile, with its halo
    starts: Positions
    # For each output: the bounds of the parts that the tiles fill, one more than there are tiles.
    bounds: Sequence[Positions]
    overlaps: Sequence[int]  # for each output: how far the first tile is exact beyond its part


@dataclass(frozen=True)
class Cover:
    shape: tuple[int, ...]
    outputs: Sequence[TraceValue]
    cuts: Mapping[int, Cuts]  # only for the axes that have several tiles
    padded: Mapping[int, int] = field(default_factory=dict)  # by axis; results leave these out

    @property
    def tile_shape(self) -> tuple[int, ...]:
        return tuple(self.cuts[d].length if d in self.cuts else n for d, n in enumerate(self.shape))

    def __len__(self) -> int:
        return math.prod(len(cuts.starts) for cuts in self.cuts.values())

    def output_shape(self, output: TraceValue) -> tuple[int, ...]:
        """The shape that `output` has for a tile."""
        return output.shape_without({a: self.shape[a] - x.length for a, x in self.cuts.items()})

    def __iter__(self) -> Iterator[tuple[Index, list[tuple[Index, Index]]]]:
        """Each tile's part of the input and, for each output, what to keep and where it goes."""
        ends = [output.shape_without(self.padded) for output in self.outputs]
        for numbers in itertools.product(*(range(len(c.starts)) for c in self.cuts.values())):
            number = dict(zip(self.cuts, numbers, strict=True))
            source = [slice(None)] * len(self.shape)
            for axis, cuts in self.cuts.items():
                start = int(cuts.starts[number[axis]])
                source[axis] = slice(start, start + cuts.length)
            parts = []
            for which, output in enumerate(self.outputs):
                keep = [slice(None)] * len(output.shape)
                target = list(keep)
                for dim, line in output.lines.items():
                    low, high, origin = 0, ends[which][dim], 0
                    if (at := number.get(line.axis)) is not None:
                        bounds = self.cuts[line.axis].bounds[which][at : at + 2]
                        origin = int(source[line.axis].start * line.scale)
                        low, high = (max(origin, min(int(bound), high)) for bound in bounds)
                    keep[dim], target[dim] = slice(low - origin, high - origin), slice(low, high)
                parts.append((tuple(keep), tuple(target)))
            yield tuple(source), parts


def total_stride(trace: ImageTrace, axis: int) -> int:
    return math.lcm(*(line.scale.denominator for line in trace.lines if line.axis == axis))


def make_cover(
    trace: ImageTrace, sizes: Mapping[int, int], halos: Mapping[int, int] | None
) -> Cover:
    """Tiles of at most `sizes` pixels by axis, with the halo that is needed or else `halos`."""
    cuts = {}
    for axis in trace.image.lines:
        ends = [
            next((line for line in output.lines.values() if line.axis == axis), None)
            for output in trace.outputs
        ]
        found = [line for line in ends if line is not None]
        if len(found) == len(ends) and (halos is not None or axis not in trace.uncut):
            cut = _cut(trace, axis, found, sizes[axis], None if halos is None else halos[axis])
            if len(cut.starts) > 1:
                cuts[axis] = cut
    return Cover(trace.image.shape, trace.outputs, cuts)


def _cut(
    trace: ImageTrace,
    axis: int,
    ends: Sequence[AxisLine],
    size: int,
    halo: int | None,
    leading: int = 1,
) -> Cuts:
    """The first `leading` parts get a little more, for the check of the first seam."""
    length, stride = trace.image.shape[axis], total_stride(trace, axis)
    units = -(-length // stride)
    count = 1 if size >= length else -(-units // max(1, size // stride))
    edges = np.arange(count + 1) * units // count  # in strides, like all that a tile drops

    bounds = []
    overlaps = [0 if halo is not None else int(stride * line.scale) for line in ends]
    needed: dict[AxisLine, tuple[Positions, Positions]] = {}

    def need(line: AxisLine, first: Positions, last: Positions) -> None:
        if line in needed:
            first, last = np.minimum(first, needed[line][0]), np.maximum(last, needed[line][1])
        needed[line] = first, last

    for line, overlap in zip(ends, overlaps, strict=True):
        lost = max(0, int(length * line.scale) - line.length) // 2  # to "valid" padding
        bound = (edges * int(stride * line.scale) - lost).clip(0, line.length)
        bound[0], bound[-1] = 0, line.length
        bounds.append(bound)
        first = np.minimum(bound[:-1], line.length - 1)
        last = bound[1:] - 1 + overlap * (np.arange(count) < leading)
        need(line, first, last.clip(first, line.length - 1))

    # How many strides each tile can drop before it and after it, and any tile in all.
    before, after, most = np.full(count, units), np.full(count, units), units
    if halo is not None:
        before = ((edges[:-1] * stride - halo) // stride).clip(0)
        after = ((length - edges[1:] * stride - halo) // stride).clip(0)
    for line in reversed([line for line in trace.lines if line.axis == axis]):
        per_stride = int(stride * line.scale)
        most = min(most, (line.length - 1) // per_stride)
        for source, reads in line.sources:
            most = min(most, (source.length - reads.shortest) // int(stride * source.scale))
        if line in needed:
            first, last = needed.pop(line)
            before = np.minimum(before, first // per_stride)
            after = np.minimum(after, (line.length - 1 - last) // per_stride)
            for source, reads in line.sources if halo is None else ():
                need(source, *reads.span(first, last, source.length))

    dropped = max(0, min(most, int((before + after).min())))
    starts = np.minimum(before, dropped) * stride
    # Near a border, neighbours may come out as the same tile, which then fills both their parts.
    distinct = np.flatnonzero(np.diff(starts, prepend=-1))
    if halo is None and len(distinct) > 1 and distinct[1] > leading:
        return _cut(trace, axis, ends, size, halo, int(distinct[1]))
    merged = [bound[np.append(distinct, count)] for bound in bounds]
    return Cuts(length - dropped * stride, starts[distinct], merged, overlaps)
