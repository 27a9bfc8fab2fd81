"""Checking that two models take the same training step, and what each step costs."""

import importlib
import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from slimskip.backends.libraries import check_model
from slimskip.backends.sizes import format_bytes
from slimskip.conversion.verifying.comparison import (
    Difference as Difference,  # pickles name it here
)
from slimskip.conversion.verifying.comparison import compare
from slimskip.conversion.verifying.trials import Loss, Named, Trial
from slimskip.layers.checks import check_count, check_flag
from slimskip.profiling import profile
from slimskip.text import table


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

    @property
    def inconclusive(self) -> bool:
        """Whether nothing is known to differ, but rounding is too coarse to rule it out."""
        groups = (self.outputs, self.gradients, self.statistics)
        return not self.ok and all(group.excess <= 1 for group in groups)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        labels = ("outputs", "gradients", "weights and buffers")
        groups = dict(zip(labels, (self.outputs, self.gradients, self.statistics), strict=True))
        rows = [("", "Largest difference", "Of the allowed", "")]
        for label, group in groups.items():
            verdict = "same" if group.excess <= 1 else f"DIFFERENT, most in {group.worst}"
            if group.excess <= 1 and group.undecided:
                verdict = f"undecided in {len(group.undecided)}, first in {group.undecided[0]}"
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
        failed = " and ".join(label for label, group in groups.items() if not group.excess <= 1)
        verdict = f"FAILED: the {failed} differ." if failed else "OK: equal up to rounding."
        if self.inconclusive:
            verdict = (
                "INCONCLUSIVE: rounding is nearly as large as these tensors, and could hide a "
                "fault.\nBuild both models in a higher precision, or verify a larger batch or a "
                "shallower part of them."
            )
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
    """Run steps of each model, and print and return how they differ. Both are left as they were.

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
    make = importlib.import_module(f"slimskip.conversion.verifying.{library}_trial").ModelTrial
    first, second = (make(model, batch, loss, training) for model in (plain, lean))
    second.weights = _aligned("weights", first.weights, second.weights)
    second.statistics = _aligned("running statistics", first.statistics, second.statistics)
    second.draw_like(first)
    notes = _notes_on_start(first, second)
    differences, remarks = compare(first, second, needs_gradients=loss is not None)
    notes += remarks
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
