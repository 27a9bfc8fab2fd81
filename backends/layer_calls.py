"""Watching calls of torch modules and Keras layers, under the names that their owner knows.

Keras has no hooks, and torch's change what some modules do. So the base class's call is wrapped
for as long as someone watches, and is put back afterwards.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from slimskip.backends.libraries import Library
from slimskip.backends.private import Attribute


@dataclass(frozen=True)
class LayerCall:
    layer: Any
    name: str
    arguments: tuple[tuple[Any, ...], dict[str, Any]]

    @property
    def kind(self) -> str:
        return type(self.layer).__name__


Around = Callable[[LayerCall], contextlib.AbstractContextManager[object]]


class _Watcher:
    def __init__(self, around: Around, thread: int | None) -> None:
        self.around = around
        self.thread = thread
        self._names: dict[int, tuple[weakref.ref[Any], str]] = {}

    def name_of(self, module: Any) -> str:
        """The module's path from the outermost module that was called."""
        known = self._names.get(id(module))
        if known is None or known[0]() is not module:
            kind = type(module).__name__
            for path, child in module.named_modules(prefix=kind if self._names else ""):
                if child is module or id(child) not in self._names:
                    self._names[id(child)] = (weakref.ref(child), path or kind)
        return self._names[id(module)][1]


_lock = threading.Lock()
_watchers: dict[Library, tuple[_Watcher, ...]] = {"torch": (), "keras": ()}
_originals: dict[Library, Callable[..., Any]] = {}
_keras_calls = threading.local()


@contextlib.contextmanager
def _announce(library: Library, layer: Any, name: str | None, *arguments: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for watcher in _watchers[library]:
            if watcher.thread in (None, threading.get_ident()):
                call = LayerCall(layer, name or watcher.name_of(layer), arguments)
                stack.enter_context(watcher.around(call))
        yield


def _wrap_torch(original: Callable[..., Any]) -> Callable[..., Any]:
    torch = sys.modules["torch"]

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Keras layers are torch modules too, and have been announced under their Keras name.
        if torch.compiler.is_compiling() or hasattr(type(self), "torch_params"):
            return original(self, *args, **kwargs)
        with _announce("torch", self, None, args, kwargs):
            return original(self, *args, **kwargs)

    return call


def _wrap_keras(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer = getattr(_keras_calls, "path", "")
        _keras_calls.path = f"{outer}/{self.name}" if outer else self.name
        try:
            with _announce("keras", self, _keras_calls.path, args, kwargs):
                return original(self, *args, **kwargs)
        finally:
            _keras_calls.path = outer

    # The mark of `tf.autograph.experimental.do_not_convert`, without importing TensorFlow.
    call.autograph_info__ = None  # type: ignore[attr-defined]
    return call


@contextlib.contextmanager
def watch(library: Library, around: Around, *, all_threads: bool = False) -> Iterator[None]:
    """Run each layer call of an imported `library` inside `around(call)`."""
    if library == "torch":
        from slimskip.backends.torch.internals import call_module as method

        owner, wrap = sys.modules["torch"].nn.Module, _wrap_torch
    else:
        owner, method, wrap = sys.modules["keras"].layers.Layer, Attribute("__call__"), _wrap_keras
    watcher = _Watcher(around, None if all_threads else threading.get_ident())
    with _lock:
        if not _watchers[library]:
            _originals[library] = method(owner)
            method.set(owner, wrap(_originals[library]))
        _watchers[library] += (watcher,)
    try:
        yield
    finally:
        with _lock:
            _watchers[library] = tuple(w for w in _watchers[library] if w is not watcher)
            if not _watchers[library]:
                method.set(owner, _originals.pop(library))
