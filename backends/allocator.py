"""Making a process on a CPU as small as its tensors, with glibc's allocator as it ships.

glibc keeps freed blocks of up to 32 MiB in its heap for later use; here they are called holes. A
tensor must be aligned, so it needs a hole a little larger than itself. Aligning also leaves tiny
leftover blocks, called crumbs, which keep neighbouring holes from merging. So code that frees and
allocates a lot, as recomputing does, finds no hole that fits, and the process keeps growing.

So the resident size is looked at between ops, and the heap is trimmed only when holes would raise
the process's peak. Below that peak they are used again with no page fault. Other ways do worse:

- Mapping every large block on its own takes about twice the page faults. It is used only where no
  Python runs between ops (in a TensorFlow graph, and under `profile`), and where `"auto"` finds a
  limit on the process's addresses.
- A pool of our own in the heap is cut up by small blocks within a few ops.
- Huge pages and glibc's thread cache can only be set before the process starts.

Nothing here touches an allocator that the user has tuned or replaced.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

_MIB = 1 << 20
_CHECK_EVERY = 2 * _MIB  # bytes of new tensors between two looks at the process's size
_ALLOWANCE = 8 * _MIB  # by which holes may raise the process's peak
_WORTH_MERGING = _MIB // 4  # for a smaller tensor, page faults cost less than merging does
_CRUMB_SIZES = range(24, 120, 16)
_CRUMBS = 16  # of each size: a little more than twice what a thread's cache holds
_FEW_HOLES = 16  # a guess, for a glibc before 2.33

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_USUAL_THRESHOLD = 32 * _MIB  # where glibc's own threshold ends up, once tensors have been freed
_SMALLEST_MAPPED = 1 << 16
# The number of arenas, which many hosts set, has no bearing on holes.
_TUNABLES = re.compile(r"glibc\.malloc\.(?!arena_)")


class HeapInfo(ctypes.Structure):
    """What `mallinfo2` returns."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


@functools.cache
def _stock_glibc() -> ctypes.CDLL | None:
    """None if another allocator is in use, or if this one has been tuned."""
    if platform.libc_ver()[0] != "glibc" or not Path("/proc/self/statm").exists():
        return None
    # These calls are too short to be worth giving up the interpreter's lock.
    glibc, process = ctypes.PyDLL("libc.so.6"), ctypes.PyDLL(None)
    own, in_use = (ctypes.cast(each.malloc, ctypes.c_void_p).value for each in (glibc, process))
    if own != in_use or _TUNABLES.search(os.getenv("GLIBC_TUNABLES", "")):
        return None
    glibc.malloc.restype, glibc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    glibc.free.argtypes = glibc.malloc_usable_size.argtypes = [ctypes.c_void_p]
    return glibc if _threshold_adapts(glibc) else None


def _threshold_adapts(glibc: ctypes.CDLL) -> bool:
    """Whether glibc still adjusts its own mmap threshold, which shows that nobody has tuned it.

    Setting any limit, by a variable or by `mallopt`, ends that. The limits cannot be read back.
    """
    over, under = _USUAL_THRESHOLD + _MIB, _USUAL_THRESHOLD - _MIB
    _maps(glibc, under)  # freeing a mapped block raises the threshold to its size
    return _maps(glibc, over) and not _maps(glibc, under)


def _maps(glibc: ctypes.CDLL, size: int) -> bool:
    """Whether a block gets a mapping of its own, once the holes that could take it are filled."""
    holes = _hole_bytes(glibc) // size if hasattr(glibc, "mallinfo2") else _FEW_HOLES
    blocks = list(filter(None, map(glibc.malloc, [size] * (holes + 1))))  # they stay untouched
    # A mapped block's usable size is a multiple of 16. One in the heap has 8 bytes more.
    is_mapped = any(glibc.malloc_usable_size(block) % 16 == 0 for block in blocks)
    for block in blocks:
        glibc.free(block)
    return is_mapped


def _hole_bytes(glibc: ctypes.CDLL) -> int:
    glibc.mallinfo2.restype = HeapInfo
    return int(glibc.mallinfo2().fordblks)


