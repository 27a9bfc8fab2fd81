"""How a step meets its goal. Each strategy is taken only if those before it fall short.

1. Keep everything, if that fits the budget.
2. Recompute. The planner chooses between these two, and the numbers are plain code's bit for bit.
3. Cut the largest tensors up. That changes how sums round, so it is never for a `bitwise` goal.
   - Rows: a tensor that is widened and narrowed again is made a chunk at a time, if that lowers
     the peak by a fifth or a budget needs it.
   - Slabs: a whole model runs a few planes at a time, if nothing else meets its budget.
4. Count on the caller to let go of the results beside the loss, as `model(x).loss.backward()` does.
   Backward raises `BudgetError` at its start if they are still held.

If none fits, `Scope.on_plan` raises `BudgetError`. Each strategy counts its own bytes, and asks
`algorithms/planning/fit.py` whether they fit and whether cutting is worth it.

Recurrent layers stand apart. A plan cannot see into their loops, so they run in segments whenever
`why_not_in_segments` allows it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.interface import Backend
from slimskip.backends.interrupts import Temporary
from slimskip.conversion.findings import BITWISE, COMPILED
from slimskip.conversion.scope import Scope

_LEAST_STEPS = 8


def run_step(
    scope: Scope,
    backend: Backend,
    layer: Any,
    call: Callable[..., Any],
    args: Any,
    kwargs: Any,
    is_compiled: bool = False,
) -> Any:
    """`call(*args, **kwargs)`, which is the forward pass of `layer`, within the scope's goal."""
    assert backend.memory is not None
    step = partial(_by_strategy, scope, backend, layer, call, (args, kwargs), is_compiled)
    outer, scope.drops = scope.drops, []
    try:
        result, drops = scope.run(backend.memory, layer, step), scope.drops
    finally:
        scope.drops = outer
    for nbytes, refusal in drops or ():
        from slimskip.backends.torch.results import require_dropped

        require_dropped(result, nbytes, refusal)
    return result


def _by_strategy(
    scope: Scope,
    backend: Backend,
    layer: Any,
    call: Callable[..., Any],
    arguments: Any,
    is_compiled: bool,
) -> Any:
    goal, (args, kwargs) = scope.planner.goal, arguments
    if scope.is_model and goal.max_bytes is not None:
        if goal.bitwise:
            scope.why_no_slabs = BITWISE
        elif is_compiled:
            scope.why_no_slabs = COMPILED
        elif not backend.trains_in_slabs:
            scope.why_no_slabs = f"on {backend.name} slabs are for inference only"
        else:
            from slimskip.conversion.torch.slabs.training import step_in_slabs

            if found := step_in_slabs(scope, layer, call, arguments):
                return found[0]
    assert backend.plan is not None
    return backend.plan(partial(call, *args, **kwargs), scope, layer)


def why_not_in_segments(goal: Goal, steps: int | None, *, has_cudnn: bool) -> str | None:
    """For a recurrent layer that could run in them. `steps` is None if it is not known."""
    if goal.bitwise:
        return BITWISE
    if goal.mode == "fast":
        return 'mode="fast" keeps what is costly to recompute'
    if has_cudnn and goal.max_bytes is None:
        return "cuDNN's own loop is faster, so only a budget asks for segments"
    if steps is not None and steps < _LEAST_STEPS:
        return f"it ran for fewer than {_LEAST_STEPS} steps"
    return None


def block_of_code(scope: Scope) -> Temporary:
    """For torch code in a `with` statement. It returns no result that slabs could stand in for."""
    from slimskip.backends.torch import memory
    from slimskip.backends.torch.rows.tape import tape_for

    scope.begin_call(memory, None)
    scope.gather_plans()
    return tape_for(scope.planner, None, scope.on_plan)
