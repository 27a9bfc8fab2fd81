"""A recurrent layer's scan, in which each segment is one call of the framework's own loop.

That loop is far faster than a step at a time. To autograd and to a plan a segment is one op, whose
backward runs it again. So `advance` must be pure: the framework's code, and never a user's.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from slimskip.backends.algorithms import nests, segments
from slimskip.backends.algorithms.planning.graph import prices
from slimskip.backends.algorithms.planning.summary import InnerPlan
from slimskip.backends.protocols.decoder import Advance, Named
from slimskip.backends.protocols.types import Nest
from slimskip.backends.torch import guards, internals
from slimskip.backends.torch.decoder.ops import TorchDecoderOps, flatten
from slimskip.backends.torch.ops.costs import OpCost
from slimskip.backends.torch.replay import functions
from slimskip.backends.torch.replay.conditions import present_settings
from slimskip.backends.torch.replay.planned import PlannedTape
from slimskip.backends.torch.replay.rereading import seal_for_backward
from slimskip.backends.torch.replay.watching.tape import active_tape
from slimskip.backends.torch.replay.watching.watcher import Paused
from slimskip.backends.torch.rows.tensor import Deferred

_WORTH_A_CALL = 1 << 22  # bytes of activations
_FEW_SEGMENTS = 16


class TorchRecurrence:
    """For Keras's layers."""

    takes_whole_segments = True

    def trains(self, tensors: Sequence[Tensor], training: bool | None) -> bool:
        return will_differentiate(tensors)

    def has_cudnn(self, weights: Sequence[Tensor], is_masked: bool) -> bool:
        return not is_masked and any(x.is_cuda for x in weights)

    def obstacle(self, tensors: Sequence[Tensor]) -> str | None:
        return obstacle(tensors)

    def scan(
        self, cell: Any, advance: Advance, carry: Nest, context: Nest, columns: Named
    ) -> tuple[Nest, Named]:
        return scan(advance, carry, context, columns)


def will_differentiate(tensors: Sequence[Tensor]) -> bool:
    """Whether eager autograd records what is made from them."""
    if guards.traced() or guards.transformed() or not torch.is_grad_enabled():
        return False
    return any(x.requires_grad for x in tensors) and not any(x.is_meta for x in tensors)


def obstacle(tensors: Sequence[Tensor]) -> str | None:
    """Ours are the subclasses that stand for a tensor which is yet to be made."""
    if all(
        guards.is_ordinary(x) or isinstance(x, Deferred) or internals.is_fake(x) for x in tensors
    ):
        return None
    return "it has tensors of a subclass, such as sharded or quantised ones"


def segment_length(
    steps: int, weights: Sequence[Tensor], states: Sequence[Tensor], inputs: Sequence[Tensor]
) -> int:
    """√steps, or more where a segment's own price would count for too much.

    It pays for a gradient of the weights, so its activations should be twice that. It also costs
    the host a millisecond or two. A step keeps about eight times its state, and twice its input.
    """
    weight, state, given = (sum(x.nbytes for x in each) for each in (weights, states, inputs))
    per_step = 8 * state + 2 * given / steps
    for_the_host = min(_WORTH_A_CALL / per_step, steps / _FEW_SEGMENTS)
    return math.ceil(max(segments.square_root(steps), 2 * weight / per_step, for_the_host))


def scan(advance: Advance, carry: Nest, context: Nest, columns: Named) -> tuple[Nest, Named]:
    """`advance` takes many steps at once. They are on axis 1, but come first in memory.

    `context` is a pair: the weights, and whatever else the steps share.
    """
    tensors, refill = flatten((carry, context, columns))
    if has_torch_function(tensors):  # a script for slabs holds all of this as one call
        return handle_torch_function(scan, tensors, advance, carry, context, columns)
    if not will_differentiate(tensors) or any(map(internals.is_fake, tensors)):
        return advance(carry, context, columns)
    # A wide tensor that was put off is made once, and not by each segment that reads a part of it.
    carry, context, columns = refill(
        [torch.alias_copy(x) if isinstance(x, Deferred) else x for x in tensors]
    )
    # Fused loops make these copies too. So callers overwrite a first state, or add to an input.
    columns = {name: x.transpose(0, 1).contiguous().transpose(0, 1) for name, x in columns.items()}
    states, rebuild = flatten(carry)
    carry, ops = rebuild([x.clone() for x in states]), TorchDecoderOps(None, None, "lean", None)
    weights, inputs = flatten(context[0])[0], flatten((columns, context[1]))[0]
    length = segment_length(columns["tokens"].shape[1], weights, states, inputs)
    whole = segments.WholeSegments(partial(torch.split, dim=1), _joined)
    reruns = _Reruns(weights)
    carry, outputs = segments.scan(ops, advance, carry, context, columns, reruns, length, whole)
    seal_for_backward(flatten(carry)[0][0], "a recurrent layer", weights, inputs)
    return carry, outputs


