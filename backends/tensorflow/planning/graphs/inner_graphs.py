"""A bound on what a loop, a condition or a function keeps for its own backward pass."""

from typing import Any

import tensorflow as tf

from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.ops import traits
from slimskip.backends.tensorflow.planning.own_passes import ShapeOf, bytes_of

_LOOPS = ("While", "StatelessWhile")


def kept_bytes(op: Any, shape_of: ShapeOf) -> int | None:
    """All that its ops make, in every round. None for a loop with no `maximum_iterations`."""
    rounds = tf.get_static_value(op.inputs[1]) if op.type in _LOOPS else 1
    if rounds is None or rounds < 0:
        return None
    total = 0
    for name in internals.functions_of(op.node_def):
        graph = getattr(internals.get_function(op.graph)(name), "graph", None)
        if graph is None:
            return None
        for inner in graph.get_operations():
            own = kept_bytes(inner, shape_of) if traits.runs_functions(inner.type) else 0
            if own is None:
                return None
            is_free = not inner.inputs or inner.type in (*traits.VIEWS, "ReadVariableOp")
            total += own + (0 if is_free else bytes_of(inner.outputs, shape_of))
    return int(rounds) * total
