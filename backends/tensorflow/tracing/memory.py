"""An upper bound on a TensorFlow graph's memory, in whichever order its ops may run."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from slimskip.backends.algorithms.tracing.trace import Value

_VIEWS = {"Identity", "StopGradient", "EnsureShape", "Reshape", "Squeeze", "ExpandDims"}
_WEIGHTS = {"ReadVariableOp"}
_CONTRACTIONS = ("Conv", "DepthwiseConv", "MatMul", "BatchMatMul", "Einsum")
# Eigen packs both sides of a product into panels that fit the caches.
PANELS = 2 * 2**20


class Operation(NamedTuple):
    kind: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]


def peak_bytes(operations: Sequence[Operation], kept: Collection[Value]) -> int:
    """`kept` are alive throughout.

    A tensor counts at every op that is not sure to run before it is made or after it is last read.
    """
    owners: dict[Value, Value] = {}
    ops = []
    for op in operations:
        if op.kind in _VIEWS:
            owners[op.outputs[0]] = owners.get(op.inputs[0], op.inputs[0])
        elif any(value.derived for value in op.inputs):
            ops.append(op._replace(inputs=[owners.get(value, value) for value in op.inputs]))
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

    always = {owners.get(value, value) for value in kept}
    for index, op in enumerate(ops):
        hold(_scratch_bytes(op), index, ())
        for value in op.outputs:
            if value not in always:
                hold(value.nbytes, index, readers[value])
    constants = sum(
        value.nbytes
        for op in operations
        if op.kind not in _VIEWS | _WEIGHTS
        for value in op.outputs
        if not value.derived
    )
    return constants + sum(value.nbytes for value in always) + max(itertools.accumulate(changes))


def _scratch_bytes(op: Operation) -> int:
    if not op.kind.startswith(_CONTRACTIONS):
        # Pools and reductions count, transpose or widen a copy.
        copies = "Pool" in op.kind or op.kind in ("Mean", "Sum", "Softmax", "LogSoftmax")
        return op.inputs[0].nbytes if copies else 0
    x, kernel, output = op.inputs[-1 if "Backprop" in op.kind else 0], op.inputs[-1], op.outputs[0]
    if "Backprop" in op.kind:
        kernel = op.inputs[1]
        # Each input pixel is first expanded to a whole patch of the result.
        unfolded = x.nbytes * math.prod(kernel.shape[:-1]) // kernel.shape[-1]
        return PANELS + kernel.nbytes + output.nbytes + unfolded
    return PANELS + kernel.nbytes + x.nbytes + output.nbytes
