"""Reading Keras variables past its thread-local scopes: the stateless one, and autocast."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from slimskip.backends.keras import internals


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


def stored_value(variable: Any) -> Any:
    """The variable's value as a layer would find it now, before any autocast."""
    scope = internals.get_state("stateless_scope")
    value = None if scope is None else scope.get_current_value(variable)
    return internals.raw_value(variable) if value is None else value


def current_autocast() -> Any:
    return internals.get_state("autocast_scope")


@contextlib.contextmanager
def autocast_as(scope: Any) -> Iterator[None]:
    """`scope` is an earlier `current_autocast()`."""
    before = current_autocast()
    try:
        internals.set_state("autocast_scope", scope)
        yield
    finally:
        internals.set_state("autocast_scope", before)


def without_autocast() -> contextlib.AbstractContextManager[None]:
    return autocast_as(None)
