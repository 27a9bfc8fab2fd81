"""A traced graph as the nodes of a program, whose ops then run eagerly on slabs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms.slabs.program import NodePart, Reduction, Scratch, SlabNode
from slimskip.backends.algorithms.tracing.building import Builder, Unstageable
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.ops import costs, reach, traits
from slimskip.backends.tensorflow.tensors import wide_dtype
from slimskip.backends.tensorflow.tracing.graph import GraphOp, is_sized
from slimskip.backends.tensorflow.values import Value

Run = Callable[[list[Any], NodePart], Any]

_MERGED = {"Mean": "sum", "Sum": "sum", "Max": "max", "Min": "min"}
_VARIABLE_OPS = ("ReadVariableOp", "ResourceGather", "Assign", "ResourceScatter")


class NodeMaker:
    """`given` has the constants and the variables' handles."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self.nodes: dict[Value, SlabNode] = {}
        self.given: dict[SlabNode, Any] = {}

    def give(self, value: Value, tensor: Any) -> None:
        node = self._builder.given(tensor.shape, value.dtype.size, value.dtype, ())
        self.nodes[value], self.given[node] = node, tf.convert_to_tensor(tensor)

    def add(self, op: GraphOp) -> None:
        if op.kind == "Const":
            (value,) = op.outputs
            self.give(value, tf.constant(tf.get_static_value(value.identity), value.dtype))
            return
        if traits.is_random(op.kind):
            raise Unstageable(f"{op.where} draws random numbers, as in training")
        has_other_effects = traits.has_effects(op.kind) and not op.kind.startswith(_VARIABLE_OPS)
        if has_other_effects or traits.runs_functions(op.kind):
            raise Unstageable(f"{op.where} is not an op that can run on a part of a tensor")
        inputs, rule = [self.nodes[value] for value in op.inputs], reach.rule_of(op.kind)
        if not op.outputs:
            self._builder.add(SlabNode((), 0, None, op.where, inputs, _raw(op, 0), has_effect=True))
        for number, value in enumerate(op.outputs):
            node = _node(value, op.where, inputs, _whole(op, number))
            if op.kind == "ReadVariableOp":
                node.itemsize = 0  # it shares the variable's memory
            self._builder.link(node, lambda trace, given, out: rule(trace, op.source, given, out))
            if node.refusal and op.kind in _MERGED and value.dtype.is_floating:
                node = self._reduction(op, node)
            elif node.links:
                node.run = _on_slabs(op, number)
            _price(node, op)
            self.nodes[value] = self._builder.add(node)

    def _reduction(self, op: GraphOp, whole: SlabNode) -> SlabNode:
        x, kind = whole.inputs[0], _MERGED[op.kind]
        if (axes := tf.get_static_value(op.source.inputs[1])) is None:
            return whole
        dims = sorted(int(dim) % len(x.shape) for dim in axes.ravel())
        wide = wide_dtype(x.dtype)
        reduce = getattr(tf, f"reduce_{kind}")
        count = math.prod(x.shape[dim] for dim in dims) if op.kind == "Mean" else 1
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
        total = SlabNode(shape, wide.size, wide, whole.where, [x], scratch=Scratch(2))
        total.run = lambda given, _: reduce(tf.cast(given[0], wide), dims, keepdims=True)
        total.reduction = Reduction(kind, tuple(dims))  # type: ignore[arg-type]

        def finish(given: list[Any], part: NodePart) -> Any:
            return tf.cast(tf.reshape(given[0] / count, part.shape), x.dtype)

        return _node(op.outputs[0], whole.where, [self._builder.add(total)], finish)


def _node(value: Value, where: str, inputs: Sequence[SlabNode], run: Run) -> SlabNode:
    if not is_sized(value):
        raise Unstageable(f"{where} has a size that is not known until it runs")
    return SlabNode(tuple(value.shape), value.dtype.size, value.dtype, where, inputs, run)


def _price(node: SlabNode, op: GraphOp) -> None:
    work = costs.cost_of(op.kind, op.attrs, op.inputs, op.outputs).work
    node.work = math.ceil(work / max(math.prod(node.shape), 1))
    pairs = zip(op.inputs, node.inputs, strict=False)
    weights = sum(value.size for value, source in pairs if not source.lines)
    scratch = costs.most_scratch(op.kind, op.attrs, op.inputs, weights)
    # Cropping an input to the slab copies it. An op that reads neighbours has its result cropped.
    keeps_positions = reach.rule_of(op.kind) is reach.elementwise or op.kind in traits.RESHAPES
    node.scratch = scratch._replace(copies=max(scratch.copies, 0.5 if keeps_positions else 1))


def _raw(op: GraphOp, number: int) -> Run:
    """The op as it is, for its result `number`."""
    kind, count, attrs = op.kind, len(op.outputs), op.flat_attrs

    def run(inputs: list[Any], _: NodePart) -> Any:
        results = internals.run_op(kind, count, inputs, attrs, internals.context())
        return results[number] if count else None

    return run


def _whole(op: GraphOp, number: int) -> Run:
    """The same, but a product may have been recorded without the reshapes round it."""
    raw = _raw(op, number)

    def multiply(inputs: list[Any], part: NodePart) -> Any:
        rows = tf.reshape(inputs[0], [-1, inputs[0].shape[-1]])
        return tf.reshape(raw([rows, inputs[1]], part), part.shape)

    return multiply if op.kind == "MatMul" else raw


def _on_slabs(op: GraphOp, number: int) -> Run:
    """The same, with the slab's size wherever the op is told its result's."""
    if op.kind in traits.RESHAPES:
        return lambda inputs, part: tf.reshape(inputs[0], part.shape)
    raw, place = _whole(op, number), reach.SIZE_INPUTS.get(op.kind)
    if place is None or op.kind == "Tile":
        return raw
    if op.kind == "StridedSlice":
        return _strided_slice(op.source)

    is_resize = op.kind.startswith("Resize")

    def run(inputs: list[Any], part: NodePart) -> Any:
        size = part.shape[1:3] if is_resize else part.shape
        return raw(
            [*inputs[:place], tf.constant(size, inputs[place].dtype), *inputs[place + 1 :]], part
        )

    return run


def _strided_slice(op: Any) -> Run:
    """Its bounds are made to count from the start, which a slab keeps where it was."""
    index, shape = reach.index_of_slice(op), op.inputs[0].shape

    def run(inputs: list[Any], part: NodePart) -> Any:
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
