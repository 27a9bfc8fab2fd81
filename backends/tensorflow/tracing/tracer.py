"""Follows a Keras model on TensorFlow, or any function of a tensor, through its traced graph."""

import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from slimskip.backends.algorithms.tracing.trace import (
    RANDOM,
    Lines,
    Refusal,
    Step,
    Trace,
    Value,
    level_dims,
)
from slimskip.backends.layer_calls import LayerCall
from slimskip.backends.layers_seen import LayersSeen, NotBuilt, TraceFailure
from slimskip.backends.structures import flatten
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.tracing import rules
from slimskip.backends.tensorflow.tracing.memory import Operation, peak_bytes

# Inputs that state the result's size, and so differ between a tile and the image.
SIZE_INPUTS = {
    **dict.fromkeys(("Reshape", "BroadcastTo", "Tile"), 1),
    **dict.fromkeys(("ResizeNearestNeighbor", "ResizeBilinear", "ResizeBicubic"), 1),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2", "Fill"), 0),
    **dict.fromkeys(("Slice", "StridedSlice"), 2),
}
SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")
CALLS = ("PartitionedCall", "StatefulPartitionedCall")


class _Owners(LayersSeen):
    """Notes which layer added each op to the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.graph: Any = None
        self.by_op: list[str] = []

    def entered(self, call: LayerCall) -> None:
        self.left()

    def left(self) -> None:
        self.by_op += [self.current] * (self.graph.num_operations() - len(self.by_op))


class Traced(NamedTuple):
    """`owners` names the layer of each op. `result` holds the graph's own tensors."""

    function: Any
    owners: Sequence[str]
    result: Any
    switched_modes: bool


def trace_graph(model: Callable[..., Any], specs: Sequence[Any]) -> Traced:
    owners, results = _Owners(), []

    def call(*inputs: Any) -> Any:
        owners.graph = inputs[0].graph
        results.append(model(*inputs))
        owners.left()
        return results[-1]

    try:
        with owners.watching():
            function = as_graph(call, specs)
    except NotBuilt:
        raise
    except Exception as error:
        raise owners.failure(error) from error
    for leaf in flatten(results[-1]):
        if not tf.is_tensor(leaf):
            raise TraceFailure(f"the model returns a {type(leaf).__name__} that is no tensor")
    return Traced(function, owners.by_op, results[-1], owners.switched_modes)


def trace_tensorflow(
    model: Callable[[Any], Any], shape: Sequence[int], dtype: Any, axes: Collection[int]
) -> tuple[Trace, Any]:
    """The trace, and its function if that runs the model as it is."""
    function, owners, result, switched_modes = trace_graph(model, [tf.TensorSpec(shape, dtype)])
    trace = Trace(shape, dtype.size, axes)
    walker = _Walker(trace)
    walker.values[function.inputs[0].ref()] = trace.image
    walker.walk(function.graph, owners)
    for leaf in flatten(result):
        trace.outputs.append(walker.value_of(leaf))
        trace.output_dtypes.append(leaf.dtype)
    trace.peak_bytes = peak_bytes(walker.operations, [trace.image, *trace.outputs])
    return trace, None if switched_modes else function


def as_graph(model: Callable[..., Any], specs: Sequence[Any]) -> Any:
    return tf.function(lambda *inputs: model(*inputs), autograph=False).get_concrete_function(
        *specs
    )


