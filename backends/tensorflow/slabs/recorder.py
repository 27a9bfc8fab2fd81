"""Records a TensorFlow graph as a program, whose ops then run eagerly on slabs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms.slabs.program import Node, Part, Reduction, Scratch
from slimskip.backends.algorithms.tracing.building import Builder, Unstageable
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.tracing import rules
from slimskip.backends.tensorflow.tracing.memory import PANELS
from slimskip.backends.tensorflow.tracing.tracer import (
    CALLS,
    SHAPE_OPS,
    SIZE_INPUTS,
    product_of_flattened,
)

_MERGED = {"Mean": "sum", "Sum": "sum", "Max": "max", "Min": "min"}
_SAME = ("Identity", "IdentityN", "StopGradient", "Snapshot", "EnsureShape")
_RESHAPES = ("Reshape", "Squeeze", "ExpandDims")
_VARIABLE_OPS = ("ReadVariableOp", "ResourceGather", "Assign", "ResourceScatter")


class Recorder:
    """`given` has the constants and the variables' handles."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.nodes: dict[Any, Node] = {}
        self.given: dict[Node, Any] = {}

    def give(self, tensor: Any, value: Any) -> None:
        node = self.builder.given(value.shape, tensor.dtype.size, tensor.dtype, ())
        self.nodes[tensor.ref()], self.given[node] = node, tf.convert_to_tensor(value)

    def walk(self, graph: Any, owners: Sequence[str], outer: str = "the model") -> None:
        products: dict[Any, tuple[Any, Any]] = {}  # by the op that ends each
        for number, op in enumerate(graph.get_operations()):
            owner = owners[number] if number < len(owners) else outer
            if op.type in ("Placeholder", "NoOp"):
                continue
            inputs = [self.nodes[tensor.ref()] for tensor in op.inputs]
            if product := product_of_flattened(op):
                products[product.outputs[0].consumers()[0]] = op, product
            if op.type in _SAME:
                self._alias(op.outputs, inputs)
            elif op.type in CALLS:
                body = internals.graph_called_by(op)
                self._alias(body.inputs, inputs)
                self.walk(body, (), owner)
                self._alias(op.outputs, [self.nodes[tensor.ref()] for tensor in body.outputs])
            elif op in products:
                self._product(op, *products[op], f"{owner}: `MatMul`")
            elif op.type == "Const" or op.type in SHAPE_OPS:
                for tensor in op.outputs:
                    self.give(tensor, _value_of(tensor, inputs))
            else:
                self._follow(op, inputs, f"{owner}: `{op.type}`")

    def _alias(self, tensors: Sequence[Any], nodes: Sequence[Node]) -> None:
        self.nodes.update(zip((tensor.ref() for tensor in tensors), nodes, strict=True))

    def _product(self, last: Any, first: Any, product: Any, where: str) -> None:
        """A dense layer flattens the image, but is one product along the channels."""
        inputs = [self.nodes[tensor.ref()] for tensor in (first.inputs[0], product.inputs[1])]
        multiply = _raw(product, 0)

        def run(given: list[Any], part: Part) -> Any:
            rows = tf.reshape(given[0], [-1, given[0].shape[-1]])
            return tf.reshape(multiply([rows, given[1]], part), part.shape)

        node = _node(last.outputs[0], where, inputs, run)
        node.work, node.scratch = 2 * inputs[0].shape[-1], Scratch(1, fixed=PANELS)
        rule = rules.RULES["MatMul"]
        self.builder.add(node, lambda trace, values, out: rule(trace, product, values, out))
        self.nodes[last.outputs[0].ref()] = node

    def _follow(self, op: Any, inputs: list[Node], where: str) -> None:
        is_stateful = op.op_def.is_stateful
        if "Random" in op.type:
            raise Unstageable(f"{where} draws random numbers, as in training")
        calls = any(each.type.endswith(("func", "func)")) for each in op.op_def.attr)
        if calls or (is_stateful and not op.type.startswith(_VARIABLE_OPS)):
            raise Unstageable(f"{where} is not an op that can run on a part of a tensor")
        if not op.outputs:
            self.builder.add(Node((), 0, None, where, inputs, _raw(op, 0), has_effect=True))
        rule = rules.RULES.get(op.type, rules.refuse)
        for number, tensor in enumerate(op.outputs):
            node = _node(tensor, where, inputs, _raw(op, number))
            if op.type == "ReadVariableOp":
                node.itemsize = 0  # it shares the variable's memory
            self.builder.link(node, lambda trace, values, out: rule(trace, op, values, out))
            if node.refusal and op.type in _MERGED and tensor.dtype.is_floating:
                node = self._reduction(op, node)
            elif node.links:
                node.run = _on_slabs(op, number)
            _estimate(node, op, rule)
            self.nodes[tensor.ref()] = self.builder.add(node)

    def _reduction(self, op: Any, whole: Node) -> Node:
        x, kind = whole.inputs[0], _MERGED[op.type]
        if (axes := tf.get_static_value(op.inputs[1])) is None:
            return whole
        dims = sorted(int(dim) % len(x.shape) for dim in axes.ravel())
        wide = tf.float64 if x.dtype == tf.float64 else tf.float32
        reduce = getattr(tf, f"reduce_{kind}")
        count = math.prod(x.shape[dim] for dim in dims) if op.type == "Mean" else 1
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
        total = Node(shape, wide.size, wide, whole.where, [x], scratch=Scratch(2))
        total.run = lambda given, _: reduce(tf.cast(given[0], wide), dims, keepdims=True)
        total.reduction = Reduction(kind, tuple(dims))  # type: ignore[arg-type]

        def finish(given: list[Any], part: Part) -> Any:
            return tf.cast(tf.reshape(given[0] / count, part.shape), x.dtype)

        return _node(op.outputs[0], whole.where, [self.builder.add(total)], finish)


