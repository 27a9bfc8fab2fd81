"""Which bytes to write for a set of views, and where each view then finds its elements.

1. Views without gaps whose ranges overlap become one block: the union of the ranges.
2. A view with gaps becomes a block of just the elements it touches, each stored once.
3. Largest first, whatever lies wholly inside an earlier block becomes a view of that block.
4. What overlaps an earlier block and cannot be a view of it is a separate copy, and is reported.
5. If those copies are no smaller than the range that they come from, or if the views overlap in too
   many pairs to look at, that whole range is stored instead, gaps and all.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from slimskip.storage.dtypes import BYTE, DType
from slimskip.storage.formats.neighbours import earlier_neighbours
from slimskip.storage.views import View, array_at, contiguous_strides


@dataclass(frozen=True)
class Place:
    """Where a view lies in its block, in bytes."""

    offset: int
    strides: tuple[int, ...]


@dataclass(eq=False)
class Block:
    """Stored as `padding` zero bytes and then the elements of `source` in row-major order."""

    source: View
    places: dict[View, Place]
    padding: int = 0

    @property
    def nbytes(self) -> int:
        return self.padding + self.source.nbytes

    @property
    def dtype(self) -> DType | None:
        """The one dtype of all its views, if the block is a whole number of such elements."""
        first, *others = {view.dtype for view in self.places}
        return None if others or self.nbytes % first.size else first


@dataclass
class Layout:
    blocks: list[Block] = field(default_factory=list)
    separated: list[tuple[View, View]] = field(default_factory=list)  # sharing that is lost

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.blocks)


def lay_out(views: Iterable[View]) -> Layout:
    order = {view: position for position, view in enumerate(views)}
    layout = Layout()
    spaces = defaultdict(list)
    for view in order:
        if view.nbytes:
            spaces[view.device and view.device.key].append(view)
        else:
            layout.blocks.append(_row_major(view))
    for space in spaces.values():
        for neighbours in _overlapping_runs(space):
            part = _lay_out_run(neighbours)
            layout.blocks += part.blocks
            layout.separated += part.separated
    for block in layout.blocks:
        block.places = dict(sorted(block.places.items(), key=lambda item: order[item[0]]))
    layout.blocks.sort(key=lambda block: order[next(iter(block.places))])
    return layout


def _overlapping_runs(views: list[View]) -> Iterator[list[View]]:
    run: list[View] = []
    reach = 0
    for view in sorted(views, key=lambda view: view.bounds):
        start, end = view.bounds
        if run and start >= reach:
            yield run
            run = []
        run.append(view)
        reach = max(reach, end)
    if run:
        yield run


def _lay_out_run(views: list[View]) -> Layout:
    compact = _own_blocks(views, with_gaps=False)
    if len(compact) == 1:
        return Layout(compact)
    blocks = _own_blocks(views, with_gaps=True)
    if tight := _absorbed(compact, copies_under=sum(block.nbytes for block in blocks)):
        return tight
    # Only reversed and misaligned views are still apart, and any of them may overlap another.
    firsts = [next(iter(block.places)) for block in blocks]
    return _absorbed(blocks) or Layout(blocks, list(itertools.pairwise(firsts)))


def _own_blocks(views: list[View], *, with_gaps: bool) -> list[Block]:
    blocks, gapless = [], []
    for view in views:
        whole_steps = all(s >= 0 and s % view.dtype.size == 0 for n, s in view.axes if n > 1)
        block = None if whole_steps and with_gaps else _compact(view)
        if block is None or (whole_steps and block.nbytes >= view.span):
            gapless.append(view)
        else:
            blocks.append(block)
    for run in _overlapping_runs(gapless):
        start, end = run[0].address, max(view.bounds[1] for view in run)
        widest = max(run, key=lambda view: view.dtype.size)
        source = replace(run[0], dtype=BYTE, shape=(end - start,), strides=(1,))
        block = Block(source, {}, padding=(start - widest.address) % widest.dtype.size)
        for view in run:
            if place := _locate(view, block):
                block.places[view] = place
            else:  # its elements straddle those of the others
                blocks.append(_compact(view))
        blocks.append(block)
    return blocks


def _row_major(view: View) -> Block:
    """The elements in the view's own order; only expanded axes are left out."""
    shape = tuple(size if stride else min(size, 1) for size, stride in view.axes)
    packed = contiguous_strides(shape, view.dtype.size)
    strides = tuple(new if old else 0 for new, old in zip(packed, view.strides, strict=True))
    return Block(replace(view, shape=shape), {view: Place(0, strides)})


def _compact(view: View) -> Block:
    """The elements in memory order. Axes that overlap, as sliding windows do, are fused."""
    if any(stride < 0 for size, stride in view.axes if size > 1):
        return _row_major(view)  # neither format has negative strides
    sizes, steps = [1], [view.dtype.size]  # innermost first
    strides = [0] * len(view.shape)
    for axis in sorted(range(len(strides)), key=lambda axis: view.strides[axis]):
        size, stride = view.shape[axis], view.strides[axis]
        if size == 1 or stride == 0:
            continue
        if stride % steps[-1] or stride > steps[-1] * sizes[-1]:
            sizes.append(1)
            steps.append(stride)
        multiple = stride // steps[-1]
        strides[axis] = multiple * math.prod(sizes[:-1]) * view.dtype.size
        sizes[-1] += (size - 1) * multiple
    source = replace(view, shape=tuple(sizes[::-1]), strides=tuple(steps[::-1]))
    return Block(source, {view: Place(0, _with_unit_axes(view, strides))})


