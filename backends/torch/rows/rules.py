"""The ops that treat each row on its own, and writing one of them down in place of running it."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slimskip.backends.algorithms.rows.expression import Given, NotRowWise, Rows, Site, Step, Window
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay import conditions
from slimskip.backends.torch.replay.holding.layouts import Layout, covers_storage, layout_of
from slimskip.backends.torch.replay.recording import is_usual
from slimskip.backends.torch.replay.values import results_of
from slimskip.backends.torch.rows.nodes import DeferredOp, Memory, Owner, View
from slimskip.backends.torch.rows.sources import Held, Source
from slimskip.backends.torch.rows.tensor import Deferred

PRODUCTS = {"mm", "addmm", "bmm"}
BLANKS = {"zeros", "empty", "full", "new_zeros", "new_empty", "new_full"}
CHOICES = {"argmax", "argmin", "max", "min", "topk", "all", "any"}
_ALONG_THE_WIDTH = {
    *("_softmax", "_log_softmax", "logsumexp", "sum", "mean", "amax", "amin", "var", "std"),
    *("linalg_vector_norm", "gather", "glu", *CHOICES),
}
_MOVES = {"clone", "stack", "cat", "index", "index_select"}
_UNTAGGED = {"_to_copy", "masked_fill", "masked_fill_", "gelu_", "leaky_relu_", "hardswish"}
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
        owner: Owner,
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
        return _layouts(self.op, self.template, repr(self.template), *map(layout_of, self.tensors))

    def source(self, tensor: Tensor) -> Source:
        if id(tensor) not in self._sources:
            data = tensor.plain(None) if isinstance(tensor, Deferred) else tensor
            held = self.owner.capture(tensor, data)
            self._sources[id(tensor)], self.held[held.source] = held.source, held
        return self._sources[id(tensor)]

    def step(self, position: int = 0, **changes: Any) -> Step:
        """The op on chunks, with these other arguments."""
        template = tuple((name, changes.get(name, x)) for name, x in self.template)
        template = tuple(each for each in template if each[0] != "memory_format")
        op, is_in_place, settings = self.op, _is_in_place(self.op), self._settings()

        def run(*chunks: Tensor) -> Tensor:
            chunks = (chunks[0].clone(), *chunks[1:]) if is_in_place else chunks
            result: Tensor = results_of(settings.run(_call, (op, template, *chunks), {}))[position]
            return result if result.ndim == 2 else result[:, None]

        name = self.name.removesuffix("_")
        return Step(name, (op, repr(template), position), run, name not in _FORGETFUL)

    def _settings(self) -> conditions.Settings:
        return conditions.present_settings(self.device.type == "cpu")

    def node(self, layout: Layout, axis: int | None, **fields: Any) -> DeferredOp:
        """For a result whose columns lie along `axis`."""
        shape, strides, _, dtype = layout
        width = 1 if axis is None else shape[axis]
        if not math.prod(shape) or dtype.is_complex:
            raise NotRowWise
        reads = [_view(x) if is_pending(x) else self.source(x) for x in self.tensors]
        sites = [read.node.sites for read in reads if isinstance(read, View)]
        fields["sites"] = frozenset(fields.get("sites", ())).union(*sites)
        has_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in self.tensors)
        return DeferredOp(
            count=math.prod(shape) // width,
            width=width,
            stride=1 if axis is None or width == 1 else strides[axis],
            itemsize=dtype.itemsize,
            call=functools.partial(_call, self.op, self.template),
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
        memory = Memory(node, self.all_held(), self.owner)
        self.owner.note_memory(memory)
        is_tracked = torch.is_grad_enabled() and node.layout[3].is_floating_point
        return self.kind(memory, node.layout, self.device, is_tracked)


def is_pending(tensor: object) -> bool:
    return isinstance(tensor, Deferred) and tensor.is_pending


def _view(tensor: Any) -> View:
    return View(tensor.memory.node, layout_of(tensor))


@functools.cache
def _names_of(op: Any) -> list[str]:
    return [each.name for each in internals.schema(op).arguments]


@functools.cache
def _is_in_place(op: Any) -> bool:
    return bool(internals.schema(op).is_mutable)


def _call(op: Any, template: Any, *tensors: Any) -> Any:
    remaining = iter(tensors)
    return op(**{name: _filled(argument, remaining) for name, argument in template})


def _filled(argument: Any, tensors: Iterator[Any]) -> Any:
    if type(argument) is tuple:
        return [_filled(each, tensors) for each in argument]
    return next(tensors) if argument is _Hole else argument


@functools.lru_cache(maxsize=4096)
def _layouts(op: Any, template: Any, spelling: str, *given: Layout) -> list[Layout]:
    """From a run on tensors without data. If that fails, the real op has the better message."""
    template = tuple((name, "meta" if name == "device" else x) for name, x in template)
    try:
        with internals.without_dispatch_modes():
            blanks = [
                torch.empty(1 << 48, dtype=dtype, device="meta").as_strided(shape, strides, offset)
                for shape, strides, offset, dtype in given
            ]
            results = results_of(_call(op, template, *blanks))
    except Exception as error:
        raise NotRowWise from error
    is_new = not (op.is_view or _is_in_place(op) or "unsafe" in op.name())
    if not all(x.is_meta and (covers_storage(x) or not is_new) for x in results):
        raise NotRowWise
    return list(map(layout_of, results))


def view(call: OpCall) -> Any:
    """It shares the memory, and with that the op."""
    (tensor,), layouts = call.tensors, call.layouts()
    assert isinstance(tensor, Deferred)
    if any(layout[3] != tensor.dtype for layout in layouts):
        raise NotRowWise
    is_tracked = tensor.is_tracked and call.name != "detach" and torch.is_grad_enabled()
    views = [call.kind(tensor.memory, layout, tensor.device, is_tracked) for layout in layouts]
    returns_list = "List" in str(internals.schema(call.op).returns[0].type)
    return views if returns_list else views[0]


def extend(call: OpCall) -> Any:
    """The deferred result of an op that reads a deferred tensor. Raises `NotRowWise`."""
    name, op = call.name, call.op
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
        raise NotRowWise
    if _is_in_place(op) and not (name.endswith("_") and _may_be_overwritten(call.tensors[0])):
        raise NotRowWise
    if name in PRODUCTS:
        return product(call)
    if name in _MOVES:
        return _move(call)
    if name == "copy_":
        return _copy(call)
    if name == "nll_loss_forward":
        return _pick(call)
    if name in _ALONG_THE_WIDTH and (name == "topk" or "dim" in call.named):
        return _along_the_width(call)
    if torch.Tag.pointwise in op.tags or name in _UNTAGGED:
        return _pointwise(call)
    raise NotRowWise


def _may_be_overwritten(tensor: Tensor) -> bool:
    """A write that autograd does not follow must not change where gradients go."""
    if not isinstance(tensor, Deferred) or not tensor.is_pending:
        return False
    return tensor.is_tracked if torch.is_grad_enabled() else not tensor.memory.node.needs_gradient


def _rows_of(node: DeferredOp, layout: Layout) -> Rows:
    return node.window(*layout[:3])[0].rows.ravel()


def _operand(
    call: OpCall, tensor: Tensor, shape: Sequence[int], axis: int | None
) -> Window | Given:
    """How a result of `shape` reads `tensor`. Rows are listed in the order of that shape."""
    leading = [1 if dim == axis else size for dim, size in enumerate(shape)]
    own = -1 if axis is None else axis - len(shape) + tensor.ndim
    width = tensor.shape[own] if own >= 0 else 1
    try:
        if isinstance(tensor, Deferred) and tensor.is_pending:
            window, found = tensor.window()
            if found != (own if width > 1 else None):
                raise NotRowWise
            return window._replace(rows=np.broadcast_to(window.rows, leading).ravel())
        if tensor.numel() == width:
            return Given(call.source(tensor), (1, width) if tensor.ndim else ())
        sizes = [1 if dim == own else size for dim, size in enumerate(tensor.shape)]
        rows = np.broadcast_to(np.arange(math.prod(sizes)).reshape(sizes), leading).ravel()
    except ValueError:
        raise NotRowWise from None
    return Given(call.source(tensor), None, rows, own if own >= 0 else None)


def _in_memory_order(operands: Sequence[Window | Given], own: Rows) -> list[Window | Given]:
    """`own` has the result's row for each position of its shape."""
    order = np.argsort(own)
    return [x if x.rows is None else x._replace(rows=x.rows[order]) for x in operands]


