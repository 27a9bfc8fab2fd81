"""A decoder's pass over known steps: the loop, then the head and the loss.

Where the head is a plain linear map, the loop yields only features [batch, steps, width], and the
head works on all of them at once: as one product that is its own output buffer, or in chunks when
only a loss or predictions are wanted. Any other head is called inside the loop, step by step, and
is recomputed with it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from slimskip.backends.algorithms.cross_entropy import Head
from slimskip.backends.protocols.decoder import DecoderOps, Named
from slimskip.backends.protocols.types import Nest, Tensor

Reduction = Literal["mean", "sum", "none"]


@dataclass(frozen=True)
class Network:
    step: Callable[[Tensor, Nest, Nest], object]
    head: Callable[[Tensor], Tensor]
    # The head's weights, if using them directly is the same as calling it.
    linear: Head | None = None


@dataclass(frozen=True)
class Objective:
    targets: Tensor
    weights: Tensor | None
    mask: Tensor | None
    ignore_index: int
    smoothing: float
    reduction: Reduction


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

    `forced` [batch, steps] is false where the previous prediction replaces the token; None forces
    every token.
    """
    wants_scores = "logits" in returns or "log_probs" in returns
    feeds_back = forced is not None
    # A loop that feeds back projects every step anyway, so it may as well keep the result.
    head = None if feeds_back and wants_scores and ops.scans_in_place else network.linear
    classes = 0 if head is None else head.weight.shape[0]

    def advance(
        carry: Nest, shared: Nest, column: Named, prediction: Tensor | None
    ) -> tuple[Nest, Named]:
        nonlocal classes
        (state, previous), (context, feedback_head) = carry, shared
        token = column["tokens"]
        if feeds_back:
            token = ops.where(column["forced"], token, previous)
        features, state, extras = take_step(
            network, token, state, context, needs_extras="extras" in returns
        )
        outputs: Named = {"extras": extras} if "extras" in returns else {}
        if head is None:
            logits = network.head(features)
            classes = logits.shape[-1]
            outputs |= _step_results(ops, logits, column.get("targets"), objective, returns)
            if prediction is None and (feeds_back or "predictions" in returns):
                prediction = ops.argmax(logits, token)
        else:
            outputs["features"] = features
            if prediction is None and feeds_back:
                prediction = ops.head_predictions(features, feedback_head, token)
        if prediction is not None:
            outputs["predictions"] = prediction
        return (state, prediction if feeds_back else None), outputs

    columns = {"tokens": tokens}
    if feeds_back:
        columns["forced"] = forced
    if objective:
        counted = objective.targets != objective.ignore_index
        if objective.mask is not None:
            counted = counted & objective.mask
        columns["targets"] = ops.where(counted, objective.targets, -1)
    carry = (state, tokens[:, 0] if feeds_back else None)
    shared = (context, head if feeds_back else None)
    (state, _), results = ops.scan(advance, carry, shared, columns, calls_head=head is None)
    results["state"] = state

    if head is not None:
        results |= _head_results(ops, results, head, tokens, returns)
    if objective and "loss" in returns:
        fault = _check_targets(ops, objective, counted, classes)
        like = results["losses"] if head is None else ops.widen(results["features"][:, :, 0])
        scales = _scales(ops, objective, counted, like)
        reduced = objective.reduction != "none"
        if head is None:
            loss = results["losses"] * scales
            loss = ops.total(loss) if reduced else loss
        else:
            targets = ops.where(objective.targets < classes, columns["targets"], -1)
            loss = ops.head_losses(
                results["features"], head, targets, scales if reduced else None, objective.smoothing
            )
            loss = loss if reduced else loss * scales
        results["loss"] = loss + ops.cast(fault, loss)
    return {name: results[name] for name in returns}


def _step_results(
    ops: DecoderOps,
    logits: Tensor,
    targets: Tensor | None,
    objective: Objective | None,
    returns: tuple[str, ...],
) -> Named:
    results: Named = {"logits": logits} if "logits" in returns else {}
    if "log_probs" not in returns and "loss" not in returns:
        return results
    log_probs = ops.log_softmax(ops.widen(logits))
    if "log_probs" in returns:
        results["log_probs"] = log_probs
    if objective and targets is not None and "loss" in returns:
        classes = logits.shape[-1]
        usable = (targets >= 0) & (targets < classes)
        loss = -ops.pick(log_probs, ops.where(usable, targets, 0))
        if objective.smoothing:
            loss = (1 - objective.smoothing) * loss - objective.smoothing * ops.mean(log_probs)
        results["losses"] = ops.where(usable, loss, 0.0)
    return results


def _head_results(
    ops: DecoderOps, known: Named, head: Head, tokens: Tensor, returns: tuple[str, ...]
) -> Named:
    features = known["features"]
    results: Named = {}
    if "logits" in returns:
        results["logits"] = ops.head_logits(features, head)
    if "log_probs" in returns:
        results["log_probs"] = ops.head_log_probs(features, head)
    if "predictions" in returns and "predictions" not in known:
        scores = results.get("logits", results.get("log_probs"))
        results["predictions"] = (
            ops.head_predictions(features, head, tokens)
            if scores is None
            else ops.argmax(scores, tokens)
        )
    return results


def _check_targets(ops: DecoderOps, objective: Objective, counted: Tensor, classes: int) -> Tensor:
    targets = objective.targets
    return ops.require_all(
        ~counted | ((targets >= 0) & (targets < classes)),
        targets,
        f"`targets` must lie in the head's vocabulary, from 0 to {classes - 1}, or be "
        f"`ignore_index` ({objective.ignore_index}). Received: a target of",
    )


def _scales(ops: DecoderOps, objective: Objective, counted: Tensor, like: Tensor) -> Tensor:
    """What each token's loss is multiplied by."""
    weights = counted if objective.weights is None else objective.weights
    scales = ops.where(counted, ops.cast(weights, like), 0.0)
    if objective.reduction != "mean":
        return scales
    total = ops.total(scales)
    # A batch of nothing but padding has a loss of 0, where 0/0 would ruin the weights.
    return scales / ops.where(total != 0, total, 1.0)
