"""Running a chain in chunks, as one function of autograd and one op of the plan."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slimskip.backends import allocator
from slimskip.backends.algorithms.rows import passes
from slimskip.backends.algorithms.rows.passes import RowPass
from slimskip.backends.algorithms.rows.program import ProgramInput
from slimskip.backends.torch import internals
from slimskip.backends.torch.loss.head_ops import FOUND_EARLY, TorchChunkOps
from slimskip.backends.torch.loss.products import product
from slimskip.backends.torch.ops import product_buffers
from slimskip.backends.torch.ops.costs import OpCost
from slimskip.backends.torch.ops.traits import UNTRACKED
from slimskip.backends.torch.replay import functions
from slimskip.backends.torch.replay.holding.layouts import Layout, laid_out, layout_of
from slimskip.backends.torch.replay.watching.tape import innermost_tape
from slimskip.backends.torch.rows.nodes import ChainOwner
from slimskip.backends.torch.rows.sources import Held, Source
from slimskip.backends.torch.rows.tensor import Deferred


class _Product(internals.AutogradFunction):
    @staticmethod
    def forward(
        ctx: Any, total: Tensor | None, is_read: bool, rows: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.total, ctx.bias_shape = total, None if bias is None else bias.shape
        if not is_read:
            return rows.new_empty(()).expand(len(rows), weight.shape[1])
        return product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (upstream,) = ctx.saved_tensors, gradients
        if ctx.total is not None and ctx.total.T.is_contiguous():
            _OPS.add_outer(ctx.total.T, upstream, rows)
        elif ctx.total is not None:
            _OPS.add_outer(ctx.total, rows, upstream)
        d_rows = product(upstream, weight.T) if ctx.needs_input_grad[2] else None
        d_bias = upstream.sum_to_size(ctx.bias_shape) if ctx.needs_input_grad[4] else None
        return None, None, d_rows, None, d_bias


class _RowOps(TorchChunkOps):
    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        """A chunk's graph is used at once, so it is hidden from a tape and from other hooks."""
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same):
            yield

    def tracked(self, tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_()

    def untracked(self, tensor: Tensor, copy: bool) -> Tensor:
        return tensor.detach().clone() if copy else tensor.detach().contiguous()

    def gradients(
        self, result: Tensor, upstream: Tensor, leaves: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        if not result.requires_grad:
            return [None] * len(leaves)
        return torch.autograd.grad(result, leaves, upstream, allow_unused=True)

    def product(
        self, total: Tensor | None, is_read: bool, rows: Tensor, weight: Tensor, bias: Any = None
    ) -> Any:
        return _Product.apply(total, is_read, rows, weight, bias)

    def put_rows(self, whole: Tensor | None, count: int, part: slice, chunk: Tensor) -> Tensor:
        whole = chunk.new_empty(count, *chunk.shape[1:]) if whole is None else whole
        whole[part] = chunk
        allocator.make_room(internals.cpu_bytes(chunk))
        return whole


_OPS = _RowOps()


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _goes_the_plain_way(job: RowPass, owner: ChainOwner, upstream: Tensor) -> bool:
    """Whether backward needs plain code's nodes, and with them the whole tensors."""
    if any(node.is_watched for node in job.program.nodes):
        reason = "a hook or a custom function"
    elif torch.is_grad_enabled():
        reason = "`create_graph=True`"
    elif internals.is_batched(upstream) or internals.under_transform():
        reason = "a batch of gradients"
    else:
        return False
    owner.warn(job.program.sites, job.program.wide_bytes, f"{reason} needs all of its gradient")
    return True


def _finish_backward(job: RowPass, owner: ChainOwner) -> None:
    for source in {part.source for each in job.program.inputs.values() for part in each.parts}:
        source.verify()
    owner.after_backward()


class _Rows(internals.AutogradFunction):
    """Its last argument is the same result as a deferred tensor, which leads to the plain nodes."""

    @staticmethod
    def forward(
        ctx: Any,
        job: RowPass,
        owner: ChainOwner,
        layout: Layout,
        axis: int | None,
        *tensors: Tensor,
    ) -> Tensor:
        tensors = tensors[: len(job.program.inputs) + (job.smoothing is not None)]
        ctx.save_for_backward(*tensors)
        ctx.job, ctx.owner, ctx.axis = job, owner, axis
        ctx.set_materialize_grads(False)
        with internals.without_autocast():  # its casts are among the steps
            matrix = passes.forward(_OPS, job, [each.detach() for each in tensors])
        shape = list(layout[0])
        if axis is not None:
            matrix = matrix.view(*shape[:axis], *shape[axis + 1 :], -1).movedim(-1, axis)
        result = matrix.view(shape).to(layout[3])
        # Detached, so that it is no view and may be changed in place like any other result.
        return (result if layout_of(result) == layout else laid_out(result, layout)).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        job, (upstream,), found = ctx.job, gradients, [None] * (len(ctx.needs_input_grad) - 1)
        if upstream is None or _goes_the_plain_way(job, ctx.owner, upstream):
            ctx.owner.after_backward()
            return *found, upstream
        tensors = [each.detach() for each in ctx.saved_tensors]
        _finish_backward(job, ctx.owner)
        upstream = upstream if ctx.axis is None else upstream.movedim(ctx.axis, -1)
        upstream = upstream.reshape(job.program.count, -1)
        if job.smoothing is not None:
            upstream = torch.where(tensors[-1] < 0, 0.0, upstream[:, 0].to(_loss_dtype(upstream)))
        with internals.without_autocast():
            parts, _ = passes.backward(_OPS, job, tensors, upstream, ctx.needs_input_grad[4:])
        found[4 : 4 + len(parts)] = parts
        return *found, None


class _TotalLoss(internals.AutogradFunction):
    """Σ scale·loss. Forward finds the gradients too, and backward only multiplies them."""

    @staticmethod
    def forward(
        ctx: Any, job: RowPass, owner: ChainOwner, scales: Tensor, *tensors: Tensor
    ) -> Tensor:
        given = [each.detach() for each in tensors[:-1]]
        with internals.without_autocast():
            found, losses = passes.backward(_OPS, job, given, scales, ctx.needs_input_grad[3:])
        ctx.save_for_backward(scales, *found)
        ctx.job, ctx.owner = job, owner
        ctx.set_materialize_grads(False)
        assert losses is not None
        return torch.sum(losses * scales)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (scales, *found), (upstream,) = ctx.saved_tensors, gradients
        if upstream is None or _goes_the_plain_way(ctx.job, ctx.owner, upstream):
            ctx.owner.after_backward()
            shares = None if upstream is None else torch.where(scales != 0, upstream * scales, 0)
            return None, None, None, *(None for _ in found), None, shares
        _finish_backward(ctx.job, ctx.owner)
        # A batch of nothing but padding has no gradient, even if its loss is divided by zero.
        upstream = torch.where(scales.any(), upstream, 0)
        # In place if they are not needed again, since one of them is as large as the head.
        times = torch.mul if internals.keeps_graph() else Tensor.mul_
        return (
            None,
            None,
            None,
            *(x if x is None else times(x, upstream) for x in found),
            None,
            None,
        )


def _loss_dtype(like: Tensor) -> torch.dtype:
    return torch.promote_types(like.dtype, torch.float32)


def rows(job: RowPass, result: Deferred, targets: Tensor | None = None) -> Tensor:
    """The numbers of `result`, which `job` makes."""
    owner, axis = result.memory.owner, result.window()[1]
    obstacle = None if torch.is_grad_enabled() else UNTRACKED
    with torch.enable_grad():  # or the tape would see the ops of each chunk
        tensors = _inputs(job, result.memory.held) + ([] if targets is None else [targets])
        tensors = tensors if result.requires_grad else [each.detach() for each in tensors]
        backward = job.scratch + _wider_sums(job, tensors)
        cost = OpCost(job.time, job.scratch, backward, allowance=_allowance(job, tensors))
        made: Tensor = functions.apply(
            _Rows,
            job,
            owner,
            layout_of(result),
            axis,
            *tensors,
            edges=[result],
            cost=cost,
            obstacle=obstacle,
        )
    owner.note_cut(job)
    return _with_zero_gradients(made, job, result)


def total_loss(job: RowPass, losses: Deferred, targets: Tensor, scales: Tensor) -> Tensor:
    """Σ scale·loss, in float32 at least. `losses` are those that `job` makes."""
    owner, scales = losses.memory.owner, scales.to(_loss_dtype(losses))
    # In float16 the gradient must wait for the loss scale, without which it would underflow.
    is_half = any(node.layout[3] == torch.float16 for node in job.program.nodes)  # type: ignore[attr-defined]
    if is_half or not losses.requires_grad or not owner.allows_early_gradient():
        return (rows(job, losses, targets) * scales).sum()
    tensors = [*_inputs(job, losses.memory.held), targets]
    cost = OpCost(3 * job.time, job.scratch, 0, allowance=_allowance(job, tensors))
    total: Tensor = functions.apply(
        _TotalLoss, job, owner, scales, *tensors, edges=[losses], cost=cost, obstacle=FOUND_EARLY
    )
    owner.note_cut(job)
    return _with_zero_gradients(total, job, losses)


def _with_zero_gradients(made: Tensor, job: RowPass, result: Deferred) -> Tensor:
    """Rows that were stacked and then left out get zeros in plain code, and not None."""
    for source in job.program.unread_sources() if made.requires_grad else ():
        if (tensor := result.memory.held[source].tensor(may_wait=False)).requires_grad:
            made = made + tensor.unsqueeze(0)[:0].sum().to(made.dtype)
    return made


def _wider_sums(job: RowPass, tensors: Sequence[Tensor]) -> int:
    """Gradients in half precision are first summed in float32."""
    pairs = zip(job.program.inputs.values(), tensors, strict=False)
    summed = (x for given, x in pairs if given.rows is None and x.requires_grad)
    return sum(4 * x.numel() for x in summed if x.itemsize < 4)


def _allowance(job: RowPass, tensors: Sequence[Tensor]) -> int:
    """In half precision, a CPU's products take buffers, and its sums copy a chunk to float32."""
    lines, inputs = job.program.lines, dict(zip(job.program.inputs, tensors, strict=False))
    weights = [inputs[line.reads[1]] for line in lines if line.flops]
    sizes = (product_buffers.for_chunk(job.rows, x.shape, x.device, x.dtype) for x in weights)
    is_half = any(x.is_cpu and x.itemsize < 4 for x in weights)
    return max(sizes, default=0) + 2 * job.scratch // job.copies * is_half


def _inputs(job: RowPass, held: Mapping[Source, Held]) -> list[Tensor]:
    read = functools.cache(lambda source: held[source].tensor(may_wait=innermost_tape() is None))
    with internals.without_autocast():
        return [
            _input(each, [read(x.source) for x in each.parts])
            for each in job.program.inputs.values()
        ]


def _input(wanted: ProgramInput, tensors: Sequence[Tensor]) -> Tensor:
    tensors = tensors if wanted.is_tracked else [each.detach() for each in tensors]
    if wanted.rows is None:
        (tensor,), shape = tensors, wanted.parts[0].shape or ()
        is_batch = tensor.ndim == 3 and tensor.shape[1:] == shape  # of one weight, over and over
        return tensor[0] if is_batch and len(tensor) > 1 else tensor.reshape(shape)
    matrices = [
        x.reshape(-1, 1) if part.axis is None else x.movedim(part.axis, -1).flatten(0, -2)
        for part, x in zip(wanted.parts, tensors, strict=True)
    ]
    matrix = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
    if np.array_equal(wanted.rows, np.arange(len(matrix))):
        return matrix
    return matrix.index_select(0, torch.tensor(wanted.rows, device=matrix.device))
