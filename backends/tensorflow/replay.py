"""Running Keras layers as pure functions of their inputs, weights and state.

State is every variable that takes no gradient: moving statistics, seed generators, frozen weights.
A run reads none of them and writes none: it takes their values and returns the new ones. So the
same call gives the same numbers in backward, and it works inside `tf.while_loop`.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends import keras_scope
from slimskip.backends.frameworks import SlimskipWarning
from slimskip.backends.tensorflow.internals import _RECORD, _find, after

Tensor = Any

_CALLBACKS = "tensorflow.python.framework.op_callbacks"
_RANDOM_OPS = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial", "Rng")
_WRITING_OPS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatter")


class CannotReplay(Exception):
    """A second run would differ from the first, or miss a gradient. No variable has changed."""

    def warn(self) -> None:
        warnings.warn(
            f"{self}, so activations are kept instead of recomputed. Results are unchanged.",
            SlimskipWarning,
            stacklevel=3,
        )


def differentiable(tensor: Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


class Replay:
    """The variables of built `layers`, and Keras's settings, as of now.

    Attributes:
        weights: the values of the trainable variables, through which their gradients flow.
        state: the values of all other variables.
    """

    def __init__(self, layers: Iterable[Any]) -> None:
        self._layers = list(layers)
        variables = keras_scope.variables_of(self._layers)
        self.weight_variables = [v for v in variables if v.trainable and "float" in v.dtype]
        trained = set(map(id, self.weight_variables))
        self.state_variables = [v for v in variables if id(v) not in trained]
        self.weights = [_read(variable) for variable in self.weight_variables]
        self.state = [_read(variable) for variable in self.state_variables]
        self._ambience = keras_scope.Ambience()
        self._written: set[int] = set()

    @tf.autograph.experimental.do_not_convert
    def run(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        state: Sequence[Tensor],
    ) -> tuple[Any, list[Tensor]]:
        """Return `function(*inputs)` and the state after it. No gradient flows through either.

        Raises:
            CannotReplay: if the layers add a loss, use a stateful `tf.random` op, or reach a
                differentiable tensor or variable that is neither an input nor their own.
        """
        stored = self._stored_tensors()
        with _inspected() as obstacles:
            inputs, weights, state = (
                [_stopped(tensor) for tensor in group] for group in (inputs, weights, state)
            )
            with self._substituted(weights, state) as scope:
                scope.collect_losses = True
                obstacles.start()
                outputs = function(*inputs)
        updated = [scope.state_mapping[id(variable)] for variable in self.state_variables]
        found = obstacles.found or self._misuse(scope, outputs)
        if any(stored.get(key) is not kept for key, kept in self._stored_tensors().items()):
            found = found or "stores a tensor in an attribute, where it would take no gradient"
        if found:
            names = ", ".join(f"`{layer.name}`" for layer in self._layers[:3])
            raise CannotReplay(f"A layer in {names or 'the block'} {found}")
        self._written.update(scope.written)
        return outputs, updated

    def rerun(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        state: Sequence[Tensor],
    ) -> Any:
        """The outputs of an earlier `run` again, without its checks."""
        with self._substituted(weights, state):
            return function(*inputs)

    @tf.autograph.experimental.do_not_convert
    def gradients(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        state: Sequence[Tensor],
        output_gradients: Any,
    ) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """Run `function` again, and return the gradients of `inputs` and of `weights`.

        `output_gradients` is flat, or nested like the outputs; None means no gradient. The run
        starts only once they exist. A tensor that has no influence gets None.
        """
        incoming = [dense(gradient) for gradient in tf.nest.flatten(output_gradients)]
        present = [gradient for gradient in incoming if gradient is not None]
        # Weights pass the barrier too: XLA would merge what is computed from them alone.
        held, present = after([*inputs, *weights, *state], present)
        held = [_stopped(tensor) for tensor in held]  # a tensor given twice becomes two
        split, end = len(inputs), len(inputs) + len(weights)
        sources = [tensor for tensor in held[:end] if differentiable(tensor)]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            outputs = self.rerun(function, held[:split], held[split:end], held[end:])
        outputs = tf.nest.flatten(outputs)
        targets = [out for out, given in zip(outputs, incoming, strict=True) if given is not None]
        pairs = [pair for pair in zip(targets, present, strict=True) if differentiable(pair[0])]
        found = [None] * len(sources)
        if pairs and sources:
            found = tape.gradient([t for t, _ in pairs], sources, [g for _, g in pairs])
        remaining = iter(found)
        result = [dense(next(remaining)) if differentiable(t) else None for t in held[:end]]
        return result[:split], result[split:]

    def commit(self, state: Sequence[Tensor]) -> None:
        """Assign the state that the runs changed. Call it outside the custom gradient."""
        for variable, value in zip(self.state_variables, state, strict=True):
            if id(variable) in self._written:
                keras_scope.store_value(variable, value)

    @contextlib.contextmanager
    def _substituted(self, weights: Sequence[Tensor], state: Sequence[Tensor]) -> Iterator[Any]:
        variables = [*self.weight_variables, *self.state_variables]
        values = dict(zip(map(id, variables), [*weights, *state], strict=True))
        with self._ambience.entered(), keras_scope.Substitution(values, _stopped) as scope:
            yield scope

    def _stored_tensors(self) -> dict[tuple[int, str], Tensor]:
        return {
            (id(part), name): value
            for layer in self._layers
            for part in layer._flatten_layers()
            for name, value in vars(part).items()
            if isinstance(value, tf.Tensor) and differentiable(value)
        }

    def _misuse(self, scope: Any, outputs: Any) -> str | None:
        if scope.losses:
            return "adds a loss (`add_loss` or an activity regulariser)"
        if any(v.trainable or key in scope.written for key, v in scope.strangers.items()):
            return "uses a variable that it does not own"
        if any(id(variable) in scope.written for variable in self.weight_variables):
            return "assigns to a trainable weight"
        if not tf.executing_eagerly():
            graph = tf.compat.v1.get_default_graph()
            updates = (scope.state_mapping[key] for key in scope.written)
            if any(getattr(update, "graph", graph) is not graph for update in updates):
                return "updates a variable inside a loop or a condition"
        recorded = _find(_RECORD, "should_record_backprop", "closed-over tensors go unnoticed")
        if recorded and recorded([t for t in tf.nest.flatten(outputs) if tf.is_tensor(t)]):
            return "reads a differentiable tensor that is not among its inputs"
        return None


@tf.autograph.experimental.do_not_convert
def recompute(function: Callable[..., Any], layers: Iterable[Any], *inputs: Tensor) -> Any:
    """Return `function(*inputs)`, keeping only `inputs` for backward.

    `layers` are the built Keras layers that `function` calls. If they cannot be replayed, this
    warns and runs them as they are.
    """
    replay = Replay(layers)
    try:
        outputs, state = replay.run(function, inputs, replay.weights, replay.state)
    except CannotReplay as obstacle:
        obstacle.warn()
        return function(*inputs)
    replay.commit(state)

    def backward(sources: list[Tensor], incoming: list[Tensor]) -> list[Tensor | None]:
        given, weights = sources[: len(inputs)], sources[len(inputs) :]
        of_inputs, of_weights = replay.gradients(function, given, weights, replay.state, incoming)
        return finished([*of_inputs, *of_weights])

    attached = attach(tf.nest.flatten(outputs), [*inputs, *replay.weights], backward)
    return tf.nest.pack_sequence_as(outputs, attached)


@tf.autograph.experimental.do_not_convert
def attach(
    outputs: Sequence[Tensor],
    sources: Sequence[Tensor],
    backward: Callable[[list[Tensor], list[Tensor]], Sequence[Tensor | None]],
) -> list[Tensor]:
    """Declare `outputs` a function of `sources`, with `backward(sources, output_gradients)`.

    A second derivative through it raises.
    """

    @tf.custom_gradient
    def bridge(*tensors: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
        def gradient(*incoming: Tensor) -> list[Tensor | None]:
            given = [dense(tensor) for tensor in incoming]
            result = list(backward(list(tensors), given))
            return _refusing_gradient(result, [*tensors, *(g for g in given if g is not None)])

        return [tf.identity(output) for output in outputs], gradient

    return list(bridge(*sources))


def _refusing_gradient(results: list[Tensor | None], sources: list[Tensor]) -> list[Tensor | None]:
    """If a tape is watching the backward pass, make it fail rather than find a partial answer."""
    recorded = _find(_RECORD, "should_record_backprop", "second derivatives are not refused")
    if not recorded or not recorded(sources):
        return results

    @tf.custom_gradient
    def refuse(*_: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
        def gradient(*_: Tensor) -> None:
            raise RuntimeError(
                'Second derivatives need mode="plain". Received: a lean or fast layer'
            )

        return [tf.identity(result) for result in results if result is not None], gradient

    guarded = iter(refuse(*sources))
    return [None if result is None else next(guarded) for result in results]


def finished(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Tie gradients together: a weight's, if left for later, would hold on to its activations."""
    present = [gradient for gradient in gradients if gradient is not None]
    tied = iter(after(present, present)[0] if len(present) > 1 else present)
    return [None if gradient is None else next(tied) for gradient in gradients]


