"""How far apart two tensors are, and how far rounding may move them.

A difference counts relative to its element's size, or to its tensor's usual size if that is larger.
The part of it that lasts through every run counts relative to the size of the element's own
neighbourhood, as its values and its noise tell it. So huge values, however many, hide nothing
about the others.
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from slimskip.conversion.verifying.trials import Array

WORST, MEAN = 0, 1  # the two parts of a gap: its largest element, and its root mean square
HALF_PRECISION = 2.0**-11

_USUAL = 0.9  # the quantile of the magnitudes that counts as a tensor's usual size
# A neighbourhood's size is overestimated so far that, by odds of this to 1, none of a tensor's is
# underestimated by chance.
_ODDS = 64
_NOISE_MULTIPLE = 4
# The least allowance, in units in the last place. A long sum that depends on no weight, such as a
# last bias's gradient, rounds although a nudge shows no noise in it.
FLOOR_SPACINGS = 1024
_HALF_FLOOR_SPACINGS = 4  # half precision sums in float32


def root_mean_square(x: Array) -> float:
    largest = float(np.max(np.abs(x), initial=0))
    if not 0 < largest < np.inf:
        return largest
    return largest * float(np.sqrt(np.mean(np.square(x / largest))))


class Expected:
    """One tensor of the plain model. `nudged` are its values under slightly other weights.

    `near` is the `local` of the same tensor in another precision, for one that was not nudged.
    """

    def __init__(
        self, name: str, value: Array, nudged: Sequence[Array] = (), near: Array | None = None
    ) -> None:
        self.name, self.value = name, value
        sizes = _finite(np.abs(value))
        shifts = [distances(value, other) for other in nudged if other.shape == value.shape]
        shift = _finite(np.max([np.zeros(value.shape), *shifts], axis=0))
        moves = (sizes > 0) & (shift > 0)  # constants, such as a mask, are left out
        magnitudes = sizes[moves if moves.any() else sizes > 0]
        self._usual = float(np.quantile(magnitudes, _USUAL)) if magnitudes.size else 1.0
        self.size = self.size_of(value)
        self.is_count = bool(np.array_equal(value, np.round(value)))
        noises = [self._parts(each, self._usual) for each in shifts]
        self.noise = np.nan_to_num(np.max([np.zeros(2), *noises], axis=0), nan=np.inf)
        # Where large terms cancel, an element's noise still tells their size.
        if self.noise[MEAN] > 0:
            sizes = np.maximum(sizes, shift * (self.size / self.noise[MEAN]))
        is_known = near is not None and near.shape == value.shape
        self.local: Array = np.asarray(near) if is_known else _local_sizes(sizes, shift > 0)

    def _scaled(self, x: Array, scale: Array | float) -> Array:
        return np.asarray(x / np.maximum(_finite(np.abs(self.value)), scale))

    def _parts(self, apart: Array, scale: Array | float) -> Array:
        scaled = self._scaled(apart, scale)
        return np.array([np.max(scaled, initial=0), root_mean_square(scaled)])

    def size_of(self, x: Array) -> float:
        return root_mean_square(self._scaled(_finite(x), self._usual))

    def gap(self, runs: Sequence[tuple[Array, Array]]) -> Array:
        """The gap between the two models' values, which `runs` has for each nudge.

        Only what shows in every run counts. A fault does, and a ReLU that rounding flips does not.
        """
        if not {x.shape for run in runs for x in run} <= {self.value.shape, ()}:
            return np.full(2, np.inf)
        apart = [distances(*run) for run in runs]
        overall = np.min([self._parts(each, self._usual) for each in apart], axis=0)
        lasting = functools.reduce(np.minimum, apart)
        return np.asarray(np.maximum(overall, self._parts(lasting, self.local)))


def _finite(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0)


def _local_sizes(sizes: Array, moves: NDArray[np.bool_]) -> Array:
    """For each element, the size that its difference is measured against.

    Its neighbourhoods are the element itself, and its slice along each axis. Each gives an upper
    estimate, and the least of those is taken.
    """
    local = np.full(sizes.shape, np.inf)
    if not sizes.any():
        return local
    axes = range(sizes.ndim)
    for others in {(), *(tuple(axis for axis in axes if axis != kept) for kept in axes)}:
        count = moves.sum(others, keepdims=True)
        mean = np.sum(sizes * moves, others, keepdims=True) / np.maximum(count, 1)
        # Among many neighbourhoods, one may be small by chance, so the estimate grows with their
        # number. A size that moves rests on three numbers, a value and its two shifts, so a cube
        # root is enough for it.
        odds = _ODDS * count.size
        found = np.where(count, mean * np.cbrt(odds), sizes.max(others, keepdims=True) * odds)
        known = found[found > 0]
        typical = np.quantile(known, 0.5, method="lower") if known.size else np.inf
        local = np.minimum(local, np.where(found > 0, found, typical))
    return np.asarray(np.maximum(local, sizes))


def distances(one: Array, other: Array) -> Array:
    with np.errstate(invalid="ignore"):  # equal infinities are no difference
        return np.where(one == other, 0, np.abs(one - other))


def allowances(group: Sequence[Expected], precision: float) -> Array:
    """For each tensor, the gap that rounding explains."""
    noises = np.array([each.noise for each in group]).reshape(-1, 2)
    is_noisy = np.array([each.noise[WORST] > 0 for each in group], bool)
    is_rounded = np.array([each.size > 0 and not each.is_count for each in group], bool) | is_noisy
    # A tensor with few elements may be quiet by chance, so a noisy one gets the typical noise too.
    if is_noisy.any():
        noises[is_noisy] = np.maximum(noises[is_noisy], np.median(noises[is_noisy], axis=0))
    spacings = _HALF_FLOOR_SPACINGS if precision > HALF_PRECISION else FLOOR_SPACINGS
    sizes = np.array([(1, each.size) for each in group]).reshape(-1, 2)
    return np.asarray(_NOISE_MULTIPLE * noises + spacings * precision * sizes * is_rounded[:, None])
