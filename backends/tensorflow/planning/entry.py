"""Where a forward pass comes under a plan."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from slimskip.backends.interface import Planning
from slimskip.backends.keras.internals import raw_value
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.planning import eager, inlining
from slimskip.backends.tensorflow.planning.graphs import traced

_state = threading.local()


@tf.autograph.experimental.do_not_convert
def under_plan(function: Callable[[], Any], planning: Planning, layer: Any) -> Any:
    """`function()`, which is a call of `layer`. An outer plan covers those inside its graph."""
    place = current_graph()
    if recording_in(place) is not None or (place is None and not internals.is_taping()):
        return function()
    run = eager.run if place is None else traced.run
    frozen = frozen_handles([layer])
    if place is None:
        _read_tables_in_place(layer)
    with recorded_by(planning):
        return run(function, planning, frozen)


def current_graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def recording_in(graph: Any) -> Any:
    """What records the ops of this graph, or of eager mode for None."""
    return getattr(_state, "owners", {}).get(graph)


@contextlib.contextmanager
def recorded_by(owner: Any) -> Iterator[None]:
    outer = getattr(_state, "owners", {})
    try:
        _state.owners = {**outer, current_graph(): owner}
        with inlining.inlining_calls(_is_recording):
            yield
    finally:
        _state.owners = outer


def _is_recording() -> bool:
    place = current_graph()
    return recording_in(place) is not None and (place is not None or internals.is_taping())


def frozen_handles(layers: Iterable[Any]) -> set[int]:
    """A tape watches frozen weights too, but nobody is expected to ask for their gradients."""
    return {id(x) for layer in layers for x in _handles(layer.non_trainable_weights)}


def _read_tables_in_place(layer: Any) -> None:
    """After a sparse update, as of an embedding, each read of a variable would copy all of it.

    The next such update switches that on again, once it has the only reference to the memory.
    """
    for handle in _handles(each for each in layer.weights if len(each.shape) > 1):
        tf.raw_ops.DisableCopyOnRead(resource=handle)


def _handles(variables: Iterable[Any]) -> list[Any]:
    found = []
    for variable in variables:
        with contextlib.suppress(AttributeError, ValueError):  # not made yet, or on no replica
            found.append(raw_value(variable).handle)
    return found
