"""The variables that a head's code names: globals, closures, and those of classes and modules.

A trace runs that code, and must put these back, or a counter would move more than once in a step.
"""

import contextlib
import functools
import inspect
import io
import sys
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from slimskip.backends.algorithms.contents import is_same

_LIBRARIES = {"torch", "keras", "numpy", "slimskip", *sys.stdlib_module_names} - {"__main__"}


class Variable(NamedTuple):
    """`owner` is a dict of globals or of attributes, a cell, a class or a module."""

    owner: Any
    name: str
    value: Any

    @property
    def is_iterator(self) -> bool:
        return issubclass(kind := type(self.value), Iterator) and not issubclass(kind, io.IOBase)

    @property
    def is_rebound(self) -> bool:
        if isinstance(self.owner, CellType):
            return not is_same(self.value, self.owner.cell_contents)
        space = self.owner if isinstance(self.owner, dict) else vars(self.owner)
        return not is_same(self.value, space.get(self.name))

    def put_back(self) -> None:
        if isinstance(self.owner, CellType):
            self.owner.cell_contents = self.value
        elif isinstance(self.owner, dict):
            self.owner[self.name] = self.value
        elif vars(self.owner).get(self.name) is not self.value:
            setattr(self.owner, self.name, self.value)


def variables_of(layers: Iterable[Any], hooks: Iterable[Any] = ()) -> list[Variable]:
    """From each layer's `forward` or `call` and from `hooks`, through all the functions named."""
    found: dict[tuple[int, str], Variable] = {}
    seen: set[tuple[int, int]] = set()
    outside = [Variable({"hook": each}, "hook", each) for each in hooks if _function_in(each)]
    for layer in layers:
        waiting = list(_attributes([vars(layer), type(layer)], {"forward", "call"}))
        waiting, outside = waiting + outside, []
        while waiting:
            variable = waiting.pop()
            found.setdefault((id(variable.owner), variable.name), variable)
            function = _function_in(variable.value)
            if function is not None and (id(layer), id(function)) not in seen:
                seen.add((id(layer), id(function)))
                waiting += _named_by(function, layer)
    return list(found.values())


def _function_in(value: Any) -> FunctionType | None:
    if type(value) is functools.partial:
        value = value.func
    if type(value) in (MethodType, staticmethod, classmethod):
        value = value.__func__
    function = inspect.unwrap(value) if type(value) is FunctionType else None
    return function if type(function) is FunctionType and not _is_library(function) else None


def _is_library(owner: Any) -> bool:
    name = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    return str(name).partition(".")[0] in _LIBRARIES


def _named_by(function: FunctionType, layer: Any) -> list[Variable]:
    names = _names_in(function.__code__)
    found = list(_attributes([function.__globals__], names))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not yet assigned
            found.append(Variable(cell, name, cell.cell_contents))
    spaces = [each.value for each in found if issubclass(type(each.value), type | ModuleType)]
    return [*found, *_attributes([vars(layer), type(layer), *spaces], names)]


def _attributes(spaces: Iterable[Any], names: Iterable[str]) -> Iterator[Variable]:
    for space in spaces:
        for owner in space.__mro__ if isinstance(space, type) else [space]:
            if isinstance(owner, dict) or not _is_library(owner):
                own = owner if isinstance(owner, dict) else vars(owner)
                yield from (Variable(owner, name, own[name]) for name in names if name in own)


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)
