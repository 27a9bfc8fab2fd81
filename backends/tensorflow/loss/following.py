"""Following a head through a graph of its own, outside any that is being traced."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms.loss.row_check import Followed, Obstacle, Shape, is_trusted
from slimskip.backends.algorithms.tracing.trace import TraceStep
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.ops import traits
from slimskip.backends.tensorflow.tracing.proof import trace_tensorflow

# Stateful ops that change nothing, or that only run a function whose ops are looked at too.
_HARMLESS = {
    *traits.READS,
    *("CheckNumerics", "LookupTableFindV2", "If", "Case", "While", "StatefulPartitionedCall"),
}


def follow_head(like: Any, call: Callable[[Any], Any], shape: Shape, axis: int) -> Followed:
    graphs = []

    def noting_the_graph(features: Any) -> Any:
        graphs.append(features.graph)
        return call(features)

    with tf.init_scope():
        trace, _ = trace_tensorflow(noting_the_graph, shape, like.dtype, [axis])
    trace.steps.append(TraceStep("the weights", list(map(id, graphs[-1].variables)), ()))
    graph = graphs[-1].as_graph_def()
    nodes = (*graph.node, *(node for each in graph.library.function for node in each.node_def))
    if _writes(nodes):
        return Followed(trace, Obstacle.WRITES)
    names = (
        x.attr[internals.CUSTOM_GRADIENT].s for x in nodes if internals.CUSTOM_GRADIENT in x.attr
    )
    is_known = all(is_trusted(internals.module_of_gradient(x.decode())) for x in names)
    return Followed(trace, None if is_known else Obstacle.OWN_GRADIENT)


def _writes(nodes: Sequence[Any]) -> bool:
    """Keras's own scope misses a write to a bare `tf.Variable`."""
    kinds = {node.op for node in nodes} - _HARMLESS
    return any(getattr(internals.op_definition(kind), "is_stateful", False) for kind in kinds)
