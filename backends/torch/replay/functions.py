"""Our own autograd functions, each of which goes on a tape as one op that can be replayed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.torch.internals import version_of
from slimskip.backends.torch.ops.costs import OpCost
from slimskip.backends.torch.ops.traits import Traits
from slimskip.backends.torch.replay.custom.second_run import Again
from slimskip.backends.torch.replay.slots import Slot
from slimskip.backends.torch.replay.values import results_of
from slimskip.backends.torch.replay.watching.tape import active_tape
from slimskip.backends.torch.replay.watching.watcher import Paused


def apply(
    function: Any,
    *args: Any,
    in_place: bool = False,
    edges: Sequence[Tensor] = (),
    cost: OpCost | None = None,
    obstacle: str | None = None,
) -> Any:
    """`function.apply(*args)`, for a function that is pure, or that writes only its first argument.

    The function may have a method `work(*args)` that counts its multiplications and additions.
    It then has `allowance` and `forward_bytes` too, which bound its scratch and all that it takes.

    Args:
        edges: last arguments that it does not read, and only may send gradients to.
        cost: if the function knows better than its tensors show.
        obstacle: why it is not to be replayed.
    """
    tape = active_tape()
    if tape is None or not torch.is_grad_enabled():
        return function.apply(*args, *edges)
    with Paused(tape) as pause:
        if not pause.is_alone:
            return function.apply(*args, *edges)
        if hasattr(function, "forward_bytes"):
            tape.expect(lambda: function.forward_bytes(*args), args)
        recording, again = tape.recording, Again(function, args, cost)
        given, unusual = recording.look_at(args, {})
        obstacle = obstacle or unusual
        traits, target = Traits(function.__name__, again, writes=((0, ""),) * in_place), None
        if in_place:
            target, obstacle = recording.find_target(traits, args, {}, given, obstacle)
        template = [each.copy() if type(each) is list else each for each in args]
        call = None if obstacle else recording.call_of(again, template, {}, given)
        deferred: list[tuple[Slot, Tensor]] = []
        tape.deferred = deferred
        try:
            result = function.apply(*args, *edges)
        finally:
            tape.deferred = None
        results = [*results_of(result), *(tensor for _, tensor in deferred)]
        made = recording.take_results(results, call, obstacle, target, given)
        if target is not None:
            target.writes = max(target.writes, version_of(args[0]))
        recording.note_op(traits, args, given, made, results, call)
        for slot, tensor in deferred:
            tape.place(slot, tensor)
        return result
