"""The `tf.custom_gradient` functions of TensorFlow and Keras themselves, such as `silu`.

Such a function's gradient closes over tensors of the forward pass. We run a copy of it whose
closure has tensors that were made again. That is safe only for code that we have read: a user's
gradient may reach the same tensors by other paths, or share its variables with other functions.
"""

import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals

_CHUNKS, _CHUNKED_ELEMENTS = 4, 1 << 16
_ALIGNMENT = 64  # elements; a chunk is then a view, and is rounded as the whole tensor would be


class CustomGradient(NamedTuple):
    """`function` has let go of its tensors, which it knows by `names`."""

    function: Any
    names: Sequence[str]
    may_cut: bool

    def holding(self, tensors: Sequence[Tensor]) -> Any:
        return _with_closure(self.function, dict(zip(self.names, tensors, strict=True)))

    @property
    def is_elementwise(self) -> bool:
        """Such a function holds only its arguments: one tensor, and perhaps its settings."""
        return self.function.__module__ in internals.ELEMENTWISE_GRADIENTS

    def run(self, held: Sequence[Tensor], incoming: Sequence[Any]) -> list[Any]:
        """Eagerly, `silu`'s gradient has six temporaries. So a large one runs in chunks."""
        may_cut = self.may_cut and self.is_elementwise and tf.executing_eagerly()
        if not (may_cut and _is_large(held, incoming[0])):
            return tf.nest.flatten(self.holding(held)(*incoming))  # type: ignore[no-any-return]
        flat = [tf.reshape(x, [-1]) if x.shape.rank else x for x in (*held, *incoming)]
        size, found = len(flat[-1]), []
        length = -(-size // (_CHUNKS * _ALIGNMENT)) * _ALIGNMENT
        for start in range(0, size, length):
            *parts, upstream = (x[start : start + length] if x.shape.rank else x for x in flat)
            found.append(tf.nest.flatten(self.holding(parts)(upstream)))
        first, *settings = zip(*found, strict=True)
        return [tf.reshape(tf.concat(first, 0), incoming[0].shape), *map(tf.add_n, settings)]

    def held_among(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Given the `inputs` of a `CustomCall`."""
        return inputs[len(inputs) - len(self.names) :]


class CustomCall(NamedTuple):
    """One call, as an op that hands on `results`. Only `arguments` get gradients."""

    arguments: Sequence[Tensor]
    results: Sequence[Tensor]
    held: Sequence[Tensor]
    gradient: CustomGradient

    @property
    def inputs(self) -> list[Tensor]:
        return [*self.arguments, *self.results, *self.held]


def call_on_tape(
    entry: Callable[..., Any], arguments: Sequence[Tensor], results: Sequence[Tensor]
) -> CustomCall | None:
    """`entry` is what a tape was given as the gradient. None if that is of no known function."""
    function = internals.custom_gradient_of(entry)
    module = getattr(function, "__module__", None) or ""
    if not module.startswith(internals.KNOWN_GRADIENTS) or internals.takes_variables(entry):
        return None
    closure = inspect.getclosurevars(function).nonlocals
    held = {name: value for name, value in closure.items() if type(value) is type(results[0])}
    # The gradient of a setting is a sum, which chunks would take in another order.
    may_cut = not tf.is_symbolic_tensor(results[0]) and not internals.is_recorded(arguments[1:])
    gradient = CustomGradient(_with_closure(function, dict.fromkeys(held)), list(held), may_cut)
    return CustomCall(arguments, results, list(held.values()), gradient)


def is_custom(op: Any) -> bool:
    """A graph shows any `tf.custom_gradient` as an op that hands on results, and then arguments."""
    return internals.CUSTOM_GRADIENT in op.node_def.attr if op.inputs else False


def call_in_graph(op: Any) -> CustomCall | None:
    """None if the op is no call of a known function."""
    if op.type != "IdentityN" or not is_custom(op):
        return None
    entry, count = internals.custom_entry_of(op.get_attr(internals.CUSTOM_GRADIENT).decode())
    return call_on_tape(entry, op.inputs[count:], op.inputs[:count])


def is_unknown(op: Any) -> bool:
    return is_custom(op) and not call_in_graph(op)


def _is_large(held: Sequence[Tensor], incoming: Any) -> bool:
    """Whether it can be cut, and is worth it."""
    if not isinstance(incoming, tf.Tensor) or incoming.shape.num_elements() < _CHUNKED_ELEMENTS:
        return False
    return sum(x.shape.rank > 0 for x in held) == 1 and any(x.shape == incoming.shape for x in held)


def _with_closure(function: Any, values: Mapping[str, Any]) -> Any:
    code = function.__code__
    pairs = zip(code.co_freevars, function.__closure__ or (), strict=True)
    cells = tuple(types.CellType(values[name]) if name in values else cell for name, cell in pairs)
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
