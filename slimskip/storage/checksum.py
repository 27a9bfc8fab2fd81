"""The ordinary CRC-32 of zip and zlib, several times faster than zlib on large files.

A CRC is the remainder of the message modulo a polynomial P, so the message may first be reduced
modulo any multiple of P. One such multiple has only three terms, x^91639 + x^41678 + 1, and over
GF(2) it stays a multiple when its exponents are scaled by a power of two. Reducing by it takes two
XORs of long runs of bytes, which NumPy does at the speed of the cache. zlib finishes the rest.
"""

import zlib
from typing import IO

import numpy as np

from slimskip.storage.files import Bytes, read_into

_SCALE = 8  # bytes per unit of exponent: runs long enough for NumPy, a ring small enough to cache
_RING = 91639 * _SCALE
_TAP = 41678 * _SCALE


class Crc32:
    """Feed `size` bytes in all to `update`, then read `value()`."""

    def __init__(self, size: int) -> None:
        self._small_value = 0
        self._position = 0
        self._ring = np.zeros(_RING, np.uint8) if size > 4 * _RING else None
        if self._ring is not None:
            self._ring[:4] = 0xFF  # CRC-32 starts by inverting the first 32 bits

    def update(self, data: Bytes) -> None:
        ring = self._ring
        if ring is None:
            self._small_value = zlib.crc32(data.data, self._small_value)
            return
        while len(data):
            here, tap = self._position, (self._position + _TAP) % _RING
            count = min(len(data), _TAP, _RING - here, _RING - tap)
            run = ring[here : here + count]
            run ^= data[:count]
            run ^= ring[tap : tap + count]
            data = data[count:]
            self._position = (here + count) % _RING

    def value(self) -> int:
        if self._ring is None:
            return self._small_value
        remainder = np.roll(self._ring, -self._position)
        remainder[-_TAP:] ^= remainder[:_TAP]  # the last bytes are remainder, not quotient
        return zlib.crc32(remainder.data, 0xFFFFFFFF)


def crc32_of(data: Bytes) -> int:
    checksum = Crc32(len(data))
    checksum.update(data)
    return checksum.value()


def crc32_of_file(file: IO[bytes], offset: int, size: int) -> int:
    checksum = Crc32(size)
    scratch = np.empty(min(size, 1 << 20), np.uint8)
    for done in range(0, size, 1 << 20):
        checksum.update(read_into(file, offset + done, scratch[: size - done]))
    return checksum.value()
