"""The chunked head in torch: its primitives, and its bridges into autograd."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from slimskip.backends.algorithms.loss import cross_entropy
from slimskip.backends.algorithms.loss.cross_entropy import Head, Wanted
from slimskip.backends.protocols.loss import ChunkBody
from slimskip.backends.torch import internals
from slimskip.backends.torch.dtypes import compute_dtype, statistics_dtype, without_autocast
from slimskip.backends.torch.guards import refuse_second_derivative
from slimskip.backends.torch.loss import softmax
from slimskip.backends.torch.loss.head_costs import PRODUCT_ELEMENTS, HeadResult, head_cost
from slimskip.backends.torch.loss.products import product
from slimskip.backends.torch.replay import functions
from slimskip.backends.torch.replay.rereading import seal_for_backward

FOUND_EARLY = "it is a gradient that the loss has found in the forward pass"
_FROM_THE_HEAD = "a chunked head has made it"
_NAME = "The chunked head of a Decoder or a LinearCrossEntropy"


@dataclass(frozen=True)
class TorchChunkOps:
    is_fast: bool = False

    def fold_chunks(
        self, body: ChunkBody, arrays: Sequence[Tensor], totals: Sequence[Tensor], head: Head
    ) -> tuple[list[Tensor], list[Tensor]]:
        count = len(arrays[0])
        classes, width = head.weight.shape
        rows = cross_entropy.chunk_rows(classes, width, self.is_fast, on_cpu=arrays[0].is_cpu)
        joined: list[Tensor] = []
        totals = list(totals)
        for start in range(0, max(count, 1), rows):
            outputs, totals = body([array[start : start + rows] for array in arrays], totals)
            joined = joined or [part.new_empty((count, *part.shape[1:])) for part in outputs]
            for whole, part in zip(joined, outputs, strict=True):
                whole[start : start + rows] = part
        return joined, totals

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return product(rows, weight.t(), bias)

    matmul = staticmethod(product)
    tanh = staticmethod(torch.tanh_)
    softmax_loss = softmax.softmax_loss

    def log_softmax_gradient(self, log_probs: Tensor, gradient: Tensor, like: Tensor) -> Tensor:
        return log_probs.exp().mul_(-gradient.sum(1, keepdim=True)).add_(gradient).to(like.dtype)

    def add_outer(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        if total.dtype == left.dtype:
            return total.addmm_(left.T, right)
        if _adds_widely(total.device, left.dtype):
            return _add_widely(total, left.T, right)
        # A few classes at a time, so that no product as large as the head exists.
        step = max(1, PRODUCT_ELEMENTS // total.shape[1])
        for part, columns in zip(total.split(step), left.split(step, 1), strict=True):
            part.add_(columns.T @ right)
        return total

    def accumulator(self, like: Tensor) -> Tensor:
        return torch.zeros_like(like, dtype=statistics_dtype(like.dtype))

    def row_total(self, rows: Tensor) -> Tensor:
        return rows.sum(0, dtype=statistics_dtype(rows.dtype))


_OPS = TorchChunkOps()


def _add_widely(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """total += left·right for half-precision factors, with no product in memory."""
    return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


@functools.cache
def _adds_widely(device: torch.device, dtype: torch.dtype) -> bool:
    """Only recent versions of torch can, and only on some cards, so it is tried."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return False
    ones = torch.ones(16, 16, dtype=dtype, device=device)
    try:
        return bool((_add_widely(ones.float(), ones.T, ones) == 17).all())
    except (RuntimeError, TypeError):
        return False


@contextlib.contextmanager
def _in_dtype_of(features: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[Head]:
    """The head in the features' dtype, with autocast out of the way."""
    with without_autocast(features):
        yield Head(weight.to(features.dtype), None if bias is None else bias.to(features.dtype))


class _Losses(internals.AutogradFunction):
    """Each row's loss. Backward projects again, as it alone knows each row's scale."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        smoothing: float,
        cap: float | None,
        ops: TorchChunkOps,
    ) -> Any:
        ctx.save_for_backward(features, weight, bias, targets)
        ctx.smoothing, ctx.cap, ctx.ops = smoothing, cap, ops
        with _in_dtype_of(features, weight, bias) as head:
            return cross_entropy.losses(ops, features, head, targets, smoothing, cap)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(_NAME)
        features, weight, bias, targets = ctx.saved_tensors
        scales = torch.where(targets < 0, 0.0, gradients[0])
        wanted = Wanted(*ctx.needs_input_grad[:3])
        with _in_dtype_of(features, weight, bias) as head:
            _, found = cross_entropy.losses_and_gradients(
                ctx.ops, features, head, targets, scales, ctx.smoothing, ctx.cap, wanted
            )
        return *found, None, None, None, None


class _TotalLoss(internals.AutogradFunction):
    """Σ scale·loss. Forward finds the gradients too, and backward only multiplies them."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scales: Tensor,
        targets: Tensor,
        smoothing: float,
        cap: float | None,
        ops: TorchChunkOps,
    ) -> Any:
        wanted = Wanted(*ctx.needs_input_grad[:3])
        with _in_dtype_of(features, weight, bias) as head:
            losses, found = cross_entropy.losses_and_gradients(
                ops, features, head, targets, scales, smoothing, cap, wanted
            )
        ctx.save_for_backward(*found, losses if ctx.needs_input_grad[3] else None)
        return (losses * scales).sum()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(_NAME)
        # In place if they are not needed again, since one of them is as large as the head.
        times = torch.mul if internals.keeps_graph() else Tensor.mul_
        scaled = (None if part is None else times(part, gradients[0]) for part in ctx.saved_tensors)
        return *scaled, None, None, None, None


