"""The argument checks of the decoder and its loss, shared by both front ends."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from slimskip.backends.algorithms.generation.beams import Beams
from slimskip.backends.algorithms.loss.row_check import Obstacle
from slimskip.backends.algorithms.loss.scoring import Objective, Projection, Reduction
from slimskip.backends.algorithms.step_checks import as_integer
from slimskip.backends.frameworks import dtype_name, warn
from slimskip.layers.checks import check_choice, check_count, check_flag, check_layer, check_number

SCORES = ("loss", "logits", "log_probs", "predictions")
RESULTS = (*SCORES, "extras", "state")
MOST_BEAMS = 2**16
_REDUCTIONS: tuple[Reduction, ...] = ("mean", "sum", "none")


def check_parts(step: object, head: object, kind: type) -> None:
    check_layer("`step`", step, kind, optional=False)
    check_layer("`head`", head, kind, optional=False)


def check_returns(
    returns: str | Sequence[str] | None, known: tuple[str, ...], *, has_targets: bool
) -> tuple[str, ...]:
    if returns is None:
        return ("loss" if has_targets else "logits",)
    names = tuple(returns) if isinstance(returns, tuple | list) and returns else (returns,)
    checked = tuple(check_choice("returns", name, known) for name in names)
    if "loss" in checked and not has_targets:
        raise ValueError(f"A loss needs `targets`. Received: returns={returns!r}, targets=None")
    return checked


def as_requested(results: dict[str, Any], returns: object, names: Sequence[str]) -> Any:
    """One result for one name, and a tuple for a sequence of them."""
    if isinstance(returns, tuple | list):
        return tuple(results[name] for name in names)
    return results[names[0]]


def are_frames(inputs: Any, token_axes: int) -> bool:
    return len(inputs.shape) > token_axes and "float" in dtype_name(inputs)


def check_tokens(tokens: Any) -> None:
    shape = tuple(tokens.shape)
    if (len(shape) != 2 and not are_frames(tokens, 2)) or shape[1] == 0:
        raise ValueError(
            "`tokens` must have the shape [batch, steps], or be float frames [batch, steps, ...], "
            f"with at least one step. Received: shape {shape}"
        )


def check_start(start: Any) -> None:
    if len(start.shape) != 1 and not are_frames(start, 1):
        raise ValueError(
            "`start` must hold one token a row, as [batch], or one float frame a row. "
            f"Received: shape {tuple(start.shape)}"
        )


def check_features(shape: Sequence[int | None]) -> None:
    if len(shape) < 2:
        raise ValueError(
            f"`features` must have the shape [rows, ..., width]. Received: shape {tuple(shape)}"
        )


def check_shape(name: str, shape: Sequence[Any], wanted: Sequence[Any], source: str) -> None:
    """Sizes that a graph does not know yet are None, and pass."""
    shape, wanted = tuple(shape), tuple(wanted)
    if len(shape) != len(wanted) or any(
        a is not None and b is not None and a != b for a, b in zip(shape, wanted, strict=True)
    ):
        raise ValueError(
            f"`{name}` must have the shape of {source}, {wanted}. Received: shape {shape}"
        )


def check_integers(name: str, tensor: Any) -> None:
    if "int" not in (dtype := dtype_name(tensor)):
        raise TypeError(f"`{name}` must hold integers. Received: dtype {dtype}")


def check_row_token(name: str, token: Any, start: Any) -> None:
    """One token for all rows, or one for each."""
    check_integers(name, token)
    if len(token.shape):
        check_shape(name, token.shape, start.shape, "`start`")


def check_chance(teacher_forcing: object) -> float:
    chance = float(teacher_forcing) if isinstance(teacher_forcing, bool) else teacher_forcing
    return check_number("teacher_forcing", chance, 0, 1)


def check_forcing(where: Any, tokens: Any) -> None:
    check_shape("teacher_forcing", where.shape, tokens.shape[:2], "`tokens`")
    if (dtype := dtype_name(where)) != "bool":
        raise TypeError(
            "`teacher_forcing` must be one number, or a boolean for each token. "
            f"Received: dtype {dtype}"
        )


def check_objective(
    source: str,
    leading: Sequence[int | None],
    targets: Any,
    weights: Any,
    mask: Any,
    ignore_index: object,
    label_smoothing: object,
    reduction: object,
    function: Callable[..., Any] | None,
) -> Objective | None:
    """`mask` may be None only if `targets` is."""
    for name, value in (("targets", targets), ("weights", weights), ("mask", mask)):
        if value is not None:
            kept = len(leading) if function and name == "targets" else None
            check_shape(name, value.shape[:kept], leading, source)
    ignored = as_integer("ignore_index", ignore_index)
    smoothing = check_number("label_smoothing", label_smoothing, 0, 1)
    how = check_choice("reduction", reduction, _REDUCTIONS)
    if function and smoothing:
        raise ValueError(
            "`label_smoothing` belongs to the cross-entropy, which `loss` replaces. "
            f"Received: label_smoothing={smoothing}"
        )
    if targets is None:
        if weights is not None:
            raise ValueError(
                "`weights` weigh the loss, which needs `targets`. Received: targets=None"
            )
        return None
    if _can_hold(targets, ignored) and len(targets.shape) == len(leading):
        mask = mask & (targets != ignored)
    return Objective(targets, mask, weights, ignored, smoothing, how, function)


def _can_hold(tensor: Any, value: int) -> bool:
    """Whether its dtype can hold `value`. If not, a comparison would wrap `value` round."""
    kind, is_integer, bits = dtype_name(tensor).partition("int")
    if not is_integer:
        return False
    least = 0 if kind == "u" else -(1 << int(bits) - 1)
    return least <= value < least + (1 << int(bits))


def check_loss(loss: Any) -> Any:
    if loss is not None and not callable(loss):
        raise TypeError(f"`loss` must be a function of two tensors. Received: loss={loss!r}")
    return loss


def check_soft_cap(cap: object) -> float | None:
    is_number = isinstance(cap, numbers.Real) and not isinstance(cap, bool)
    if cap is not None and not (is_number and 0 < float(cap) < math.inf):  # type: ignore[arg-type]
        raise ValueError(f"`logit_soft_cap` must be above 0. Received: logit_soft_cap={cap!r}")
    return None if cap is None else float(cap)  # type: ignore[arg-type]


def check_projection(projection: Projection) -> Projection:
    if projection.ends_in_softmax and projection.cap is not None:
        raise ValueError("`logit_soft_cap` needs logits. Received: a head that ends in a softmax")
    return projection


def takes_chunks(head: str, obstacle: Obstacle | None) -> bool:
    if obstacle:
        warn(
            f"The head {head} {obstacle.value}, so it runs whole and all the logits are made. "
            'Results are unchanged. Pass mode="plain" to say so yourself.'
        )
    return obstacle is None


def check_steps_apart(head: str, obstacle: Obstacle | None, rank: int) -> None:
    """Refuse a head that gives other results on one step than on all, since either may be meant.

    `rank` is that of its input. Above 2 it was made for sequences, and needs a proof. At 2 it gets
    what it would get in a plain loop, so a doubt is only reported.
    """
    in_doubt = obstacle in (Obstacle.UNKNOWN, Obstacle.DISTRIBUTED)
    if obstacle and in_doubt and rank == 2:
        warn(
            f"The head {head} {obstacle.value}. It gets one step at a time, as in a plain loop. To "
            "say so yourself, call it in the step, and pass an `Identity` as the head."
        )
    elif obstacle and (
        obstacle in (Obstacle.MIXES, Obstacle.BATCH_NORM)
        or (rank > 2 and (in_doubt or obstacle is Obstacle.COUNTS))
    ):
        raise ValueError(
            "A head that gets one step at a time must treat each row on its own. If it should see "
            "only that step, call it in the step of a `Decoder` whose head is an `Identity`. If it "
            "should see all steps, give a `LinearCrossEntropy` the features in the shape that it "
            f"takes. Received: the head {head}, which {obstacle.value}"
        )


def checking_first(projection: Projection, check: Callable[[Any], None]) -> Projection:
    """`projection`, whose first call gives its features to `check`."""
    waiting = [check]

    def call(features: Any) -> Any:
        if waiting:
            waiting.pop()(features)
        return projection.call(features)

    return replace(projection, call=call)


def check_beams(beams: object, length_penalty: object, best: object, sample: bool) -> Beams | None:
    """None if decoding each row on its own gives the same."""
    width = check_count("beams", beams, 1, MOST_BEAMS)
    penalty = check_number("length_penalty", length_penalty, -10, 10)
    count = None if best is None else check_count("best", best, 1, width)
    if width == 1 and count is None:
        return None
    if sample:
        raise ValueError(f"Beams do not sample. Received: sample=True, beams={beams}, best={best}")
    return Beams(width, penalty, count)


def check_frame_options(start: Any, **options: object) -> None:
    given = [name for name, value in options.items() if value is not None]
    if given and are_frames(start, 1):
        raise ValueError(f"`{given[0]}` needs tokens. Received: float frames as `start`")


def check_sampling(sample: object, temperature: object, top_k: object) -> tuple[float, int | None]:
    check_flag("sample", sample)
    if not isinstance(temperature, numbers.Real) or not 0 < float(temperature) < math.inf:
        raise ValueError(
            "`temperature` must be a number above 0; for greedy decoding leave `sample` False. "
            f"Received: temperature={temperature!r}"
        )
    if not sample and (temperature != 1 or top_k is not None):
        raise ValueError(
            "`temperature` and `top_k` need sample=True. "
            f"Received: sample=False, temperature={temperature!r}, top_k={top_k!r}"
        )
    return float(temperature), None if top_k is None else check_count("top_k", top_k)


def check_segment_steps(segment_steps: object) -> int | None:
    return None if segment_steps is None else check_count("segment_steps", segment_steps)
