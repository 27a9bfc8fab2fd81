"""Judging whether two models take the same step.

No fixed tolerance fits: rounding moves the gradients of a deep float32 network by a percent, and
those of a small one by a millionth. So the noise is measured. The plain model runs again with its
weights nudged by a few units in the last place, and the lean one may differ by a few times what
that does. Rounding can also flip a single ReLU, which is rare and large; but a fault shows at the
nudged weights too, and such a flip does not.

That much noise could hide a fault. So a visible difference is looked at again in a higher
precision. The precision as given still comes first, since some code runs only there.

A lean model's first step makes a plan that later steps follow, so a fault may be in either alone.
Both are judged.
"""

from dataclasses import dataclass

import numpy as np

from slimskip.conversion.verifying import gaps
from slimskip.conversion.verifying.gaps import MEAN, Expected, root_mean_square
from slimskip.conversion.verifying.trials import Array, Named, Trial

# "changes" are those that a step makes to its own weights.
_GROUPS = ("outputs", "gradients", "statistics", "changes")
_NUDGES = 2
_NUDGE_SPACINGS = 8  # in float32 and float64; half precision is nudged by one
# Gaps, relative to a tensor's size. A visible one calls for a run in a higher precision. A large
# one is inconclusive unless that run explains it.
_VISIBLE, _LARGE = 1e-3, 0.2
_FEW_ELEMENTS = 16  # the size of a smaller tensor changes by chance
_SAME_SIZE = 1.5
_OTHER_ORDER = 16  # a sum in another order may round this much worse, which no nudge shows
# A tensor that shrinks to this share in the finer dtype was nothing but rounding error.
_VANISHES = {"float64": 0.01, "float32": 0.05}

_NO_GRADIENT, _UNCHANGED = np.zeros(()), np.zeros(())

Results = dict[str, list[tuple[str, Array]]]


@dataclass(frozen=True)
class Difference:
    """Of one group of tensors.

    Attributes:
        largest: the largest absolute difference of any element.
        excess: the largest ratio of a tensor's difference to what noise allows it; above 1 fails.
        worst: the name of the tensor that has this ratio.
        count: how many tensors were compared.
        undecided: the tensors in which a large difference may or may not be rounding.
    """

    largest: float
    excess: float
    worst: str
    count: int
    undecided: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.excess <= 1 and not self.undecided


@dataclass
class _Pair:
    """One tensor of both models, at the precision as given."""

    expected: Expected
    actual: Array
    gap: Array
    allowed: Array
    is_noise: bool = False  # such as the gradient of a bias before a norm, which should be zero
    is_settled: bool = False

    @property
    def excess(self) -> float:
        with np.errstate(divide="ignore", invalid="ignore"):
            return float(np.max(np.where(self.gap == 0, 0, self.gap / self.allowed)))

    def judge_first_step(self, value: Array) -> None:
        """Count the first step's gap too: from plain code or the later step, the smaller."""
        gaps = [self.expected.gap([(each, value)]) for each in (self.expected.value, self.actual)]
        gap = np.minimum(*gaps)
        if not np.all(gap <= self.gap):
            self.gap, self.actual = np.maximum(self.gap, gap), value

    def exceeds(self, share: float) -> bool:
        return not self.is_noise and bool(self.gap[MEAN] > share * self.expected.size)


def compare(
    first: Trial, second: Trial, *, needs_gradients: bool
) -> tuple[list[Difference], list[str]]:
    """The difference of each group, and notes for the user."""
    plain, notes = _step(first), []
    try:
        plain["gradients"] += _input_gradients(first)
    except Exception as error:  # the step itself ran, so the inputs are the cause
        first.compares_inputs = second.compares_inputs = False
        notes.append(f"The inputs' gradients are left out, since `plain` raised {error!r:.200}.")
    unplanned = _run(second)
    _check_results(plain, unplanned, needs_gradients)
    groups = _compare_as_given(first, second, plain, _run(second))
    for group, pairs in groups.items():
        for pair, (_, value) in zip(pairs, unplanned[group], strict=True):
            pair.judge_first_step(value)
    pairs = [pair for group in groups.values() for pair in group]
    if all(pair.excess <= 1 for pair in pairs) and any(pair.exceeds(_VISIBLE) for pair in pairs):
        notes += _look_again(first, second, groups)
    changed = [pair for pair in groups["changes"] if pair.expected.value.any() or pair.gap.any()]
    shown = groups["outputs"], groups["gradients"], groups["statistics"] + changed
    return list(map(_summary, shown)), notes


