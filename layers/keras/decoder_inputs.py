"""Bringing a Keras decoder's arguments into the form that its loop takes."""

from typing import Any

from slimskip.backends.keras.internals import mask_of
from slimskip.layers import decoder_checks as checks
from slimskip.layers.keras.dispatch import keras


def integer_dtype(tokens: Any) -> str:
    return "int64" if keras.backend.standardize_dtype(tokens.dtype) == "int64" else "int32"


def integers(tokens: Any) -> Any:
    """Keras inputs are float32 unless told otherwise, so cast as `Embedding` does."""
    tokens = keras.ops.convert_to_tensor(tokens)
    return keras.ops.cast(tokens, integer_dtype(tokens))


def from_numpy(leaf: Any) -> Any:
    is_array = hasattr(leaf, "__array__") and not keras.ops.is_tensor(leaf)
    return keras.ops.convert_to_tensor(leaf) if is_array else leaf


def joint_mask(tokens: Any, *masks: Any) -> Any:
    joint = None
    for mask in masks:
        if mask is not None:
            mask = keras.ops.cast(mask, "bool")
            checks.check_shape("mask", mask, tokens)
            joint = mask if joint is None else joint & mask
    return joint


def per_row(name: str, token: Any, start: Any) -> Any:
    if token is None:
        return None
    tensor = keras.ops.convert_to_tensor(token)
    checks.check_row_token(name, tensor, start)
    return keras.ops.cast(tensor, start.dtype)


def without_masks(state: Any) -> Any:
    """New tensor objects for any that have a mask, so that the caller's keep theirs."""
    return keras.tree.map_structure(
        lambda leaf: leaf if mask_of(leaf) is None else leaf[...], state
    )
