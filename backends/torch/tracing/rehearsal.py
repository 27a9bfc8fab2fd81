"""The plan that recomputing would follow, from a recording and without the model's Python."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.structures import flatten, map_leaves
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops.operation import Operation, Traced, traced_in
from slimskip.backends.torch.replay.planned import PlannedTape
from slimskip.backends.torch.tracing.recorder import TracedRun


def plan_of(run: TracedRun, inputs: Sequence[Tensor], goal: Goal) -> Summary | None:
    """The ops run under a tape, on fake tensors. None if they save nothing, and fit."""
    mode, plans = internals.fake_mode(), []
    read = (each for op in run.operations for each in traced_in(op.given))
    given = {each: each.real for each in read if each.real is not None}
    given.update(zip(run.inputs, inputs, strict=True))
    outside = {traced: mode.from_tensor(_as_leaf(real)) for traced, real in given.items()}
    freed = defaultdict(list)  # by the op that is about to run
    for each in (result for op in run.operations for result in op.results):
        freed[run.graph.dropped[each.memory.number]].append(each)
    tape = PlannedTape(Planner(goal), None, lambda plan, _: plans.append(plan))
    with internals.without_autocast(), mode, tape:  # its casts are in the recording
        held = dict(outside)
        for at, operation in enumerate(run.operations):
            for each in freed[at]:
                held.pop(each, None)
            _perform(operation, held)
        held = {each: tensor for each, tensor in held.items() if each in run.results}
    return next(iter(plans), None)


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_leaf else tensor.detach().requires_grad_()


def _perform(op: Operation, held: dict[Traced, Tensor]) -> None:
    named = map_leaves(lambda x: held[x] if isinstance(x, Traced) else x, op.given)
    with torch.set_grad_enabled(op.tracks):
        results = [x for x in flatten(op.func(**named)) if torch.is_tensor(x)]
    held.update(zip(op.results, results, strict=False))