class _LogProbs(internals.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        dtype = statistics_dtype(features.dtype)
        with _in_dtype_of(features, weight, bias) as head:
            (log_probs,), _ = _OPS.fold_chunks(
                lambda rows, _: ([_OPS.linear(rows[0], *head).log_softmax(1, dtype)], []),
                [features.flatten(0, -2)],
                [],
                head,
            )
        # Detached, so that the result is no view and may be changed in place like any other.
        log_probs = log_probs.view(*features.shape[:-1], len(weight)).detach()
        ctx.save_for_backward(features, weight, bias, log_probs)
        return log_probs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(_NAME)
        features, weight, bias, log_probs = ctx.saved_tensors
        with _in_dtype_of(features, weight, bias) as head:
            d_features, d_weight, d_bias = cross_entropy.log_softmax_gradients(
                _OPS,
                features.flatten(0, -2),
                head,
                log_probs.flatten(0, -2),
                gradients[0].flatten(0, -2),
                Wanted(*ctx.needs_input_grad),
            )
        return None if d_features is None else d_features.view_as(features), d_weight, d_bias


_FUNCTIONS: dict[HeadResult, Any] = {
    "total loss": _TotalLoss,
    "losses": _Losses,
    "log-probabilities": _LogProbs,
}


def _as_one_op(
    result: HeadResult, *args: Any, is_capped: bool = False, is_fast: bool = False
) -> Tensor:
    """A plan is told the cost, since its guesses for each chunk's ops would be far too high."""
    function, (features, weight, *_) = _FUNCTIONS[result], args
    if torch.compiler.is_compiling():
        return function.apply(*args)  # type: ignore[no-any-return]
    cost = head_cost(result, features, weight, is_capped, is_fast)
    obstacle = FOUND_EARLY if result == "total loss" else _FROM_THE_HEAD
    return functions.apply(function, *args, cost=cost, obstacle=obstacle)  # type: ignore[no-any-return]


def head_logits(features: Tensor, head: Head) -> Tensor:
    features = features.to(compute_dtype(features))
    with _in_dtype_of(features, *head) as cast:
        return functional.linear(features, *cast)


def head_losses(
    features: Tensor,
    head: Head,
    targets: Tensor,
    scales: Tensor | None,
    smoothing: float,
    cap: float | None = None,
    is_fast: bool = False,
) -> Tensor:
    rows = features.to(compute_dtype(features)).flatten(0, -2)
    rest = targets.flatten().long(), smoothing, cap, TorchChunkOps(is_fast)
    run = functools.partial(_as_one_op, is_capped=cap is not None, is_fast=is_fast)
    # In float16 the gradient must wait for the loss scale, without which it would underflow.
    if scales is not None and torch.is_grad_enabled() and rows.dtype != torch.float16:
        return run("total loss", rows, *head, scales.flatten(), *rest)
    losses = run("losses", rows, *head, *rest)
    seal_for_backward(losses, "the head", head, [rows])
    losses = losses.view(targets.shape)
    return losses if scales is None else (losses * scales).sum()


def head_log_probs(features: Tensor, head: Head) -> Tensor:
    return _as_one_op("log-probabilities", features.to(compute_dtype(features)), *head)


@torch.no_grad()
def head_predictions(features: Tensor, head: Head, like: Tensor) -> Tensor:
    rows = features.to(compute_dtype(features)).flatten(0, -2)
    with _in_dtype_of(rows, *head) as cast:
        (predictions,), _ = _OPS.fold_chunks(
            lambda chunks, _: ([_OPS.linear(chunks[0], *cast).argmax(1)], []),
            [rows],
            [],
            cast,
        )
    return predictions.view(features.shape[:-1]).to(like.dtype)
