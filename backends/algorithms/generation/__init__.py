"""Greedy decoding, sampling and beam search, until every row has ended."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from slimskip.backends.algorithms.decoding import Network, as_frame
from slimskip.backends.algorithms.generation.beams import Beams, search
from slimskip.backends.algorithms.generation.loop import Loop
from slimskip.backends.protocols.decoder import DecoderOps, Named
from slimskip.backends.protocols.types import Nest, Tensor


class Generation(NamedTuple):
    """What `Decoder.generate` returns. `steps` is the length of the longest row.

    With `best=n`, each has an axis of n after the batch.
    """

    tokens: Tensor  # [batch, steps], without the start token
    lengths: Tensor  # [batch], counting the end token
    scores: Tensor  # [batch], the model's log-probability of each row
    extras: Nest = None  # each [batch, steps, ...], on request


@dataclass(frozen=True)
class Sampling:
    draw: Callable[[Tensor], Tensor]  # logits [batch, classes] -> one index a row
    temperature: float
    top_k: int | None


def generate(
    ops: DecoderOps,
    network: Network,
    start: Tensor,
    state: Nest,
    context: Nest,
    *,
    max_steps: int,
    end: Tensor | None,
    pad: Tensor | None,
    sampling: Sampling | None,
    beams: Beams | None,
    wants_extras: bool,
) -> Generation:
    """`end` and `pad` are integer tensors: scalars, or one token a row.

    A `start` with more than one axis is a frame, and each step then reads the previous output.
    """
    loop = Loop(ops, network, context, max_steps, end, pad, wants_extras)
    with ops.without_gradients():
        if beams:
            return Generation(*search(loop, start, state, beams))
        return _row_by_row(loop, start, state, sampling)


def _row_by_row(loop: Loop, start: Tensor, state: Nest, sampling: Sampling | None) -> Generation:
    ops, are_frames = loop.ops, len(start.shape) > 1
    like = ops.arange(ops.shape(start)[0], start) if are_frames else start

    def advance(carry: Named) -> Named:
        outputs, state, extras, fault = loop.step(carry)
        running = carry["running"]
        if are_frames:
            token, score = as_frame(ops, outputs, start), ops.widen(like * 0)
        else:
            logits = loop.network.head.logits(ops, outputs)
            token = ops.cast(_choose(ops, logits, sampling, start), start)
            score = ops.where(running, ops.pick(ops.log_softmax(logits), token), 0.0)
        return loop.following(carry, token, running, extras) | {
            "state": state,
            "lengths": carry["lengths"] + ops.cast(running, like),
            "scores": (carry["scores"] if fault is None else fault) + score,
        }

    first = {"token": start, "state": state, "running": like == like, "lengths": 0, "scores": 0.0}
    carry = loop.run(advance, first)
    tokens, *extras = (buffer.stack() for buffer in carry["buffers"])
    return Generation(tokens, carry["lengths"], carry["scores"], loop.extras(extras))


def _choose(ops: DecoderOps, logits: Tensor, sampling: Sampling | None, like: Tensor) -> Tensor:
    if sampling is None:
        return ops.argmax(logits, like)
    if sampling.top_k is not None and sampling.top_k < logits.shape[-1]:
        least = ops.top_k(logits, sampling.top_k)[0][:, -1:]
        logits = ops.where(logits < least, -math.inf, logits)
    # Shifted first, or a low temperature would overflow.
    drawn = sampling.draw((logits - ops.top_k(logits, 1)[0]) / sampling.temperature)
    # For NaN logits, TensorFlow draws an index past the last class. Class 0 takes its place, and
    # the row's score is NaN.
    return ops.where(drawn < logits.shape[-1], drawn, 0)