def _run(trial: Trial, nudge: int = 0, size: float = 0, dtype: str | None = None) -> Results:
    results = _step(trial, nudge, size, dtype)
    # A second step, since some faults show only while the inputs need no gradient.
    if trial.compares_inputs:
        results["gradients"] += _input_gradients(trial, nudge, size, dtype)
    return results


def _step(trial: Trial, nudge: int = 0, size: float = 0, dtype: str | None = None) -> Results:
    with trial.running(dtype):
        _nudge(trial, nudge, size)
        before = _read(trial, trial.weights)
        outputs, gradients = trial.step()
        named = [(name, x) for (name, _), x in zip(trial.weights, gradients, strict=True)]
        changes = [
            (name, _change(old, trial.read(weight)))
            for (name, old), weight in zip(before, trial.latest_weights(), strict=True)
        ]
        found = [_read(trial, each) for each in (outputs, named, trial.statistics)]
        return dict(zip(_GROUPS, [*found, changes], strict=True))


def _change(old: Array, new: Array) -> Array:
    """What a step did to a weight. Compared as part of the weight, a small change would be lost."""
    if old.shape != new.shape:
        return new
    return _UNCHANGED if np.array_equal(old, new, equal_nan=True) else new - old


def _input_gradients(
    trial: Trial, nudge: int = 0, size: float = 0, dtype: str | None = None
) -> list[tuple[str, Array]]:
    with trial.running(dtype):
        _nudge(trial, nudge, size)
        return _read(trial, trial.input_gradients())


def _nudge(trial: Trial, seed: int, size: float) -> None:
    random = np.random.default_rng(seed)
    for _, weight in trial.weights if seed else ():
        trial.scale(weight, np.asarray(1 + size * random.uniform(-1, 1, tuple(weight.shape))))


def _read(trial: Trial, tensors: Named) -> list[tuple[str, Array]]:
    return [(name, _NO_GRADIENT if x is None else trial.read(x)) for name, x in tensors]


def _compare_as_given(
    first: Trial, second: Trial, plain: Results, lean: Results
) -> dict[str, list[_Pair]]:
    precision = max(first.precision, second.precision)
    size = precision * (1 if precision > gaps.HALF_PRECISION else _NUDGE_SPACINGS)
    nudged = [_run(first, nudge, size) for nudge in range(1, _NUDGES + 1)]
    groups = {}
    for group in _GROUPS:
        expected = [
            Expected(name, value, [results[group][at][1] for results in nudged])
            for at, (name, value) in enumerate(plain[group])
        ]
        parts = zip(expected, lean[group], gaps.allowances(expected, precision), strict=True)
        groups[group] = [
            _Pair(x, y, x.gap([(x.value, y)]), allowed) for x, (_, y), allowed in parts
        ]
    for pairs in groups.values():
        if precision <= gaps.HALF_PRECISION:
            _mark_noise(pairs, gaps.FLOOR_SPACINGS * precision)
        else:
            _leave_noise_to_a_finer_run(pairs, precision)
    runs = [(plain, lean)]
    for nudge, results in enumerate(nudged, start=1):
        if not all(x.excess <= 1 and not x.exceeds(_LARGE) for g in groups.values() for x in g):
            runs.append((results, _run(second, nudge, size)))
            for group, pairs in groups.items():
                for at, pair in enumerate(pairs):
                    values = [(x[group][at][1], y[group][at][1]) for x, y in runs]
                    pair.gap = pair.expected.gap(values)
    return groups


def _check_results(plain: Results, lean: Results, needs_gradients: bool) -> None:
    if not plain["outputs"]:
        raise ValueError("The models must return tensors. Received: a result that holds none")
    if needs_gradients and all(x is _NO_GRADIENT for _, x in plain["gradients"]):
        raise ValueError(
            "`loss` must be differentiable, or there are no gradients to compare. "
            "Received: a loss from which none flows back"
        )
    shapes = [[value.shape for _, value in each["outputs"]] for each in (plain, lean)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            "`plain` and `lean` must return tensors of the same shapes. "
            f"Received: {shapes[0]} and {shapes[1]}"
        )


