"""What a model's Python objects hold, saved so that a second run can start as the first did."""

import collections
import sys
import weakref
from collections.abc import Collection, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

_CONTAINERS = (list, dict, set, collections.deque)
_DEEPEST = 4  # containers inside containers
_LARGEST_ARRAY = 2**16  # elements


def within(
    values: Iterable[Any], *, through_objects: bool = False, closed: Collection[str] = ()
) -> list[Any]:
    """`values`, and what they hold.

    `through_objects` also takes the attributes of any object, unless its package is `closed`.
    """
    found: dict[int, Any] = {}
    for _ in range(_DEEPEST):
        # Weak proxies are skipped, since a dead one raises on any access.
        new = (x for x in values if id(x) not in found and type(x) not in weakref.ProxyTypes)
        found |= (level := {id(each): each for each in new})
        values = (x for value in level.values() for x in _parts(value, through_objects, closed))
    return list(found.values())


def _parts(value: Any, through_objects: bool, closed: Collection[str]) -> Iterable[Any]:
    if isinstance(value, (*_CONTAINERS, tuple)):
        return value.values() if isinstance(value, dict) else value
    if not through_objects or not isinstance(getattr(value, "__dict__", None), dict):
        return ()
    package = type(value).__module__.partition(".")[0]
    # A queue or a logger may be in use by another thread.
    is_stock = package in sys.stdlib_module_names or package in closed
    return () if is_stock and not isinstance(value, SimpleNamespace) else [vars(value)]


class Contents:
    """The items, as of now, of the containers and the small NumPy arrays among `values`."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._saved = [(each, _items(each)) for each in values if _can_change(each)]

    def changed(self) -> list[Any]:
        return [each for each, items in self._saved if not _holds(each, items)]

    def restore(self) -> None:
        for container, items in self._saved:
            if not _holds(container, items):
                _refill(container, items)


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) in (int, float, str) and old == new)


def _can_change(value: Any) -> bool:
    if type(value) is np.ndarray:
        return bool(value.flags.writeable) and value.size <= _LARGEST_ARRAY
    return isinstance(value, _CONTAINERS)


def _items(container: Any) -> Any:
    if isinstance(container, dict):
        return [each for pair in container.items() for each in pair]
    return container.copy() if isinstance(container, np.ndarray) else list(container)


def _holds(container: Any, items: Any) -> bool:
    if isinstance(container, np.ndarray):
        return bool(container.tobytes() == items.tobytes())
    present = _items(container)
    return len(present) == len(items) and all(map(is_same, items, present))


def _refill(container: Any, items: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = items
    elif isinstance(container, list):
        container[:] = items
    elif isinstance(container, dict):
        for key in container.keys() - set(items[::2]):
            del container[key]
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
