"""Which of many views may overlap, found by sorting instead of by trying every pair.

Modulo any number, a view's addresses lie on an arc of a circle, and views that overlap have arcs
that do. Modulo one of their strides, the arcs of columns and of crops are short.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from slimskip.storage.views import View

_MOST_MODULI = 6
# The most candidate pairs for each view: on the circle with the fewest, and after all circles have
# filtered them. `_FREE_PAIRS` more are allowed in any case.
_MOST_SIEVED, _MOST_LEFT, _FREE_PAIRS = 256, 16, 20_000

Numbers = NDArray[np.int64]


def earlier_neighbours(views: Sequence[View]) -> dict[int, list[int]] | None:
    """For each view, those before it that it may overlap. None if there are too many such pairs."""
    starts, ends = np.array([view.bounds for view in views], np.int64).T
    strides = Counter(abs(s) for view in views for n, s in view.axes if n > 1 and s)
    moduli = [int(ends.max() - starts.min()), *dict(strides.most_common(_MOST_MODULI))]
    circles = [_Circle(views, starts, modulus) for modulus in moduli]
    best = min(circles, key=lambda circle: int(circle.followers.sum()))
    if best.followers.sum() > _MOST_SIEVED * len(views) + _FREE_PAIRS:
        return None
    first, second = best.pairs()
    for circle in circles:
        meet = circle.covers(first, second) | circle.covers(second, first)
        first, second = first[meet], second[meet]
    if len(first) > _MOST_LEFT * len(views) + _FREE_PAIRS:
        return None
    found = defaultdict(list)
    for earlier, later in np.unique(np.sort([first, second], axis=0), axis=1).T.tolist():
        found[later].append(earlier)
    return found


class _Circle:
    def __init__(self, views: Sequence[View], starts: Numbers, modulus: int) -> None:
        reaches = (
            view.dtype.size + sum((n - 1) * (abs(s) % modulus) for n, s in view.axes)
            for view in views
        )
        self._modulus, self._starts = modulus, starts % modulus
        self._lengths = np.array([min(reach, modulus) for reach in reaches], np.int64)
        self._order = np.argsort(self._starts, kind="stable")
        ordered = self._starts[self._order]
        twice_round = np.concatenate([ordered, ordered + modulus])
        reached = np.searchsorted(twice_round, ordered + self._lengths[self._order])
        self.followers = reached - np.arange(len(views)) - 1  # the arcs that begin on each arc

    def pairs(self) -> tuple[Numbers, Numbers]:
        first = np.repeat(np.arange(len(self._order)), self.followers)
        steps = np.arange(len(first)) - (np.cumsum(self.followers) - self.followers)[first] + 1
        return self._order[first], self._order[(first + steps) % len(self._order)]

    def covers(self, first: Numbers, second: Numbers) -> NDArray[np.bool_]:
        ahead = (self._starts[second] - self._starts[first]) % self._modulus
        return np.asarray(ahead < self._lengths[first])
