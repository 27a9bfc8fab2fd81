"""Seals for a hand-written backward pass, which works from tensors that plain code's does not read.

A dense block, for one, makes its activations again from its weights and its output.
"""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from slimskip.backends.torch import internals
from slimskip.backends.torch.guards import is_ordinary, traced
from slimskip.backends.torch.lifetimes import StorageReference
from slimskip.backends.torch.replay.holding.layouts import Layout, layout_of, view_of
from slimskip.backends.torch.replay.holding.seals import Seal, can_seal
from slimskip.backends.torch.replay.storages import is_weight

# A block has hundreds of weights, so neighbours share a seal. Joining them takes this much memory.
_JOINED_BYTES, _JOINED_BYTES_ON_A_CPU = 1 << 23, 1 << 17

Reader = Callable[[], Tensor | None]


def seal_for_backward(
    result: Tensor, layer: str, weights: Iterable[Tensor | None], activations: Iterable[Tensor]
) -> None:
    """The backward pass of `result` will raise if one of these tensors has changed by then."""
    if traced() or result.grad_fn is None or not can_seal(result):
        return
    # What was computed from a weight, such as a cast, nobody else can reach.
    own = [x for x in weights if x is not None and is_ordinary(x) and (x.is_leaf or is_weight(x))]
    readers: list[tuple[str, Reader]] = [("a weight", partial(_joined, x)) for x in _groups(own)]
    for each in filter(is_ordinary, activations):
        storage = StorageReference(each.untyped_storage())
        role = "output" if each is result else "input"
        readers.append((f"the {role}", partial(_if_alive, storage, layout_of(each))))
    verify_before_backward(result, ((f"{role} of {layer}", read) for role, read in readers))


def verify_before_backward(result: Tensor, readers: Iterable[tuple[str, Reader]]) -> None:
    """Each reader comes with what an error calls its tensor. It gives None to waive the check."""
    assert result.grad_fn is not None
    sealed = []
    for subject, read in readers:
        if (tensor := read()) is not None and can_seal(tensor):
            sealed.append((Seal(tensor, subject), read))
    result.grad_fn.register_prehook(partial(_verify, sealed))


def _groups(weights: list[Tensor]) -> list[list[Tensor]]:
    groups: list[list[Tensor]] = []
    room: dict[torch.dtype, tuple[list[Tensor], int]] = {}  # the open group, and its free bytes
    for weight in weights:
        group, free = room.get(weight.dtype, ([], -1))
        if weight.nbytes > free:
            group, free = [], _JOINED_BYTES_ON_A_CPU if weight.is_cpu else _JOINED_BYTES
            groups.append(group)
        group.append(weight)
        room[weight.dtype] = group, free - weight.nbytes
    return groups


def _joined(weights: list[Tensor]) -> Tensor:
    if len(weights) == 1:
        return weights[0]
    with internals.without_dispatch(), torch.no_grad():
        return internals.flatten_together(weights)  # type: ignore[no-any-return]


def _if_alive(reference: StorageReference, layout: Layout) -> Tensor | None:
    """Otherwise backward reads a replay's result or a hook's copy, which no edit has reached."""
    if (storage := reference()) is None:
        return None
    with internals.without_dispatch():
        return view_of(storage, layout)


@internals.hide_from_compiler
def _verify(sealed: list[tuple[Seal, Reader]], gradients: object) -> None:
    for seal, read in sealed:
        if (tensor := read()) is not None:
            seal.verify(tensor, ())
    if not internals.keeps_graph():
        sealed.clear()