def _mark_noise(pairs: list[_Pair], share: float) -> None:
    """Mark tensors of pure rounding error: tiny beside the rest, and upset by any nudge."""
    sizes = [root_mean_square(pair.expected.value) for pair in pairs]
    for pair, size in zip(pairs, sizes, strict=True):
        is_tiny = size <= share * max(sizes)
        pair.is_noise = is_tiny and pair.expected.noise[MEAN] > _LARGE * pair.expected.size
        if pair.is_noise:
            pair.allowed = pair.allowed * _OTHER_ORDER


def _leave_noise_to_a_finer_run(pairs: list[_Pair], precision: float) -> None:
    """A sum that should be zero may be as large as a last bit of the largest tensor beside it.

    Plain code's can be far smaller, if a graph has removed its casts to half precision.
    """
    last_bit = precision * max((root_mean_square(x.expected.value) for x in pairs), default=0)
    for pair in (x for x in pairs if x.expected.noise[MEAN] > _LARGE * x.expected.size):
        error = np.full(pair.expected.value.shape, _OTHER_ORDER * last_bit)
        pair.allowed = np.maximum(pair.allowed, pair.expected.size_of(error))


def _look_again(first: Trial, second: Trial, groups: dict[str, list[_Pair]]) -> list[str]:
    for dtype in (dtype for dtype in first.finer_dtypes if dtype in second.finer_dtypes):
        try:
            plain, lean = _run(first, dtype=dtype), _run(second, dtype=dtype)
        except Exception:  # a model may have its own casts, or may not fit
            continue
        tolerance = max(_VISIBLE, 2 * first.weight_precision, 2 * second.weight_precision)
        for group, pairs in groups.items():
            for pair, (_, x), (_, y) in zip(pairs, plain[group], lean[group], strict=True):
                _settle(pair, x, y, dtype, tolerance)
        return [f"The differences were visible, so both models also ran in {dtype}."]
    return []


def _settle(pair: _Pair, plain: Array, lean: Array, dtype: str, tolerance: float) -> None:
    """Judge a pair by its values in the finer `dtype`. Only float64 is exact enough to fail it."""
    coarse = pair.expected
    fine = Expected(coarse.name, plain, near=coarse.local)
    sizes = [root_mean_square(x) for x in (plain, lean)]
    rough = [root_mean_square(x) for x in (coarse.value, pair.actual)]
    if pair.is_noise or max(sizes) <= _VANISHES[dtype] * max(rough):
        pair.is_noise = True
        return
    gap = fine.gap([(plain, lean)])
    if dtype == "float64" and not gap[MEAN] <= tolerance * fine.size:
        pair.gap, pair.allowed = gap[[MEAN, MEAN]], np.full(2, tolerance * fine.size)
    elif gap[MEAN] <= _LARGE * fine.size:
        # A fault may exist only at the precision as given, so there the two must still be alike.
        own = coarse.size_of(pair.actual)
        is_alike = own <= _SAME_SIZE * coarse.size <= _SAME_SIZE**2 * own and not pair.exceeds(1)
        pair.is_settled = is_alike or (coarse.value.size < _FEW_ELEMENTS and own > 0)


def _summary(pairs: list[_Pair]) -> Difference:
    if not pairs:
        return Difference(0.0, 0.0, "", 0)
    alike = [pair for pair in pairs if not np.isinf(pair.gap).all()]
    distances = [np.max(gaps.distances(x.expected.value, x.actual), initial=0) for x in alike]
    largest = np.max(distances) if len(alike) == len(pairs) else np.inf
    worst = pairs[int(np.argmax([pair.excess for pair in pairs]))]  # a NaN wins
    doubtful = [pair for pair in pairs if pair.excess <= 1 and pair.exceeds(_LARGE)]
    undecided = tuple(pair.expected.name for pair in doubtful if not pair.is_settled)
    return Difference(float(largest), worst.excess, worst.expected.name, len(pairs), undecided)
