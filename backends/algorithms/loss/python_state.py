"""What a head's Python can reach: its layers' attributes, and the variables that its code names."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import MethodType
from typing import Any

from slimskip.backends.algorithms import random_streams
from slimskip.backends.algorithms.contents import Contents, within
from slimskip.backends.algorithms.loss.variables import variables_of

_PLAIN = (bool, int, float, str, type(None))
_FRAMEWORKS = ("torch", "keras", "tensorflow")  # their objects keep notes of their own in a trace


class PythonState:
    """`is_incidental(layer, name)`: the framework sets that attribute anew in every call."""

    def __init__(
        self, layers: Iterable[Any], is_incidental: Callable[[Any, str], bool] = lambda *_: False
    ) -> None:
        self._layers, self._is_incidental = list(layers), is_incidental
        own = within(value for layer in self._layers for value in vars(layer).values())
        self._variables = variables_of(self._layers, filter(callable, own))
        named = [*own, *(each.value for each in self._variables)]
        named += [part for each in named for part in _bound_to(each)]
        self._held = within(
            [*map(vars, self._layers), *named], through_objects=True, closed=_FRAMEWORKS
        )
        self.names_an_iterator = any(each.is_iterator for each in self._variables)

    def settings(self) -> Hashable:
        """Equal as long as no layer, function or plain value that a call may read is replaced."""
        values = [each.value for each in self._variables]
        for each in self._held:
            if isinstance(each, dict | list | tuple):
                values += each.values() if isinstance(each, dict) else each
        return hash(tuple(map(_identity, values)))

    def snapshot(self) -> Callable[[], None]:
        """What puts everything back, the random generators of Python and NumPy too."""
        self._attributes = [dict(vars(layer)) for layer in self._layers]
        self._contents, streams = Contents(self._held), self._streams()
        self._draws = pickle.dumps([each.before for each in streams])

        def put_back() -> None:
            self._contents.restore()
            for variable in self._variables:
                variable.put_back()
            for stream in streams:
                stream.put(stream.before)

        return put_back

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """At its end everything is put back."""
        put_back = self.snapshot()
        try:
            yield
        finally:
            put_back()

    def has_changed(self) -> bool:
        """Since `restored` began."""
        for layer, before in zip(self._layers, self._attributes, strict=True):
            now = vars(layer)
            now.update({name: x for name, x in before.items() if self._is_incidental(layer, name)})
        has_drawn = pickle.dumps([each.before for each in self._streams()]) != self._draws
        is_rebound = any(each.is_rebound for each in self._variables)
        return has_drawn or is_rebound or bool(self._contents.changed())

    def _streams(self) -> list[random_streams.Stream]:
        own = filter(random_streams.is_generator, self._held)
        return list(map(random_streams.stream_of, (*random_streams.GLOBAL_GENERATORS, *own)))


def _bound_to(function: Any) -> list[Any]:
    if type(function) is functools.partial:
        return [*function.args, *function.keywords.values(), *_bound_to(function.func)]
    return [function.__self__] if type(function) is MethodType else []


def _identity(value: Any) -> object:
    if type(value) in _PLAIN:
        return repr(value)  # -1 and -2 have one hash
    function = value.__func__ if type(value) is MethodType else value
    if not callable(function) or hasattr(type(function), "shape"):
        return type(value)
    # A new function may get the address of one that has died.
    return id(function), getattr(function, "__code__", type(function))
