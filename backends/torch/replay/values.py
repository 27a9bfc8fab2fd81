"""What a recording is made of, and how values are made again from it.

A value is one version of one storage. It refers to the call that made it, and a call to the values
that it read. Nothing refers forwards, or to a tensor with a graph, so a recording is freed piece by
piece as backward frees its slots.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends import allocator
from slimskip.backends.torch import internals
from slimskip.backends.torch.internals import cpu_bytes, version_of
from slimskip.backends.torch.replay import conditions
from slimskip.backends.torch.replay.holding.layouts import Layout, laid_out, layout_of, viewed
from slimskip.backends.torch.replay.holding.packing import PackedStorage, PackedView
from slimskip.backends.torch.replay.holding.seals import Owners, Seal, can_compare_at_once
from slimskip.backends.torch.replay.holding.streams import Streams

# An argument's position or name, its position in a list or else -1, and its view of its value.
Hole = tuple[Any, int, Layout]

_order = itertools.count()
_SEQUENCES = tuple, list


class Value:
    """A result that can be made again. `tensor` is set while it is held, here or by hooks.

    If the user's code can reach that tensor too, as it can a returned one, it has a `seal`.
    `counters` then has further version counters of its memory, with the versions that they had.
    Each replay that uses it calls its `checks`, with the tensor if that has been made again.
    """

    __slots__ = (
        *("__weakref__", "call", "counters", "holdable", "index", "layout", "position", "seal"),
        *("checks", "sticky", "tensor", "version"),
    )
    version: int

    def __init__(self, call: "RecordedOp | None", position: int, layout: Layout) -> None:
        self.call, self.position, self.layout = call, position, layout
        self.tensor: Tensor | PackedStorage | None = None
        self.seal: Seal | None = None
        self.counters: tuple[tuple[Tensor, int], ...] = ()
        self.checks: tuple[Callable[[Tensor | None], None], ...] = ()
        self.index = -1
        self.holdable = True  # false once an op has overwritten it, as its replay will too
        self.sticky = False  # to be held for good, once it has been made again

    def held(self) -> Tensor | None:
        tensor = self.tensor
        if isinstance(tensor, PackedStorage):
            is_current, self.tensor = version_of(tensor.witness) <= self.version, None
            if is_current:
                self.tensor = unpacked = tensor.unpack()
                self.version = version_of(unpacked)
            return self.held()
        if tensor is not None and version_of(tensor) > self.version:
            self.tensor = tensor = None
        return tensor

    def hold(self, tensor: Tensor) -> None:
        """`tensor` is the result of a replay, which nobody else can reach."""
        if self.holdable:
            self.tensor, self.version, self.seal = tensor, version_of(tensor), None

    def as_forward_saw_it(self, owners: Owners) -> Tensor | None:
        """The tensor, if a replay can start from it. One that was edited is made again."""
        tensor, seal = self.held(), self.seal
        if tensor is None or seal is None or not seal.covers(tensor):
            return tensor
        is_edited = any(version_of(counter) > version for counter, version in self.counters)
        if is_edited or (can_compare_at_once(tensor) and seal.is_broken(tensor)):
            self.tensor = None
            return None
        if not can_compare_at_once(tensor):
            seal.verify(tensor, owners)
        return tensor


class Fixed(Value):
    """One view of something that cannot be made again: an input, a weight, or a kept result.

    A replay reads a private copy of a small one, and any other under a `seal`. `witness` shares
    the version counter of the user's tensor. Under saved-tensor hooks of the user's, such as
    `save_on_cpu`, the tensor waits in `packed`, and a slot may share it (`is_saved`). After a
    write, that slot reads `successor`.
    """

    __slots__ = ("is_saved", "is_weight", "packed", "successor", "witness")
    tensor: Tensor | None

    def __init__(self, tensor: Tensor, layout: Layout, is_weight: bool = False) -> None:
        Value.__init__(self, None, 0, layout)
        self.tensor = self.witness = tensor
        self.version, self.is_weight = version_of(tensor), is_weight
        self.packed: PackedView | None = None
        self.is_saved = False
        self.successor: Tensor | None = None

    def is_current(self) -> bool:
        return version_of(self.witness) == self.version

    def replace(self, copy: Tensor) -> None:
        """The seal stays, since the memory may have been written before it was copied."""
        self.tensor = self.witness = copy
        self.version, self.packed = -1, None

    def held(self) -> Tensor:
        if self.packed is not None:
            packed, self.packed = self.packed, None
            self.tensor = tensor = packed.unpack()
            if self.seal is not None and not self.seal.covers(tensor):
                self.seal = None
        assert self.tensor is not None
        return self.tensor

    def as_forward_saw_it(self, owners: Owners) -> Tensor:
        tensor = self.held()
        if self.seal is not None:
            self.seal.verify(tensor, owners)
        return tensor


class RecordedOp:
    """An op, with `holes` where its arguments were tensors. `reads` has the value of each.

    `may_vary`: it, or a call that leads to it, may round in another way when it runs again.
    """

    __slots__ = (
        *("args", "holes", "kwargs", "may_vary", "order", "reads", "run", "settings"),
        "siblings",
    )

    def __init__(
        self,
        run: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        holes: Sequence[Hole] = (),
        reads: Sequence[Value] = (),
        settings: conditions.Settings | None = None,
    ) -> None:
        self.run, self.args, self.kwargs, self.holes, self.reads = run, args, kwargs, holes, reads
        self.order = next(_order)
        self.settings = settings or conditions.present_settings()
        self.may_vary = False
        self.siblings: Sequence[weakref.ref[Value]] = ()  # its results, if there are several

    def again(self, at_hand: dict[Value, Tensor], in_force: set[conditions.Settings]) -> Any:
        """`in_force` has the settings that are known to hold, and gets more."""
        args, kwargs = list(self.args), self.kwargs
        for (place, inner, layout), value in zip(self.holes, self.reads):  # noqa: B905 - it is hot
            tensor = at_hand[value]
            if layout is not value.layout and value.call is not None:
                tensor = viewed(tensor, value.layout, layout)
            if inner < 0 and type(place) is int:
                args[place] = tensor
                continue
            kwargs = kwargs.copy() if kwargs is self.kwargs else kwargs
            into: Any = args if type(place) is int else kwargs
            if inner < 0:
                into[place] = tensor
            else:
                into[place] = [*into[place][:inner], tensor, *into[place][inner + 1 :]]
        if self.settings not in in_force:
            if not self.settings.hold():
                return self.settings.run(self.run, args, kwargs)
            in_force.add(self.settings)
        return self.run(*args, **kwargs)


def results_of(result: Any) -> Sequence[Any]:
    if not isinstance(result, _SEQUENCES):
        return (result,)
    for each in result:
        if isinstance(each, _SEQUENCES):
            return [leaf for each in result for leaf in results_of(each)]
    return result


class Replay:
    """The calls that lead from held values to `targets`. Making it takes hold of those values.

    `early` values are made too, but only offered. `owners` serve to name a tensor in an error.
    """

    def __init__(
        self,
        targets: Iterable[Value],
        streams: Streams,
        owners: Owners,
        early: Sequence[Value] = (),
    ) -> None:
        self.at_hand: dict[Value, Tensor] = {}
        self.uses: dict[Value, int] = {}
        self.wanted: dict[RecordedOp, list[Value]] = {}
        uses, wanted, waiting = self.uses, self.wanted, [*targets, *early]
        while waiting:
            value = waiting.pop()
            if value in uses:
                uses[value] += 1
                continue
            uses[value], call = 1, value.call
            is_held = call is None or value.tensor is not None
            if is_held and (held := value.as_forward_saw_it(owners)) is not None:
                self.at_hand[value] = streams.borrow(held)
                for check in value.checks:
                    check(None)
            elif call in wanted:
                wanted[call].append(value)
            elif call is not None:
                wanted[call] = [value]
                waiting += call.reads
        for value in early:
            uses[value] -= 1

    def run(self, offer: Callable[[Value, Tensor], None] | None = None) -> dict[Value, Tensor]:
        """The targets. `offer` sees every result; the others are freed after their last reader."""
        at_hand, uses, in_force = self.at_hand, self.uses, set[conditions.Settings]()
        # Casts are on the record. Grad mode is on, as nearly all calls had it.
        with internals.without_autocast(), internals.untracked_views(), torch.enable_grad():
            for call in sorted(self.wanted, key=operator.attrgetter("order")):
                result = call.again(at_hand, in_force)
                results = (result,) if type(result) is Tensor else results_of(result)
                values = self.wanted[call]
                if offer and call.siblings:
                    siblings = (sibling() for sibling in call.siblings)
                    values = [x for x in siblings if x and (x in values or x.tensor is None)]
                for value in values:
                    tensor = results[value.position]
                    if layout_of(tensor) != value.layout:
                        tensor = _conformed(tensor, value.layout)
                    for check in value.checks:
                        check(tensor)
                    if uses.get(value):
                        at_hand[value] = tensor
                    if offer:
                        offer(value, tensor)
                    elif value.sticky:
                        value.hold(tensor)
                size = cpu_bytes(tensor)
                result = results = tensor = None  # type: ignore[assignment]
                for read in call.reads:
                    uses[read] -= 1
                    if not uses[read]:
                        del at_hand[read]
                allocator.make_room(size)
        return at_hand


def _conformed(tensor: Tensor, layout: Layout) -> Tensor:
    if tensor.shape != layout[0] or tensor.dtype != layout[3]:
        raise RuntimeError(
            'An op gave another result when it ran again for backward. Use mode="plain" here. '
            f"Received: {tuple(tensor.shape)} {tensor.dtype} for {tuple(layout[0])} {layout[3]}"
        )
    return laid_out(tensor, layout)
