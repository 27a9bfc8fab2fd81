"""Beam search. Each row of the batch becomes `width` neighbouring rows, its beams.

A step writes each beam's token, and the beam that it came from. The tokens are never reordered: at
the end, those pointers lead back along each winning path.
"""

import math
import numbers
from dataclasses import dataclass, replace

from slimskip.backends.algorithms.generation.loop import Loop
from slimskip.backends.protocols.decoder import DecoderOps, Named
from slimskip.backends.protocols.types import Nest, Tensor


@dataclass(frozen=True)
class Beams:
    """Beams are ranked by score / length ** `length_penalty`. `best` adds an axis for that many."""

    width: int
    length_penalty: float
    best: int | None


def search(
    loop: Loop, start: Tensor, state: Nest, beams: Beams
) -> tuple[Tensor, Tensor, Tensor, Nest]:
    """The fields of a `Generation`."""
    ops, width = loop.ops, beams.width
    rows = ops.arange(ops.shape(start)[0] * width, start)
    origins = rows // width
    end, pad = (
        x if x is None or not len(x.shape) else ops.take(x, origins) for x in (loop.end, loop.pad)
    )
    context = _rows_of(ops, "context", loop.context, origins, start)
    loop = replace(loop, context=context, end=end, pad=pad)

    def advance(carry: Named) -> Named:
        outputs, state, extras, fault = loop.step(carry)
        log_probs = ops.log_softmax(loop.network.head.logits(ops, outputs))
        # This is the first step. All beams of a row are equal then, so only one may go on.
        if fault is not None:
            carry["scores"] = ops.where(rows % width == 0, fault, -math.inf)
        parents, token, scores = _best_continuations(ops, beams, carry, log_probs, origins)
        was_running = ops.take(carry["running"], parents)
        beside = [parents, *(ops.take(leaf, parents) for leaf in extras)]
        following = loop.following(carry, ops.cast(token, start), was_running, beside)
        return following | {
            "state": _rows_of(ops, "state", state, parents, rows),
            "running": following["running"] & (scores != -math.inf),
            "lengths": ops.take(carry["lengths"], parents) + ops.cast(was_running, rows),
            "scores": scores,
        }

    first = {"token": ops.take(start, origins), "running": rows == rows, "lengths": rows * 0}
    carry = loop.run(advance, first | {"state": _rows_of(ops, "state", state, origins, start)})
    tokens, pointers, *extras = (buffer.stack() for buffer in carry["buffers"])
    ranked = ops.reshape(rows, [-1, width])
    chosen = ranked[:, 0] if beams.best is None else ranked[:, : beams.best]
    lengths, scores = (ops.take(carry[name], chosen) for name in ("lengths", "scores"))
    paths = ops.take(_paths(ops, pointers, rows, carry["at"], lengths, loop.max_steps), chosen)
    tokens, *extras = (ops.along(column, paths) for column in (tokens, *extras))
    return tokens, ops.cast(lengths, start), scores, loop.extras(extras)


def _best_continuations(
    ops: DecoderOps, beams: Beams, loop: Named, log_probs: Tensor, origins: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each new beam, the best first: the row that it continues, its token and its score."""
    classes, running = log_probs.shape[-1], loop["running"]
    # A beam that has ended has one continuation, which costs nothing and is not written.
    is_first = ops.arange(classes, log_probs) == 0
    frozen = ops.where(is_first, ops.cast(~is_first, log_probs), -math.inf)
    totals = ranks = loop["scores"][:, None] + ops.where(running[:, None], log_probs, frozen)
    if beams.length_penalty:
        lengths = ops.cast(loop["lengths"], totals) + ops.cast(running, totals)
        ranks = totals / (lengths**beams.length_penalty)[:, None]
    # NaN is ranked highest, so that it reaches the result. `top_k` might put it anywhere.
    ranks = ops.where(ranks < math.inf, ranks, math.inf)
    _, picks = ops.top_k(ops.reshape(ranks, [-1, beams.width * classes]), beams.width)
    picks = ops.cast(ops.reshape(picks, [-1]), origins)
    parents, token = origins * beams.width + picks // classes, picks % classes
    return parents, token, ops.along(totals, parents[:, None], token[:, None])[:, 0]


def _paths(
    ops: DecoderOps, pointers: Tensor, rows: Tensor, steps: Tensor, lengths: Tensor, most: int
) -> Tensor:
    """For each final beam, the row of its ancestor after each step, up to the longest length."""

    def back(loop: Named) -> Named:
        at, rows = loop["at"] - 1, loop["rows"]
        earlier = ops.along(pointers, rows[:, None], ops.arange(1, rows) + at)[:, 0]
        paths = None if loop["paths"] is None else loop["paths"].write(at, rows)
        return {"at": at, "rows": earlier, "paths": paths}

    def is_past_every_end(loop: Named) -> Tensor:
        at = ops.cast(ops.arange(1, rows) + loop["at"], lengths)[0]
        return ~ops.any(lengths >= at) & (at > 1)  # an empty batch has no length to stop at

    loop = ops.repeat_while(is_past_every_end, back, {"at": steps, "rows": rows, "paths": None})
    loop = back(loop | {"paths": ops.new_buffer(most)})
    return ops.repeat_while(lambda loop: loop["at"] > 0, back, loop)["paths"].stack()


def _rows_of(ops: DecoderOps, name: str, nest: Nest, rows: Tensor, batch: Tensor) -> Nest:
    """Each tensor's `rows`. A scalar, or a tensor of one row, is the same for all beams."""
    tensors, rebuild = ops.flatten(nest)
    for leaf in ops.leaves(nest) if name == "state" else ():
        if not isinstance(leaf, numbers.Number | str | None) and not hasattr(leaf, "shape"):
            raise TypeError(
                "Beams reorder the `state`, so it must be a nest of tensors and plain values. "
                f"Received: a {type(leaf).__name__}"
            )

    def taken(tensor: Tensor) -> Tensor:
        size, wanted = (*tensor.shape, 0)[0], batch.shape[0]
        if not len(tensor.shape) or (size == 1 and wanted != 1):
            return tensor
        if None not in (size, wanted) and size != wanted:
            raise ValueError(
                f"With beams, each tensor of `{name}` must have the batch of {wanted} on its first "
                "axis. Transpose it, or keep it in the step if all rows share it. "
                f"Received: shape {tuple(tensor.shape)}"
            )
        return ops.take(tensor, rows)

    return rebuild(list(map(taken, tensors)))
