"""Following an image through a traced graph, to prove which halo makes tiles exact."""

import hashlib
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from slimskip.backends.algorithms.planning.graph import Graph, Op, last_uses
from slimskip.backends.algorithms.planning.inference import bytes_in_any_order
from slimskip.backends.algorithms.tracing.trace import (
    RANDOM,
    ImageTrace,
    Lines,
    Refusal,
    TraceStep,
    TraceValue,
    level_dims,
)
from slimskip.backends.structures import flatten
from slimskip.backends.tensorflow import values
from slimskip.backends.tensorflow.ops import costs, reach, traits
from slimskip.backends.tensorflow.tracing.graph import GraphOp, GraphReader, is_sized, trace_graph


def trace_tensorflow(
    model: Callable[[Any], Any], shape: Sequence[int], dtype: Any, axes: Collection[int]
) -> tuple[ImageTrace, Any]:
    """The trace, and its function if that runs the model as it is."""
    function, owners, result, switched_modes = trace_graph(model, [tf.TensorSpec(shape, dtype)])
    trace, reader = ImageTrace(shape, dtype.size, axes), GraphReader()
    image = reader.value_of(function.inputs[0])
    ops = [op for op in reader.computations(function.graph, owners) if op.outputs]
    results = list(map(reader.value_of, flatten(result)))
    proof = _TileProof(trace, image)
    for op in ops:
        proof.follow(op)
    trace.outputs = list(map(proof.placed, results))
    trace.steps.append(
        TraceStep("the model's result", list(map(proof.digests.get, trace.outputs)), ())
    )
    trace.output_dtypes = [value.dtype for value in results]
    trace.peak_bytes = bytes_in_any_order(_graph_of(ops, image, results))
    return trace, None if switched_modes else function


def _graph_of(
    traced: Sequence[GraphOp], image: values.Value, results: Sequence[values.Value]
) -> Graph:
    """Its ops are those that read the image. All else is held throughout, as the image is."""
    numbers, sizes, extra = {image: 0}, [image.size], image.size  # a view has its tensor's number
    ops: list[Op] = []
    for op in traced:
        reads = tuple(numbers[value] for value in op.inputs if value in numbers)
        if op.kind in traits.VIEWS:
            if op.inputs[0] in numbers:
                numbers[op.outputs[0]] = reads[0]
        elif reads:
            makes = tuple(range(len(sizes), len(sizes) + len(op.outputs)))
            numbers.update(zip(op.outputs, makes, strict=True))
            sizes += (value.size for value in op.outputs)
            weights = sum(value.size for value in op.inputs if value not in numbers)
            moved = sum(sizes[number] for number in (*reads, *makes))
            most = costs.most_scratch(op.kind, op.attrs, op.inputs, weights)
            scratch = most.bytes_for(moved, math.prod(op.outputs[0].shape))
            ops.append(Op(reads, makes, 0, scratch=scratch))
        elif op.kind != "ReadVariableOp":
            extra += sum(value.size for value in op.outputs)
    outliving = {numbers[value] for value in results if value in numbers}
    return Graph(ops, sizes, last_uses(ops, len(sizes), outliving), extra)


class _TileProof:
    def __init__(self, trace: ImageTrace, image: values.Value) -> None:
        self._trace, self._placed = trace, {image: trace.image}
        # How each tensor is computed: by which step if it comes from the image, or else a digest.
        self.digests: dict[TraceValue, bytes] = {}

    def placed(self, value: values.Value) -> TraceValue:
        """The tensor as the trace sees it, with the axes of the image."""
        if value not in self._placed:
            self._placed[value] = TraceValue(tuple(size or 1 for size in value.shape), value.size)
        return self._placed[value]

    def follow(self, op: GraphOp) -> None:
        inputs, outputs = list(map(self.placed, op.inputs)), list(map(self.placed, op.outputs))
        derived = any(value.derived for value in inputs)
        rule = reach.rule_of(op.kind)
        sized = all(is_sized(x) for x in (*op.inputs, *op.outputs))

        def place(output: TraceValue) -> Lines:
            if traits.is_random(op.kind):
                raise Refusal(RANDOM.partition(";")[0] + ", as in training")
            if derived and not sized and rule is not reach.refuse:
                raise Refusal("has a size that is not known until it runs")
            return rule(self._trace, op.source, inputs, output) if derived else {}

        self._trace.follow(op.where, inputs, outputs, place)
        settings = [
            (name, value.SerializeToString(deterministic=True))
            for name, value in sorted(op.source.node_def.attr.items())
            if not name.startswith("_") and name != "shape"
        ]
        broadcasts = rule in (reach.elementwise, reach.broadcast)
        any_shape = broadcasts or op.kind in ("Fill", "ConcatV2", "Pack")
        size_input = reach.SIZE_INPUTS.get(op.kind) if derived or any_shape else None
        operands = [value for index, value in enumerate(inputs) if index != size_input]
        sources = [
            (self.digests.get(value), value.derived or any_shape or value.shape)
            for value in operands
        ]
        signature: object = (op.kind, settings, sources)
        if derived:
            self._trace.steps.append(TraceStep(op.where, signature, outputs))
            for number, output in enumerate(outputs):
                self.digests[output] = f"{len(self._trace.steps)}:{number}".encode()
            return
        # TensorFlow writes a small `zeros` as a constant, and a large one as a `Fill`.
        filler = _filler(op.source)
        signature = signature if filler is None else filler
        digest = hashlib.sha256(repr(signature).encode()).digest()
        for number, output in enumerate(outputs):
            self.digests[output] = digest + str(number).encode()
            if broadcasts or filler is not None:
                output.level_dims = level_dims(operands if broadcasts else [], len(output.shape))


def _filler(op: Any) -> str | None:
    """If `op` spreads one number over a shape, that number."""
    if op.type not in ("Const", "Fill"):
        return None
    array = tf.get_static_value(op.inputs[1] if op.type == "Fill" else op.outputs[0])
    flat = np.ravel(array)
    return repr(flat[0]) if array is not None and flat.size and (flat == flat[0]).all() else None
