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
from slimskip.backends.torch.replay.holding.streams import Streams

# An argument's position or name, its position in a list or else -1, and its view of its value.
Hole = tuple[Any, int, Layout]

_order = itertools.count()


class Changed(Exception):
    """Carries a tensor that a replay needs, and that has been changed in place since."""


class Value:
    """A result that can be made again. `tensor` is set while it is held, here or by hooks."""

    __slots__ = (
        *("__weakref__", "call", "holdable", "index", "layout", "position", "sticky", "tensor"),
        "version",
    )
    version: int

    def __init__(self, call: "Call | None", position: int, layout: Layout) -> None:
        self.call, self.position, self.layout = call, position, layout
        self.tensor: Tensor | PackedStorage | None = None
        self.index = -1
        self.holdable = True  # false once an op has overwritten it, as its replay will too
        self.sticky = False  # to be held for good, once it has been made again

    def held(self) -> Tensor | None:
        tensor = self.tensor
        if isinstance(tensor, PackedStorage):
            is_current, self.tensor = version_of(tensor.witness) <= self.version, None
            if is_current:
                self.hold(tensor.unpack())
            return self.held()
        if tensor is not None and version_of(tensor) > self.version:
            self.tensor = tensor = None
        return tensor

    def hold(self, tensor: Tensor) -> None:
        if self.holdable:
            self.tensor, self.version = tensor, version_of(tensor)


class Fixed(Value):
    """One view of something that cannot be made again: an input, a weight, or a kept result.

    `witness` shares the version counter of the user's tensor. Under saved-tensor hooks of the
    user's, such as `save_on_cpu`, the tensor waits in `packed`, and a slot may share it
    (`is_saved`). After a write, that slot reads `successor`.
    """

    __slots__ = ("is_saved", "packed", "successor", "witness")
    tensor: Tensor | None

    def __init__(self, tensor: Tensor, layout: Layout) -> None:
        super().__init__(None, 0, layout)
        self.tensor = self.witness = tensor
        self.version = version_of(tensor)
        self.packed: PackedView | None = None
        self.is_saved = False
        self.successor: Tensor | None = None

    def is_current(self) -> bool:
        return version_of(self.witness) == self.version

    def replace(self, copy: Tensor) -> None:
        self.tensor = self.witness = copy
        self.version, self.packed = version_of(copy), None

    def held(self) -> Tensor:
        if not self.is_current():
            raise Changed(self.witness if self.tensor is None else self.tensor, self.layout[0])
        if self.packed is not None:
            packed, self.packed = self.packed, None
            self.tensor = packed.unpack()
        assert self.tensor is not None
        return self.tensor


class Call:
    """An op, with `holes` where its arguments were tensors. `reads` has the value of each.

    `may_vary`: it, or a call that leads to it, may round in another way when it runs again.
    """

    __slots__ = (
        *("args", "dtype", "flags", "holes", "kwargs", "may_vary", "order", "reads", "run"),
        "siblings",
    )

    def __init__(
        self,
        run: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        holes: Sequence[Hole] = (),
        reads: Sequence[Value] = (),
    ) -> None:
        self.run, self.args, self.kwargs, self.holes, self.reads = run, args, kwargs, holes, reads
        self.order = next(_order)
        self.dtype = torch.get_default_dtype()
        self.flags: conditions.Flags | None = None
        self.may_vary = False
        self.siblings: Sequence[weakref.ref[Value]] = ()  # its results, if there are several

    def again(self, at_hand: dict[Value, Tensor]) -> Any:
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
        flags = self.flags
        if self.dtype is torch.get_default_dtype() and (not flags or conditions.flags_hold(flags)):
            return self.run(*args, **kwargs)
        with conditions.settings_as(self.dtype, flags or []):
            return self.run(*args, **kwargs)


def results_of(result: Any) -> Sequence[Any]:
    if not isinstance(result, tuple | list):
        return (result,)
    if not any(isinstance(each, tuple | list) for each in result):
        return result
    return [leaf for each in result for leaf in results_of(each)]


class Replay:
    """The calls that lead from held values to `targets`. Making it takes hold of those values.

    `early` values are made too, but only offered.
    """

    def __init__(
        self, targets: Iterable[Value], streams: Streams, early: Sequence[Value] = ()
    ) -> None:
        self.at_hand: dict[Value, Tensor] = {}
        self.uses: dict[Value, int] = {}
        self.wanted: dict[Call, list[Value]] = {}
        uses, wanted, waiting = self.uses, self.wanted, [*targets, *early]
        while waiting:
            value = waiting.pop()
            if value in uses:
                uses[value] += 1
                continue
            uses[value], call = 1, value.call
            if (call is None or value.tensor is not None) and (held := value.held()) is not None:
                self.at_hand[value] = streams.borrow(held)
            elif call in wanted:
                wanted[call].append(value)
            elif call is not None:
                wanted[call] = [value]
                waiting += call.reads
        for value in early:
            uses[value] -= 1

    def run(self, offer: Callable[[Value, Tensor], None] | None = None) -> dict[Value, Tensor]:
        """The targets. `offer` sees every result; the others are freed after their last reader."""
        at_hand, uses = self.at_hand, self.uses
        # Casts are on the record. Grad mode is on as it was, since some kernels ask for it.
        with internals.without_autocast(), internals.untracked_views(), torch.enable_grad():
            for call in sorted(self.wanted, key=operator.attrgetter("order")):
                result = call.again(at_hand)
                results = (result,) if type(result) is Tensor else results_of(result)
                values = self.wanted[call]
                if offer and call.siblings:
                    siblings = (sibling() for sibling in call.siblings)
                    values = [x for x in siblings if x and (x in values or x.tensor is None)]
                for value in values:
                    tensor = results[value.position]
                    if layout_of(tensor) != value.layout:
                        tensor = _conformed(tensor, value.layout)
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
