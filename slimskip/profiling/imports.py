"""Noticing when a script imports a framework, so that none has to be loaded on a guess."""

import contextlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, names: Collection[str], callback: Callable[[], None]) -> None:
        self._names = names
        self._callback = callback
        self._searching: set[str] = set()
        self._depth = 0

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._names or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_tell(module: ModuleType) -> None:
            del loader.exec_module
            self._depth += 1
            try:
                execute(module)
            finally:
                self._depth -= 1
            # Keras and TensorFlow import each other: neither is whole until the outer one is.
            if not self._depth and self in sys.meta_path:
                self._callback()

        loader.exec_module = execute_and_tell
        return spec


@contextlib.contextmanager
def after_importing(names: Collection[str], callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` each time that the first import of one of `names` has ended."""
    finder = _Finder(names, callback)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
