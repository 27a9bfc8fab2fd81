"""Where a forward pass comes under a plan."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from slimskip.backends.keras.internals import raw_value
from slimskip.backends.protocols.backend import Planning
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.planning import eager, traced

_state = threading.local()


@tf.autograph.experimental.do_not_convert
def under_plan(function: Callable[[], Any], planning: Planning, layer: Any) -> Any:
    """`function()`, which is a call of `layer`. An outer plan covers those inside its graph."""
    place = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    outer = getattr(_state, "places", ())
    if place in outer or (place is None and not internals.is_taping()):
        return function()
    frozen = _frozen_handles(layer)
    _state.places = (*outer, place)
    try:
        return (eager if place is None else traced).run(function, planning, frozen)
    finally:
        _state.places = outer


def _frozen_handles(layer: Any) -> set[int]:
    """A tape watches frozen weights too, but nobody is expected to ask for their gradients."""
    found = set()
    for variable in layer.non_trainable_weights:
        with contextlib.suppress(AttributeError, ValueError):  # not made yet, or on no replica
            found.add(id(raw_value(variable).handle))
    return found