def dense(gradient: Any) -> Tensor | None:
    return tf.convert_to_tensor(gradient) if isinstance(gradient, tf.IndexedSlices) else gradient


def _read(variable: Any) -> Tensor:
    return tf.convert_to_tensor(keras_scope.stored_value(variable))


def _stopped(tensor: Tensor) -> Tensor:
    return tf.stop_gradient(tensor) if differentiable(tensor) else tensor


class _Inspector:
    """Looks at each op of a first run for what a second run could not repeat."""

    def __init__(self) -> None:
        self.found: str | None = None
        self.wrote = False
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._first_op = self._graph.version if self._graph else 0
        self._started = False

    def start(self) -> None:
        self._started = True

    def __call__(self, op_type: Any, inputs: Sequence[Any], *_: Any, **names: Any) -> None:
        if not self._started:
            return
        kind = op_type.decode() if isinstance(op_type, bytes) else op_type
        if kind.startswith(_RANDOM_OPS):
            self.found = f"draws from `tf.random` ({kind}) and not from a Keras seed generator"
        elif kind.startswith(_WRITING_OPS):
            self.wrote = True
        elif self._graph is not None and any(map(self._comes_from_outside, inputs)):
            self.found = "reads a tensor that is not among its inputs"

    def _comes_from_outside(self, tensor: Any) -> bool:
        return bool(
            tf.is_symbolic_tensor(tensor)
            and tensor.graph is self._graph
            and tensor.op._id <= self._first_op
            and differentiable(tensor)
            and tensor.op.type != "Const"
            and not any(tensor is inner for inner in getattr(self._graph, "internal_captures", ()))
        )


@contextlib.contextmanager
def _inspected() -> Iterator[_Inspector]:
    inspector = _Inspector()
    loss = "stateful random ops go unnoticed"
    add, remove = (_find(_CALLBACKS, f"{verb}_op_callback", loss) for verb in ("add", "remove"))
    if add and remove:
        add(inspector)
    try:
        yield inspector
    finally:
        if add and remove:
            remove(inspector)
    if inspector.wrote and not inspector.found:
        raise RuntimeError(
            "A layer assigns to a raw `tf.Variable`, which a second run would do again. Create it "
            'with `add_weight`, or use mode="plain". Received: an assignment inside the layer'
        )
