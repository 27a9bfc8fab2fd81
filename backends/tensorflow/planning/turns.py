"""Making a graph run its backward pass in the order that was planned.

Left alone, it starts each replay at once, and puts off the weights' gradients, which meanwhile
hold on to what they read.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.planning import traits
from slimskip.backends.tensorflow.planning.account import Step
from slimskip.backends.tensorflow.planning.values import Call, Replay, Value, is_numeric


class Turns:
    """One backward pass."""

    def __init__(self) -> None:
        self._latest: list[Tensor] = []
        self._of_biases: dict[Value, list[Tensor]] = {}

    def take(
        self, step: Step, given: Sequence[Any], gradient: Callable[[], list[Any]]
    ) -> list[Any]:
        """`gradient()`, which starts once the step before it has ended."""
        if internals.compiling_with_xla():  # it fuses the other ops, which a barrier would prevent
            found = gradient()
            own = own_gradients(step, given, found) if step.kind in traits.CONTRACTIONS else []
            return _tied(found, own, [])[0] if len(own) > 1 else found
        with tf.control_dependencies(self._latest):
            found = gradient()
        own = [found[at] for at in own_gradients(step, given, found)]
        if step.kind == "BiasAdd":  # oneDNN merges it with the product's, so that must not wait
            self._of_biases[step.inputs[0]] = own
        else:
            self._latest = own + self._of_biases.pop(step.outputs[0], []) or self._latest
        return found


def hold_back(replay: Replay, incoming: list[Any], calls: Iterable[Call] = ()) -> list[Any]:
    """Keep `replay`, or these `calls` of it, from starting before `incoming` exist.

    Returns those to go on with.
    """
    read = {value for call in calls or replay.calls for value in call.inputs}
    roots = [value for value in replay.at_hand if value in read and can_wait(value)]
    dense = [at for at, each in enumerate(incoming) if is_dense(each)]
    incoming, waited = _tied(incoming, dense, [replay.at_hand[value] for value in roots])
    replay.at_hand.update(zip(roots, waited, strict=True))
    return incoming


def delayed(gradients: Sequence[Any], done: Sequence[Tensor]) -> list[Any]:
    """`gradients` again, such that none of their readers starts before `done` exist."""
    dense = [at for at, each in enumerate(gradients) if is_dense(each)]
    if not (dense and done):
        return list(gradients)
    with internals.pause_tape():
        waited = internals.after([gradients[at] for at in dense], done)[0]
    return _replaced(gradients, dense, waited)


def _tied(
    gradients: list[Any], places: Sequence[int], readers: Sequence[Tensor]
) -> tuple[list[Any], list[Tensor]]:
    """Both again, such that no reader of either starts before the gradients at `places` exist."""
    with internals.pause_tape():
        waited, tied = internals.after(readers, [gradients[at] for at in places])
    return _replaced(gradients, places, tied), waited


def _replaced(
    gradients: Sequence[Any], places: Sequence[int], equal: Sequence[Tensor]
) -> list[Any]:
    result = list(gradients)
    for at, tensor in zip(places, equal, strict=True):
        if tensor is not result[at]:
            internals.record_op("Identity", [tensor], [result[at]], lambda each: [each])
            result[at] = tensor
    return result


def own_gradients(step: Step, given: Sequence[Any], found: Sequence[Any]) -> list[int]:
    """The places of those that will be used, and that were not just handed on."""
    pairs = enumerate(zip(found, step.wanted, strict=False))
    dense = [at for at, (gradient, wanted) in pairs if wanted and is_dense(gradient)]
    return [at for at in dense if all(found[at] is not each for each in given)]


def is_dense(gradient: Any) -> bool:
    return tf.is_symbolic_tensor(gradient) and is_numeric(gradient.dtype)


def can_wait(value: Value) -> bool:
    """XLA has to know shapes and axes while it compiles."""
    is_shape = value.memory < 0 and value.dtype in (tf.int32, tf.int64)
    return is_numeric(value.dtype) and not is_shape and value.identity.op.type != "Const"
