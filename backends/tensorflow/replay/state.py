"""What a Keras layer's call depends on besides its inputs and variables, saved and put back.

Between forward and backward a program may freeze a layer, or set another rate or width on it. A
call may also count, or fill a list.
"""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from slimskip.backends.algorithms import random_streams
from slimskip.backends.keras.internals import BOOKKEEPING, flatten_layers

_CONTAINERS = (list, dict, set, collections.deque)
_DEEPEST = 4  # containers inside containers
Contents = list[tuple[Any, Any]]


class Snapshot:
    """The attributes of `layers` and of those inside, and the host's generators, as of now."""

    def __init__(self, layers: Sequence[Any]) -> None:
        parts = [part for layer in layers for part in flatten_layers(layer) if part.built]
        self._attributes = [vars(part) for part in parts]
        own = [x for each in self._attributes for name, x in each.items() if _is_users(name)]
        held = list(_within(own))
        self._containers = [each for each in held if isinstance(each, _CONTAINERS)]
        self._contents = self._read()
        sources = (*random_streams.GLOBAL_GENERATORS, *filter(random_streams.is_generator, held))
        self._streams = [random_streams.stream_of(source) for source in sources]
        self._has_run = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surround each run. Only the first leaves its changes behind, and only if it succeeds."""
        if self._has_run:
            present = self._read()
            try:
                _put(self._contents)
                with random_streams.rewound(self._streams):
                    yield
            finally:
                _put(present)
            return
        try:
            yield
        except Exception:
            _put(self._contents)
            for stream in random_streams.moved(self._streams):
                stream.put(stream.before)
            raise
        self._streams, self._has_run = random_streams.moved(self._streams), True

    def _read(self) -> Contents:
        return [(each, _items(each)) for each in (*self._attributes, *self._containers)]


def _is_users(name: str) -> bool:
    return not name.startswith(BOOKKEEPING)


def _within(values: list[Any]) -> Iterator[Any]:
    for _ in range(_DEEPEST):
        yield from values
        inner = (x.values() if isinstance(x, dict) else x for x in values if _has_items(x))
        values = list({id(each): each for items in inner for each in items}.values())


def _has_items(value: object) -> bool:
    return isinstance(value, (*_CONTAINERS, tuple))


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [each for pair in container.items() for each in pair]
    return list(container)


def _put(saved: Contents) -> None:
    for container, items in saved:
        if list(map(id, _items(container))) == list(map(id, items)):
            continue
        if isinstance(container, list):
            container[:] = items
        elif isinstance(container, dict):
            for key in container.keys() - set(items[::2]):
                del container[key]
            for key, value in zip(items[::2], items[1::2], strict=True):
                container[key] = value
        else:
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(items)
