"""From features to logits, predictions and the loss, for `LinearCrossEntropy` and for `Decoder`.

A head that is a plain linear map works on all the features at once: as one product that is its own
output buffer, or in chunks when only a loss or predictions are wanted. Any other head is called on
a few rows at a time, and is recomputed, unless that would change its results.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from slimskip.backends.algorithms.loss.cross_entropy import Head
from slimskip.backends.algorithms.loss.softmax_check import SoftmaxCheck
from slimskip.backends.frameworks import dtype_name
from slimskip.backends.protocols.decoder import DecoderOps, Named
from slimskip.backends.protocols.types import Nest, Tensor

Reduction = Literal["mean", "sum", "none"]

_CHUNK_ROWS = 128  # for a head whose classes are not known before it is called
_LEAST_PROBABILITY = {"float32": 1e-37, "float64": 1e-307}


@dataclass(frozen=True)
class Projection:
    """`linear` has the head's weights, if using them directly is the same as calling it.

    `ends_in_softmax`: `call` gives probabilities, where `linear` gives their logits.
    `probe` is `call` with no lasting effect on the head or on its random numbers.
    """

    call: Callable[[Tensor], Tensor]
    linear: Head | None = None
    cap: float | None = None
    ends_in_softmax: bool = False
    probe: Callable[[Tensor], Tensor] | None = None

    def linear_for(self, returns: Collection[str], objective: "Objective | None") -> Head | None:
        needs_call = self.ends_in_softmax and "logits" in returns
        return None if needs_call or (objective and objective.function) else self.linear

    def capped(self, ops: DecoderOps, logits: Tensor) -> Tensor:
        return logits if self.cap is None else ops.tanh(logits / self.cap) * self.cap

    def softmax_check(self, ops: DecoderOps, needs_logits: bool = True) -> SoftmaxCheck:
        is_in_doubt = needs_logits and self.linear is None and not self.ends_in_softmax
        return SoftmaxCheck(ops, self.probe if is_in_doubt else None)

    def outputs(
        self, ops: DecoderOps, features: Tensor, check: SoftmaxCheck | None = None
    ) -> Tensor:
        outputs = self.call(features)
        if check:
            check.look(features, outputs)
        return self.capped(ops, outputs)

    def logits(self, ops: DecoderOps, outputs: Tensor) -> Tensor:
        """In float32 at least."""
        wide = ops.widen(outputs)
        if not self.ends_in_softmax:
            return wide
        least = _LEAST_PROBABILITY[dtype_name(wide)]
        # Only an underflow is mended. NaN fails every comparison, and so is kept.
        return ops.log(ops.where(abs(wide) < least, least, wide))


@dataclass(frozen=True)
class Objective:
    """`function(outputs, targets)` stands in for the cross-entropy."""

    targets: Tensor
    counted: Tensor
    weights: Tensor | None
    ignore_index: int | None
    smoothing: float
    reduction: Reduction
    function: Callable[[Tensor, Tensor], Tensor] | None = None

    def marked_targets(self, ops: DecoderOps) -> Tensor:
        """With a harmless value wherever a target is left out."""
        targets, harmless = self.targets, 0 if self.function else -1
        if self.function and 0 not in tuple(targets.shape):
            # The user's loss may divide by its target, so padding gets a copy of a real one.
            flags, places = ops.reshape(self.counted, [1, -1]), ops.arange(1, targets)
            flat = ops.reshape(targets, [-1, *ops.shape(targets)[len(self.counted.shape) :]])
            first = ops.take(flat, ops.argmax(ops.cast(flags, places), places))
            harmless = ops.where(ops.any(flags), first, 0)
        return ops.where(spread(self.counted, targets), targets, harmless)


def needs_logits(returns: Collection[str], objective: Objective | None) -> bool:
    """Whether the head's outputs get a softmax."""
    return "log_probs" in returns or bool(
        "loss" in returns and objective and not objective.function
    )


