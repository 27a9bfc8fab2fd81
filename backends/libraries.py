"""Telling a torch module from a Keras model, without loading either library."""

import sys
from typing import Literal

Library = Literal["torch", "keras"]
_LIBRARIES: tuple[Library, ...] = ("torch", "keras")


def imported_libraries() -> list[Library]:
    return [library for library in _LIBRARIES if sys.modules.get(library)]


def library_of(cls: type) -> Library | None:
    keras, torch = sys.modules.get("keras"), sys.modules.get("torch")
    # On the torch backend a Keras layer is a torch module too.
    if keras and issubclass(cls, keras.Layer):
        return "keras"
    return "torch" if torch and issubclass(cls, torch.nn.Module) else None


def is_keras_layer(value: object) -> bool:
    return library_of(type(value)) == "keras"


def check_model(name: str, model: object) -> Library:
    library = library_of(type(model))
    if library is None:
        raise TypeError(
            f"`{name}` must be a torch module or a Keras model. Received: {name} of type "
            f"{type(model).__name__}"
        )
    return library
