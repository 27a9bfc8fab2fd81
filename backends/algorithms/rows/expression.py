"""Tensors that have not been computed, each seen as a matrix.

One axis of such a tensor is its width. Every other position is a row, and rows are numbered in the
order of memory. So a view needs no record of its own: its strides say which rows it has.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slimskip.backends.protocols.types import Tensor

Rows = NDArray[np.int64]

WIDENING = 2  # a tensor is wide if it has so many times the features that it was made from
_MOST_REPEATS = 16  # of each row in a view

next_order = itertools.count().__next__


class NotRowWise(Exception):
    """This needs the tensor whole."""


class Site(NamedTuple):
    """A kind of product that widens its rows. All the layers of a model usually share one.

    It widens `inner` features to `width`. A blank buffer has none.
    """

    width: int
    inner: int
    is_tracked: bool


class ChunkOp(NamedTuple):
    """An op on chunks, each of shape [rows, width]. Equal `signature`s mean the same op.

    Attributes:
        run: None for a product, whose operands are the rows, the weight and any bias.
        keeps_result: its gradient needs its result, which nothing may then overwrite.
    """

    name: str
    signature: Hashable
    run: Callable[..., Tensor] | None = None
    keeps_result: bool = True


class RowView(NamedTuple):
    """Some rows of `node`, and `width` of its columns from `start` on."""

    node: "RowNode"
    rows: Rows
    start: int
    width: int
    is_tracked: bool  # whether gradients pass through it


class Existing(NamedTuple):
    """A tensor that exists. With `rows` it is a matrix whose width is `axis`.

    Without them every chunk reads all of it, as a tensor of `shape`.
    """

    source: Any
    shape: tuple[int, ...] | None = None
    rows: Rows | None = None
    axis: int | None = None


@dataclass(eq=False, repr=False)
class RowNode:
    """One version of one tensor. Its rows are computed by `step`, or else copied from others.

    Attributes:
        stride: the distance in memory between two columns.
        operands: what `step` reads. Their `rows` have one entry for each row of this node.
        copies: which of its rows come from which window.
        earlier: the version whose other rows it keeps. Without one, they have no value.
        is_watched: somebody may look at its gradient, which must then be made whole.
    """

    count: int
    width: int
    stride: int
    itemsize: int
    step: ChunkOp | None = None
    operands: Sequence[RowView | Existing] = ()
    copies: Sequence[tuple[Rows, RowView]] = ()
    earlier: "RowNode | None" = None
    sites: frozenset[Site] = frozenset()
    is_watched: bool = False
    order: int = field(default_factory=next_order)

    @property
    def nbytes(self) -> int:
        return self.count * self.width * self.itemsize

    @property
    def is_narrow(self) -> bool:
        return self.width < WIDENING * max((site.inner for site in self.sites), default=0)

    def window(
        self, shape: Sequence[int], strides: Sequence[int], offset: int, is_tracked: bool = True
    ) -> tuple[RowView, int | None]:
        """What a view has of it, and the view's axis of columns if it has more than one column.

        The window's `rows` have the view's shape, with a size of one along that axis.
        """
        along = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim] == self.stride]
        axis = along[-1] if along and self.width > 1 else None
        width = 1 if axis is None else shape[axis]
        leading = [1 if dim == axis else size for dim, size in enumerate(shape)]
        if not 0 < math.prod(leading) <= _MOST_REPEATS * self.count:
            raise NotRowWise
        steps = zip(np.indices(leading, sparse=True), strides, strict=True)
        places = sum((index * step for index, step in steps), np.full(leading, offset))
        blocks, columns = np.divmod(places // self.stride, self.width)
        start = int(columns.flat[0])
        if (columns != start).any() or start + width > self.width:
            raise NotRowWise
        rows = np.asarray(blocks * self.stride + places % self.stride)
        return RowView(self, rows, start, width, is_tracked), axis
