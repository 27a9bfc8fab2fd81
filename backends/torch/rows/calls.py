"""Calls on deferred tensors, above autograd. Here a chain ends, and runs in chunks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from slimskip.backends.algorithms.rows.expression import NotRowWise, next_order
from slimskip.backends.algorithms.rows.passes import RowPass
from slimskip.backends.algorithms.rows.program import RowProgram
from slimskip.backends.torch import internals
from slimskip.backends.torch.rows import chunked
from slimskip.backends.torch.rows.rules import CHOICES
from slimskip.backends.torch.rows.rules.op_call import is_pending
from slimskip.backends.torch.rows.tensor import Deferred


def run(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`func(*args, **kwargs)`, with each new narrow result computed."""
    first = next_order()
    rewrite = _REWRITES.get(func)
    result = rewrite(func, *args, **kwargs) if rewrite else func(*args, **kwargs)

    def settle(tensor: Deferred) -> Tensor:
        node = tensor.memory.node
        is_new = tensor.is_pending and node.order > first and not node.overwrites
        return _computed(tensor) if is_new and node.is_narrow else tensor

    if isinstance(result, Deferred):
        return settle(result)
    return (
        internals.tree_map_only(Deferred, settle, result) if isinstance(result, tuple) else result
    )


def _program_of(tensor: Deferred) -> RowProgram | None:
    try:
        return RowProgram(tensor.window()[0], tensor.is_cpu)
    except NotRowWise:
        return None


def _computed(tensor: Deferred) -> Tensor:
    """A choice such as `argmax` in a loop says nothing of what the loop will do with its rows."""
    step, program = tensor.memory.node.step, _program_of(tensor)
    is_choice = step is not None and step.name in CHOICES
    if program and tensor.memory.owner.admits(job := RowPass(program), is_final=not is_choice):
        return chunked.rows(job, tensor)
    tensor.make(step and step.name, alone=is_choice)
    return tensor


def _admitted(tensor: Any, smoothing: float | None = None) -> RowPass | None:
    program = _program_of(tensor) if is_pending(tensor) else None
    job = program and RowPass(program, smoothing)
    return job if job and tensor.memory.owner.admits(job) else None