def _computed(
    call: OpCall, layout: Layout, axis: int | None, step: Step, operands: Any, **fields: Any
) -> Deferred:
    node = call.node(layout, axis, step=step, **fields)
    node.operands = _in_memory_order(operands, _rows_of(node, layout))
    return call.result(node)


def _axis_of(tensor: Any) -> int:
    axis = tensor.window()[1] if is_pending(tensor) else None
    if axis is None:
        raise NotRowWise
    return int(axis)


def factors(name: str, args: Sequence[Any]) -> tuple[Tensor, Tensor]:
    left, right = args[-2:] if name == "addmm" else args[:2]
    return left, right


def product(call: OpCall, site: Site | None = None) -> Deferred:
    """With a `site`, it starts a chain."""
    (left, right), bias = factors(call.name, call.tensors), call.tensors[:-2]
    is_scaled = call.named.get("beta", 1) != 1 or call.named.get("alpha", 1) != 1
    # A batch has one weight if that is expanded. Its gradient would be one for each sample.
    has_many = right.ndim == 3 and len(right) > 1 and (right.stride(0) or right.requires_grad)
    dtypes = {x.dtype for x in call.tensors}
    if is_scaled or "out_dtype" in call.named or has_many or len(dtypes) > 1 or is_pending(right):
        raise NotRowWise
    (layout,) = call.layouts()
    shape, axis = layout[0], left.ndim - 1
    if left.numel() == left.shape[-1] and not is_pending(left):
        rows: Window | Given = Given(call.source(left), None, np.zeros(1, np.int64), axis)
    else:
        rows = _operand(call, left, shape, axis)
    weight = Given(call.source(right), tuple(right.shape[-2:]))
    operands = [rows, weight, *(_operand(call, each, shape, axis) for each in bias)]
    step = Step("product", ("product", left.dtype), None, False)
    return _computed(call, layout, axis, step, operands, sites=[site] if site else [])


