"""An op that has met a deferred tensor, and the parts from which a rule writes it down."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slimskip.backends.algorithms.rows.expression import (
    ChunkOp,
    Existing,
    NotRowWise,
    Rows,
    RowView,
)
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay import conditions
from slimskip.backends.torch.replay.holding.layouts import Layout, covers_storage, layout_of
from slimskip.backends.torch.replay.storages import is_usual
from slimskip.backends.torch.replay.values import results_of
from slimskip.backends.torch.rows.nodes import ChainOwner, DeferredMemory, DeferredOp, DeferredRead
from slimskip.backends.torch.rows.sources import Held, Source
from slimskip.backends.torch.rows.tensor import Deferred

# Their gradients are found without their results.
_FORGETFUL = {"mul", "add", "sub", "div", "_to_copy"}


class _Hole:
    """Stands for a tensor among an op's arguments."""


class OpCall:
    """An op with its arguments. `template` has them by name, with a `_Hole` for each tensor."""

    def __init__(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        owner: ChainOwner,
        kind: type[Deferred],
    ) -> None:
        self.kind = kind
        self.op, self.name, self.owner = op, op.overloadpacket.__name__, owner
        self.named = dict(zip(_names_of(op), args, strict=False)) | kwargs
        self.tensors: list[Tensor] = []
        self.template = tuple((name, self._hollow(x)) for name, x in self.named.items())
        self.held: dict[Source, Held] = {}
        self._sources: dict[int, Source] = {}
        devices = {x.device for x in self.tensors if x.ndim or not x.is_cpu}
        if len(devices) > 1 and self.name != "index":
            raise NotRowWise

    def _hollow(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(self._hollow, argument))
        if not isinstance(argument, Tensor):
            return argument
        is_plain = type(argument) in (Tensor, nn.Parameter) and argument.layout == torch.strided
        if not (isinstance(argument, Deferred) or (is_plain and is_usual(argument))):
            raise NotRowWise
        self.tensors.append(argument)
        return _Hole

    @property
    def device(self) -> torch.device:
        own = self.named.get("device") or next((x.device for x in self.tensors if x.ndim), "cpu")
        own = torch.device(own)
        is_vague = own.type != "cpu" and own.index is None
        return torch.device(own.type, torch.accelerator.current_device_index()) if is_vague else own

    def layouts(self) -> Sequence[Layout]:
        """Those of its results."""
        # Python takes 1, 1.0 and True for equal, and torch does not.
        return layouts_of(
            self.op, self.template, repr(self.template), *map(layout_of, self.tensors)
        )

    def source(self, tensor: Tensor, is_for_all_rows: bool = False) -> Source:
        if id(tensor) not in self._sources:
            data = tensor.plain(None) if isinstance(tensor, Deferred) else tensor
            held = self.owner.capture(tensor, data, is_for_all_rows)
            self._sources[id(tensor)], self.held[held.source] = held.source, held
        return self._sources[id(tensor)]

    def step(self, position: int = 0, **changes: Any) -> ChunkOp:
        """The op on chunks, with these other arguments."""
        template = tuple((name, changes.get(name, x)) for name, x in self.template)
        template = tuple(each for each in template if each[0] != "memory_format")
        op, overwrites, settings = self.op, is_in_place(self.op), self._settings()

        def run(*chunks: Tensor) -> Tensor:
            chunks = (chunks[0].clone(), *chunks[1:]) if overwrites else chunks
            result: Tensor = results_of(settings.run(run_op, (op, template, *chunks), {}))[position]
            return result if result.ndim == 2 else result[:, None]

        name = self.name.removesuffix("_")
        return ChunkOp(name, (op, repr(template), position), run, name not in _FORGETFUL)

    def _settings(self) -> conditions.Settings:
        return conditions.present_settings(self.device.type == "cpu")

    def node(self, layout: Layout, axis: int | None, **fields: Any) -> DeferredOp:
        """For a result whose columns lie along `axis`."""
        shape, strides, _, dtype = layout
        width = 1 if axis is None else shape[axis]
        if not math.prod(shape) or dtype.is_complex or self.device.type == "meta":
            raise NotRowWise
        reads = [_view(x) if is_pending(x) else self.source(x) for x in self.tensors]
        sites = [read.node.sites for read in reads if isinstance(read, DeferredRead)]
        fields["sites"] = frozenset(fields.get("sites", ())).union(*sites)
        has_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in self.tensors)
        return DeferredOp(
            count=math.prod(shape) // width,
            width=width,
            stride=1 if axis is None or width == 1 else strides[axis],
            itemsize=dtype.itemsize,
            call=functools.partial(run_op, self.op, self.template),
            reads=reads,
            layout=layout,
            settings=self._settings(),
            needs_gradient=has_gradient and dtype.is_floating_point,
            **fields,
        )

    def all_held(self) -> dict[Source, Held]:
        inherited = (x.memory.held for x in self.tensors if isinstance(x, Deferred))
        return {source: held for each in (*inherited, self.held) for source, held in each.items()}

    def result(self, node: DeferredOp) -> Deferred:
        memory = DeferredMemory(node, self.all_held(), self.owner)
        self.owner.note_memory(memory)
        is_tracked = torch.is_grad_enabled() and node.layout[3].is_floating_point
        return self.kind(memory, node.layout, self.device, is_tracked)


