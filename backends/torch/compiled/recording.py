"""A compiled graph on a tape, as one op.

Under a plan the graph has a plan of its own, so the tape keeps what it saves. In a region it has
none, and backward runs its compiled forward again.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slimskip.backends.algorithms.planning.summary import InnerPlan
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops.costs import OpCost
from slimskip.backends.torch.ops.traits import WRITTEN, Traits
from slimskip.backends.torch.replay import conditions
from slimskip.backends.torch.replay.recording import Recording
from slimskip.backends.torch.replay.slots import Slot
from slimskip.backends.torch.replay.watching.tape import Tape

COMPILED = "a compiled graph saves it, under a plan of its own"


class Forward(NamedTuple):
    """A graph's compiled forward pass. `run` takes a list of arguments, and empties it.

    `written` and `unused` are positions among those.
    """

    run: Callable[[list[Any]], Any]
    written: Collection[int]
    unused: Collection[int]
    is_replayable: bool
    draws: bool


class _Runner:
    """The first run is the real one. A replay must leave the inputs as they are."""

    def __init__(self, forward: Forward, cost: OpCost) -> None:
        self._forward, self.cost, self._has_run = forward, cost, False

    def __call__(self, *args: Any) -> Any:
        copied, self._has_run = self._forward.written if self._has_run else (), True
        with torch.no_grad(), internals.without_autocast():
            return self._forward.run(
                [x.clone() if at in copied else x for at, x in enumerate(args)]
            )


def record_forward(
    recording: Recording, forward: Forward, args: Sequence[Any], cost: OpCost, plan: InnerPlan
) -> Any:
    traits = Traits("a compiled graph", _Runner(forward, cost))
    run = conditions.drawing(traits, args, {}) if forward.draws else traits.run
    given, unusual = recording.look_at(args, {})
    obstacle = unusual or (None if forward.is_replayable else COMPILED)
    call = None if obstacle else recording.call_of(run, list(args), {}, given)
    recording.prepare_writes([args[at] for at in forward.written], WRITTEN)
    results = run(*args)
    made = recording.take_results(results, call, obstacle, None, given)
    read = [each for each in given if each[0] not in forward.unused]
    recording.note_op(traits, args, read, made, results, call)
    recording.note_inner_plan(plan)
    return results


def saving_later(tape: Tape, function: Callable[[], Any]) -> Any:
    """The tape must not take what autograd saves for the work of an unknown function."""
    saved: list[tuple[Slot, Tensor]] = []
    tape.deferred = saved
    try:
        result = function()
    finally:
        tape.deferred = None
    for slot, tensor in saved:
        tape.place(slot, tensor)
    return result
