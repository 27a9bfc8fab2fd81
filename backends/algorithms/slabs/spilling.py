"""A tensor at a cut that does not fit in memory."""

import contextlib
import errno
import itertools
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from slimskip.backends.algorithms.slabs.executor import Index, SlabStore
from slimskip.backends.sizes import format_bytes

# (shape, a NumPy dtype) -> an array that is kept outside memory, or None to keep it on the host
Spill = Callable[[Sequence[int], Any], SlabStore | None]

_WINDOW_BYTES = 2**21


class ArrayInFile:
    """The file has no name, so nothing is left of it however the process ends.

    It is mapped anew for each small window, and so its pages never pile up in the process. Mapping
    a slab at once would also bring in the pages between its rows, which grow with the image.
    """

    def __init__(
        self, shape: Sequence[int], dtype: Any, folder: Any, files: contextlib.ExitStack
    ) -> None:
        self._shape, self._dtype = tuple(shape), np.dtype(dtype)
        size = math.prod(shape) * self._dtype.itemsize
        self._file = files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        remedy = "pass another folder as `scratch=`, or raise `max_bytes`"
        reserve(self._file, size, "a temporary file", folder or tempfile.gettempdir(), remedy)

    def _mapped(self) -> Any:
        return np.memmap(self._file, self._dtype, "r+", shape=self._shape)

    def _windows(self, index: Index) -> Iterator[tuple[Index, Index]]:
        """Pieces of `index` that each span little of the file, and their places in the slab."""
        span, choices = math.prod(self._shape) * self._dtype.itemsize, []
        for each, length in zip(index, self._shape, strict=True):
            start, stop, _ = each.indices(length)
            span //= length
            step = max(_WINDOW_BYTES // span, 1)
            ends = [(at, min(at + step, stop)) for at in range(start, stop, step)]
            choices.append([(slice(a, b), slice(a - start, b - start)) for a, b in ends])
        for pairs in itertools.product(*choices):
            yield tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)

    def __getitem__(self, index: Index) -> Any:
        part = np.empty(self._mapped()[index].shape, self._dtype)
        for in_file, in_part in self._windows(index):
            part[in_part] = self._mapped()[in_file]
        return part

    def __setitem__(self, index: Index, part: Any) -> None:
        for in_file, in_part in self._windows(index):
            self._mapped()[in_file] = part[in_part]

    def __del__(self) -> None:
        if hasattr(self, "_file"):  # a dead cut gives its room back at once
            self._file.close()


def reserve(file: Any, size: int, what: str, place: object, remedy: str) -> None:
    """Writing to a mapped page that the disk has no room for would kill the process."""
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        message = f"There is no room for {what} of {format_bytes(size)}. Free some space, {remedy}"
        raise OSError(error.errno, message, str(place)) from None
