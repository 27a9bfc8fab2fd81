"""Bringing a Keras layer's arguments into the form that the decoder's loop and the loss take."""

from collections.abc import Sequence
from typing import Any

from slimskip.backends.algorithms.loss.scoring import Objective
from slimskip.backends.keras.internals import mask_of
from slimskip.layers import decoder_checks as checks
from slimskip.layers.keras.dispatch import keras


def integer_dtype(tokens: Any) -> str:
    is_wide = keras.backend.standardize_dtype(tokens.dtype) in ("int64", "uint32", "uint64")
    return "int64" if is_wide else "int32"


def integers(tokens: Any) -> Any:
    """Keras inputs are float32 unless told otherwise, so cast as `Embedding` does."""
    tokens = keras.ops.convert_to_tensor(tokens)
    return keras.ops.cast(tokens, integer_dtype(tokens))


def from_numpy(leaf: Any) -> Any:
    is_array = hasattr(leaf, "__array__") and not keras.ops.is_tensor(leaf)
    return keras.ops.convert_to_tensor(leaf) if is_array else leaf


def tokens_or_frames(given: Any, token_axes: int) -> Any:
    given = keras.ops.convert_to_tensor(given)
    return given if checks.are_frames(given, token_axes) else integers(given)


def objective(
    source: str,
    leading: Sequence[int | None],
    targets: Any,
    weights: Any,
    mask: Any,
    settings: tuple[object, object, object],
    function: Any = None,
) -> Objective | None:
    if targets is not None:
        targets = integers(targets) if function is None else keras.ops.convert_to_tensor(targets)
        if mask is None:
            rows = targets[(..., *[0] * (len(targets.shape) - len(leading)))]
            mask = keras.ops.ones_like(rows, "bool")
    weights = None if weights is None else keras.ops.convert_to_tensor(weights)
    return checks.check_objective(source, leading, targets, weights, mask, *settings, function)


def check_add_loss(add_loss: bool, targets: Any, reduction: str) -> None:
    if add_loss and (targets is None or reduction == "none"):
        raise ValueError(
            "add_loss=True needs `targets`, and a `reduction` to one number. Received: "
            f"targets={None if targets is None else '...'}, reduction={reduction!r}"
        )


def score_specs(leading: Any, logits: Any, like: Any, reduction: str | None) -> dict[str, Any]:
    """The predictions get the integer dtype of `like`."""
    wide, shape = (
        "float64" if logits.dtype == "float64" else "float32",
        (*leading, logits.shape[-1]),
    )
    return {
        "loss": keras.KerasTensor(leading if reduction == "none" else (), wide),
        "logits": keras.KerasTensor(shape, logits.dtype),
        "log_probs": keras.KerasTensor(shape, wide),
        "predictions": keras.KerasTensor(leading, integer_dtype(like)),
    }


def joint_mask(source: str, leading: Sequence[int | None], *masks: Any) -> Any:
    joint = None
    for mask in masks:
        if mask is not None:
            mask = keras.ops.cast(mask, "bool")
            checks.check_shape("mask", mask.shape, leading, source)
            joint = mask if joint is None else joint & mask
    return joint


def per_row(name: str, token: Any, start: Any) -> Any:
    if token is None:
        return None
    # Without a dtype, Keras would wrap a large integer round into int32.
    tensor = keras.ops.convert_to_tensor(token, "int64" if type(token) is int else None)
    checks.check_row_token(name, tensor, start)
    return keras.ops.cast(tensor, integer_dtype(tensor))


def without_masks(state: Any) -> Any:
    """New tensor objects for any that have a mask, so that the caller's keep theirs."""
    return keras.tree.map_structure(
        lambda leaf: leaf if mask_of(leaf) is None else leaf[...], state
    )
