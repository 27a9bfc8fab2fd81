"""The backend under Keras, and what becomes of a layer that needs a feature which it lacks."""

import importlib.util
from typing import Any

from slimskip.backends.frameworks import require, warn
from slimskip.backends.interface import Backend, Feature
from slimskip.layers.checks import check_mode

keras: Any = require("keras", extra="keras")


def _find_backend(name: str) -> Backend:
    if importlib.util.find_spec(f"slimskip.backends.{name}") is None:
        return Backend(name)
    return importlib.import_module(f"slimskip.backends.{name}.backend").BACKEND  # type: ignore[no-any-return]


backend = _find_backend(keras.backend.backend())
missed: list[str] = []  # the `shortfall` of each feature that a layer has asked for in vain


def shortfall(feature: Feature) -> str | None:
    if getattr(backend, feature) is not None:
        return None
    return f'slimskip has no `{feature}` feature for the "{backend.name}" backend of Keras'


def supports(feature: Feature) -> bool:
    """For a layer that is about to use it. Warns the first time that the answer is no."""
    reason = shortfall(feature)
    if reason and reason not in missed:
        missed.append(reason)
        warn(f'{reason}, so less memory is saved, or none. With mode="plain" this warning ends.')
    return reason is None


def runs_lean(mode: object, feature: Feature) -> bool:
    return check_mode(mode) != "plain" and not backend.exporting() and supports(feature)