def _reduction(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A sum or a mean over the columns and more is taken over the columns first."""
    named = dict(zip(("input", "dim", "keepdim"), args, strict=False)) | kwargs
    x, dims = named.pop("input"), named.pop("dim", None)
    keepdim, dims = named.pop("keepdim", False), [dims] if isinstance(dims, int) else dims
    if not is_pending(x) or set(named) - {"dtype"} or not (dims is None or len(dims) > 1):
        return func(*args, **kwargs)
    axes, job = range(x.ndim), _admitted(x)
    dims = [axes[dim] for dim in dims or axes]  # one that is out of range raises
    if job is None or (axis := x.window()[1]) not in dims or not x.is_floating_point():
        return func(*args, **kwargs)
    # Rows are summed in float32 at least, as plain code's kernel would.
    dtype = named.get("dtype") or x.dtype
    rows = run(func, (x, axis, True), {"dtype": torch.promote_types(dtype, torch.float32)})
    is_widened = x.is_cuda and func in (torch.sum, Tensor.sum) and torch.is_autocast_enabled("cuda")
    result = func(rows, dims, keepdim)
    return result if is_widened and not named.get("dtype") else result.to(dtype)


def _divergence(func: Any, /, *args: Any, reduction: str = "mean", **kwargs: Any) -> Any:
    is_usual = kwargs.get("size_average") is None and kwargs.get("reduce") is None
    if not is_usual or reduction not in ("sum", "batchmean") or not args[0].ndim:
        return func(*args, reduction=reduction, **kwargs)
    total = _reduction(torch.sum, func(*args, reduction="none", **kwargs))
    return total / len(args[0]) if reduction == "batchmean" else total


def _cross_entropy(func: Any, logits: Any, target: Tensor, /, **options: Any) -> Any:
    """Also for `nll_loss`. Both arrive with all their options by name."""
    reduction, weight = options["reduction"], options["weight"]
    smoothing = options.get("label_smoothing", 0.0)
    is_legacy = options["size_average"] is not None or options["reduce"] is not None
    is_usual = reduction in ("none", "sum", "mean") and not is_legacy and 0 <= smoothing <= 1
    job = _admitted(logits, smoothing) if is_usual and logits.ndim > 1 else None
    if job is None or logits.window()[1] != 1 or not _fits(logits, target, weight):
        for each in (logits, target):
            if isinstance(each, Deferred):
                each.make(func.__name__)
        return func(logits, target, **options)

    shape, classes = (len(logits), *logits.shape[2:]), logits.shape[1]
    is_soft = target.is_floating_point()
    logits = logits.movedim(1, -1).reshape(-1, classes)
    target = target.movedim(1, -1).reshape(-1, classes) if is_soft else target.reshape(-1)
    is_fused = not is_soft and not (smoothing and weight is not None)
    is_fused &= func is functional.cross_entropy or job.program.drop_last("_log_softmax")
    each_row = options | {"reduction": "none", "weight": None if is_fused else weight}
    losses = func(logits, target, **each_row)
    if is_soft:
        losses = _computed(losses) if is_pending(losses) else losses
        return losses.view(shape) if reduction == "none" else getattr(losses, reduction)()

    counted = target != options["ignore_index"]
    like: Any = {"dtype": torch.promote_types(losses.dtype, torch.float32), "device": target.device}
    shares = torch.ones(classes, **like) if weight is None else weight.to(**like)
    # A target that is out of range raises here, as it does in plain code.
    shares = shares.gather(0, torch.where(counted, target, 0)) * counted
    total = shares.sum()
    if not (is_fused and is_pending(losses)):
        losses = _computed(losses) if is_pending(losses) else losses
        losses = losses * shares.to(losses.dtype) if is_fused else losses
        if reduction == "none":
            return losses.view(shape)
        summed = losses.sum(dtype=total.dtype)
        return (summed / total if reduction == "mean" else summed).to(losses.dtype)

    *_, before, last = job.program.lines
    if losses.dtype == torch.float32 and last.row_bytes > before.row_bytes:
        job.program.drop_last("_to_copy")  # the kernel works in float32 anyway
    marked = torch.where(counted, target, -1)
    if reduction == "none":
        each = chunked.rows(job, losses, marked)
        return (each if weight is None else each * shares.to(each.dtype)).view(shape)
    if reduction == "sum":
        return chunked.total_loss(job, losses, marked, shares).to(losses.dtype)
    mean = chunked.total_loss(job, losses, marked, torch.where(counted, shares / total, 0))
    return torch.where(total == 0, mean + torch.nan, mean).to(losses.dtype)


def _fits(logits: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """Otherwise torch has its own message, or its own reading of the arguments."""
    if weight is not None and (weight.shape != logits.shape[1:2] or weight.requires_grad):
        return False
    if target.is_floating_point():
        return target.shape == logits.shape
    is_index = target.dtype == torch.int64 and target.device == logits.device
    return is_index and target.shape == (len(logits), *logits.shape[2:])


def _gather(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One log-probability from each row is a cross-entropy, which has a kernel."""
    result = func(*args, **kwargs)
    named = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
    x, index = named["input"], named["index"]
    is_one_each = is_pending(result) and result.memory.node.width == 1 and not is_pending(index)
    program = _program_of(x) if is_one_each and is_pending(x) else None
    if program is None or not program.drop_last("_log_softmax"):
        return result
    if not x.memory.owner.admits(job := RowPass(program, 0.0)):
        return result
    # An index that is out of range raises here, as it does in plain code.
    targets = torch.arange(x.shape[named["dim"]], device=x.device).gather(0, index.flatten())
    return -chunked.rows(job, -result, targets)


def _item(func: Any, x: Any, index: Any, /) -> Any:
    """`log_probs[rows, targets]` is a `gather`."""
    is_index = type(index) is tuple and all(type(each) is Tensor for each in index)
    picks = is_index and all(each.dtype == torch.int64 for each in index)
    if not (picks and is_pending(x) and len(index) == x.ndim > 1 and _admitted(x)):
        return func(x, index)
    *rows, columns = torch.broadcast_tensors(*index)
    if rows[0].numel() > x.numel() // x.shape[-1] or not columns.ndim:
        return func(x, index)
    columns = torch.where(columns < 0, columns + x.shape[-1], columns).to(x.device)
    return run(torch.gather, (x[tuple(rows)], -1, columns[..., None]), {}).view(columns.shape)


_REWRITES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.sum, Tensor.sum, torch.mean, Tensor.mean), _reduction),
    **dict.fromkeys((functional.cross_entropy, functional.nll_loss), _cross_entropy),
    **dict.fromkeys((torch.gather, Tensor.gather), _gather),
    functional.kl_div: _divergence,
    Tensor.__getitem__: _item,
}
