"""Calling a head at once, outside the graph that is being traced and unseen by any tape."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from slimskip.backends.tensorflow import internals

# Stateful ops that change nothing, or that only run a function whose ops are looked at too.
_HARMLESS = {
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "Assert"),
    *("CheckNumerics", "LookupTableFindV2", "If", "Case", "While", "StatefulPartitionedCall"),
}


@contextlib.contextmanager
def rehearsal(head: Any, like: Any) -> Iterator[Callable[[], bool]]:
    with tf.init_scope():
        yield lambda: False  # Keras's own scope sees what is written


def escapes_keras(call: Callable[[], Any]) -> bool:
    """Whether it writes a bare `tf.Variable` or draws from `tf.random`, which nothing undoes."""
    try:
        traced = tf.function(lambda: call(), autograph=False).get_concrete_function()
    except Exception:  # it runs only eagerly
        return False
    graph = traced.graph.as_graph_def()
    nodes = (*graph.node, *(node for each in graph.library.function for node in each.node_def))
    kinds = {node.op for node in nodes} - _HARMLESS
    return any(getattr(internals.op_definition(kind), "is_stateful", False) for kind in kinds)
