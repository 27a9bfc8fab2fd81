"""Running Keras layers as pure functions of their inputs, weights and state.

State is every variable that takes no gradient: moving statistics, seed generators, frozen weights.
A run reads none of them and writes none: it takes their values and returns the new ones. So the
same call gives the same numbers in backward, and it works inside `tf.while_loop`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.keras import scope as keras_scope
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import heap
from slimskip.backends.tensorflow.gradients import attach, densified, finished
from slimskip.backends.tensorflow.internals import after
from slimskip.backends.tensorflow.replay.checks import CannotReplay, Inspection
from slimskip.backends.tensorflow.replay.state import Snapshot
from slimskip.backends.tensorflow.tensors import differentiable, stopped


class Replay:
    """The variables of built `layers`, and Keras's settings, as of now.

    Attributes:
        weights: the values of the trainable variables, through which their gradients flow.
        state: the values of all other variables.
        written: the ids of the variables that a run has assigned to.
    """

    def __init__(self, layers: Iterable[Any]) -> None:
        self._layers = list(layers)
        variables = keras_scope.variables_of(self._layers)
        self.weight_variables = [v for v in variables if v.trainable and "float" in v.dtype]
        trained = set(map(id, self.weight_variables))
        self.state_variables = [v for v in variables if id(v) not in trained]
        self.weights = [_read(variable) for variable in self.weight_variables]
        self.state = [_read(variable) for variable in self.state_variables]
        self.snapshot = Snapshot(self._layers)
        self._ambience = keras_scope.Ambience()
        self.written: set[int] = set()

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
            CannotReplay: if an `Inspection` finds that a second run would differ.
        """
        inspection = Inspection(self._layers, self.weight_variables)
        inputs, weights, state = (list(map(stopped, group)) for group in (inputs, weights, state))
        with self.snapshot.running(), self._substituted(weights, state) as scope:
            outputs = inspection.run(functools.partial(function, *inputs), scope)
        self.written.update(scope.written)
        return outputs, [scope.state_mapping[id(variable)] for variable in self.state_variables]

    def rerun(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        state: Sequence[Tensor],
    ) -> Any:
        """The outputs of an earlier `run` again, without its checks."""
        heap.make_room(inputs)
        with self.snapshot.running(), self._substituted(weights, state):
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
        incoming = [densified(gradient) for gradient in tf.nest.flatten(output_gradients)]
        present = [gradient for gradient in incoming if gradient is not None]
        # Weights pass the barrier too: XLA would merge what is computed from them alone.
        held, present = after([*inputs, *weights, *state], present)
        held = [stopped(tensor) for tensor in held]  # a tensor given twice becomes two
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
        result = [densified(next(remaining)) if differentiable(t) else None for t in held[:end]]
        return result[:split], result[split:]

    def commit(self, state: Sequence[Tensor]) -> None:
        """Assign the state that the runs changed. Call it outside the custom gradient."""
        for variable, value in zip(self.state_variables, state, strict=True):
            if id(variable) in self.written:
                keras_scope.store_value(variable, value)

    @contextlib.contextmanager
    def _substituted(self, weights: Sequence[Tensor], state: Sequence[Tensor]) -> Iterator[Any]:
        variables = [*self.weight_variables, *self.state_variables]
        values = dict(zip(map(id, variables), [*weights, *state], strict=True))
        with self._ambience.entered(), keras_scope.Substitution(values, stopped) as scope:
            yield scope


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


def _read(variable: Any) -> Tensor:
    return tf.convert_to_tensor(keras_scope.stored_value(variable))