def hole_bytes() -> int:
    """What the heap holds unused, whether or not it is resident. 0 if that cannot be seen."""
    glibc = _stock_glibc()
    return _hole_bytes(glibc) if glibc is not None and hasattr(glibc, "mallinfo2") else 0


def trim() -> None:
    """Give the pages of all holes back to the system."""
    if (glibc := _stock_glibc()) is not None:
        glibc.malloc_trim(0)


def _resident_bytes() -> int:
    """Without the pages of files, which the system can take back at any time."""
    with open("/proc/self/statm", "rb", buffering=0) as file:  # noqa: PTH123 - it is hot
        _, resident, of_files, *_ = file.read(128).split()
    return (int(resident) - int(of_files)) * mmap.PAGESIZE


class _Trimmer:
    """Gives holes back to the system, but only when they would raise the process's peak.

    Below that peak they cost nothing, and using one again spares a page fault for each 4 KiB.
    This changes none of glibc's settings.
    """

    def __init__(self) -> None:
        self._needed = 0  # the most that has been resident right after a trim
        self._unchecked = 0

    def forget_peak(self) -> None:
        """Call before new work, which may need less than earlier work did."""
        self._needed = 0

    def make_room(self, size: int) -> None:
        """Call between ops on a CPU, with about as many bytes as were allocated since last time."""
        self._unchecked += size
        if self._unchecked < _CHECK_EVERY:
            return
        self._unchecked = 0
        if (glibc := _stock_glibc()) is None:
            return
        if size >= _WORTH_MERGING:
            _merge_crumbs(glibc)
        if _resident_bytes() > self._needed + _ALLOWANCE:
            glibc.malloc_trim(0)
            self._needed = max(self._needed, _resident_bytes())


def _merge_crumbs(glibc: ctypes.CDLL) -> None:
    """Refill the thread's cache with the crumbs of the lowest addresses.

    A cached crumb counts as in use, so it keeps the holes on either side of it apart.
    """
    for size in _CRUMB_SIZES:
        for address in sorted(filter(None, map(glibc.malloc, [size] * _CRUMBS))):
            glibc.free(address)


_trimmer = _Trimmer()
make_room, forget_peak = _trimmer.make_room, _trimmer.forget_peak


class Headroom:
    """`make_room` for one step, which may allocate `spare` bytes before its holes matter."""

    def __init__(self, spare: int = 0) -> None:
        self._spare = spare

    def make_room(self, size: int) -> None:
        self._spare -= size
        if self._spare < 0:
            make_room(size)


class _Mapper:
    """Has glibc map each large block on its own, so that freeing it gives it back.

    That costs more page faults than `make_room` does. It is for ops that no Python runs between.
    """

    def __init__(self) -> None:
        self._threshold = _USUAL_THRESHOLD
        self._is_returning = False

    def map_large_blocks(self) -> None:
        """This lasts until the process ends, since we are not told when a traced graph runs."""
        self._threshold = min(self._threshold, 4 * _MIB)
        self._map_from(self._threshold)

    def map_most_blocks(self) -> None:
        """For good, in a process whose addresses are limited. A trim does not give those back."""
        if self._threshold > _SMALLEST_MAPPED:
            self._threshold = _SMALLEST_MAPPED
            self._map_from(self._threshold)

    @contextlib.contextmanager
    def returning_memory(self) -> Iterator[None]:
        """Inside it, every block of 64 KiB or more is mapped on its own."""
        self._map_from(_SMALLEST_MAPPED)
        was_returning, self._is_returning = self._is_returning, True
        try:
            yield
        finally:
            self._is_returning = was_returning
            self._map_from(_SMALLEST_MAPPED if was_returning else self._threshold)

    def _map_from(self, size: int) -> None:
        if (glibc := _stock_glibc()) is not None:
            glibc.mallopt(_MMAP_THRESHOLD, size)
            # Once a limit is set, glibc no longer raises the trim threshold, so we do.
            glibc.mallopt(_TRIM_THRESHOLD, 2 * _USUAL_THRESHOLD)


_mapper = _Mapper()
map_large_blocks, returning_memory = _mapper.map_large_blocks, _mapper.returning_memory
map_most_blocks = _mapper.map_most_blocks
