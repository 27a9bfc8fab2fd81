"""A linear head and its cross-entropy, a chunk of rows at a time.

With p = softmax(z), smoothing ε and V classes, a row's loss and its gradient are

    logsumexp(z) − (1 − ε)·z[target] − ε·mean(z)    and    p − (1 − ε)·onehot(target) − ε/V.

The gradient replaces the chunk's logits and is at once carried into the features and the head, so
only one chunk of logits ever exists. For a reduced loss that can happen during the forward pass,
up to one scalar factor: three matrix products in all, as many as the plain code does.
"""

from typing import NamedTuple

from slimskip.backends.protocols.loss import ChunkOps
from slimskip.backends.protocols.types import Tensor

# Logits in a chunk: a CPU wants them in cache, a GPU wants few launches.
_CHUNK_ON_CPU = 2**21
_CHUNK_ON_ACCELERATOR = 2**24
# Each chunk reads the whole head, which a few rows would not repay.
_FEWEST_ROWS = 64
_FAST_ROWS = 256  # with these, a CPU runs the products as fast as whole ones
# Each chunk also passes over the head's whole gradient, and a GPU would spend its time on that. So
# there a chunk's logits may number a quarter of the head's weights.
_CHUNKS_IN_A_HEAD = 4


class Head(NamedTuple):
    weight: Tensor  # [classes, width]
    bias: Tensor | None


class Wanted(NamedTuple):
    features: bool = True
    weight: bool = True
    bias: bool = True


Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def chunk_rows(classes: int, width: int, is_fast: bool = False, *, on_cpu: bool) -> int:
    rows = max(_CHUNK_ON_CPU // classes, _FAST_ROWS * is_fast)
    if not on_cpu:
        rows = max(_CHUNK_ON_ACCELERATOR // classes, width // _CHUNKS_IN_A_HEAD)
    return max(1, rows // _FEWEST_ROWS) * _FEWEST_ROWS


def losses(
    ops: ChunkOps,
    features: Tensor,
    head: Head,
    targets: Tensor,
    smoothing: float,
    cap: float | None,
) -> Tensor:
    """Each row's loss, for features [rows, width]. A negative target marks padding."""

    def body(chunks: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        logits = ops.linear(chunks[0], *head)
        logits = logits if cap is None else ops.tanh(logits / cap) * cap
        return [ops.softmax_loss(logits, chunks[1], None, smoothing)[0]], []

    return ops.fold_chunks(body, [features, targets], [], head)[0][0]


def losses_and_gradients(
    ops: ChunkOps,
    features: Tensor,
    head: Head,
    targets: Tensor,
    scales: Tensor,
    smoothing: float,
    cap: float | None,
    wanted: Wanted,
) -> tuple[Tensor, Gradients]:
    """Each row's loss, and the gradients of Σ scale·loss for the features, weight and bias."""

    def body(chunks: list[Tensor], totals: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        rows, row_targets, row_scales = chunks
        logits = ops.linear(rows, *head)
        if cap is not None:
            logits = ops.tanh(logits / cap)
            logits, slope = logits * cap, 1 - logits * logits
        loss, d_logits = ops.softmax_loss(logits, row_targets, row_scales, smoothing)
        del logits
        if cap is not None:
            d_logits *= slope
        outputs, totals = _carry_back(ops, d_logits, rows, head, totals, wanted)
        return [loss, *outputs], totals

    (loss, *outputs), totals = ops.fold_chunks(
        body, [features, targets, scales], _zero_totals(ops, head, wanted), head
    )
    return loss, _in_order(outputs + totals, wanted)


def log_softmax_gradients(
    ops: ChunkOps, features: Tensor, head: Head, log_probs: Tensor, gradient: Tensor, wanted: Wanted
) -> Gradients:
    """Carry the gradient of the log-probabilities back, with no full gradient of the logits."""

    def body(chunks: list[Tensor], totals: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        rows, row_log_probs, row_gradient = chunks
        d_logits = ops.log_softmax_gradient(row_log_probs, row_gradient, like=rows)
        return _carry_back(ops, d_logits, rows, head, totals, wanted)

    outputs, totals = ops.fold_chunks(
        body, [features, log_probs, gradient], _zero_totals(ops, head, wanted), head
    )
    return _in_order(outputs + totals, wanted)


def _zero_totals(ops: ChunkOps, head: Head, wanted: Wanted) -> list[Tensor]:
    return [ops.accumulator(part) for part, wish in zip(head, wanted[1:], strict=True) if wish]


def _carry_back(
    ops: ChunkOps, d_logits: Tensor, rows: Tensor, head: Head, totals: list[Tensor], wanted: Wanted
) -> tuple[list[Tensor], list[Tensor]]:
    updated = []
    if wanted.weight:
        updated.append(ops.add_outer(totals[0], d_logits, rows))
    if wanted.bias:
        updated.append(totals[-1] + ops.row_total(d_logits))
    return [ops.matmul(d_logits, head.weight)] if wanted.features else [], updated


def _in_order(found: list[Tensor], wanted: Wanted) -> Gradients:
    remaining = iter(found)
    features, weight, bias = (next(remaining) if wish else None for wish in wanted)
    return features, weight, bias