class _Walker:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.values: dict[Any, Value] = {}
        self.operations: list[Operation] = []
        # For each tensor that is not derived from the image, a digest of how it is computed.
        self._digests: dict[Value, bytes] = {}

    def value_of(self, tensor: Any) -> Value:
        if tensor.ref() not in self.values:
            self.values[tensor.ref()] = _blank(tensor)
        return self.values[tensor.ref()]

    def walk(self, graph: Any, owners: Sequence[str], outer: str = "the model") -> None:
        every_owner = itertools.chain(owners, itertools.repeat(outer))
        absorbed: set[Any] = set()
        unflattening: dict[Any, Any] = {}
        for op, owner in zip(graph.get_operations(), every_owner, strict=False):
            if op.type == "Placeholder" or not op.outputs or op in absorbed:
                continue
            inputs = [self.value_of(tensor) for tensor in op.inputs]
            if op.type == "IdentityN":  # how a custom gradient marks its results
                self._alias(op.outputs, inputs)
            elif product := product_of_flattened(op):
                # Followed as one product along the channels, when its last op comes up.
                absorbed.add(product)
                self._alias(op.outputs, inputs[:1])
                unflattening[product.outputs[0].consumers()[0]] = product
            elif op in unflattening:
                operands = [self.value_of(tensor) for tensor in unflattening[op].inputs]
                self._follow(unflattening[op], f"{owner}: `MatMul`", operands, op.outputs)
            elif op.type in CALLS:
                body = internals.graph_called_by(op)
                self._alias(body.inputs, inputs)
                self.walk(body, (), owner)
                self._alias(op.outputs, [self.value_of(tensor) for tensor in body.outputs])
            else:
                self._follow(op, f"{owner}: `{op.type}`", inputs, op.outputs)

    def _alias(self, tensors: Sequence[Any], values: Sequence[Value]) -> None:
        self.values.update(zip((tensor.ref() for tensor in tensors), values, strict=True))

    def _follow(self, op: Any, where: str, inputs: list[Value], results: Sequence[Any]) -> None:
        outputs = [_blank(tensor) for tensor in results]  # anew: a function may be called twice
        self._alias(results, outputs)
        settings = [
            (name, value.SerializeToString(deterministic=True))
            for name, value in sorted(op.node_def.attr.items())
            if not name.startswith("_") and name != "shape"
        ]
        if op.type in SHAPE_OPS:
            for output in outputs:
                self._digests[output] = repr([value.shape for value in inputs]).encode()
            return
        derived = any(value.derived for value in inputs)
        rule = rules.RULES.get(op.type, rules.refuse)
        sized = all(tensor.shape.is_fully_defined() for tensor in (*op.inputs, *op.outputs))

        def place(output: Value) -> Lines:
            if "Random" in op.type:
                raise Refusal(RANDOM.partition(";")[0] + ", as in training")
            if derived and not sized and rule is not rules.refuse:
                raise Refusal("has a size that is not known until it runs")
            return rule(self._trace, op, inputs, output) if derived else {}

        self._trace.follow(where, inputs, outputs, place)
        self.operations.append(Operation(op.type, inputs, outputs))
        broadcasts = rule in (rules.elementwise, rules.broadcast)
        any_shape = broadcasts or op.type in ("Fill", "ConcatV2", "Pack")
        size_input = SIZE_INPUTS.get(op.type) if derived or any_shape else None
        operands = [value for index, value in enumerate(inputs) if index != size_input]
        sources = [
            None if value.derived else (self._digests.get(value), any_shape or value.shape)
            for value in operands
        ]
        signature: object = (op.type, settings, sources)
        if derived:
            self._trace.steps.append(Step(where, signature, outputs))
            return
        # TensorFlow writes a small `zeros` as a constant, and a large one as a `Fill`.
        filler = _filler(op)
        signature = signature if filler is None else filler
        digest = hashlib.sha256(repr(signature).encode()).digest()
        for number, output in enumerate(outputs):
            self._digests[output] = digest + str(number).encode()
            if broadcasts or filler is not None:
                output.level_dims = level_dims(operands if broadcasts else [], len(output.shape))


def product_of_flattened(op: Any) -> Any:
    """If `op` starts a `tensordot` over the last dimension, as `Dense` uses, its `MatMul`."""
    chain = [op]
    for kind in ("Reshape", "MatMul"):
        if chain[-1].type != kind or len(readers := chain[-1].outputs[0].consumers()) != 1:
            return None
        if readers[0].inputs[0] is not chain[-1].outputs[0]:
            return None
        chain.append(readers[0])
    before, flat, after = op.inputs[0].shape, op.outputs[0].shape, chain[2].outputs[0].shape
    if chain[2].type != "Reshape" or not (before.is_fully_defined() and after.is_fully_defined()):
        return None
    return chain[1] if before[-1:] == flat[-1:] and before[:-1] == after[:-1] else None


def _filler(op: Any) -> str | None:
    """If `op` spreads one number over a shape, that number."""
    if op.type not in ("Const", "Fill"):
        return None
    array = tf.get_static_value(op.inputs[1] if op.type == "Fill" else op.outputs[0])
    flat = np.ravel(array)
    return repr(flat[0]) if array is not None and flat.size and (flat == flat[0]).all() else None


def _blank(tensor: Any) -> Value:
    shape = tuple(size or 1 for size in tensor.shape) if tensor.shape.rank else ()
    return Value(shape, math.prod(shape) * max(tensor.dtype.size, 1))
