"""The ops that only choose rows, or put them in other places."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slimskip.backends.algorithms.rows.expression import NotRowWise, Rows, RowView, Site
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.holding.layouts import Layout
from slimskip.backends.torch.rows.rules.op_call import (
    OpCall,
    axis_of,
    is_pending,
    operand,
    overwritten,
    rows_of,
    run_op,
)
from slimskip.backends.torch.rows.tensor import Deferred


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


def blank(call: OpCall, site: Site) -> Deferred:
    """A buffer, which a loop may fill with the rows of chains."""
    (layout,) = call.layouts()
    return call.result(call.node(layout, len(layout[0]) - 1, sites=[site]))


def copy(call: OpCall) -> Deferred:
    target, source = call.tensors
    assert isinstance(target, Deferred)
    (window, axis), old = target.window(), target.memory.node
    is_alike = is_pending(source) and source.dtype == target.dtype
    if (
        not is_alike
        or window.width != old.width
        or axis_of(source) - source.ndim != (axis or 0) - target.ndim
    ):
        raise NotRowWise
    rows = operand(call, source, target.shape, axis)
    return overwritten(call, target, earlier=old, copies=[(window.rows.ravel(), rows)])


def move(call: OpCall) -> Deferred:
    """The op runs on the numbers of the rows, and so shows where it would put each."""
    moved = call.tensors if call.name in ("stack", "cat") else call.tensors[:1]
    if len({(x.ndim, x.dtype, axis_of(x), x.shape[axis_of(x)]) for x in moved}) > 1:
        raise NotRowWise
    first, indices, axis = moved[0], call.tensors[len(moved) :], axis_of(moved[0])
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
    own, numbers = rows_of(node, layout), numbers.ravel()
    order = np.argsort(numbers, kind="stable")
    groups = np.split(order, np.searchsorted(numbers[order], starts[1:]))
    node.copies = [
        (own[chosen], window._replace(rows=window.rows.ravel()[numbers[chosen] - start]))
        for window, start, chosen in zip(windows, starts, groups, strict=True)
    ]
    return call.result(node)


def _moved_numbers(
    call: OpCall, windows: Sequence[RowView], indices: Sequence[Tensor]
) -> tuple[Rows, Rows]:
    """The rows of all `windows` are numbered in turn. Gives the result's, and each one's first."""
    starts = np.cumsum([0, *(each.rows.size for each in windows[:-1])])
    try:
        with internals.without_dispatch():
            numbers = [
                torch.arange(start, start + each.rows.size, device="cpu").view(each.rows.shape)
                for start, each in zip(starts, windows, strict=True)
            ]
            moved = run_op(call.op, call.template, *numbers, *(each.cpu() for each in indices))
            return np.array(moved.tolist(), np.int64).reshape(moved.shape), starts
    except (RuntimeError, IndexError) as error:
        raise NotRowWise from error


def _indexed_dims(call: OpCall) -> int:
    masks = (x for x in call.tensors[1:] if x.dtype in (torch.bool, torch.uint8))
    return len(call.named["indices"]) + sum(mask.ndim - 1 for mask in masks)


def _strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