def spread(flags: Tensor, like: Tensor) -> Tensor:
    """`flags`, with axes added at the end so that it broadcasts against `like`."""
    return flags[(..., *[None] * (len(like.shape) - len(flags.shape)))]


def chunk_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """A chunk has as many axes as all the features, so that the head's axes keep their meaning."""
    return _CHUNK_ROWS, *[1] * (len(shape) - 2), shape[-1]


def score(
    ops: DecoderOps,
    projection: Projection,
    features: Tensor,
    returns: Collection[str],
    objective: Objective | None,
    *,
    takes_chunks: Callable[[], bool] | None,
) -> Named:
    """The results named in `returns`, for features of any leading shape.

    `takes_chunks` is asked only if chunks would save memory. Without it, the head runs whole.
    """
    like = ops.arange(1, features) if objective is None else objective.targets
    head = projection.linear_for(returns, objective)
    if head is not None:
        return finish(ops, projection, {"features": features}, head, like, returns, objective)
    leading, classes = ops.shape(features)[:-1], 0
    count = math.prod(leading)
    check = projection.softmax_check(ops, needs_logits(returns, objective))
    targets = objective and ops.reshape(objective.marked_targets(ops), [-1])

    def on_rows(outputs: Tensor, targets: Tensor | None) -> Named:
        nonlocal classes
        classes = outputs.shape[-1]
        outputs = ops.reshape(outputs, [-1, classes])
        results = score_rows(ops, projection, outputs, targets, returns, objective)
        return results | (
            {"predictions": ops.argmax(outputs, like)} if "predictions" in returns else {}
        )

    # The annotation is quoted, since `torch.compile` cannot evaluate it.
    def advance(carry: Nest, _: Nest, column: Named) -> "tuple[Nest, Named]":
        chunk = ops.reshape(column["tokens"], chunk_shape(features.shape))
        return carry, on_rows(projection.outputs(ops, chunk, check), column.get("targets"))

    is_small = isinstance(count, int) and count <= _CHUNK_ROWS
    would_save = not is_small and not {"logits", "log_probs"} & set(returns)
    if takes_chunks and would_save and takes_chunks():
        places = ops.arange(-(-count // _CHUNK_ROWS) * _CHUNK_ROWS, features)
        places = ops.reshape(ops.where(places < count, places, 0), [_CHUNK_ROWS, -1])
        columns = {"tokens": ops.take(ops.reshape(features, [-1, features.shape[-1]]), places)}
        columns |= {} if targets is None else {"targets": ops.take(targets, places)}
        stacked = ops.scan(advance, None, None, columns, calls_head=True)[1]
        found = {name: ops.reshape(x, [-1])[:count] for name, x in stacked.items()}
    else:
        found = on_rows(projection.outputs(ops, features, check), targets)
    results = {name: ops.reshape(x, [*leading, *x.shape[1:]]) for name, x in found.items()}
    return finish(ops, projection, results, classes, like, returns, objective, check.fault())


def score_rows(
    ops: DecoderOps,
    projection: Projection,
    outputs: Tensor,
    targets: Tensor | None,
    returns: Collection[str],
    objective: Objective | None,
) -> Named:
    """What `finish` needs to know of the rows that a call of the head has given."""
    results: Named = {"logits": outputs} if "logits" in returns else {}
    if objective and objective.function and "loss" in returns:
        results["losses"] = _own_losses(ops, objective.function, outputs, targets)
    if not needs_logits(returns, objective):
        return results
    log_probs = ops.log_softmax(projection.logits(ops, outputs))
    if "log_probs" in returns:
        results["log_probs"] = log_probs
    if objective and targets is not None and "loss" in returns and not objective.function:
        usable = (targets >= 0) & (targets < outputs.shape[-1])
        loss = -ops.pick(log_probs, ops.where(usable, targets, 0))
        if objective.smoothing:
            loss = (1 - objective.smoothing) * loss - objective.smoothing * ops.mean(log_probs)
        results["losses"] = ops.where(usable, loss, 0.0)
    return results


def _own_losses(
    ops: DecoderOps, function: Callable[..., Tensor], outputs: Tensor, targets: Tensor
) -> Tensor:
    losses = function(outputs, targets)
    if not len(getattr(losses, "shape", ())):
        raise ValueError(
            '`loss` must keep the batch axis; build it with reduction="none". Received: one number'
        )
    losses = ops.widen(losses)
    while len(losses.shape) > 1:
        losses = ops.mean(losses)
    return losses


def finish(
    ops: DecoderOps,
    projection: Projection,
    known: Named,
    head: Head | int,
    like: Tensor,
    returns: Collection[str],
    objective: Objective | None,
    fault: Tensor | None = None,
) -> Named:
    """`known` has the features for a linear `head`, or else the results for that many classes.

    `fault` is as from `require_all`.
    """
    results = dict(known)
    if isinstance(head, Head):
        results |= _head_results(ops, projection, known, head, like, returns)
    if objective and "loss" in returns:
        results["loss"] = _loss(ops, projection, known, head, objective)
    # Eager code has raised already if there is a fault. Adding it to the log-probabilities would
    # only copy the largest result.
    for name in ("loss",) if ops.scans_in_place else ("loss", "log_probs"):
        if fault is not None and name in returns:
            results[name] = results[name] + ops.cast(fault, results[name])
    return {name: results[name] for name in returns}


def _head_results(
    ops: DecoderOps,
    projection: Projection,
    known: Named,
    head: Head,
    like: Tensor,
    returns: Collection[str],
) -> Named:
    features = known["features"]
    results: Named = {}
    if "logits" in returns or (projection.cap and "log_probs" in returns):
        results["logits"] = projection.capped(ops, ops.head_logits(features, head))
    if "log_probs" in returns and projection.cap:
        results["log_probs"] = ops.log_softmax(ops.widen(results["logits"]))
    elif "log_probs" in returns:
        results["log_probs"] = ops.head_log_probs(features, head)
    if "predictions" in returns and "predictions" not in known:
        scores = results.get("logits", results.get("log_probs"))
        results["predictions"] = (
            ops.head_predictions(features, head, like)
            if scores is None
            else ops.argmax(scores, like)
        )
    return results


def _loss(
    ops: DecoderOps, projection: Projection, known: Named, head: Head | int, objective: Objective
) -> Tensor:
    classes = head.weight.shape[0] if isinstance(head, Head) else head
    fault = None if objective.function else check_targets(ops, objective, classes)
    reduced = objective.reduction != "none"
    if isinstance(head, Head):
        scales = _scales(ops, objective, ops.widen(known["features"][..., 0]))
        targets = ops.where(objective.targets < classes, objective.marked_targets(ops), -1)
        settings = objective.smoothing, projection.cap
        loss = ops.head_losses(
            known["features"], head, targets, scales if reduced else None, *settings
        )
        loss = loss if reduced else loss * scales
    else:
        loss = known["losses"] * _scales(ops, objective, known["losses"])
        loss = ops.total(loss) if reduced else loss
    return loss if fault is None else loss + ops.cast(fault, loss)


def check_targets(ops: DecoderOps, objective: Objective, classes: int) -> Tensor:
    targets = objective.targets
    return ops.require_all(
        ~objective.counted | ((targets >= 0) & (targets < classes)),
        targets,
        f"`targets` must lie in the head's vocabulary, from 0 to {classes - 1}, or be "
        f"`ignore_index` ({objective.ignore_index}). Received: a target of",
    )


def _scales(ops: DecoderOps, objective: Objective, like: Tensor) -> Tensor:
    """What each token's loss is multiplied by."""
    weights = objective.counted if objective.weights is None else objective.weights
    scales = ops.where(objective.counted, ops.cast(weights, like), 0.0)
    if objective.reduction != "mean":
        return scales
    total = ops.total(scales)
    # A batch of nothing but padding has a loss of 0, where 0/0 would ruin the weights.
    return scales / ops.where(total != 0, total, 1.0)
