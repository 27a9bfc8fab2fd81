"""A decoder's pass over known steps: the loop, then the head and the loss.

Where the head is a plain linear map, the loop yields only features [batch, steps, width]. Any other
head is called inside the loop, step by step, and is recomputed with it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from slimskip.backends.algorithms.loss import scoring
from slimskip.backends.algorithms.loss.scoring import Objective, Projection
from slimskip.backends.protocols.decoder import DecoderOps, Named
from slimskip.backends.protocols.types import Nest, Tensor


@dataclass(frozen=True)
class Network:
    step: Callable[[Tensor, Nest, Nest], object]
    head: Projection


def take_step(
    network: Network, token: Tensor, state: Nest, context: Nest, *, needs_extras: bool
) -> tuple[Tensor, Nest, Nest]:
    result = network.step(token, state, context)
    if not isinstance(result, tuple | list) or len(result) not in (2, 3):
        size = f" of length {len(result)}" if isinstance(result, tuple | list) else ""
        raise TypeError(
            "`step` must return (features, state) or (features, state, extras). "
            f"Received: {type(result).__name__}{size}"
        )
    features, state, extras = (*result, None)[:3]
    if len(getattr(features, "shape", ())) != 2:
        raise ValueError(
            "`step` must return features of shape [batch, width] first. "
            f"Received: {getattr(features, 'shape', type(features).__name__)}"
        )
    if needs_extras and extras is None:
        raise ValueError(
            "To get extras, `step` must return (features, state, extras). Received: no extras"
        )
    return features, state, extras


def decode(
    ops: DecoderOps,
    network: Network,
    tokens: Tensor,
    state: Nest,
    context: Nest,
    *,
    returns: tuple[str, ...],
    forced: Tensor | None,
    objective: Objective | None,
) -> Named:
    """The results named in `returns`.

    `tokens` with more than two axes are frames. `forced` [batch, steps] is false where the previous
    prediction, or for frames the previous output, replaces the token; None forces every token.
    """
    feeds_back, are_frames = forced is not None, len(tokens.shape) > 2
    projection, classes = network.head, 0
    head = projection.linear_for(returns, objective)
    # A loop that feeds back projects every step anyway, so it may as well keep the result.
    keeps_scores = ops.scans_in_place and ("logits" in returns or "log_probs" in returns)
    head = None if feeds_back and (keeps_scores or are_frames) else head
    like = ops.arange(1, tokens) if are_frames else tokens
    check = projection.softmax_check(ops, scoring.needs_logits(returns, objective))

    def advance(carry: Nest, shared: Nest, column: Named) -> tuple[Nest, Named]:
        nonlocal classes
        (state, previous), (context, feedback_head) = carry, shared
        token, prediction = column["tokens"], None
        if feeds_back:
            token = ops.where(scoring.spread(column["forced"], token), token, previous)
        features, state, extras = take_step(
            network, token, state, context, needs_extras="extras" in returns
        )
        results: Named = {"extras": extras} if "extras" in returns else {}
        if head is None:
            outputs = projection.outputs(ops, features, check)
            classes, targets = outputs.shape[-1], column.get("targets")
            results |= scoring.score_rows(ops, projection, outputs, targets, returns, objective)
            if (feeds_back and not are_frames) or "predictions" in returns:
                prediction = ops.argmax(outputs, like)
        else:
            results["features"] = features
            if feeds_back:
                prediction = ops.head_predictions(features, feedback_head, like)
        if prediction is not None:
            results["predictions"] = prediction
        following = as_frame(ops, outputs, token) if feeds_back and are_frames else prediction
        return (state, following if feeds_back else None), results

    columns = {"tokens": tokens}
    if feeds_back:
        columns["forced"] = forced
    if objective:
        columns["targets"] = objective.marked_targets(ops)
    carry = (state, tokens[:, 0] if feeds_back else None)
    shared = (context, head if feeds_back else None)
    (state, _), results = ops.scan(advance, carry, shared, columns, calls_head=head is None)
    results["state"] = state
    return scoring.finish(
        ops, projection, results, head or classes, like, returns, objective, check.fault()
    )


def as_frame(ops: DecoderOps, outputs: Tensor, frame: Tensor) -> Tensor:
    if tuple(outputs.shape[1:]) != tuple(frame.shape[1:]):
        raise ValueError(
            "To feed its outputs back, the head must give frames of the inputs' shape, "
            f"{tuple(frame.shape[1:])}. Received: {tuple(outputs.shape[1:])}"
        )
    return ops.cast(outputs, frame)
