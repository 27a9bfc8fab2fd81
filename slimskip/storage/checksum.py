"""The ordinary CRC-32 of zip and zlib, several times faster than zlib on large files.

A CRC is the remainder of the message modulo a polynomial P, so the message may first be reduced
modulo any multiple of P. One such multiple has only three terms, x^91639 + x^41678 + 1, and over
GF(2) it stays a multiple when its exponents are scaled by a power of two. Reducing by it takes two
XORs of long runs of bytes, which NumPy does at the speed of the cache. zlib finishes the rest.
"""

import zlib
from collections import deque
from collections.abc import Iterator
from typing import IO

import numpy as np

from slimskip.backends.buffers import Bytes
from slimskip.files import read_into

_SCALE = 8  # bytes per unit of exponent: runs long enough for NumPy, a ring small enough to cache
_RING = 91639 * _SCALE
_TAP = 41678 * _SCALE
_spare_rings: deque[Bytes] = deque(maxlen=4)  # faulting in a new one costs as much as the XORs


class Crc32:
    """Feed `size` bytes in all to `update`, then call `finish`."""

    def __init__(self, size: int) -> None:
        self._small_value = 0
        self._position = 0
        self._ring: Bytes | None = None
        if size > 4 * _RING:
            try:
                self._ring = _spare_rings.pop()
            except IndexError:
                self._ring = np.empty(_RING, np.uint8)
            self._ring[:4], self._ring[4:] = 0xFF, 0  # CRC-32 starts by inverting 32 bits

    def update(self, data: Bytes) -> None:
        if self._ring is None:
            self._small_value = zlib.crc32(data.data, self._small_value)
            return
        for done, run, tapped in _runs(self._ring, self._position, len(data)):
            run ^= data[done : done + len(run)]
            run ^= tapped
        self._position = (self._position + len(data)) % _RING

    def finish(self) -> int:
        ring, start = self._ring, self._position
        if ring is None:
            return self._small_value
        for _, run, tapped in _runs(ring, start - _TAP, _TAP):
            run ^= tapped  # undone, since what is left in the ring is remainder, not quotient
        value = zlib.crc32(ring[:start].data, zlib.crc32(ring[start:].data, 0xFFFFFFFF))
        self._ring, self._small_value = None, value
        _spare_rings.append(ring)
        return value


def _runs(ring: Bytes, start: int, size: int) -> Iterator[tuple[int, Bytes, Bytes]]:
    """Walk `size` bytes round the ring: (bytes done, a run, the run `_TAP` ahead of it)."""
    done = 0
    while done < size:
        here, tap = (start + done) % _RING, (start + done + _TAP) % _RING
        count = min(size - done, _TAP, _RING - here, _RING - tap)
        yield done, ring[here : here + count], ring[tap : tap + count]
        done += count


def crc32_of_file(file: IO[bytes], offset: int, size: int) -> int:
    checksum = Crc32(size)
    scratch = np.empty(min(size, 1 << 20), np.uint8)
    for done in range(0, size, 1 << 20):
        checksum.update(read_into(file, offset + done, scratch[: size - done]))
    return checksum.finish()