def _with_unit_axes(view: View, strides: list[int]) -> tuple[int, ...]:
    """Axes of length one may have any stride, but torch reads its memory format from them."""
    usual = contiguous_strides(view.shape, view.dtype.size)
    for axis, (size, stride) in enumerate(view.axes):
        if size == 1:
            valid = stride > 0 and stride % view.dtype.size == 0
            unchanged = all(
                new == s for new, (n, s) in zip(strides, view.axes, strict=True) if n > 1
            )
            strides[axis] = stride if valid and unchanged else usual[axis]
    return tuple(strides)


def _locate(view: View, block: Block) -> Place | None:
    """`view` as a strided view of the stored block, if it is one."""
    source = block.source
    if view.address < source.address or any(s < 0 for n, s in view.axes + source.axes if n > 1):
        return None
    stored = contiguous_strides(source.shape, source.dtype.size)
    # The block as a grid of bytes: (stride in memory, stride in the file, size), outermost first.
    grid = [(1, 1, source.dtype.size)]
    for (size, stride), step in reversed(list(zip(source.axes, stored, strict=True))):
        inner_stride, inner_step, inner_size = grid[-1]
        if (stride, step) == (inner_stride * inner_size, inner_step * inner_size):
            grid[-1] = (inner_stride, inner_step, inner_size * size)
        elif size > 1:
            grid.append((stride, step, size))
    grid.sort(reverse=True)
    reach = [0] * len(grid)

    def walk(distance: int, times: int) -> int:
        moved = 0
        for axis, (stride, step, _) in enumerate(grid):
            count, distance = divmod(distance, stride)
            reach[axis] += count * times
            moved += count * step
        return moved

    itemsize = view.dtype.size
    offset = block.padding + walk(view.address - source.address, 1)
    strides = [walk(stride, size - 1) if size > 1 else 0 for size, stride in view.axes]
    elements_stay_whole = itemsize == 1 or walk(1, itemsize - 1) == 1
    inside = all(far < size for far, (_, _, size) in zip(reach, grid, strict=True))
    if inside and elements_stay_whole and not any(n % itemsize for n in [offset, *strides]):
        return Place(offset, _with_unit_axes(view, strides))
    return None


def _locate_all(views: Iterable[View], block: Block) -> dict[View, Place] | None:
    places = {}
    for view in views:
        place = _locate(view, block)
        if place is None:
            return None
        places[view] = place
    return places


def _absorbed(blocks: list[Block], copies_under: float = math.inf) -> Layout | None:
    """`blocks`, less those that can be views of a larger one.

    None if too many may overlap, or as soon as sharing is lost and the size reaches `copies_under`.
    """
    largest, *others = sorted(
        blocks, key=lambda block: (-block.nbytes, min(block.source.strides or [0]) < 0)
    )
    blocks = [largest, *(block for block in others if not _takes_in(largest, block))]
    earlier = earlier_neighbours([block.source for block in blocks]) if len(blocks) > 1 else {}
    if earlier is None:
        return None
    kept, separated, nbytes = dict[int, Block](), [], 0
    for number, block in enumerate(blocks):
        near = [kept[other] for other in earlier.get(number, ()) if other in kept]
        if not any(_takes_in(host, block) for host in near):
            kept[number] = block
            nbytes += block.nbytes
            if other := next((x for x in near if _overlaps(block.source, x.source)), None):
                separated.append((next(iter(block.places)), next(iter(other.places))))
            if separated and nbytes >= copies_under:
                return None
    return Layout(list(kept.values()), separated)


def _takes_in(host: Block, block: Block) -> bool:
    places = _locate_all(block.places, host)
    host.places |= places or {}
    return bool(places)


def _overlaps(first: View, second: View) -> bool:
    # These arrays are never read. The shift keeps an offset in a device's memory from being null.
    one, other = (array_at(view.address + 4096, view) for view in (first, second))
    try:
        return bool(np.shares_memory(one, other, max_work=10_000))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def arranged_as_one_view(block: Block) -> tuple[Block, View] | None:
    """The block stored as exactly one of its views in row-major order, and that view."""
    whole = [view for view in block.places if view.nbytes == block.nbytes]
    for view in whole:
        usual = contiguous_strides(view.shape, view.dtype.size)
        steps = zip(view.shape, block.places[view].strides, usual, strict=True)
        if not view.nbytes or all(step == wanted for size, step, wanted in steps if size > 1):
            return block, view
    for view in whole[:8]:
        if view.nbytes == _compact(view).nbytes and all(s > 0 for n, s in view.axes if n > 1):
            rearranged = Block(view, {})
            if places := _locate_all(block.places, rearranged):
                return replace(rearranged, places=places), view
    return None
