"""Running Keras layers on given variable values.

Keras keeps three things in thread-local state, all of which are gone by the time of the backward
pass: substituted variables, the autocast dtype and the call's context (`training`).
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras

from slimskip.backends.keras import internals

_AMBIENT = ("autocast_scope", "current_call_ctx")


def variables_of(layers: Iterable[Any]) -> list[Any]:
    """Weights, moving statistics, metrics and seed states, each once."""
    found = [
        variable
        for layer in layers
        for variable in (*layer.variables, *getattr(layer, "metrics_variables", ()))
    ]
    unseeded = internals.get_state("global_seed_generator")
    if unseeded is not None and internals.raw_value(unseeded.state) is not None:
        found.append(unseeded.state)
    return list({id(variable): variable for variable in found}.values())


def active_scope() -> Any:
    return internals.get_state("stateless_scope")


def stored_value(variable: Any) -> Any:
    """The variable's value as a layer would find it now, before any autocast."""
    scope = active_scope()
    value = None if scope is None else scope.get_current_value(variable)
    return internals.raw_value(variable) if value is None else value


def store_value(variable: Any, value: Any) -> None:
    """`variable.assign(value)`, without rounding to the autocast dtype."""
    with without_autocast():
        variable.assign(value)


def without_autocast() -> contextlib.AbstractContextManager[None]:
    return _replaced({"autocast_scope": None})


class Substitution(keras.StatelessScope):  # type: ignore[misc]
    """A scope in which variables read as `values`, and in which writes and losses are collected."""

    def __init__(
        self, values: Mapping[int, Any], on_write: Callable[[Any], Any] = lambda value: value
    ) -> None:
        super().__init__(collect_losses=False, initialize_variables=True)
        self.state_mapping = dict(values)
        self.written: dict[int, Any] = {}
        self.strangers: dict[int, Any] = {}
        self.on_read: Callable[[], None] = lambda: None
        self._known = frozenset(values)
        self._on_write = on_write

    def get_current_value(self, variable: Any) -> Any:
        self.on_read()
        if id(variable) not in self._known:
            self.strangers[id(variable)] = variable
        return self.state_mapping.get(id(variable))

    def add_update(self, update: tuple[Any, Any]) -> None:
        variable, value = update
        if id(variable) not in self._known:
            self.strangers[id(variable)] = variable
        self.written[id(variable)] = variable
        self.state_mapping[id(variable)] = self._on_write(value)


class Ambience:
    """The thread-local settings of the moment of creation, to be entered again later."""

    def __init__(self) -> None:
        self._settings = {name: internals.get_state(name) for name in _AMBIENT}
        # Each layer call writes its `training` into the context, so it is copied.
        self._settings["current_call_ctx"] = copy.copy(self._settings["current_call_ctx"])

    def entered(self) -> contextlib.AbstractContextManager[None]:
        # Without a context, a layer would take itself for the entry point and clear its losses.
        context = self._settings["current_call_ctx"] or internals.new_call_context(None)
        return _replaced({**self._settings, "current_call_ctx": copy.copy(context)})


@contextlib.contextmanager
def _replaced(settings: Mapping[str, Any]) -> Iterator[None]:
    before = {name: internals.get_state(name) for name in settings}
    try:
        for name, value in settings.items():
            internals.set_state(name, value)
        yield
    finally:
        for name, value in before.items():
            internals.set_state(name, value)
