"""Keeps track of the layer that is running during a trace, and adapts layers for a while."""

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from slimskip.backends.algorithms.contents import Contents, within
from slimskip.backends.layer_calls import LayerCall, watch
from slimskip.backends.libraries import imported_libraries, is_keras_layer


class NotBuilt(ValueError):
    """Tracing would give a layer weights that hold no data."""


class TraceFailure(Exception):
    """The model does not run on tensors without data. The text says where and why."""


class FailureAfterRefusal(TraceFailure):
    """The same, after an op that no halo makes exact. The text is about that op."""


class LayersSeen:
    """While `watching`, this library's layers run in plain mode, whose ops can be followed.

    `inside` is a torch module whose real call has begun. Layers are then named from it, and are
    left as they are.
    """

    def __init__(self, inside: Any = None) -> None:
        self._adapts = inside is None
        self._names = {} if inside is None else {id(x): name for name, x in inside.named_modules()}
        self.switched_modes = False
        self._calls: list[LayerCall] = []
        self._failed: LayerCall | None = None
        self._undo = contextlib.ExitStack()

    @property
    def current(self) -> str:
        return _describe(self._calls[-1] if self._calls else None)

    def failure(self, error: Exception, layer: str = "") -> TraceFailure:
        # Keras wraps a message in a preamble, terminal codes and a list of arguments.
        text = re.sub(r"\x1b\[\d+m|Exception encountered when calling \S+", "", str(error))
        detail = " ".join(text.partition("Arguments received by")[0].split())[:300]
        return TraceFailure(
            f"{layer or _describe(self._failed)} cannot be followed without data "
            f"({type(error).__name__}: {detail})"
        )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._undo:
            for library in imported_libraries():
                self._undo.enter_context(watch(library, self._around))
            if self._adapts:
                self._undo.enter_context(any_input_size())
            yield

    def entered(self, call: LayerCall) -> None:
        """For a tracer to extend."""

    def left(self) -> None:
        """For a tracer to extend. The layer is still `current`."""

    @contextlib.contextmanager
    def _around(self, call: LayerCall) -> Iterator[None]:
        layer = call.layer
        if not is_keras_layer(layer):
            call = replace(call, name=self._names.get(id(layer), call.name))
        if self._adapts and not is_built(layer):
            raise NotBuilt(
                "`tiled` needs a model whose weights exist. Call it once on a small crop first. "
                f"Received: {_describe(call)}, which is not built"
            )
        if self._adapts and not is_keras_layer(layer):  # it may cache tensors that hold no data
            self._undo.callback(Contents([vars(layer), *within(vars(layer).values())]).restore)
        mode = layer.mode if self._adapts and is_lean_layer(layer) else None
        self.entered(call)
        self._calls.append(call)
        try:
            if mode:
                self.switched_modes = True
                layer.mode = "plain"
            yield
            self._failed = None
        except Exception:
            self._failed = self._failed or call
            raise
        finally:
            if mode:
                layer.mode = mode
            self.left()
            self._calls.pop()


def is_built(layer: Any) -> bool:
    if is_keras_layer(layer):
        return bool(layer.built)
    return not getattr(layer, "has_uninitialized_params", bool)()


def is_lean_layer(layer: Any) -> bool:
    is_ours = any(kind.__module__.startswith("slimskip.") for kind in type(layer).__mro__)
    return is_ours and getattr(layer, "mode", None) in ("lean", "fast")


@contextlib.contextmanager
def any_input_size() -> Iterator[None]:
    """Let Keras models that were built for one image size take a tile."""
    if not sys.modules.get("keras"):
        yield
        return
    with watch("keras", _without_size_check):
        yield


@contextlib.contextmanager
def _without_size_check(call: LayerCall) -> Iterator[None]:
    from slimskip.backends.keras.internals import MANUAL_INPUT_SPEC, inner_functional

    keras, model = sys.modules["keras"], call.layer
    # A Sequential hands its input to an inner Functional, and takes its `input_spec` from that.
    model = inner_functional(model) if isinstance(model, keras.Sequential) else model
    if not isinstance(model, keras.Function) or hasattr(model, MANUAL_INPUT_SPEC):
        yield
        return
    vars(model)[MANUAL_INPUT_SPEC] = None
    try:
        yield
    finally:
        vars(model).pop(MANUAL_INPUT_SPEC, None)


def _describe(call: LayerCall | None) -> str:
    return "the model" if call is None else f"layer {call.name!r} ({call.kind})"
