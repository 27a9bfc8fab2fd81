"""The costs of ops. Layers and steps repeat, so each is worked out once for each set of layouts."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops import costs, measuring
from slimskip.backends.torch.ops.traits import Traits
from slimskip.backends.torch.replay.recording import Given
from slimskip.backends.torch.replay.storages import Entry, storage_of
from slimskip.backends.torch.replay.values import RecordedOp, results_of

_MOST_KNOWN = 4096


class Price(NamedTuple):
    """`sharing` flags the reads that get a view of the incoming gradient. It is empty for none."""

    cost: costs.OpCost
    sharing: Sequence[bool]


_known: dict[Hashable, tuple[Any, Price]] = {}  # each with the arguments that are no tensors


def price_of(
    goal: Goal,
    traits: Traits,
    args: Sequence[Any],
    given: Sequence[Given],
    tracked: Sequence[bool],
    made: Sequence[Entry],
    result: Any,
    call: RecordedOp | None,
) -> Price:
    """`tracked` flags the reads that get a gradient."""
    if not traits.takes_tensors or not made or (value := made[0].value) is None or call is None:
        cost, sharing = _worked_out(traits, args, given, tracked, result)
        return Price(cost if goal.max_bytes is None else measuring.with_sundries(cost), sharing)
    key = (
        traits.run,
        call.holes,
        call.settings,
        value.layout,
        made[0].device,
        goal.max_bytes,
        *tracked,
    )
    known = _known.get(key)
    if known is None or known[0] != (call.args, call.kwargs):
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        cost, sharing = _worked_out(traits, args, given, tracked, result)
        cost = measuring.corrected(cost, goal, traits, args, call.kwargs, result)
        known = _known[key] = (call.args, call.kwargs), Price(cost, sharing)
    return known[1]


def with_copies_of_a_view(cost: costs.OpCost, written: Any) -> costs.OpCost:
    """For a write through a view, backward copies the base's gradient, and twice the view's."""
    if not isinstance(written, Tensor) or (base := internals.base(written)) is None:
        return cost
    copies = base.nbytes + 2 * written.nbytes
    return cost._replace(backward_scratch=cost.backward_scratch + copies)


def _worked_out(
    traits: Traits,
    args: Sequence[Any],
    given: Sequence[Given],
    tracked: Sequence[bool],
    result: Any,
) -> Price:
    results = [x for x in results_of(result) if isinstance(x, Tensor) and _is_dense(x)]
    sharing = [
        is_tracked and bool(results) and costs.shares_gradient(traits, each[2], results[0])
        for each, is_tracked in zip(given, tracked, strict=True)
    ]
    read = [each[2] for each in given if each[3].usual]
    own: costs.OpCost | None = getattr(traits.run, "cost", None)
    return Price(own or costs.cost_of(traits, args, read, results), sharing if any(sharing) else ())


def _is_dense(tensor: Tensor) -> bool:
    return storage_of(tensor) is not None and not tensor.is_nested
