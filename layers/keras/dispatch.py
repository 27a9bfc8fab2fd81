"""Which of our backends serves a Keras layer, if any."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from slimskip.backends.frameworks import Framework, SlimskipWarning, require
from slimskip.layers.checks import check_mode

keras: Any = require("keras", extra="keras")


def lean_backend(mode: object) -> Framework | None:
    """The framework to run the hand-written passes on, or None to run ordinary Keras ops."""
    if check_mode(mode) == "plain":
        return None
    backend = keras.backend.backend()
    if backend == "tensorflow":
        return None if _exporting_from_tensorflow() else "tensorflow"
    if backend == "torch":
        from slimskip.backends.torch.guards import exporting

        return None if exporting() else "torch"
    _warn_of_backend(backend)
    return None


def recompute(
    backend: Framework | None, function: Callable[..., Any], layers: Sequence[Any], *inputs: Any
) -> Any:
    """`function(*inputs)`, which calls only `layers`. Given a backend, it keeps only `inputs`."""
    if backend == "tensorflow":
        from slimskip.backends.tensorflow.replay import recompute as on_tensorflow

        return on_tensorflow.recompute(function, layers, *inputs)
    if backend == "torch" and not inputs[0].is_meta:
        from slimskip.backends.torch.replay import recompute as on_torch
        from slimskip.backends.torch.tracing import uncompiled

        return uncompiled(on_torch.recompute)(function, layers, *inputs)
    return function(*inputs)


@functools.cache
def _warn_of_backend(backend: str) -> None:
    warnings.warn(
        f'slimskip saves memory on the "tensorflow" and "torch" backends of Keras. On "{backend}" '
        'its layers run in plain mode; pass mode="plain" to say so yourself.',
        SlimskipWarning,
        stacklevel=3,
    )


def _exporting_from_tensorflow() -> bool:
    """Keras sets no flag while it traces a model for export, so look for it among the callers."""
    if require("tensorflow").executing_eagerly():
        return False
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("keras.src.export.", "tensorflow.python.saved_model.save")):
            return True
        frame = frame.f_back
    return False
