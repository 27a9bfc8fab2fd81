"""Keeping a budget in Keras's training step, where the backend traces that step."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from slimskip.backends.algorithms.planning import fit
from slimskip.backends.algorithms.planning.fit import BudgetError
from slimskip.backends.algorithms.planning.planner import MOST_PLANS
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.interface import CompiledStep
from slimskip.layers.keras.dispatch import keras

# A budget of so many times plain code's expected peak is not worth a second compilation.
_AMPLE = 8
_CORRECTIONS = 2


def trace_for_each_shape(model: Any, make: Callable[[], object]) -> None:
    """`make()` gives the model a new `train_function`, which we replace by one for each shape.

    A single one would trace its second shape for any size, and a plan needs the sizes. Once there
    are many shapes, the new ones share a function after all.
    """
    functions: dict[object, Any] = {}

    def train_function(batches: Iterator[Any]) -> Any:
        data = next(batches)
        key: object = repr([getattr(x, "shape", None) for x in keras.tree.flatten(data)])
        key = key if key in functions or len(functions) < MOST_PLANS else None
        if key not in functions:
            present = model.train_function
            make()
            functions[key], model.train_function = model.train_function, present
        return functions[key](iter([data]))

    model.train_function = train_function


def compiled_within(
    budget: int, trace: Callable[[int], tuple[CompiledStep, Summary | None]]
) -> tuple[CompiledStep, Summary] | None:
    """The step, and its plan with the compiler's own peak. That exceeds `budget` only if none fits.

    A compiler orders and fuses ops as it likes, so a plan can only guess. `trace(aim)` traces the
    step with a plan for that many bytes. We lower the aim until the compiled step fits. The result
    is None if the step has no plan, or if the compiler does not tell.
    """
    aim, corrections = budget, _CORRECTIONS
    while True:
        try:
            step, plan = trace(aim)
        except BudgetError as refusal:
            (step, plan), corrections = trace(refusal.least_bytes), -1
        if plan is not None and _AMPLE * plan.plain_peak_bytes <= budget:
            return step, plan
        if plan is None or (measured := step.measure()) is None:
            return None
        if (peak := fit.peak_of(measured)) <= budget or corrections < 0:
            return step, replace(plan, peak_bytes=peak)
        aim = max(1, fit.room_in(plan.peak_bytes * budget // peak)) if corrections else 1
        corrections -= 1
