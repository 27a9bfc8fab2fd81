"""Checking that two models take the same training step.

No fixed tolerance fits: rounding moves the gradients of a deep float32 network by a percent, and
those of a small one by a millionth. So the noise is measured. The plain model runs again with its
weights nudged by a few units in the last place, and the lean one may differ by a few times what
that does. Rounding can also flip a single ReLU, which is rare and large; but a fault shows at the
nudged weights too, and such a flip does not.
"""

import importlib
import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from slimskip.backends.sizes import format_bytes
from slimskip.conversion.trials import Array, Loss, Named, Trial
from slimskip.layers.checks import check_count, check_flag
from slimskip.libraries import check_model
from slimskip.profiling import profile
from slimskip.text import table

_GROUPS = ("outputs", "gradients", "statistics")
_NUDGES = 2
_NUDGE_SPACINGS = 8  # in float32 and float64; half precision is nudged by one
_NOISE_MULTIPLE = 4
# A long sum that no weight enters, such as a last bias's gradient, rounds but feels no nudge.
_FLOOR_SPACINGS = 1024
_HALF_FLOOR_SPACINGS = 4  # half precision sums in float32
_HALF_PRECISION = 2.0**-11

_NO_GRADIENT = np.zeros(())

Results = dict[str, list[tuple[str, Array]]]


@dataclass(frozen=True)
class Difference:
    """Of one group of tensors.

    Attributes:
        largest: the largest absolute difference of any element.
        excess: the largest ratio of a tensor's difference to what noise allows it; above 1 fails.
        worst: the name of the tensor that has this ratio.
        count: how many tensors were compared.
    """

    largest: float
    excess: float
    worst: str
    count: int

    @property
    def ok(self) -> bool:
        return self.excess <= 1


@dataclass(frozen=True)
class Cost:
    """Of one forward and backward pass. `peak_bytes` is None if no allocation could be seen."""

    peak_bytes: int | None
    seconds: float


@dataclass(frozen=True)
class Verification:
    """True if the two models agree."""

    outputs: Difference
    gradients: Difference
    statistics: Difference
    plain: Cost
    lean: Cost
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.outputs.ok and self.gradients.ok and self.statistics.ok

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        labels = ("outputs", "gradients", "running statistics")
        groups = dict(zip(labels, (self.outputs, self.gradients, self.statistics), strict=True))
        rows = [("", "Largest difference", "Of the allowed", "")]
        for label, group in groups.items():
            verdict = "same" if group.ok else f"DIFFERENT, most in {group.worst}"
            excess = f"{group.excess:.2g}x" if np.isfinite(group.excess) else "beyond any"
            numbers = (f"{group.largest:.1e}", excess, verdict)
            rows.append((label, *(numbers if group.count else ("-", "-", "none to compare"))))
        peaks = [cost.peak_bytes for cost in (self.plain, self.lean)]
        sizes = ["unseen" if peak is None else format_bytes(peak) for peak in peaks]
        times = [f"{cost.seconds * 1000:.1f} ms" for cost in (self.plain, self.lean)]
        costs = [
            ("", "Plain", "Lean", "Lean / plain"),
            ("peak memory", *sizes, f"{peaks[1] / peaks[0]:.2f}" if peaks[0] and peaks[1] else "-"),
            ("step time", *times, f"{self.lean.seconds / self.plain.seconds:.2f}"),
        ]
        failed = " and ".join(label for label, group in groups.items() if not group.ok)
        verdict = f"FAILED: the {failed} differ." if failed else "OK: equal up to rounding."
        return "\n".join([table([*rows, ("",) * 4, *costs]), "", *self.notes, verdict])


def verify(
    plain: Any,
    lean: Any,
    batch: Any,
    *,
    loss: Loss | None = None,
    training: bool = True,
    rounds: int = 3,
) -> Verification:
    """Run one step of each model, and print and return how they differ. Both are left as they were.

    Args:
        plain, lean: two torch modules or two Keras models with equal weights, shared or not.
        batch: the models' input, without labels. For torch, a tuple holds several arguments.
        loss: maps a model's result to a scalar. By default every output gets a random gradient.
        training: whether the models run in training mode.
        rounds: how many steps of each model are timed.
    """
    library = check_model("plain", plain)
    if check_model("lean", lean) != library:
        raise TypeError("`plain` and `lean` must be of one library. Received: torch and Keras")
    if loss is not None and not callable(loss):
        raise TypeError(f"`loss` must be a function of the model's result. Received: loss={loss!r}")
    check_flag("training", training)
    check_count("rounds", rounds)
    make = importlib.import_module(f"slimskip.conversion.{library}_trial").ModelTrial
    first, second = (make(model, batch, loss, training) for model in (plain, lean))
    second.weights = _aligned("weights", first.weights, second.weights)
    second.statistics = _aligned("running statistics", first.statistics, second.statistics)
    second.draw_like(first)
    notes = _notes_on_start(first, second)
    differences = _compare(first, second, needs_gradients=loss is not None)
    if any(np.isnan(each.largest) for each in differences):
        notes.append("Some values are NaN, so they cannot be compared.")
    (plain_cost, lean_cost), unseen = _costs([first, second], rounds)
    notes += unseen
    outputs, gradients, running = differences
    result = Verification(outputs, gradients, running, plain_cost, lean_cost, tuple(notes))
    print(result)
    return result


