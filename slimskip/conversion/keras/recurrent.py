"""Running Keras's recurrent layers in segments, by the decoder's scan.

A layer's own `call` still finds its first state, draws its dropout masks and stores its last state.
Only its `inner_loop` is replaced. `Bidirectional` calls two such layers.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.frameworks import warn
from slimskip.backends.keras import internals, scope
from slimskip.backends.protocols.decoder import Named
from slimskip.backends.protocols.types import Nest, Tensor
from slimskip.conversion.keras.stand_ins import StandIns, is_patched, own_method
from slimskip.conversion.policy import why_not_in_segments
from slimskip.layers.keras.dispatch import backend, keras
from slimskip.layers.keras.stock import alteration

_layers, ops = keras.layers, keras.ops
# Their loops may read the weights of such a cell, and never call it.
_FUSED_LOOPS = {_layers.LSTM.inner_loop: _layers.LSTMCell, _layers.GRU.inner_loop: _layers.GRUCell}
_MASK_GETTERS = ("get_dropout_mask", "get_recurrent_dropout_mask")
_IMPURE = "its cell has a hook, or code that is not Keras's, which must not run twice"

Loop = tuple[Tensor, Tensor, Nest]  # the last output, all outputs, and the last states


class RecurrentLayers:
    """Those of one converted model."""

    def __init__(self) -> None:
        self._latest_reasons = weakref.WeakKeyDictionary[Any, str | None]()

    @contextlib.contextmanager
    def in_segments(self, layers: list[Any], goal: Goal) -> Iterator[None]:
        """`layers` may be of any kind."""
        loops = {x: partial(self._inner_loop, x, goal) for x in layers if is_recurrent(x)}
        with contextlib.ExitStack() as stack:
            stack.enter_context(StandIns(loops, "inner_loop"))
            # On torch, cuDNN would take both directions at once, and call neither layer.
            for method in internals.FUSES_DIRECTIONS if goal.max_bytes is not None else ():
                refusals = {x: lambda *_: False for x in layers if hasattr(type(x), method)}
                stack.enter_context(StandIns({} if goal.bitwise else refusals, method))
            yield

    def why_not_in_segments(self, layer: Any, goal: Goal) -> str | None:
        """As far as its settings and its latest training step show."""
        return _obstacle(layer, goal, None, None) or self._latest_reasons.get(layer)

    def _inner_loop(
        self,
        layer: Any,
        goal: Goal,
        sequences: Tensor,
        initial_state: Nest,
        mask: Tensor | None,
        training: bool | None = False,
    ) -> Loop:
        recurrence, stock = backend.recurrence, own_method(layer, "inner_loop")
        tensors = [sequences, *keras.tree.flatten(initial_state), *_weights_of(layer)]
        if not recurrence or 0 in sequences.shape or not recurrence.trains(tensors, training):
            return stock(sequences, initial_state, mask, training)  # type: ignore[no-any-return]
        reason = _obstacle(layer, goal, sequences.shape[1], mask)
        if not reason and recurrence.takes_whole_segments:
            reason = None if all(map(_is_pure, internals.flatten_layers(layer.cell))) else _IMPURE
        if not reason and (reason := recurrence.obstacle(tensors)):
            warn(f"`{layer.name}` keeps its activations, because {reason}. Results are unchanged.")
        self._latest_reasons[layer] = reason
        if reason:
            return stock(sequences, initial_state, mask, training)  # type: ignore[no-any-return]
        columns = {"tokens": sequences}
        if mask is not None:
            columns["mask"] = ops.cast(mask, "bool")
        if layer.go_backwards:
            columns = {name: ops.flip(column, 1) for name, column in columns.items()}
        loop = _by_segment if recurrence.takes_whole_segments else _by_step
        states = keras.tree.map_structure(backend.as_tensor, initial_state)  # may be variables
        return loop(layer, columns, states, training)


def is_recurrent(layer: Any) -> bool:
    return isinstance(layer, _layers.RNN)


def _obstacle(layer: Any, goal: Goal, steps: int | None, mask: Tensor | None) -> str | None:
    loop, cell, recurrence = type(layer).inner_loop, layer.cell, backend.recurrence
    if recurrence is None:
        return f"slimskip has no scan for {backend.name}"
    is_known = loop is _layers.RNN.inner_loop or _FUSED_LOOPS.get(loop) is type(cell)
    if not is_known or is_patched(layer, "inner_loop") or not isinstance(cell, keras.Layer):
        return "it has a loop of its own"
    if layer.unroll:
        return "it is unrolled"
    if mask is not None and (keras.tree.is_nested(mask) or len(mask.shape) != 2):
        return "its mask is not one flag for each step"
    has_cudnn = _suits_cudnn(layer) and recurrence.has_cudnn(_weights_of(layer), mask is not None)
    if has_cudnn and mask is not None:
        return "cuDNN treats a mask in a way of its own"
    if getattr(layer, "use_cudnn", None) is True and layer.built and not has_cudnn:
        return "it demands cuDNN"
    return why_not_in_segments(goal, steps, has_cudnn=has_cudnn)


def _is_pure(cell: Any) -> bool:
    """Whether a second call gives the same result, and has no other effect."""
    activations = [getattr(cell, name, None) for name in ("activation", "recurrent_activation")]
    code = [type(cell), *filter(None, activations)]
    is_of_keras = all(getattr(each, "__module__", "").startswith("keras.") for each in code)
    are_functions = all(map(inspect.isfunction, code[1:]))
    return is_of_keras and are_functions and not alteration(cell, is_patched=is_patched(cell))


def _suits_cudnn(layer: Any) -> bool:
    if not getattr(layer, "use_cudnn", False) or type(layer).inner_loop not in _FUSED_LOOPS:
        return False
    cell = layer.cell
    names = [getattr(x, "__name__", "") for x in (cell.activation, cell.recurrent_activation)]
    is_usual = cell.use_bias and getattr(cell, "reset_after", True) and not cell.recurrent_dropout
    return bool(is_usual and names == ["tanh", "sigmoid"])


def _weights_of(layer: Any) -> list[Tensor]:
    return list(map(scope.stored_value, getattr(layer.cell, "weights", ())))


def _by_step(layer: Any, columns: Named, states: Nest, training: bool | None) -> Loop:
    """The cell's Python runs as often as in Keras's loop, so it may be any layer."""
    assert backend.recurrence is not None
    cell = layer.cell
    options = {"training": training} if internals.takes_training(cell) else {}

    def step(frame: Tensor, states: Nest) -> tuple[Tensor, Nest]:
        output, new = cell(frame, states, **options)
        return output, keras.tree.pack_sequence_as(states, keras.tree.flatten(new))

    def advance(carry: Nest, _: None, column: Named) -> tuple[Nest, Named]:
        states, previous = carry
        output, new = step(column["tokens"], states)
        if (mask := column.get("mask")) is not None:
            new = keras.tree.map_structure(partial(_where, mask), new, states)
            output = _where(mask, output, previous if repeats else ops.zeros_like(output))
        carry = new, output if carries_output else None
        return carry, {"features": output} if layer.return_sequences else {}

    repeats = "mask" in columns and not layer.zero_output_for_mask
    carries_output = repeats or not layer.return_sequences
    with _unplanned(cell):
        # Keras too learns the output's shape from a spare call, which may draw or count.
        output, _ = step(columns["tokens"][:, 0], tuple(states))
        carry = tuple(states), ops.zeros_like(output) if carries_output else None
        (states, last), outputs = backend.recurrence.scan(cell, advance, carry, None, columns)
    # `call` reads only one of the first two.
    result = outputs["features"] if layer.return_sequences else last
    return result, result, states


def _by_segment(layer: Any, columns: Named, states: Nest, training: bool | None) -> Loop:
    """Keras's own loop takes a segment at a time, and takes it again in backward."""
    assert backend.recurrence is not None
    loop, autocast = own_method(layer, "inner_loop"), scope.current_autocast()
    cells = [x for x in internals.flatten_layers(layer.cell) if hasattr(x, _MASK_GETTERS[0])]
    getters = [(cell, name) for cell in cells for name in _MASK_GETTERS]
    variables = layer.cell.weights

    def advance(carry: Nest, context: Nest, part: Named) -> tuple[Nest, Named]:
        (states, previous), (weights, dropout_masks) = carry, context
        given = {name: ops.flip(x, 1) if layer.go_backwards else x for name, x in part.items()}
        with contextlib.ExitStack() as stack:
            stack.enter_context(keras.StatelessScope(list(zip(variables, weights, strict=True))))
            stack.enter_context(scope.autocast_as(autocast))
            stack.enter_context(_unplanned(layer.cell))
            for (cell, name), drawn in zip(getters, dropout_masks, strict=True):
                stack.enter_context(StandIns({cell: _giving(drawn)}, name))
            _, outputs, states = loop(given["tokens"], states, given.get("mask"), training)
        if "mask" in part and not layer.zero_output_for_mask and previous is not None:
            # Masked steps repeat the latest output, which may be that of an earlier segment.
            has_begun = ops.cumsum(ops.cast(part["mask"], "int32"), 1)[:, -outputs.shape[1] :] > 0
            outputs = _where(has_begun, outputs, previous[:, None])
        return (list(states), outputs[:, -1]), {"features": outputs}

    # `call` has drawn the masks, so these calls only fetch them.
    context = _weights_of(layer), [getattr(cell, name)(None) for cell, name in getters]
    (states, last), outputs = backend.recurrence.scan(
        layer.cell, advance, (list(states), None), context, columns
    )
    return last, outputs["features"], states


def _unplanned(cell: Any) -> StandIns:
    """Where no plan reaches, as in a loop's body, a block would get one for each call."""
    blocks = filter(internals.sublayers, internals.flatten_layers(cell))
    return StandIns({block: own_method(block) for block in blocks}, prevails=True)


def _giving(result: Any) -> Callable[[Any], Any]:
    return lambda _: result


def _where(flags: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`flags` has only the leading axes."""
    spread = flags[(..., *[None] * (len(chosen.shape) - len(flags.shape)))]
    return ops.where(spread, chosen, otherwise)
