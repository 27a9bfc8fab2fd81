"""The ops that compute each row from the same row of their operands."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slimskip.backends.algorithms.rows.expression import (
    ChunkOp,
    Existing,
    NotRowWise,
    Rows,
    RowView,
    Site,
)
from slimskip.backends.torch.replay.holding.layouts import Layout
from slimskip.backends.torch.rows.rules.op_call import (
    OpCall,
    axis_of,
    is_blank,
    is_in_place,
    is_pending,
    operand,
    overwritten,
    rows_of,
    run_op,
)
from slimskip.backends.torch.rows.tensor import Deferred


def _in_memory_order(operands: Sequence[RowView | Existing], own: Rows) -> list[RowView | Existing]:
    """`own` has the result's row for each position of its shape."""
    order = np.argsort(own)
    return [x if x.rows is None else x._replace(rows=x.rows[order]) for x in operands]


def _computed(
    call: OpCall, layout: Layout, axis: int | None, step: ChunkOp, operands: Any, **fields: Any
) -> Deferred:
    node = call.node(layout, axis, step=step, **fields)
    node.operands = _in_memory_order(operands, rows_of(node, layout))
    return call.result(node)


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
    if not left.numel():
        raise NotRowWise
    (layout,) = call.layouts()
    shape, axis = layout[0], left.ndim - 1
    if left.numel() == left.shape[-1] and not is_pending(left):
        rows: RowView | Existing = Existing(call.source(left), None, np.zeros(1, np.int64), axis)
    else:
        rows = operand(call, left, shape, axis)
    weight = Existing(call.source(right, is_for_all_rows=True), tuple(right.shape[-2:]))
    operands = [rows, weight, *(operand(call, each, shape, axis) for each in bias)]
    step = ChunkOp("product", ("product", left.dtype), None, False)
    return _computed(call, layout, axis, step, operands, sites=[site] if site else [])


def pointwise(call: OpCall) -> Deferred:
    (layout, *others), first = call.layouts(), call.tensors[0]
    lazy = [x for x in call.tensors if isinstance(x, Deferred) and x.is_pending]
    if call.name == "_to_copy" and is_blank(lazy[0]):  # as in `zeros(...).to(device)`
        return call.result(call.node(layout, len(layout[0]) - 1))
    if others or any(map(is_blank, lazy)) or call.device != lazy[0].device:
        raise NotRowWise
    found = (x.window()[1] for x in lazy)
    axes = {
        len(layout[0]) - x.ndim + at for x, at in zip(lazy, found, strict=True) if at is not None
    }
    if len(axes) > 1:
        raise NotRowWise
    axis = next(iter(axes), None)
    operands = [operand(call, each, layout[0], axis) for each in call.tensors]
    if not is_in_place(call.op):
        return _computed(call, layout, axis, call.step(), operands)
    assert isinstance(first, Deferred)
    old, (window, _) = first.memory.node, first.window()
    if window.width != old.width or len(np.unique(window.rows)) != old.count:
        raise NotRowWise
    operands = _in_memory_order(operands, window.rows.ravel())
    return overwritten(call, first, step=call.step(), operands=operands)


def along_the_width(call: OpCall) -> Any:
    tensor, dim = call.tensors[0], call.named.get("dim", -1)
    axis, dims = axis_of(tensor), dim if isinstance(dim, list | tuple) else [dim]
    if len(dims) != 1 or dims[0] is None or dims[0] % tensor.ndim != axis:
        raise NotRowWise
    layouts, last = call.layouts(), (-1,) if dims is dim else -1
    leading = [x.shape[:axis] + x.shape[axis + 1 :] for x in call.tensors]
    if len(set(leading)) > 1 or math.prod(leading[0]) == 1:  # an index may cover only some rows
        raise NotRowWise
    operands = [operand(call, each, tensor.shape, axis) for each in call.tensors]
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


def pick(call: OpCall) -> tuple[Deferred, Tensor]:
    """Each row's negative log-likelihood."""
    tensor, targets, *weights = call.tensors
    if call.named["reduction"] or axis_of(tensor) != 1 or any(map(is_pending, call.tensors[1:])):
        raise NotRowWise
    (layout, _), op, template = call.layouts(), call.op, call.template
    operands = [operand(call, tensor, tensor.shape, 1), operand(call, targets, layout[0], None)]
    operands += [Existing(call.source(each), tuple(each.shape)) for each in weights]

    def run(chunk: Tensor, own: Tensor, *rest: Tensor) -> Any:
        return run_op(op, template, chunk, own[:, 0], *rest)[0][:, None]

    step = ChunkOp("nll_loss", (op, template), run)
    total_weight = torch.zeros((), dtype=tensor.dtype, device=tensor.device)
    return _computed(call, layout, None, step, operands), total_weight
