"""An upper bound on a TensorFlow graph's memory, in whichever order its ops may run."""

import itertools
import math
from collections.abc import Sequence

from slimskip.backends.tensorflow.ops import costs, traits
from slimskip.backends.tensorflow.tracing.graph import GraphOp
from slimskip.backends.tensorflow.values import Value


def peak_bytes(graph: Sequence[GraphOp], image: Value, results: Sequence[Value]) -> int:
    """A tensor counts at every op that is not sure to run before it is made or after it is read.

    The image, the results, and what is not derived from the image count throughout.
    """
    owners: dict[Value, Value] = {}  # of the memory of each view
    derived, always, ops = {image}, {image}, []
    for op in graph:
        inputs = [owners.get(value, value) for value in op.inputs]
        if op.kind in traits.VIEWS:
            owners[op.outputs[0]] = inputs[0]
        elif derived.intersection(inputs):
            derived.update(op.outputs)
            ops.append(GraphOp(op.source, inputs, op.outputs, op.owner))
        elif op.kind != "ReadVariableOp":
            always.update(op.outputs)
    always.update(owners.get(value, value) for value in results)
    makers = {value: index for index, op in enumerate(ops) for value in op.outputs}
    readers: dict[Value, list[int]] = {value: [] for value in makers}

    # Sets of ops, as bits.
    earlier, later = [0] * len(ops), [0] * len(ops)
    for index, op in enumerate(ops):
        for value in filter(makers.__contains__, op.inputs):
            readers[value].append(index)
            earlier[index] |= earlier[makers[value]] | 1 << makers[value]
    for index, op in reversed(list(enumerate(ops))):
        for value in filter(makers.__contains__, op.inputs):
            later[makers[value]] |= later[index] | 1 << index

    everything = (1 << len(ops)) - 1
    changes = [0] * (len(ops) + 1)

    def hold(nbytes: int, maker: int, users: Sequence[int]) -> None:
        finished = everything
        for user in (maker, *users):
            finished &= later[user]
        alive = everything & ~earlier[maker] & ~finished
        changes[(alive & -alive).bit_length() - 1] += nbytes
        changes[alive.bit_length()] -= nbytes

    for index, op in enumerate(ops):
        hold(_scratch_bytes(op, derived), index, ())
        for value in op.outputs:
            if value not in always:
                hold(value.size, index, readers[value])
    return sum(value.size for value in always) + max(itertools.accumulate(changes))


def _scratch_bytes(op: GraphOp, derived: set[Value]) -> int:
    weights = sum(value.size for value in op.inputs if value not in derived)
    copies, per_result, fixed = costs.most_scratch(op.kind, op.attrs, op.inputs, weights)
    moved = sum(value.size for value in (*op.inputs, *op.outputs)) - weights
    return int(copies * moved + per_result * math.prod(op.outputs[0].shape) + fixed)
