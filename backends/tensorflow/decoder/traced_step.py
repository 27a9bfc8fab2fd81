"""A step that is traced once, and whose ops are then copied into each loop that needs them.

The forward loop gets all of them. A replay gets only those that give the same result again. It
takes the others' results, such as random numbers, from the forward loop. A variable that the step
only reads is read once, ahead of the loops.

The gradient is traced in the step's own graph too, where a custom gradient finds the tensors that
it has closed over.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms import nests
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals, shared_memory
from slimskip.backends.tensorflow.gradients import densified
from slimskip.backends.tensorflow.ops import traits
from slimskip.backends.tensorflow.planning import copies
from slimskip.backends.tensorflow.tensors import differentiable

# By the id of a tensor of the trace: how to get what stands for it in the default graph.
Substitutes = Mapping[int, Callable[[], Tensor]]


class TracedStep:
    """`function` takes tensors like `arguments`, and returns a list of tensors.

    Attributes:
        call: runs the step as an ordinary function.
        unrepeatable: the tensors of the trace that a replay must be given.
        sources: what the step reads besides its arguments, as far as it can have a gradient.
    """

    def __init__(self, function: Callable[..., list[Tensor]], arguments: Sequence[Tensor]) -> None:
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in arguments]
        with shared_memory.copying_numpy_results():
            self.call = tf.function(function, autograph=False).get_concrete_function(*specs)
        self._graph = graph = self.call.graph
        self.ops, self._is_compiled = graph.get_operations(), internals.compiling_with_xla()
        self.inputs = graph.inputs[: len(specs)]
        self.outputs = [x.op.inputs[0] for x in graph.outputs]
        captures = list(zip(graph.inputs[len(specs) :], self.call.captured_inputs, strict=True))
        self._outside = {id(inner): outer for inner, outer in captures}
        self._variables = {
            id(inner): tf.raw_ops.ReadVariableOp(resource=outer, dtype=dtype)
            for inner, outer in captures
            if (dtype := _dtype_of_variable(inner)) is not None
        }
        self._unchanged = {
            id(inner): inner
            for inner, _ in captures
            if id(inner) in self._variables and all(map(_only_reads, inner.consumers()))
        }
        self._constants = {key: _just(outer) for key, outer in self._outside.items()} | {
            id(op.outputs[0]): _just(self._variables[key])
            for key, handle in self._unchanged.items()
            for op in handle.consumers()
            if op.type == "ReadVariableOp"
        }
        self._run_once = [op for op in self.ops if not self._can_repeat(op)]
        self.unrepeatable = [x for op in self._run_once for x in op.outputs if x.consumers()]
        values = [(inner, self._variables.get(id(inner), outer)) for inner, outer in captures]
        self._sources = [inner for inner, value in values if differentiable(value)]
        self.sources = [value for _, value in values if differentiable(value)]

    def _can_repeat(self, op: Any) -> bool:
        if not _has_effects(op):
            return True
        handles = [x for x in op.inputs if x.dtype == tf.resource]
        return _only_reads(op) and all(id(x) in self._unchanged for x in handles)

    def activations(self) -> list[Tensor]:
        """What the step makes and its gradient reads."""
        saved: list[Tensor] = [
            x
            for op in self.ops
            for x in traits.saved_by(op.type, op.inputs, op.outputs, [True] * len(op.inputs))
        ]
        made = (x for x in saved if x.op.inputs and x.op.type != "ReadVariableOp")
        return list({id(x): x for x in made}.values())

    def obstacle(self) -> str | None:
        """Why no replay could give the gradient."""
        for op in self._run_once:
            flows = [
                any(differentiable(x) or x.dtype in traits.HANDLES for x in tensors)
                for tensors in (op.inputs, op.outputs)
            ]
            if all(flows) and internals.functions_of(op.node_def):
                return "draws or assigns inside a loop, a condition or a `tf.function` of its own"
            if all(flows) and traits.is_random(op.type) and len(op.outputs) > 1:
                return f"calls `{op.type}`, which keeps its draws for its gradient"
        if any(x.dtype == tf.variant for x in self._outside.values()):
            return "reads a `TensorArray` or another list from outside"
        if opaque := [x for x in self.unrepeatable if x.dtype in traits.HANDLES]:
            return f"makes a resource or a list with `{opaque[0].op.type}`"
        return None

    def run(self, arguments: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the values of `unrepeatable`."""
        known = {**self._constants, **given(self.inputs, arguments)}
        found = _copy([*self.outputs, *self.unrepeatable], known, self.ops)
        return found[: len(self.outputs)], found[len(self.outputs) :]

    def rewound(self, backward: Callable[[Substitutes], list[Any]]) -> list[Any]:
        """`backward(constants)`, in which variables read as they did in the forward pass.

        An op that needs more than a value, such as an inner loop, gets a copy of the variable. XLA
        cannot make one, so there the variable itself is set back for the while. Nothing else can
        see that, because a compiled function writes its variables only when it ends.
        """
        constants, present = dict(self._constants), []
        for key, inner in self._unchanged.items():
            if not any(map(_needs_variable, inner.consumers())):
                continue
            handle, value = self._outside[key], self._variables[key]
            if self._is_compiled:
                now = tf.raw_ops.ReadVariableOp(resource=handle, dtype=value.dtype)
                present.append((handle, now))
            else:
                like = {"dtype": value.dtype, "shape": value.shape}
                handle = tf.raw_ops.VarHandleOp(shared_name=internals.anonymous_name(), **like)
            earlier = _assigned([(handle, value)], [now for _, now in present])
            constants[key] = _just(_after([handle], earlier)[0])
        found, refill = nests.present(backward(constants))
        return refill(_after(found, _assigned(present, found)) if present else found)

    def replay(self, targets: Sequence[Tensor], known: Substitutes) -> list[Tensor]:
        return _copy(targets, known, ())

    def gradients(
        self, known: Substitutes, incoming: Sequence[Tensor | None]
    ) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """Those of `inputs` and of `sources`, given those of `outputs`. None means no gradient."""
        pairs = [pair for pair in zip(self.outputs, incoming, strict=True) if pair[1] is not None]
        graph, wanted = self._graph, [*filter(differentiable, self.inputs), *self._sources]
        first = len(graph.get_operations())
        with graph.as_default(), internals.pause_tape():
            stand_ins = [tf.compat.v1.placeholder(y.dtype, y.shape) for y, _ in pairs]
            found = tf.gradients([y for y, _ in pairs], wanted, stand_ins) if pairs else []
            present = {
                id(x): densified(d) for x, d in zip(wanted, found, strict=False) if d is not None
            }
        effects = [op for op in graph.get_operations()[first:] if _has_effects(op)]
        late = {id(inner): _just(outer) for outer, inner in graph.captures}
        known = {**late, **known, **given(stand_ins, [d for _, d in pairs])}
        copied = dict(zip(present, _copy(list(present.values()), known, effects), strict=True))
        return [copied.get(id(x)) for x in self.inputs], [copied.get(id(x)) for x in self._sources]


