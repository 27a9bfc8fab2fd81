"""Finding, during a layer's first run, what a second run could not repeat or differentiate."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.frameworks import warn
from slimskip.backends.keras.internals import PASSING_FUNCTIONS, flatten_layers
from slimskip.backends.keras.scope import Substitution
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.tensors import differentiable

_RANDOM_OPS = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial", "Rng")
_WRITING_OPS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatter")
_PYTHON_OPS = ("PyFunc", "EagerPyFunc")
_OWN_FUNCTION = "reads its variables inside a `tf.function` of its own"


class CannotReplay(Exception):
    """A second run would differ from the first, or miss a gradient. No variable has changed."""

    def warn(self) -> None:
        warn(f"{self}, so activations are kept instead of recomputed. Results are unchanged.")


class Inspection:
    """One run of `layers`. Begin it before the run's inputs are made, which must be new tensors."""

    def __init__(self, layers: Sequence[Any], weight_variables: Sequence[Any]) -> None:
        self._layers, self._weight_variables = layers, weight_variables
        self._parts = [part for layer in layers for part in flatten_layers(layer)]
        self._graph = _current_graph()
        self._first_op = self._graph.version if self._graph else 0
        self._found: str | None = None
        self._wrote = False
        self._draws: list[tuple[Tensor, Tensor]] = []  # a generator's handle and its earlier state

    def run(self, function: Callable[[], Any], scope: Substitution) -> Any:
        """`function()`, which runs in `scope`. Raises `CannotReplay` if it must not run twice."""
        if any(map(_has_own_function, self._parts)):  # its trace would assign the real variables
            raise self._refusal(_OWN_FUNCTION)
        stored = self._stored_tensors()
        scope.collect_losses, scope.on_read = True, self._see_read
        # A graph may be differentiated long after it is traced, so it gets a tape of its own.
        tape = tf.GradientTape() if self._graph else contextlib.nullcontext()
        try:
            with internals.watching_ops(self._see_op), tape:
                outputs = function()
                found = self._misuse(scope, outputs)
        except Exception:
            if self._found != _OWN_FUNCTION:  # Keras and AutoGraph each raise it anew
                raise
            raise self._refusal(_OWN_FUNCTION) from None
        if self._graph:
            self._see_calls()
        if self._wrote and not self._found:
            raise RuntimeError(
                "A layer assigns to a raw `tf.Variable`, which a second run would do again. Create "
                'it with `add_weight`, or use mode="plain". Received: an assignment in the layer'
            )
        if any(stored.get(key) is not kept for key, kept in self._stored_tensors().items()):
            found = found or "stores a tensor in an attribute, where it would take no gradient"
        if found := self._found or found:
            for handle, state in reversed(self._draws):  # the ordinary run will draw these again
                before = state[: tf.raw_ops.VariableShape(input=handle)[0]]
                tf.raw_ops.AssignVariableOp(resource=handle, value=before)
            raise self._refusal(found)
        return outputs

    def _refusal(self, reason: str) -> CannotReplay:
        names = ", ".join(f"`{layer.name}`" for layer in self._layers[:3])
        return CannotReplay(f"A layer in {names or 'the block'} {reason}")

    def _see_read(self) -> None:
        """A `tf.function` traced now would keep this run's values for ever, so stop it."""
        graph = _current_graph()
        # The bodies of loops and conditions are of subclasses.
        while graph is not None and graph is not self._graph:
            is_function = type(graph) is internals.function_graph.get()
            if is_function and graph.name not in PASSING_FUNCTIONS:
                self._found = _OWN_FUNCTION
                raise self._refusal(_OWN_FUNCTION)
            graph = getattr(graph, "outer_graph", None)

    def _see_op(
        self, op_type: Any, inputs: Any, _: Any, outputs: Any, *__: Any, **where: Any
    ) -> None:
        kind = op_type.decode() if isinstance(op_type, bytes) else op_type
        if kind == "RngReadAndSkip" and where.get("graph") is self._graph:
            self._draws.append((inputs[0], outputs[0]))
        # Eagerly, the call of a function is an op that bears its name.
        self._see_kinds(internals.op_types_in(kind) if kind.startswith("__") else [kind])
        if self._graph and not self._found and any(map(self._comes_from_outside, inputs)):
            self._found = "reads a tensor that is not among its inputs"

    def _see_calls(self) -> None:
        """In a graph, no callback reports the call of a function."""
        operations = self._graph.get_operations()
        for op in operations[len(operations) - (self._graph.version - self._first_op) :]:
            if op.type == "StatefulPartitionedCall":
                self._see_kinds(internals.op_types_in(op.get_attr("f").name))

    def _see_kinds(self, kinds: Iterable[str]) -> None:
        for kind in kinds:
            if kind.startswith(_RANDOM_OPS):
                self._found = f"draws from `tf.random` ({kind}) and not from a Keras seed generator"
            elif kind in _PYTHON_OPS and self._graph:
                self._found = "calls Python from the graph, where its draws cannot be repeated"
            self._wrote |= kind.startswith(_WRITING_OPS)

    def _comes_from_outside(self, tensor: Any) -> bool:
        return bool(
            tf.is_symbolic_tensor(tensor)
            and tensor.graph is self._graph
            and internals.op_number(tensor.op) <= self._first_op
            and differentiable(tensor)
            and tensor.op.type != "Const"
            and not any(tensor is inner for inner in getattr(self._graph, "internal_captures", ()))
        )

    def _stored_tensors(self) -> dict[tuple[int, str], Tensor]:
        return {
            (id(part), name): value
            for part in self._parts
            for name, value in vars(part).items()
            if isinstance(value, tf.Tensor) and differentiable(value)
        }

    def _misuse(self, scope: Substitution, outputs: Any) -> str | None:
        if scope.losses:
            return "adds a loss (`add_loss` or an activity regulariser)"
        if any(v.trainable or key in scope.written for key, v in scope.strangers.items()):
            return "uses a variable that it does not own"
        if any(id(variable) in scope.written for variable in self._weight_variables):
            return "assigns to a trainable weight"
        updates = (scope.state_mapping[key] for key in scope.written)
        if self._graph and any(
            getattr(x, "graph", self._graph) is not self._graph for x in updates
        ):
            return "updates a variable inside a loop or a condition"
        tensors = [leaf for leaf in tf.nest.flatten(outputs) if tf.is_tensor(leaf)]
        if internals.is_recorded(tensors):
            return "reads a differentiable tensor that is not among its inputs"
        return None


def _current_graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def _has_own_function(layer: Any) -> bool:
    """Whether a layer with variables has a `call` that is a `tf.function`."""
    call = vars(layer).get("call", type(layer).call)
    return isinstance(call, tf.types.experimental.PolymorphicFunction) and bool(layer.variables)
