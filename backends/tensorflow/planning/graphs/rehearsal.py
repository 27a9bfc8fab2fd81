"""Keeping a budget in a user's own XLA function, which we can neither measure nor trace again.

So the planned call is traced once more, with a backward pass, as a function of its own. XLA
compiles that and tells its peak. It never runs.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from slimskip.backends.algorithms.budget_corrections import compiled_within
from slimskip.backends.algorithms.loss.python_state import PythonState
from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.interface import Planning
from slimskip.backends.keras.internals import flatten_layers
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.compiled_step import CompiledStep
from slimskip.backends.tensorflow.tensors import differentiable

_MARGIN = 1.1  # amid the user's own ops, XLA may order the call's in another way


def rehearsed(
    planning: Planning, call: Callable[[Planning], Any], layer: Any, ops: Sequence[Any]
) -> Planning:
    """What plans `ops` within the budget. `call(planning)` has traced them, and can do so again."""
    budget, inside = planning.planner.goal.max_bytes, set(ops)
    is_guessed = internals.compiling_with_xla() and not planning.is_measured
    if not (budget and is_guessed and planning.may_rehearse) or tf.distribute.has_strategy():
        return planning
    # Without one, backward is compiled apart from forward, or as a loop of its own.
    if not (tapes := internals.tapes_of_trace()):
        return planning
    inputs = (x for op in ops for x in op.inputs if x.op not in inside and differentiable(x))
    watched = [x for x in inputs if internals.is_recorded([x])]

    def trace(aim: int) -> tuple[_Rehearsal, Summary | None]:
        rehearsal = _Rehearsal(planning, aim)
        with contextlib.ExitStack() as stack:
            stack.enter_context(PythonState(flatten_layers(layer)).restored())
            for tape in tapes:
                stack.enter_context(tape.stop_recording())
            try:
                rehearsal.trace(call, watched)
            except Exception:  # such as for a result with no gradient, which the user never asks
                return rehearsal, None
        return rehearsal, rehearsal.checked_plan

    if (found := compiled_within(budget, trace)) is None:
        return planning
    rehearsal, plan = found
    rehearsal.measured_peak = plan.peak_bytes
    return rehearsal


class _Rehearsal:
    """A `Planning` with another aim. Once it has been chosen, its plans go to the real one."""

    is_measured, may_rehearse = True, False

    def __init__(self, real: Planning, aim: int) -> None:
        self._real, self.subject, self.batch_size = real, real.subject, real.batch_size
        goal = real.planner.goal._replace(max_bytes=aim)
        self.planner = Planner(goal, is_part=real.planner.is_part)
        self.plan: Summary | None = None
        self.checked_plan: Summary | None = None  # there is none if sizes are unknown
        self.batch_limit: int | None = None
        self.measured_peak: int | None = None

    def on_plan(self, plan: Summary, is_new: bool) -> None:
        self.checked_plan = plan
        if self.measured_peak is not None:
            self._real.on_plan(dataclasses.replace(plan, peak_bytes=self.measured_peak), True)

    def trace(self, call: Callable[[Planning], Any], watched: Sequence[Tensor]) -> None:
        def step(_: object) -> Any:
            with keras.StatelessScope(), tf.GradientTape() as tape:
                tape.watch(watched)
                results = tf.nest.flatten(call(self))
            results = [x for x in results if tf.is_symbolic_tensor(x) and differentiable(x)]
            sources = [*watched, *tape.watched_variables()]
            return results, tape.gradient(results, sources, results) if results else ()

        self._step = CompiledStep(step, ())

    def measure(self) -> int | None:
        measured = self._step.measure(self.batch_size or self.batch_limit)
        return measured and int(_MARGIN * measured)
