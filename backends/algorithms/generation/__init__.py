"""Greedy and sampled decoding, until every row has ended."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slimskip.backends.algorithms import scoring
from slimskip.backends.algorithms.decoding import Network, as_frame, take_step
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
    wants_extras: bool,
) -> Generation:
    """`end` and `pad` are tensors of `start`'s dtype: scalars, or one token a row.

    A `start` with more than one axis is a frame, and each step then reads the previous output.
    """
    are_frames = len(start.shape) > 1
    like = ops.arange(ops.shape(start)[0], start) if are_frames else start
    rebuild: Callable[[Sequence[Tensor]], Nest] | None = None

    def advance(loop: Named) -> Named:
        nonlocal rebuild
        features, state, extras = take_step(
            network, loop["token"], loop["state"], context, needs_extras=wants_extras
        )
        outputs = network.head.outputs(ops, features)
        running, at = loop["running"], loop["at"]
        if are_frames:
            token, score = as_frame(ops, outputs, start), ops.widen(like * 0)
        else:
            logits = network.head.logits(ops, outputs)
            token = ops.cast(_choose(ops, logits, sampling, start), start)
            score = ops.where(running, ops.pick(ops.log_softmax(logits), token), 0.0)
            if loop["buffers"] is None:
                score = score + ops.cast(check_first_step(ops, network, outputs, end), score)
        written = [token if end is None else ops.where(running, token, end if pad is None else pad)]
        if wants_extras:
            leaves, rebuild = ops.flatten(extras)
            written += leaves
        buffers = loop["buffers"] or [ops.new_buffer(max_steps) for _ in written]
        return {
            "at": at + 1,
            # A row that has ended goes on reading real tokens: the padding may have no embedding.
            "token": token,
            "state": state,
            "running": running if end is None else running & (token != end),
            "lengths": loop["lengths"] + ops.cast(running, like),
            "scores": loop["scores"] + score,
            "buffers": [into.write(at, x) for into, x in zip(buffers, written, strict=True)],
        }

    def unfinished(loop: Named) -> Tensor:
        more = loop["at"] < max_steps
        return more if end is None else ops.any(loop["running"]) & more

    loop: Named = {"at": 0, "token": start, "state": state, "running": like == like}
    with ops.without_gradients():
        # The first step runs ahead of the loop, because a graph must know what its loop carries.
        loop = advance(loop | {"lengths": 0, "scores": 0.0, "buffers": None})
        loop = ops.repeat_while(unfinished, advance, loop)
    tokens, *extras = (buffer.stack() for buffer in loop["buffers"])
    return Generation(tokens, loop["lengths"], loop["scores"], rebuild(extras) if rebuild else None)


def _choose(ops: DecoderOps, logits: Tensor, sampling: Sampling | None, like: Tensor) -> Tensor:
    if sampling is None:
        return ops.argmax(logits, like)
    if sampling.top_k is not None and sampling.top_k < logits.shape[-1]:
        logits = ops.where(
            logits >= ops.top_k(logits, sampling.top_k)[0][:, -1:], logits, -math.inf
        )
    # Shifted first, or a low temperature would overflow.
    return sampling.draw((logits - ops.top_k(logits, 1)[0]) / sampling.temperature)


def check_first_step(
    ops: DecoderOps, network: Network, outputs: Tensor, end: Tensor | None
) -> Tensor:
    """A scalar to add to the scores, as from `require_all`."""
    fault = scoring.refuse_softmax(ops, scoring.look_like_probabilities(ops, network.head, outputs))
    if end is None:
        return fault
    classes = outputs.shape[-1]
    return fault + ops.require_all(
        (end >= 0) & (end < classes),
        end,
        f"`end_token` must lie in the head's vocabulary, from 0 to {classes - 1}. Received:",
    )
