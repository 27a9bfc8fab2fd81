"""A tensor of any framework as an address, a shape and strides, read in pieces of bounded size."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimskip.backends.buffers import Bytes
from slimskip.storage.checks import expect_count, expect_counts, expect_shape
from slimskip.storage.dtypes import DType
from slimskip.storage.pages import FileMap, find_file_map

PIECE_BYTES = 1 << 20
MAPPED_BYTES = 32 << 20  # how much of a mapped file one copy may touch


@dataclass(frozen=True)
class Device:
    """Memory that cannot be read in place, such as one allocation on a GPU."""

    key: object
    fetch: Callable[["View"], NDArray[Any]]


@dataclass(frozen=True, eq=False)
class View:
    dtype: DType
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    owner: Any  # keeps the memory alive
    device: Device | None = None
    requires_grad: bool = False
    parameter: bool = False
    location: str = "cpu"  # where a .pt file tells torch.load to put it
    attributes: dict[str, Any] = field(default_factory=dict)  # a tree, which may hold views
    subclass: str | None = None  # of torch's Tensor, by its dotted name
    # A NumPy array inside a .pt file. It is loaded as one under any `framework`.
    is_array: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    @property
    def bounds(self) -> tuple[int, int]:
        """The first address in use, and the one after the last."""
        if 0 in self.shape:
            return self.address, self.address
        reaches = [(size - 1) * stride for size, stride in self.axes]
        start = self.address + sum(reach for reach in reaches if reach < 0)
        return start, self.address + sum(reach for reach in reaches if reach > 0) + self.dtype.size

    @property
    def span(self) -> int:
        start, end = self.bounds
        return end - start

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for views of the same elements in the same arrangement."""
        strides = tuple(stride for size, stride in self.axes if size > 1)
        where = self.device and self.device.key, self.address if self.nbytes else id(self)
        marks = self.requires_grad, self.parameter, self.subclass
        return *where, self.dtype, self.shape, strides, *marks, id(self.attributes or None)

    @property
    def allocation(self) -> object:
        """Equal for views of one torch storage, or of one record of a file."""
        storage = getattr(self.owner, "untyped_storage", None)
        return (str(self.owner.device), storage().data_ptr()) if storage else id(self.owner)

    def narrow(self, axis: int, start: int, count: int) -> "View":
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return replace(self, address=self.address + start * self.strides[axis], shape=shape)

    def raw_array(self) -> NDArray[Any]:
        """The elements' bits in host memory; valid while this view is alive."""
        if self.device:
            return self.device.fetch(self)
        return array_at(self.address, self)

    def file_map(self) -> FileMap | None:
        return None if self.device else find_file_map(self.owner, *self.bounds)


def array_at(address: int, view: View) -> NDArray[Any]:
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": view.dtype.raw.str,
        "shape": view.shape,
        "strides": view.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=view.owner))


def contiguous_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    sizes = [max(size, 1) for size in shape]
    return tuple(itemsize * math.prod(sizes[axis + 1 :]) for axis in range(len(shape)))


def stored_view(
    buffer: Bytes, dtype: DType, offset: object, shape: object, strides: object
) -> View:
    """A view that a file describes, in elements; refused unless it stays within `buffer`."""
    sizes = expect_shape(shape, "A tensor's shape")
    steps = expect_counts(strides, "A tensor's strides")
    if len(steps) != len(sizes):
        raise ValueError(f"A tensor needs a stride for each axis. Received: {sizes} and {steps}")
    start = expect_count(offset, "A tensor's offset") * dtype.size
    steps = tuple(step * dtype.size for step in steps)
    if 0 in sizes:
        start, steps = 0, contiguous_strides(sizes, dtype.size)
    view = View(dtype, buffer.ctypes.data + start, sizes, steps, buffer)
    if start + view.span > len(buffer) or max(steps, default=0) >= 2**62:
        raise ValueError(
            f"A tensor must lie within its {len(buffer):,} stored bytes. "
            f"Received: offset={offset}, shape={sizes}, strides={strides}"
        )
    return view


def copy_into(target: NDArray[Any], view: View, file_map: FileMap | None) -> None:
    """Copy `view` to an array of its raw type, keeping few pages of `file_map` resident."""
    if not view.nbytes:
        return
    if file_map is None or view.span <= MAPPED_BYTES:
        target[...] = view.raw_array()
        if file_map:
            file_map.release(*view.bounds)
        return
    axis = int(np.argmax([(size - 1) * abs(stride) for size, stride in view.axes]))
    half = view.shape[axis] // 2
    for start, part in zip((0, half), np.split(target, [half], axis), strict=True):
        copy_into(part, view.narrow(axis, start, part.shape[axis]), file_map)


def pieces(view: View) -> Iterator[Bytes]:
    """The bytes of `view` in row-major order. Each piece is valid until the next."""
    if not view.nbytes:
        return
    file_map = view.file_map() if view.span > PIECE_BYTES else None
    for part in _split(view, 0):
        array = part.raw_array()
        if not array.flags.c_contiguous:
            array = np.empty(part.shape, part.dtype.raw)
            copy_into(array, part, file_map)
        yield array.reshape(-1).view(np.uint8)
        if file_map:
            file_map.release(*part.bounds)


def _split(view: View, axis: int) -> Iterator[View]:
    if view.nbytes <= PIECE_BYTES:
        yield view
        return
    size = view.shape[axis]
    step = max(1, PIECE_BYTES * size // view.nbytes)
    for start in range(0, size, step):
        yield from _split(view.narrow(axis, start, min(step, size - start)), axis + 1)
