"""The decoder's argument checks, shared by both front ends."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from slimskip.backends.algorithms.decoding import Objective, Reduction
from slimskip.backends.algorithms.step_checks import as_integer
from slimskip.backends.frameworks import dtype_name
from slimskip.layers.checks import check_choice, check_count, check_flag, check_layer, check_number

RESULTS = ("loss", "logits", "log_probs", "predictions", "extras", "state")
_REDUCTIONS: tuple[Reduction, ...] = ("mean", "sum", "none")


def check_parts(step: object, head: object, kind: type) -> None:
    check_layer("`step`", step, kind, optional=False)
    check_layer("`head`", head, kind, optional=False)


def check_returns(returns: str | Sequence[str] | None, *, has_targets: bool) -> tuple[str, ...]:
    if returns is None:
        return ("loss" if has_targets else "logits",)
    names = tuple(returns) if isinstance(returns, tuple | list) and returns else (returns,)
    checked = tuple(check_choice("returns", name, RESULTS) for name in names)
    if "loss" in checked and not has_targets:
        raise ValueError(f"A loss needs `targets`. Received: returns={returns!r}, targets=None")
    return checked


def as_requested(results: dict[str, Any], returns: object, names: Sequence[str]) -> Any:
    """One result for one name, and a tuple for a sequence of them."""
    if isinstance(returns, tuple | list):
        return tuple(results[name] for name in names)
    return results[names[0]]


def check_tokens(shape: Sequence[int | None]) -> None:
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(
            "`tokens` must have the shape [batch, steps], with at least one step. "
            f"Received: shape {tuple(shape)}"
        )


def check_start(shape: Sequence[int | None]) -> None:
    if len(shape) != 1:
        raise ValueError(
            f"`start` must hold one token a row, as [batch]. Received: shape {tuple(shape)}"
        )


def check_shape(name: str, value: Any, like: Any, like_name: str = "tokens") -> None:
    """Sizes that a graph does not know yet are None, and pass."""
    shape, wanted = tuple(value.shape), tuple(like.shape)
    if len(shape) != len(wanted) or any(
        a is not None and b is not None and a != b for a, b in zip(shape, wanted, strict=True)
    ):
        raise ValueError(
            f"`{name}` must have the shape of `{like_name}`, {wanted}. Received: shape {shape}"
        )


def check_integers(name: str, tensor: Any) -> None:
    if "int" not in (dtype := dtype_name(tensor)):
        raise TypeError(f"`{name}` must hold integers. Received: dtype {dtype}")


def check_row_token(name: str, token: Any, start: Any) -> None:
    """One token for all rows, or one for each."""
    check_integers(name, token)
    if len(token.shape):
        check_shape(name, token, start, "start")


def check_chance(teacher_forcing: object) -> float:
    chance = float(teacher_forcing) if isinstance(teacher_forcing, bool) else teacher_forcing
    return check_number("teacher_forcing", chance, 0, 1)


def check_forcing(where: Any, tokens: Any) -> None:
    check_shape("teacher_forcing", where, tokens)
    if (dtype := dtype_name(where)) != "bool":
        raise TypeError(
            "`teacher_forcing` must be one number, or a boolean for each token. "
            f"Received: dtype {dtype}"
        )


def check_objective(
    tokens: Any,
    targets: Any,
    weights: Any,
    mask: Any,
    ignore_index: object,
    label_smoothing: object,
    reduction: object,
) -> Objective | None:
    for name, value in (("targets", targets), ("weights", weights), ("mask", mask)):
        if value is not None:
            check_shape(name, value, tokens)
    settings = (
        as_integer("ignore_index", ignore_index),
        check_number("label_smoothing", label_smoothing, 0, 1),
        check_choice("reduction", reduction, _REDUCTIONS),
    )
    if targets is not None:
        return Objective(targets, weights, mask, *settings)
    if weights is not None:
        raise ValueError("`weights` weigh the loss, which needs `targets`. Received: targets=None")
    return None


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