def _joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat([piece.transpose(0, 1) for piece in pieces]).transpose(0, 1)


class _Reruns:
    """The `Recompute` of one scan. No segment is larger than its first."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = weights
        self._activations: int | None = None  # bytes

    def __call__(self, function: Callable[..., Nest], *tensors: Tensor) -> Nest:
        run, cost = _Segment(function, tensors[0].device), None
        if isinstance(tape := active_tape(), PlannedTape):
            if self._activations is None:
                with Paused(tape):
                    self._activations = _saved_bytes(run, tensors)
            size = self._activations
            # Gradients may be as large as the activations. A fused kernel also copies the weights
            # into a layout of its own, for each pass and for their gradient.
            copies = sum(x.nbytes for x in self._weights)
            scratches = size + copies, 2 * size + 2 * copies
            cost = OpCost(self._time(size, tensors), *scratches, is_fused=True)
            tape.recording.note_inner_plan(InnerPlan(size, 0, cost.time))
        results = functions.apply(_Rerun, run, *tensors, cost=cost)
        return run.rebuild(results)

    def _time(self, activations: int, tensors: Sequence[Tensor]) -> int:
        """The last of `tensors` is a column, and each of its positions meets every weight."""
        batch, steps = tensors[-1].shape[:2]
        work = 2 * batch * steps * sum(x.numel() for x in self._weights)
        return prices(tensors[0].is_cpu).of(2 * activations, steps) + work


class _Segment:
    """A function with flat results, that always runs under the settings of its first run."""

    rebuild: Callable[[Sequence[Tensor]], Nest]

    def __init__(self, function: Callable[..., Nest], device: torch.device) -> None:
        self._function, self._settings = function, present_settings(device.type == "cpu")
        kind = device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        # A cast that was cached without gradients would give a later reader of the weight none.
        with torch.autocast(*self._autocast, cache_enabled=False):
            carry, outputs = self._settings.run(self._function, tensors, {})
        # A last state is often a view of all the steps, which it would keep alive.
        states, rebuild = flatten(carry)
        results, self.rebuild = flatten((rebuild([x.clone() for x in states]), outputs))
        return results


class _Rerun(internals.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, run: _Segment, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.run = run
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(run(*tensors))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        is_differentiated, needs = torch.is_grad_enabled(), ctx.needs_input_grad[1:]
        with torch.enable_grad():
            # An alias keeps a weight's hooks out of the inner pass.
            inputs = [
                x.view_as(x) if is_differentiated else x.detach().requires_grad_(is_needed)
                for x, is_needed in zip(ctx.saved_tensors, needs, strict=True)
            ]
            pairs = zip(ctx.run(*inputs), incoming, strict=True)
        flowing = {y: gradient for y, gradient in pairs if gradient is not None and y.requires_grad}
        wanted, refill = nests.present([x if x.requires_grad else None for x in inputs])
        found = torch.autograd.grad(
            list(flowing),
            wanted,
            list(flowing.values()),
            create_graph=is_differentiated,
            allow_unused=True,
        )
        return None, *refill(found)


def _saved_bytes(run: _Segment, tensors: Sequence[Tensor]) -> int:
    """What autograd saves in a run, besides `tensors`. No shape shows a fused kernel's reserve."""
    saved = set[torch.UntypedStorage]()
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.add(x.untyped_storage()), lambda x: x
    ):
        run(*inputs)
    return sum(each.nbytes() for each in saved - {x.untyped_storage() for x in tensors})
