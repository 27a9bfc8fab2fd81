"""What a recording is made of, and how values are made again from it.

A value is one version of one storage. It refers to the call that made it, and a call to the values
that it read. Nothing refers forwards, or to a tensor with a graph, so a recording is freed piece by
piece as backward frees its slots.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.torch import internals
from slimskip.backends.torch.internals import version_of
from slimskip.backends.torch.replay import conditions

Layout = tuple[Any, tuple[int, ...], int, torch.dtype]  # shape, strides, offset, dtype
# An argument's position or name, its position in a list or else -1, and its view of its value.
Hole = tuple[Any, int, Layout]

# Equal tuples share one object, since the garbage collector's work grows with a tape's objects.
shared = functools.lru_cache(maxsize=4096)(lambda *parts: parts)
_order = itertools.count()


def layout_of(tensor: Tensor) -> Layout:
    return shared(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)


def view_of(storage: torch.UntypedStorage, layout: Layout) -> Tensor:
    shape, strides, offset, dtype = layout
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def viewed(tensor: Tensor, own: Layout, layout: Layout) -> Tensor:
    """Another view of the storage of `tensor`, whose layout is `own`."""
    if layout == own:
        return tensor
    if layout[3] is own[3]:
        return tensor.as_strided(layout[0], layout[1], layout[2])
    return view_of(tensor.untyped_storage(), layout)


def laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    """A copy with exactly this layout."""
    shape, strides, offset, dtype = layout
    span = offset + 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    memory = torch.empty(max(span, 0), dtype=dtype, device=tensor.device)
    return memory.as_strided(shape, strides, offset).copy_(tensor)


class Changed(Exception):
    """Carries a tensor that a replay needs, and that has been changed in place since."""


class Value:
    """A result that can be made again. `tensor` is set while it is held."""

    __slots__ = (
        *("__weakref__", "call", "holdable", "index", "layout", "position", "sticky", "tensor"),
        "version",
    )
    version: int

    def __init__(self, call: "Call | None", position: int, layout: Layout) -> None:
        self.call, self.position, self.layout = call, position, layout
        self.tensor: Tensor | None = None
        self.index = -1
        self.holdable = True  # false once an op has overwritten it, as its replay will too
        self.sticky = False  # to be held for good, once it has been made again

    def held(self) -> Tensor | None:
        if self.tensor is not None and version_of(self.tensor) > self.version:
            self.tensor = None
        return self.tensor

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

    def __init__(self, tensor: Tensor, layout: Layout) -> None:
        super().__init__(None, 0, layout)
        self.tensor = self.witness = tensor
        self.version = version_of(tensor)
        self.packed: tuple[Callable[[Any], Tensor], Any] | None = None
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
        if self.packed is not None:  # an outer checkpoint hands a tensor over only once
            (unpack, packed), self.packed = self.packed, None
            self.tensor = self._as_before(unpack(packed).detach())
        assert self.tensor is not None
        return self.tensor

    def _as_before(self, tensor: Tensor) -> Tensor:
        """The order in memory decides how sums round, and which element gets which draw."""
        shape, strides, _, dtype = self.layout
        if tensor.stride() == strides and tensor.dtype == dtype:
            return tensor
        pattern = torch.empty_strided(shape, strides, device="meta")
        return torch.empty_like(pattern, dtype=dtype, device=tensor.device).copy_(tensor)


class Call:
    """An op, with `holes` where its arguments were tensors. `reads` has the value of each."""

    __slots__ = ("args", "dtype", "flags", "holes", "kwargs", "order", "reads", "run", "siblings")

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
    """The calls that lead from held values to `targets`. Making it takes hold of those values."""

    def __init__(self, targets: Iterable[Value]) -> None:
        self.at_hand: dict[Value, Tensor] = {}
        self.uses: dict[Value, int] = {}
        self.wanted: dict[Call, list[Value]] = {}
        uses, wanted, waiting = self.uses, self.wanted, list(targets)
        while waiting:
            value = waiting.pop()
            if value in uses:
                uses[value] += 1
                continue
            uses[value], call = 1, value.call
            if (call is None or value.tensor is not None) and (held := value.held()) is not None:
                self.at_hand[value] = held
            elif call in wanted:
                wanted[call].append(value)
            elif call is not None:
                wanted[call] = [value]
                waiting += call.reads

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
                    if value in uses:
                        at_hand[value] = tensor
                    if offer:
                        offer(value, tensor)
                    elif value.sticky:
                        value.hold(tensor)
                result = results = tensor = None  # type: ignore[assignment]
                for read in call.reads:
                    uses[read] -= 1
                    if not uses[read]:
                        del at_hand[read]
        return at_hand


def _conformed(tensor: Tensor, layout: Layout) -> Tensor:
    if tensor.shape != layout[0] or tensor.dtype != layout[3]:
        raise RuntimeError(
            'An op gave another result when it ran again for backward. Use mode="plain" here. '
            f"Received: {tuple(tensor.shape)} {tensor.dtype} for {tuple(layout[0])} {layout[3]}"
        )
    return laid_out(tensor, layout)
