"""Finding out whether a head may be called on a few rows at a time.

The head is rehearsed on made-up features. Each rehearsal starts from the same state and seeds, and
leaves nothing behind. A head takes chunks if

- a row's result stays the same when other rows change;
- a call writes no state and adds no loss, which every chunk would do again;
- each row gets random numbers of its own;
- a row's result is the same in another place, and among fewer rows.

A weight that starts at zero would hide a branch until it has been trained, so the rehearsal gives
it other values.
"""

import enum
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from slimskip.backends.frameworks import dtype_name

_ROWS = 32
_SAMPLED_CLASSES = 256
_QUIETEST, _LOUD = 0.01, 30.0  # a quiet row shows a weak influence, and the more so of a loud one
_NEARLY_ZERO = 1e-3
# What another kernel's rounding may do to a row's values on average, and to a single one.
_ROUNDING, _ROUNDING_IN_HALF, _ROUNDING_OF_ONE = {"float64": 1e-6, "float32": 1e-3}, 2e-2, 0.2
_REMEMBERED = 8  # verdicts for one head


class Obstacle(enum.Enum):
    MIXES = "mixes rows"
    BATCH_NORM = "has a batch norm that is training"
    PLACES = "gives a row another result in another place, or among fewer rows"
    WRITES = "changes its state or adds a loss in each call"
    SHARES_DRAWS = "changes from call to call in the same way for several rows"
    UNREPEATABLE = "does not repeat its results"
    UNKNOWN = "cannot be tried on other features"


class Rehearsed(NamedTuple):
    """`samples` has the `sample` of each call's outputs, and `dtype` is that of the outputs."""

    samples: list[np.ndarray]
    dtype: str
    writes: bool


# (features for one call after another, whether to call as in inference)
Rehearse = Callable[[Sequence[np.ndarray], bool], Rehearsed]

_verdicts: weakref.WeakKeyDictionary[Any, dict[Hashable, Obstacle | None]]
_verdicts = weakref.WeakKeyDictionary()


def obstacle_of(
    head: Any, settings: Hashable, rehearse: Rehearse, features: Any, rank: int
) -> Obstacle | None:
    """For `rank` axes, and the width and dtype of `features`. Kept while `settings` are equal."""
    width, dtype = features.shape[-1], dtype_name(features)
    known, key = _verdicts.setdefault(head, {}), (settings, rank, width, dtype)
    if key in known:
        return known[key]
    try:
        obstacle = _examine(rehearse, rank, width) if "float" in dtype else Obstacle.UNKNOWN
    except Exception:  # as from a head that keeps to one shape
        obstacle = Obstacle.UNKNOWN
    if len(known) >= _REMEMBERED:
        known.clear()
    known[key] = obstacle
    return obstacle


def sample(outputs: Any) -> Any:
    return outputs[..., :: -(-outputs.shape[-1] // _SAMPLED_CLASSES)]


def corner(weight: Any) -> Any:
    """Enough of a weight to tell whether it starts at zero."""
    return weight[(slice(8),) * len(weight.shape)]


def stand_in(corner: np.ndarray, shape: Sequence[int]) -> np.ndarray | None:
    """Other values for a weight, if it is nearly zero."""
    if not corner.size or not np.abs(corner).max() < _NEARLY_ZERO:
        return None
    return np.asarray(np.random.default_rng(0).random(tuple(shape), np.float32))


def _examine(rehearse: Rehearse, rank: int, width: int) -> Obstacle | None:
    random, leading = np.random.default_rng(0), (*[2] * (rank - 2), max(2, _ROWS >> rank - 2))
    scales = _QUIETEST ** random.random((*leading, 1), np.float32)
    features = random.standard_normal((*leading, width), np.float32) * scales
    stays = random.random(leading) < 0.5
    (first, second), dtype, writes = rehearse([features, features], False)
    if first.shape[:-1] != leading or np.isnan(first).any():
        return Obstacle.UNKNOWN

    def differ(found: np.ndarray, expected: np.ndarray) -> bool:
        return _differ(found, expected, _ROUNDING.get(dtype, _ROUNDING_IN_HALF))

    louder = np.where(stays[..., None], features, (features[..., ::-1] / scales + 1) * _LOUD)
    if differ(rehearse([louder], False).samples[0][stays], first[stays]):
        is_repeated = not differ(rehearse([features], False).samples[0], first)
        return Obstacle.MIXES if is_repeated else Obstacle.UNREPEATABLE
    is_random = differ(second, first)
    whole, again, rows = rehearse([features, features, features[stays][::-1]], is_random).samples
    if differ(again, whole):
        return Obstacle.UNREPEATABLE
    if differ(rows, whole[stays][::-1]):
        return Obstacle.PLACES
    if is_random:
        alike = np.broadcast_to((features / scales)[(0,) * (rank - 1)], features.shape)
        drawn = np.stack(rehearse([alike, alike], False).samples)
        if any(not differ(np.roll(drawn, 1, axis), drawn) for axis in range(1, rank)):
            return Obstacle.SHARES_DRAWS
    return Obstacle.WRITES if writes else None


def _differ(found: np.ndarray, expected: np.ndarray, rounding: float) -> bool:
    if found.shape != expected.shape:
        return True
    with np.errstate(all="ignore"):
        # A class may be barred by an infinite logit, or by a huge one.
        usual = np.median(np.nan_to_num(np.abs(expected), posinf=0), -1, keepdims=True)
        gaps = np.abs(found - expected) / (np.abs(found) + np.abs(expected) + usual)
        gaps = np.where(found == expected, 0, gaps)
    return not (gaps.mean(-1).max() <= rounding and gaps.max() <= _ROUNDING_OF_ONE)
