"""What a head's Python can reach, so that a rehearsal leaves no trace in it.

That is its layers' attributes, and what the user's functions among them name from outside.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from slimskip.backends.algorithms import random_streams

_PLAIN = (bool, int, float, str)
_FRAMEWORKS = ("torch", "keras", "tensorflow", "numpy", "slimskip")


def settings(layers: Iterable[Any], functions: Iterable[Any]) -> Hashable:
    """Equal as long as no layer, function or plain value that a call may read is replaced."""
    layers = list(layers)
    found = (*layers, *_reachable(layers, functions))
    return tuple(
        x if type(x) in _PLAIN else id(getattr(x, "__func__", x))
        for x in found
        if type(x) in _PLAIN or (callable(x) and not hasattr(x, "shape"))
    )


@contextlib.contextmanager
def restored(
    layers: Iterable[Any],
    functions: Iterable[Any],
    is_tensor: Callable[[Any], bool],
    spared: Iterable[Any] = (),
) -> Iterator[None]:
    """Put back plain and tensor attributes, generators, and all containers but the `spared`."""
    layers, left_alone = list(layers), set(map(id, spared))
    with contextlib.ExitStack() as undo:
        for layer in layers:
            undo.callback(_reset, vars(layer), dict(vars(layer)), is_tensor)
        for value in (*random_streams.GLOBAL_GENERATORS, *_reachable(layers, functions)):
            if isinstance(value, list | dict | set) and id(value) not in left_alone:
                undo.callback(_refill, value, _contents(value))
            elif _is_generator(value):
                stream = random_streams.stream_of(value)
                undo.callback(stream.put, stream.before)
            elif all(hasattr(type(value), name) for name in ("get_state", "set_state")):
                undo.callback(value.set_state, copy.copy(value.get_state()))
        yield


def _is_generator(value: Any) -> bool:
    is_global = any(value is each for each in random_streams.GLOBAL_GENERATORS)
    return is_global or random_streams.is_generator(value)


def _reachable(layers: Iterable[Any], functions: Iterable[Any]) -> Iterator[Any]:
    waiting = [*functions, *(value for layer in layers for value in vars(layer).values())]
    entered = set()
    while waiting:
        yield (value := waiting.pop())
        function = getattr(value, "__func__", value) if inspect.isroutine(value) else None
        if not inspect.isfunction(function) or function in entered:
            continue
        entered.add(function)
        if (function.__module__ or "").partition(".")[0] not in _FRAMEWORKS:
            with contextlib.suppress(ValueError):  # it names a variable that is not yet set
                named = inspect.getclosurevars(function)
                waiting += (*named.nonlocals.values(), *named.globals.values())
            if inspect.ismethod(value):
                waiting += getattr(value.__self__, "__dict__", {}).values()


def _reset(now: dict[str, Any], before: dict[str, Any], is_tensor: Callable[[Any], bool]) -> None:
    for name, value in list(now.items()):
        if type(value) in _PLAIN or is_tensor(value):
            if name in before:
                now[name] = before[name]
            else:
                del now[name]


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [each for pair in container.items() for each in pair]
    return list(container)


def _refill(container: Any, before: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, before)):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(before[::2], before[1::2], strict=True)))
    elif isinstance(container, set):
        container.update(before)
    else:
        container.extend(before)