def blank(call: OpCall, site: Site) -> Deferred:
    """A buffer, which a loop may fill with the rows of chains."""
    (layout,) = _layouts(
        call.op,
        (*call.template, ("device", None)),
        repr(call.template),
        *map(layout_of, call.tensors),
    )
    return call.result(call.node(layout, len(layout[0]) - 1, sites=[site]))


def _pointwise(call: OpCall) -> Deferred:
    (layout, *others), first = call.layouts(), call.tensors[0]
    lazy = [x for x in call.tensors if isinstance(x, Deferred) and x.is_pending]
    if call.name == "_to_copy" and not lazy[0].memory.node.operands and _is_blank(lazy[0]):
        return call.result(call.node(layout, len(layout[0]) - 1))
    if others or any(map(_is_blank, lazy)) or call.device != lazy[0].device:
        raise NotRowWise
    found = (x.window()[1] for x in lazy)
    axes = {
        len(layout[0]) - x.ndim + at for x, at in zip(lazy, found, strict=True) if at is not None
    }
    if len(axes) > 1:
        raise NotRowWise
    axis = next(iter(axes), None)
    operands = [_operand(call, each, layout[0], axis) for each in call.tensors]
    if not _is_in_place(call.op):
        return _computed(call, layout, axis, call.step(), operands)
    assert isinstance(first, Deferred)
    old, (window, _) = first.memory.node, first.window()
    if window.width != old.width or len(np.unique(window.rows)) != old.count:
        raise NotRowWise
    operands = _in_memory_order(operands, window.rows.ravel())
    return _overwritten(call, first, step=call.step(), operands=operands)


def _is_blank(tensor: Deferred) -> bool:
    node = tensor.memory.node
    return node.step is None and not node.copies


def _overwritten(call: OpCall, target: Deferred, **fields: Any) -> Deferred:
    old = target.memory.node
    node = call.node(old.layout, None, overwrites=True, **fields)
    node.count, node.width, node.stride = old.count, old.width, old.stride
    node.needs_gradient |= old.needs_gradient
    others = (x.memory.held for x in call.tensors[1:] if isinstance(x, Deferred))
    target.memory.overwrite(node, {k: v for each in (*others, call.held) for k, v in each.items()})
    return target


def _copy(call: OpCall) -> Deferred:
    target, source = call.tensors
    assert isinstance(target, Deferred)
    (window, axis), old = target.window(), target.memory.node
    is_alike = is_pending(source) and source.dtype == target.dtype
    if (
        not is_alike
        or window.width != old.width
        or _axis_of(source) - source.ndim != (axis or 0) - target.ndim
    ):
        raise NotRowWise
    rows = _operand(call, source, target.shape, axis)
    return _overwritten(call, target, earlier=old, copies=[(window.rows.ravel(), rows)])