def _aligned(what: str, first: Named, second: Named) -> Named:
    """`second` in the order of `first`: by name if the names are the same, else as it comes."""
    by_name = dict(second)
    if len(by_name) == len(second) == len(first) and by_name.keys() == dict(first).keys():
        second = [(name, by_name[name]) for name, _ in first]
    if len(first) != len(second):
        received = f"{len(first)} and {len(second)} tensors"
    elif odd := [(a, b) for a, b in zip(first, second, strict=True) if a[1].shape != b[1].shape]:
        received = " and ".join(f"`{name}` of shape {tuple(x.shape)}" for name, x in odd[0])
    else:
        return second
    raise ValueError(f"`plain` and `lean` must have the same {what}. Received: {received}")


def _notes_on_start(first: Trial, second: Trial) -> list[str]:
    pairs = zip(first.weights + first.statistics, second.weights + second.statistics, strict=True)
    for (name, one), (_, other) in pairs:
        if one is not other and not np.array_equal(first.read(one), second.read(other)):
            return [f"The models differ before the step, first in {name}. Load the same weights."]
    return []


def _run(trial: Trial, nudge: int, size: float) -> Results:
    with trial.running():
        random = np.random.default_rng(nudge)
        for _, weight in trial.weights if nudge else ():
            trial.scale(weight, np.asarray(1 + size * random.uniform(-1, 1, tuple(weight.shape))))
        outputs, gradients = trial.step()
        groups = (outputs, list(zip(trial.sources(), gradients, strict=True)), trial.statistics)
        return {
            group: [(name, _NO_GRADIENT if x is None else trial.read(x)) for name, x in tensors]
            for group, tensors in zip(_GROUPS, groups, strict=True)
        }


def _compare(first: Trial, second: Trial, *, needs_gradients: bool) -> list[Difference]:
    precision = max(first.precision, second.precision)
    size = precision * (1 if precision > _HALF_PRECISION else _NUDGE_SPACINGS)
    expected = _run(first, 0, size)
    if not expected["outputs"]:
        raise ValueError("The models must return tensors. Received: a result that holds none")
    if needs_gradients and all(x is _NO_GRADIENT for _, x in expected["gradients"]):
        raise ValueError(
            "`loss` must be differentiable, or there are no gradients to compare. "
            "Received: a loss from which none flows back"
        )
    found = _gaps(expected, _run(second, 0, size))
    least = found
    nudged = [_run(first, nudge, size) for nudge in range(1, _NUDGES + 1)]
    noises = [_gaps(expected, results) for results in nudged]
    allowed = {
        group: _allowed(expected[group], np.max([noise[group] for noise in noises], 0), precision)
        for group in _GROUPS
    }
    for nudge, results in enumerate(nudged, start=1):
        if not all(np.all(least[group] <= allowed[group]) for group in _GROUPS):
            again = _gaps(results, _run(second, nudge, size))
            least = {group: np.minimum(least[group], again[group]) for group in _GROUPS}
    return [
        _summary(expected[group], found[group], least[group], allowed[group]) for group in _GROUPS
    ]


def _gaps(expected: Results, actual: Results) -> dict[str, Array]:
    """The largest difference of each tensor."""
    shapes = [[value.shape for _, value in each["outputs"]] for each in (expected, actual)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            "`plain` and `lean` must return tensors of the same shapes. "
            f"Received: {shapes[0]} and {shapes[1]}"
        )
    with np.errstate(invalid="ignore"):  # equal infinities are no difference
        return {
            group: np.array(
                [
                    np.max(np.where(one == other, 0, np.abs(one - other)), initial=0)
                    for (_, one), (_, other) in zip(expected[group], actual[group], strict=True)
                ]
            )
            for group in _GROUPS
        }


def _allowed(expected: list[tuple[str, Array]], noise: Array, precision: float) -> Array:
    scales = np.array([np.max(np.abs(x), initial=0, where=np.isfinite(x)) for _, x in expected])
    # A tensor with few elements may be quiet by chance, so a noisy one gets the typical share too.
    noisy = (scales > 0) & (noise > 0)
    typical = np.median(noise[noisy] / scales[noisy]) if noisy.any() else 0.0
    measured = np.maximum(noise, typical * scales * noisy)
    whole = np.array([np.array_equal(x, np.round(x)) for _, x in expected], dtype=bool)
    spacings = _HALF_FLOOR_SPACINGS if precision > _HALF_PRECISION else _FLOOR_SPACINGS
    floor = spacings * precision * scales * (noisy | ~whole)  # a counter has to be exact
    return np.asarray(_NOISE_MULTIPLE * measured + floor)


def _summary(
    expected: list[tuple[str, Array]], found: Array, least: Array, allowed: Array
) -> Difference:
    if not expected:
        return Difference(0.0, 0.0, "", 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        excess = np.where(least == 0, 0, least / allowed)
    worst = int(np.argmax(excess))  # a NaN wins
    return Difference(float(found.max()), float(excess[worst]), expected[worst][0], len(expected))


def _costs(trials: list[Trial], rounds: int) -> tuple[list[Cost], list[str]]:
    """Also the profiler's reasons for any peak that it could not see."""
    peaks, unseen = [], list[str]()
    for trial in trials:
        with trial.running():
            report = profile(trial.step)
        peaks.append(report.peak_bytes)
        if report.peak_bytes is None:
            unseen = list(report.blind_spots)
    seconds: list[list[float]] = [[] for _ in trials]
    for _ in range(rounds):
        for trial, taken in zip(trials, seconds, strict=True):
            with trial.running():
                start = time.perf_counter()
                trial.step()
                taken.append(time.perf_counter() - start)
    medians = map(statistics.median, seconds)
    return [Cost(*pair) for pair in zip(peaks, medians, strict=True)], unseen