def is_pending(tensor: object) -> bool:
    return isinstance(tensor, Deferred) and tensor.is_pending


def _view(tensor: Any) -> DeferredRead:
    return DeferredRead(tensor.memory.node, layout_of(tensor))


@functools.cache
def _names_of(op: Any) -> list[str]:
    return [each.name for each in internals.schema(op).arguments]


@functools.cache
def is_in_place(op: Any) -> bool:
    return bool(internals.schema(op).is_mutable)


def run_op(op: Any, template: Any, *tensors: Any) -> Any:
    remaining = iter(tensors)
    return op(**{name: _filled(argument, remaining) for name, argument in template})


def _filled(argument: Any, tensors: Iterator[Any]) -> Any:
    if type(argument) is tuple:
        return [_filled(each, tensors) for each in argument]
    return next(tensors) if argument is _Hole else argument


@functools.lru_cache(maxsize=4096)
def layouts_of(op: Any, template: Any, spelling: str, *given: Layout) -> list[Layout]:
    """From a run on tensors without data. If that fails, the real op has the better message."""
    if "device" in _names_of(op):
        template = (*template, ("device", "meta"))
    try:
        with internals.without_dispatch_modes():
            blanks = [
                torch.empty(1 << 48, dtype=dtype, device="meta").as_strided(shape, strides, offset)
                for shape, strides, offset, dtype in given
            ]
            results = results_of(run_op(op, template, *blanks))
    except Exception as error:
        raise NotRowWise from error
    is_new = not (op.is_view or is_in_place(op) or "unsafe" in op.name())
    is_dense = all(x.is_meta and x.layout == torch.strided for x in results)
    if not is_dense or (is_new and not all(map(covers_storage, results))):
        raise NotRowWise
    return list(map(layout_of, results))


def rows_of(node: DeferredOp, layout: Layout) -> Rows:
    return node.window(*layout[:3])[0].rows.ravel()


def operand(
    call: OpCall, tensor: Tensor, shape: Sequence[int], axis: int | None
) -> RowView | Existing:
    """How a result of `shape` reads `tensor`. Rows are listed in the order of that shape."""
    leading = [1 if dim == axis else size for dim, size in enumerate(shape)]
    own = -1 if axis is None else axis - len(shape) + tensor.ndim
    width = tensor.shape[own] if own >= 0 else 1
    try:
        if isinstance(tensor, Deferred) and tensor.is_pending:
            window, found = tensor.window()
            if found != (own if width > 1 else None):
                raise NotRowWise
            rows = np.broadcast_to(window.rows, leading).ravel()
            return window._replace(
                rows=rows, is_tracked=window.is_tracked and torch.is_grad_enabled()
            )
        if tensor.numel() == width:
            return Existing(
                call.source(tensor, is_for_all_rows=True), (1, width) if tensor.ndim else ()
            )
        sizes = [1 if dim == own else size for dim, size in enumerate(tensor.shape)]
        rows = np.broadcast_to(np.arange(math.prod(sizes)).reshape(sizes), leading).ravel()
    except ValueError:
        raise NotRowWise from None
    return Existing(call.source(tensor), None, rows, own if own >= 0 else None)


def axis_of(tensor: Any) -> int:
    axis = tensor.window()[1] if is_pending(tensor) else None
    if axis is None:
        raise NotRowWise
    return int(axis)


def is_blank(tensor: Deferred) -> bool:
    node = tensor.memory.node
    return node.step is None and not node.copies


def overwritten(call: OpCall, target: Deferred, **fields: Any) -> Deferred:
    old = target.memory.node
    node = call.node(old.layout, None, overwrites=True, **fields)
    node.count, node.width, node.stride = old.count, old.width, old.stride
    node.needs_gradient |= old.needs_gradient
    others = (x.memory.held for x in call.tensors[1:] if isinstance(x, Deferred))
    target.memory.overwrite(node, {k: v for each in (*others, call.held) for k, v in each.items()})
    return target