def _along_the_width(call: OpCall) -> Any:
    tensor, dim = call.tensors[0], call.named.get("dim", -1)
    axis, dims = _axis_of(tensor), dim if isinstance(dim, list | tuple) else [dim]
    if len(dims) != 1 or dims[0] is None or dims[0] % tensor.ndim != axis:
        raise NotRowWise
    layouts, last = call.layouts(), (-1,) if dims is dim else -1
    leading = [x.shape[:axis] + x.shape[axis + 1 :] for x in call.tensors]
    if len(set(leading)) > 1 or math.prod(leading[0]) == 1:  # an index may cover only some rows
        raise NotRowWise
    operands = [_operand(call, each, tensor.shape, axis) for each in call.tensors]
    results = [
        _computed(
            call,
            layout,
            axis if len(layout[0]) == tensor.ndim else None,
            call.step(position, dim=last),
            operands,
            position=position,
        )
        for position, layout in enumerate(layouts)
    ]
    return results[0] if len(results) == 1 else tuple(results)


def _pick(call: OpCall) -> tuple[Deferred, Tensor]:
    """Each row's negative log-likelihood."""
    tensor, targets, *weights = call.tensors
    if call.named["reduction"] or _axis_of(tensor) != 1 or any(map(is_pending, call.tensors[1:])):
        raise NotRowWise
    (layout, _), op, template = call.layouts(), call.op, call.template
    operands = [_operand(call, tensor, tensor.shape, 1), _operand(call, targets, layout[0], None)]
    operands += [Given(call.source(each), tuple(each.shape)) for each in weights]

    def run(chunk: Tensor, own: Tensor, *rest: Tensor) -> Any:
        return _call(op, template, chunk, own[:, 0], *rest)[0][:, None]

    step = Step("nll_loss", (op, template), run)
    total_weight = torch.zeros((), dtype=tensor.dtype, device=tensor.device)
    return _computed(call, layout, None, step, operands), total_weight


def _move(call: OpCall) -> Deferred:
    """The op runs on the numbers of the rows, and so shows where it would put each."""
    moved = call.tensors if call.name in ("stack", "cat") else call.tensors[:1]
    if len({(x.ndim, x.dtype, _axis_of(x), x.shape[_axis_of(x)]) for x in moved}) > 1:
        raise NotRowWise
    first, indices, axis = moved[0], call.tensors[len(moved) :], _axis_of(moved[0])
    width, dim = first.shape[axis], call.named.get("dim", 0)
    if call.name == "stack":
        axis += dim % (first.ndim + 1) <= axis
    elif (
        (call.name == "index" and (axis < first.ndim - 1 or _indexed_dims(call) > axis))
        or (call.name in ("cat", "index_select") and dim % first.ndim == axis)
        or any(map(is_pending, indices))
    ):
        raise NotRowWise
    windows = [x.window()[0] for x in moved]  # type: ignore[attr-defined]
    numbers, starts = _moved_numbers(call, windows, indices)
    if call.name == "index":
        axis, shape = numbers.ndim - 1, torch.Size([*numbers.shape[:-1], width])
        layout: Layout = shape, _strides_of(shape), 0, first.dtype
    else:
        (layout,) = call.layouts()
    node = call.node(layout, axis)
    own, numbers = _rows_of(node, layout), numbers.ravel()
    order = np.argsort(numbers, kind="stable")
    groups = np.split(order, np.searchsorted(numbers[order], starts[1:]))
    node.copies = [
        (own[chosen], window._replace(rows=window.rows.ravel()[numbers[chosen] - start]))
        for window, start, chosen in zip(windows, starts, groups, strict=True)
    ]
    return call.result(node)


def _moved_numbers(
    call: OpCall, windows: Sequence[Window], indices: Sequence[Tensor]
) -> tuple[Rows, Rows]:
    """The rows of all `windows` are numbered in turn. Gives the result's, and each one's first."""
    starts = np.cumsum([0, *(each.rows.size for each in windows[:-1])])
    try:
        with internals.without_dispatch():
            numbers = [
                torch.arange(start, start + each.rows.size, device="cpu").view(each.rows.shape)
                for start, each in zip(starts, windows, strict=True)
            ]
            moved = _call(call.op, call.template, *numbers, *(each.cpu() for each in indices))
            return np.array(moved.tolist(), np.int64).reshape(moved.shape), starts
    except (RuntimeError, IndexError) as error:
        raise NotRowWise from error


def _indexed_dims(call: OpCall) -> int:
    is_mask: Callable[[Any], bool] = lambda x: (
        x is not None and x.dtype in (torch.bool, torch.uint8)
    )
    return sum(index.ndim if is_mask(index) else 1 for index in call.named["indices"])


def _strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
