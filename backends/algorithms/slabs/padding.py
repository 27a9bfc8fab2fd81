"""The input as if it were padded at its ends. Only the tiles that reach there are ever padded."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from slimskip.backends.algorithms.slabs.executor import Index
from slimskip.backends.algorithms.slabs.geometry import Positions

PadMode = Literal["reflect", "edge"]
PAD_MODES: tuple[PadMode, ...] = ("reflect", "edge")


class Padding:
    """`shape` is the padded one, and `added` has the new positions of each axis."""

    def __init__(
        self, shape: Sequence[int], multiples: Mapping[int, int], mode: PadMode = "reflect"
    ) -> None:
        self._lengths, self._mode = shape, mode
        self.added = {axis: extra for axis, n in multiples.items() if (extra := -shape[axis] % n)}
        self.shape = tuple(length + self.added.get(axis, 0) for axis, length in enumerate(shape))

    def resolve(self, source: Index) -> tuple[Index, dict[int, Positions]]:
        """The part of the real input to read, and the positions to take from it, by axis."""
        real, picks = list(source), {}
        for axis in self.added:
            length = self._lengths[axis]
            wanted = np.arange(*source[axis].indices(self.shape[axis]))
            if wanted[-1] >= length:
                if self._mode == "reflect" and length > 1:
                    wanted = length - 1 - abs(wanted % (2 * length - 2) - (length - 1))
                wanted = np.minimum(wanted, length - 1)
                real[axis] = slice(int(wanted.min()), int(wanted.max()) + 1)
                picks[axis] = wanted - wanted.min()
        return tuple(real), picks