def given(traced: Iterable[Tensor], tensors: Iterable[Tensor]) -> Substitutes:
    return {id(old): _just(new) for old, new in zip(traced, tensors, strict=True)}


def _just(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor


def _dtype_of_variable(handle: Tensor) -> Any:
    """None if it is no variable's handle."""
    held = internals.handle_data(handle).shape_and_type if handle.dtype == tf.resource else []
    return tf.as_dtype(held[0].dtype) if len(held) == 1 else None


def _has_effects(op: Any) -> bool:
    return any(map(traits.has_effects, internals.op_types_in(op)))


def _only_reads(op: Any) -> bool:
    hands_on = any(x.dtype == tf.resource and x.consumers() for x in op.outputs)
    return not hands_on and not any(
        map(traits.has_effects, internals.op_types_in(op) - traits.READS)
    )


def _needs_variable(op: Any) -> bool:
    return op.type != "ReadVariableOp" and _has_effects(op)


def _assigned(pairs: Iterable[tuple[Tensor, Tensor]], done: Sequence[Any]) -> list[Any]:
    with tf.control_dependencies(done):
        return [tf.raw_ops.AssignVariableOp(resource=key, value=value) for key, value in pairs]


def _after(tensors: Sequence[Tensor], done: Sequence[Any]) -> list[Tensor]:
    with tf.control_dependencies(done):
        return list(map(tf.identity, tensors))


def _copy(targets: Sequence[Tensor], known: Substitutes, also: Collection[Any]) -> list[Tensor]:
    """`targets` in the default graph, made by copies of their ops and of those in `also`."""
    roots = [op for op in also if not (op.outputs and all(id(x) in known for x in op.outputs))]
    needed, waiting = set(), [*roots, *(x.op for x in targets if id(x) not in known)]
    while waiting:
        if (op := waiting.pop()) not in needed:
            needed.add(op)
            waiting += [x.op for x in op.inputs if id(x) not in known]

    made: dict[Any, Any] = {}
    fetched = functools.cache(lambda key: known[key]())

    def copy_of(x: Tensor) -> Tensor:
        return fetched(id(x)) if id(x) in known else made[x.op].outputs[x.value_index]

    # The order of tracing is that of the effects, but a gradient may give a loop later inputs.
    graph = next(iter(needed)).graph if needed else None
    waiting = [op for op in reversed(graph.get_operations()) if op in needed] if graph else []
    while waiting:
        op = waiting[-1]
        before = [each for each in op.control_inputs if each in needed]
        makers = [x.op for x in op.inputs if id(x) not in known]
        if missing := [each for each in (*makers, *before) if each not in made]:
            waiting += missing
        elif waiting.pop() not in made:
            inputs = list(map(copy_of, op.inputs))
            with tf.control_dependencies([made[each] for each in before]):
                made[op] = copies.whole_copy_of(op, inputs)
    return list(map(copy_of, targets))
