"""A tensor at a cut that does not fit in memory."""

import contextlib
import errno
import math
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from slimskip.backends.algorithms.slabs.executor import Index, Store
from slimskip.backends.sizes import format_bytes

# (shape, a NumPy dtype) -> an array that is kept outside memory, or None to keep it on the host
Spill = Callable[[Sequence[int], Any], Store | None]


class ArrayInFile:
    """The file has no name, so nothing is left of it however the process ends.

    It is mapped for one read or write at a time, and so its pages never pile up in the process.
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

    def __getitem__(self, index: Index) -> Any:
        return np.array(self._mapped()[index])

    def __setitem__(self, index: Index, part: Any) -> None:
        self._mapped()[index] = part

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
