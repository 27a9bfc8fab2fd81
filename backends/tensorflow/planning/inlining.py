"""Running the ops of a `tf.function` in place of a call of it, so that a recording sees them.

Its Python is still traced only once. A function stays one op if XLA is to compile it on its own,
or if it has a loop, a condition, a stateful random op or an unknown custom gradient.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.ops import traits
from slimskip.backends.tensorflow.planning import copies, custom_gradients

_EFFECTS = {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "Assert"}
# These have state, but matter only if a result depends on them.
_IDLE = {*traits.READS, "DeepCopy"} - _EFFECTS

Run = Callable[[list[Tensor]], Sequence[Tensor]]


class _Opaque(Exception):
    """The function has to be called."""


class _Step(NamedTuple):
    run: Run
    inputs: Sequence[Tensor]
    op: Any


def inlining_calls(is_recording: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
    """Inline the functions that this thread calls meanwhile, whenever `is_recording()`."""
    is_compiled = internals.compiling_with_xla()

    def call(stock: Any, function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        given, body = [*tensor_inputs, *captured_inputs], is_recording() and _body_of(function)
        if not body or not body.takes(given) or (body.needs_xla and not is_compiled):
            return stock(function, tensor_inputs, captured_inputs)
        for variable in function.graph.variables:
            internals.variable_accessed(variable)
        return function.function_type.pack_output(body.run(given))

    return internals.function_calls.handled_by(call)


def _body_of(function: Any) -> "_Body | None":
    """It is kept with the function, since it refers to that one's graph."""
    if not hasattr(function, "slimskip_body"):
        count = len(function.function_type.flat_outputs)
        try:
            function.slimskip_body = _Body(function.graph, count, function.function_def.attr)
        except _Opaque:
            function.slimskip_body = None
    return function.slimskip_body  # type: ignore[no-any-return]


class _Body:
    """The ops that a function's first `count` results need, and those that have effects."""

    def __init__(self, graph: Any, count: int, attrs: Any) -> None:
        self._inputs, self._outputs = list(graph.inputs), graph.outputs[:count]
        self.needs_xla = internals.MUST_COMPILE in attrs and attrs[internals.MUST_COMPILE].b
        if not self.needs_xla and any(name in attrs for name in internals.NOT_INLINED):
            raise _Opaque
        self._steps: list[_Step] = []
        needed, arguments = {x.op for x in self._outputs}, {x.op for x in self._inputs}
        for op in reversed(graph.get_operations()):
            has_effects = traits.has_effects(op.type) and op.type not in _IDLE
            if op not in arguments and (op in needed or has_effects):
                self._steps.append(self._step_of(op))
                needed.update(x.op for x in self._steps[-1].inputs)
        self._steps.reverse()

    def takes(self, given: Sequence[Any]) -> bool:
        """For the wrong arguments, the call itself raises."""
        if len(given) != len(self._inputs) or not all(isinstance(x, tf.Tensor) for x in given):
            return False
        pairs = zip(given, self._inputs, strict=True)
        return all(x.dtype == tf.resource or y.shape.is_compatible_with(x.shape) for x, y in pairs)

    def run(self, given: list[Tensor]) -> list[Tensor]:
        """Each tensor is let go after its last reader."""
        read = (x for step in self._steps for x in step.inputs)
        uses = Counter(map(id, itertools.chain(read, self._outputs)))
        known = dict(zip(map(id, self._inputs), given, strict=True))
        for run, inputs, op in self._steps:
            with tf.device(op.device) if op.device else contextlib.nullcontext():
                pairs = zip(map(id, op.outputs), run([known[id(x)] for x in inputs]), strict=False)
                known.update((key, tensor) for key, tensor in pairs if uses[key])
            del pairs
            for key in map(id, inputs):
                uses[key] -= 1
                if not uses[key]:
                    del known[key]
        return [known[id(x)] for x in self._outputs]

    def _step_of(self, op: Any) -> _Step:
        if call := custom_gradients.call_in_graph(op):
            return _Step(_custom_call(call), call.inputs, op)
        if op.type in traits.CALLS:
            function = internals.get_function(op.graph)(op.get_attr("f").name)
            body = _Body(function.graph, len(op.outputs), function.cached_definition.attr)
            self.needs_xla = self.needs_xla or body.needs_xla
            return _Step(body.run, op.inputs, op)
        is_repeatable = op.type in traits.READS | _EFFECTS or not traits.why_not_pure(op.type)
        is_own_op = op.type == "IdentityN" and internals.own_gradient(op)  # of a skip layer
        if custom_gradients.is_custom(op) or is_own_op or not is_repeatable:
            raise _Opaque
        return _Step(ordinary_op(op), op.inputs, op)


def ordinary_op(op: Any) -> Run:
    """What runs a graph's op on other tensors, eagerly or in the default graph."""
    if op.type == "Const":
        value = tf.make_ndarray(op.get_attr("value"))
        return lambda _: [tf.constant(value, op.outputs[0].dtype)]
    pairs = ((each.name, _eager_attr(op, each)) for each in op.op_def.attr)
    attrs = tuple(itertools.chain.from_iterable(pairs))

    def run(inputs: list[Tensor]) -> Sequence[Tensor]:
        if tf.executing_eagerly():
            results = internals.run_op(op.type, len(op.outputs), inputs, attrs, internals.context())
        else:
            copy = copies.whole_copy_of(op, inputs)
            inputs, results = list(copy.inputs), copy.outputs
        if results:
            internals.execution.get().record_gradient(op.type, inputs, attrs, results)
        return results or []

    return run


def _eager_attr(op: Any, definition: Any) -> Any:
    value = op.get_attr(definition.name)
    if definition.type == "list(shape)":
        return list(map(tf.TensorShape, value))
    return tf.TensorShape(value) if definition.type == "shape" else value


def _custom_call(call: custom_gradients.CustomCall) -> Run:
    """Its gradient must hold nothing else of the function's graph, as a quantised layer's does."""
    graph = call.results[0].graph
    if not call.gradient.is_elementwise or any(x.graph is not graph for x in call.held):
        raise _Opaque
    first, last = len(call.arguments), len(call.arguments) + len(call.results)

    def run(inputs: list[Tensor]) -> Sequence[Tensor]:
        results, gradient = inputs[first:last], call.gradient.holding(inputs[last:])
        return tf.custom_gradient(lambda *_: (results, gradient))(*inputs[:first])  # type: ignore[no-any-return]

    return run
