"""Keras's own layers, and whether reading one's weights can stand in for calling it."""

from typing import Any

from slimskip.layers.keras.dispatch import keras

_layers = keras.layers
# Each by its number of spatial axes, less one.
CONVOLUTIONS = (_layers.Conv1D, _layers.Conv2D, _layers.Conv3D)
AVERAGE_POOLS = (_layers.AveragePooling1D, _layers.AveragePooling2D, _layers.AveragePooling3D)


def alteration(layer: Any) -> str | None:
    """What makes a call of `layer` do more than its class says. LoRA is left to the caller."""
    settings = vars(layer)
    if layer.activity_regularizer is not None:
        return "has an activity regulariser"
    if layer.quantization_mode is not None:
        return "is quantised"
    if settings.get("renorm") or settings.get("synchronized"):
        return "is a synchronised or renormalising batch norm"
    if "call" in settings:
        return "has a patched `call`"
    return "has a hook" if is_hooked(layer) else None


def is_hooked(layer: Any) -> bool:
    """On torch, a Keras layer is a module too."""
    if keras.backend.backend() != "torch":
        return False
    from slimskip.backends.torch import guards

    return guards.has_global_hooks() or not guards.is_stock(layer, type(layer))


def is_stock(layer: Any, *types: type) -> bool:
    return type(layer) in types and layer.built and alteration(layer) is None
