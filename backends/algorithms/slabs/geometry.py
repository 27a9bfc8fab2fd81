"""Which positions of its input each position of a result reads, along one axis.

Every tensor that a network derives from the image has an `AxisLine` for each of the image's axes.
Cut a multiple of the total stride from either end of the image, and each line loses that many
pixels times its scale from the same end: sizes keep their remainders, so "same" padding, rounding
in pools and the crops of a U-Net all fall as they did. A tile is exact where everything that a
position reads, through all lines, lies inside the tile or beyond a true border.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.int64]
_PIECE = 1 << 16


@dataclass(frozen=True)
class Reads:
    """Position i reads from (i * step + low) // divisor to (i * step + high) // divisor."""

    step: int = 1
    divisor: int = 1
    low: int = 0
    high: int = 0
    mirrored: bool = False  # whether positions beyond a border stand for ones inside it
    shortest: int = 1  # the op fails on a shorter input

    def span(self, first: Positions, last: Positions, length: int) -> tuple[Positions, Positions]:
        """What positions `first` to `last` read of an input of this length.

        Padding counts as the position next to it, which forces the tile to end at that border.
        """
        low = (first * self.step + self.low) // self.divisor
        high = (last * self.step + self.high) // self.divisor
        low, high = np.minimum(low, high), np.maximum(low, high)
        if self.mirrored:
            low, high = np.minimum(low, 2 * (length - 1) - high), np.maximum(high, -low)
        return low.clip(0, length - 1), high.clip(0, length - 1)


def window(size: int, stride: int = 1, dilation: int = 1, padding: int = 0) -> Reads:
    """A convolution or a pool, with `padding` before the first position."""
    reach = (size - 1) * dilation
    return Reads(stride, 1, -padding, reach - padding, shortest=reach + 1)


def transposed(size: int, stride: int, dilation: int, cropped: int) -> Reads:
    """A transposed convolution that drops `cropped` positions from the start of its full result."""
    return Reads(1, stride, cropped - (size - 1) * dilation + stride - 1, cropped)


def padded(before: int, after: int, *, mirrored: bool) -> Reads:
    shortest = max(before, after, 0) + 1 if mirrored else 1
    return Reads(1, 1, -before, -before, mirrored, shortest)


def repeated(times: int) -> Reads:
    return Reads(1, times)


def resized(scale: Fraction, radius: int) -> Reads:
    """Interpolation from `radius` positions a side, with pixel centres at whole or half numbers."""
    up, down = scale.numerator, scale.denominator
    # In units of 1 / (2 * up), position i lies at 2 * down * i, or down - up further on.
    low, high = min(0, down - up), max(0, down - up)
    return Reads(2 * down, 2 * up, low - (radius - 1) * 2 * up, high + radius * 2 * up)


def nearest_is_regular(scale: Fraction, length: int, *, from_centres: bool) -> bool:
    """Whether frameworks, which count in floats, pick what exact arithmetic picks for each result.

    Otherwise the pick depends on how far a position is from the corner of its tile.
    """
    for start in range(0, length, _PIECE):
        doubled = 2 * np.arange(start, min(start + _PIECE, length)) + from_centres
        exact = doubled * scale.denominator // (2 * scale.numerator)
        for kind in (np.float32, np.float64):
            if (np.floor(np.multiply(doubled / 2, float(1 / scale), dtype=kind)) != exact).any():
                return False
    return True


def same_padding(length: int, size: int, stride: int, dilation: int) -> int:
    """The padding that "same" puts before the first position. An odd one out goes after."""
    last_start = (math.ceil(length / stride) - 1) * stride
    return max(0, last_start + (size - 1) * dilation + 1 - length) // 2


@dataclass(frozen=True, eq=False)
class AxisLine:
    """One of the image's axes, as one tensor has it."""

    axis: int
    length: int
    scale: Fraction = Fraction(1)  # positions for each pixel of the image
    sources: tuple[tuple["AxisLine", Reads], ...] = ()
