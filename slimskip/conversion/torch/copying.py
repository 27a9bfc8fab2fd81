"""A second tree of modules over the same parameters and buffers.

Each copy has its own children, hooks and `training` flag, so the two models can be switched, hooked
and pruned on their own.
"""

import contextlib
import copy
import functools
import types
from typing import Any

import torch
from torch import nn

from slimskip.backends.algorithms.contents import within
from slimskip.backends.torch.internals import buffers, compiled_parts
from slimskip.conversion.torch import stand_ins
from slimskip.conversion.torch.classes import PART_OF

_TABLES = frozenset(
    name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)
)
# How far into an attribute's lists, partials and closures references to modules are followed.
_DEEPEST = 6


def copy_modules(model: nn.Module) -> nn.Module:
    copies = {
        id(module): copy.copy(module) if _is_scripted(module) else object.__new__(type(module))
        for module in _own_modules(model)
    }
    helpers: list[object] = []
    for module in _own_modules(model):
        if not _is_scripted(module):
            vars(copies[id(module)]).update(_attributes(module, copies, helpers))
    reached = (x for x in within(helpers, through_objects=True) if id(x) in copies)
    pairs = [(x, copies[id(x)]) for x in reached if not _is_scripted(x)]
    stand_ins.remember(copies[id(model)], pairs)
    return copies[id(model)]


def _is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def _own_modules(model: nn.Module) -> list[nn.Module]:
    inside = {id(part) for m in model.modules() if _is_scripted(m) for part in m.modules()}
    outermost = [c for m in model.modules() if id(m) not in inside for c in m.children()]
    return list({id(module): module for module in [model, *outermost]}.values())


def _attributes(module: nn.Module, copies: dict[int, Any], helpers: list[object]) -> dict[str, Any]:
    attributes = {}
    for name, value in vars(module).items():
        redirected = _redirect(value, copies, helpers, _DEEPEST)
        attributes[name] = copy.copy(redirected) if name in _TABLES else redirected
    # `.to()` moves a parameter in place, but replaces a buffer. So both models share one table of
    # buffers, and both get the new one.
    if buffers(module):
        attributes[buffers.name] = buffers(module)
    attributes.pop(PART_OF, None)
    return attributes


def _redirect(value: Any, copies: dict[int, Any], helpers: list[object], depth: int) -> Any:
    """`value`, or if it refers to modules of the original, one that refers to their copies.

    What it cannot look into is added to `helpers`.
    """
    if id(value) in copies:
        return copies[id(value)]
    parts = _parts(value) if depth else []
    if not parts and type(value) not in (bool, int, float, str):
        helpers.append(value)
    redirected = [_redirect(part, copies, helpers, depth - 1) for part in parts]
    if all(new is old for new, old in zip(redirected, parts, strict=True)):
        return value
    return _with_parts(value, redirected)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple | set):
        return list(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if compiled := compiled_parts(value):
        return [compiled.function]
    if isinstance(value, types.FunctionType):
        return [value.__defaults__, value.__closure__]
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # an empty cell
            return [value.cell_contents]
    return []


def _with_parts(value: Any, parts: list[Any]) -> Any:
    if isinstance(value, dict):
        result = copy.copy(value)
        result.clear()
        result.update(zip(parts[: len(value)], parts[len(value) :], strict=True))
        return result
    if isinstance(value, list | tuple | set):
        return getattr(value, "_make", type(value))(parts)
    if isinstance(value, functools.partial):
        return functools.partial(parts[0], *parts[1], **parts[2])
    if compiled := compiled_parts(value):
        return compiled.compiler(*parts)
    if isinstance(value, types.FunctionType):
        function = types.FunctionType(value.__code__, value.__globals__, value.__name__, *parts)
        function.__kwdefaults__ = value.__kwdefaults__
        vars(function).update(vars(value))
        return function
    return type(value)(*parts)
