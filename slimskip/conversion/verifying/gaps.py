"""How far apart two tensors are, and how far rounding may move them.

Each element counts relative to its own size, or to its tensor's usual size if that is larger. So
one huge value, such as a mask's, hides nothing about the others.
"""

from collections.abc import Sequence

import numpy as np

from slimskip.conversion.verifying.trials import Array

WORST, MEAN = 0, 1  # the two parts of a gap: its largest element, and its root mean square
HALF_PRECISION = 2.0**-11

_USUAL = 0.9  # the quantile of the magnitudes that counts as a tensor's usual size
_NOISE_MULTIPLE = 4
# A long sum that no weight enters, such as a last bias's gradient, rounds but feels no nudge.
FLOOR_SPACINGS = 1024
_HALF_FLOOR_SPACINGS = 4  # half precision sums in float32


def root_mean_square(x: Array) -> float:
    largest = float(np.max(np.abs(x), initial=0))
    if not 0 < largest < np.inf:
        return largest
    return largest * float(np.sqrt(np.mean(np.square(x / largest))))


class Expected:
    """One tensor of the plain model. `nudged` are its values under slightly other weights."""

    def __init__(self, name: str, value: Array, nudged: Sequence[Array] = ()) -> None:
        self.name, self.value = name, value
        is_set = np.isfinite(value) & (value != 0)
        alike = [other for other in nudged if other.shape == value.shape]
        moves = is_set & np.any([other != value for other in alike], axis=0)  # a mask does not
        magnitudes = np.abs(value[moves if moves.any() else is_set])
        self._usual = float(np.quantile(magnitudes, _USUAL)) if magnitudes.size else 1.0
        self.size = self.size_of(value)
        self.is_count = bool(np.array_equal(value, np.round(value)))
        noises = [self.gap(value, other) for other in alike]
        self.noise = np.nan_to_num(np.max([np.zeros(2), *noises], axis=0), nan=np.inf)

    def _scaled(self, x: Array) -> Array:
        return np.asarray(x / np.maximum(np.nan_to_num(np.abs(self.value), posinf=0), self._usual))

    def size_of(self, x: Array) -> float:
        return root_mean_square(self._scaled(np.where(np.isfinite(x), x, 0)))

    def gap(self, one: Array, other: Array) -> Array:
        if not {one.shape, other.shape} <= {self.value.shape, ()}:
            return np.full(2, np.inf)
        apart = self._scaled(distances(one, other))
        return np.array([np.max(apart, initial=0), root_mean_square(apart)])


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
