"""Handing back the pages of a memory map once they are read (Linux; elsewhere nothing happens).

Without this, one pass over a mapped file makes the whole file part of the resident memory.
"""

import ctypes
import functools
import mmap
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

# MADV_DONTNEED is harmless only on a shared map. On a private one it would discard the caller's
# changes, so that gets MADV_PAGEOUT, which never loses data.
_ADVICE_IF_SHARED = {True: 4, False: 21}
_READ_AROUND = 2 << 20  # a page fault also maps the neighbours, up to a huge page
_WORTH_A_SEARCH = 256 << 10


@dataclass(frozen=True)
class FileMap:
    start: int
    end: int
    shared: bool

    def release(self, start: int, end: int) -> None:
        start = max(self.start, (start - _READ_AROUND) // mmap.PAGESIZE * mmap.PAGESIZE)
        end = min(self.end, end + _READ_AROUND)
        advice = _ADVICE_IF_SHARED[self.shared]
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def find_file_map(owner: Any, start: int, end: int) -> FileMap | None:
    """The mapped file, if any, behind the addresses of `owner`, an array or a tensor."""
    if sys.platform != "linux":
        return None
    while isinstance(owner, np.ndarray):
        if owner.base is None:
            return None
        if isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap):
            first = np.frombuffer(owner.base, np.uint8).ctypes.data
            return FileMap(first, first + len(owner.base), shared=owner.mode != "c")
        owner = owner.base
    if end - start < _WORTH_A_SEARCH:
        return None
    if hasattr(owner, "untyped_storage") and owner.untyped_storage().resizable():
        return None  # torch allocated it
    return _search_process_maps(start)


def _search_process_maps(address: int) -> FileMap | None:
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return None
    for line in lines:
        addresses, permissions, _, _, inode, *name = line.split()
        start, end = (int(part, 16) for part in addresses.split(b"-"))
        if start <= address < end and inode != b"0" and name and not name[0].startswith(b"/dev/"):
            return FileMap(start, end, shared=permissions.endswith(b"s"))
    return None