def _node(tensor: Any, where: str, inputs: Sequence[Node], run: Callable[..., Any]) -> Node:
    if not tensor.shape.is_fully_defined():
        raise Unstageable(f"{where} has a size that is not known until it runs")
    return Node(tuple(tensor.shape), tensor.dtype.size, tensor.dtype, where, inputs, run)


def _value_of(tensor: Any, inputs: Sequence[Node]) -> Any:
    value = tf.get_static_value(tensor)
    return tf.constant(inputs[tensor.value_index].shape if value is None else value, tensor.dtype)


def _raw(op: Any, number: int) -> Callable[[list[Any], Part], Any]:
    """The op as it is, for its result `number`."""
    kind, count = op.type, len(op.outputs)
    settings = tuple(x for each in op.op_def.attr for x in (each.name, op.get_attr(each.name)))

    def run(inputs: list[Any], _: Part) -> Any:
        results = internals.run_op(kind, count, inputs, settings, internals.context())
        return results[number] if count else None

    return run


def _on_slabs(op: Any, number: int) -> Callable[[list[Any], Part], Any]:
    """The same, with the slab's size wherever the op is told its result's."""
    if op.type in _RESHAPES:
        return lambda inputs, part: tf.reshape(inputs[0], part.shape)
    raw, place = _raw(op, number), SIZE_INPUTS.get(op.type)
    if place is None or op.type == "Tile":
        return raw
    if op.type == "StridedSlice":
        return _strided_slice(op)

    def run(inputs: list[Any], part: Part) -> Any:
        size = part.shape[1:3] if op.type.startswith("Resize") else part.shape
        return raw(
            [*inputs[:place], tf.constant(size, inputs[place].dtype), *inputs[place + 1 :]], part
        )

    return run


def _strided_slice(op: Any) -> Callable[[list[Any], Part], Any]:
    """Its bounds are made to count from the start, which a slab keeps where it was."""
    index, shape = rules.index_of_slice(op), op.inputs[0].shape

    def run(inputs: list[Any], part: Part) -> Any:
        picks, sizes, lengths = [], iter(part.shape), iter(shape)
        for each in index:
            length = 0 if each is None else next(lengths)
            size = None if isinstance(each, int) else next(sizes)
            if isinstance(each, slice) and each.step > 0:
                start = each.indices(length)[0]
                each = slice(start, start + size * each.step, each.step)
            picks.append(each)
        return inputs[0][tuple(picks)]

    return run


def _estimate(node: Node, op: Any, rule: rules.Rule) -> None:
    if "Conv" in op.type:
        kernel, is_transposed = node.inputs[1], "Backprop" in op.type
        taps, strides = math.prod(kernel.shape[:-2]), math.prod(op.get_attr("strides"))
        channels = 1 if "Depthwise" in op.type else kernel.shape[-1 if is_transposed else -2]
        node.work = math.ceil(2 * taps * channels / (strides if is_transposed else 1))
        # A transposed one first expands each position to a whole patch of the result.
        patches = (1 + taps / strides) * node.itemsize * is_transposed
        weights = math.prod(kernel.shape) * node.itemsize
        node.scratch = Scratch(1, patches, PANELS + weights)
    elif "MatMul" in op.type or op.type == "Einsum":
        node.work, node.scratch = 2 * node.inputs[0].shape[-1], Scratch(1, fixed=PANELS)
    elif rule is not rules.elementwise and op.type not in _RESHAPES:
        node.scratch = Scratch(1)
    else:  # cropping an input copies it
        node.scratch = Scratch(0.5)
