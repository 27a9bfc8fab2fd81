"""Argument checks that both front ends share, so that they fail in the same words."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

Mode = Literal["lean", "fast", "plain"]
MODES: tuple[Mode, ...] = ("lean", "fast", "plain")

Choice = TypeVar("Choice")


def check_choice(name: str, value: object, choices: Sequence[Choice]) -> Choice:
    for choice in choices:
        if isinstance(value, type(choice)) and value == choice:
            return choice
    listed = ", ".join(map(repr, choices))
    raise ValueError(f"`{name}` must be one of {listed}. Received: {name}={value!r}")


def check_mode(mode: object) -> Mode:
    return check_choice("mode", mode, MODES)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return value


def check_count(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    bounds = f"of at least {least}" if most is None else f"from {least} to {most:,}"
    message = f"`{name}` must be an integer {bounds}. Received: {name}={value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(message)
    if int(value) < least or (most is not None and int(value) > most):
        raise ValueError(message)
    return int(value)


def check_number(name: str, value: object, low: float, high: float) -> float:
    """A finite real number from `low` to `high`, both included."""
    message = f"`{name}` must be a number from {low:g} to {high:g}. Received: {name}={value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    if not low <= float(value) <= high:
        raise ValueError(message)
    return float(value)


def check_layer(place: str, layer: object, kind: type, optional: bool = True) -> None:
    """A bare function is refused, since its weights and state could not be found."""
    if not isinstance(layer, kind) and not (optional and layer is None):
        raise TypeError(
            f"{place} must be a `{kind.__name__}`{' or None' * optional}; wrap a function in one. "
            f"Received: {layer!r}"
        )


def mode_property() -> Any:
    """An attribute `mode` that refuses a wrong value when it is set."""

    def store(owner: Any, mode: Mode) -> None:
        owner._mode = check_mode(mode)

    return property(lambda owner: owner._mode, store)
