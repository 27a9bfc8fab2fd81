"""Keras's own layers: whether reading one can stand in for calling it, and what a call does."""

from typing import Any

from slimskip.backends.keras import internals, scope
from slimskip.backends.protocols.dense import Moments
from slimskip.layers.keras.dispatch import backend, keras

_layers = keras.layers
# Each by its number of spatial axes, less one.
CONVOLUTIONS = (_layers.Conv1D, _layers.Conv2D, _layers.Conv3D)
AVERAGE_POOLS = (_layers.AveragePooling1D, _layers.AveragePooling2D, _layers.AveragePooling3D)


def alteration(layer: Any, *, reads_lora: bool = False, is_patched: bool = True) -> str | None:
    """What makes a call of `layer` do more than its class says.

    `reads_lora`: the caller takes `layer.kernel` with its gradient, and that includes LoRA.
    `is_patched`: false if a `call` on the layer itself is known to be one of our stand-ins.
    """
    settings = vars(layer)
    if settings.get("lora_enabled") and not reads_lora:
        return "has LoRA weights"
    # An embedding never autocasts, which matters only in mixed precision.
    is_unmixed = (
        isinstance(layer, _layers.Embedding) and layer.compute_dtype == layer.variable_dtype
    )
    if not (layer.autocast or is_unmixed) or getattr(internals.remat_mode(layer), "mode", None):
        return "has `autocast=False` or rematerialisation"
    if layer.activity_regularizer is not None:
        return "has an activity regulariser"
    if layer.quantization_mode is not None:
        return "is quantised"
    if settings.get("renorm") or settings.get("synchronized"):
        return "is a synchronised or renormalising batch norm"
    if "call" in settings and is_patched:
        return "has a patched `call`"
    return "has a hook" if backend.is_hooked(layer) else None


def is_stock(layer: Any, *types: type) -> bool:
    return type(layer) in types and layer.built and alteration(layer) is None


def value_of(variable: Any) -> Any:
    """The variable as a tensor of its own dtype, whatever the autocast scope."""
    if variable is None:
        return None
    return keras.ops.cast(scope.stored_value(variable), internals.raw_dtype(variable))


def update_statistics(norm: Any, measured: Moments) -> None:
    """As `BatchNormalization` does it, with the biased variance, in the dtype of `measured`."""
    for moving, batch in zip((norm.moving_mean, norm.moving_variance), measured, strict=True):
        old = keras.ops.cast(value_of(moving), batch.dtype)
        moving.assign(old * norm.momentum + keras.ops.stop_gradient(batch) * (1 - norm.momentum))
