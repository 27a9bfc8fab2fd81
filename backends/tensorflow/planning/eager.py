"""Planning in eager mode, where each op is taken over from the tape as soon as it has run."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms.planning.summary import summarise
from slimskip.backends.interface import Planning
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import devices, heap, internals, shared_memory
from slimskip.backends.tensorflow.gradients import backward_of
from slimskip.backends.tensorflow.ops import traits
from slimskip.backends.tensorflow.planning import custom_gradients, inner_graphs
from slimskip.backends.tensorflow.planning.backward import ReplayingBackward
from slimskip.backends.tensorflow.planning.own_passes import Footprint
from slimskip.backends.tensorflow.planning.recording import Recording, TapedOp
from slimskip.backends.tensorflow.tensors import differentiable
from slimskip.backends.tensorflow.values import Value

_state = threading.local()
# Keras hangs the input of these ops on their result. A plan keeps another tensor for that memory.
_GIVEN_THEIR_LOGITS = ("Softmax", "Sigmoid")


def run(function: Callable[[], Any], planning: Planning, frozen: set[int]) -> Any:
    """`frozen` has the ids of the handles of frozen variables."""
    recorder = _PlanningRecorder(planning, frozen)
    try:
        result = recorder.record(function)
        recorder.plan()
    finally:
        recorder.close()
    return result


def as_own_pass(
    function: Callable[[], Any], inputs: Sequence[Tensor], footprint: Callable[[Any], Footprint]
) -> Any:
    """`function()`, which a recorder sees as one op. `footprint` is given the result."""
    unseen = internals.other_entries.handled_by(lambda record, *entry, **how: record(*entry, **how))
    with internals.watching_taped_ops(lambda *_: None), unseen:
        result = function()
    if (recorder := getattr(_state, "recorder", None)) is not None:
        recorder.see_own_pass(inputs, result, footprint(result))
    return result


class EagerBackward(ReplayingBackward):
    """`before` makes the plan, in case backward begins while forward is still being recorded."""

    before: Callable[[], None] | None = None

    def held(self, value: Value) -> Tensor | None:
        return value.original() if value.tensor is None else value.tensor

    to_keep = held

    def unsaved(self, taped: TapedOp, value: Value, incoming: Sequence[Any]) -> Tensor | None:
        """A linear op's gradient reads only its shape, so any tensor like it will do."""
        if taped.kind not in traits.LINEAR or not value.dtype.is_floating:
            return None
        if (held := self.held(value)) is not None:
            return held
        for x in incoming if tf.executing_eagerly() else ():
            if isinstance(x, tf.Tensor) and x.dtype == value.dtype and x.shape == value.shape:
                return x
        with internals.eagerly():
            return tf.zeros(value.shape, value.dtype)

    def gradient(self, taped: TapedOp, scope: str, *given: Any) -> Any:
        if self.before:
            self.before()
        with backward_of(scope):
            return super().gradient(taped, scope, *given)


class EagerRecorder:
    """Enters each op into a recording. `_alive` has the values whose tensors still exist."""

    def __init__(self, recording: Recording, frozen: set[int]) -> None:
        self._recording, self._frozen = recording, frozen
        self._alive: dict[int, Value] = {}
        self._guard = shared_memory.ReplayGuard()

    def on_op(self, taped: TapedOp, inputs: Any, outputs: Any, is_taped: bool) -> None:
        """`is_taped`: a tape has an entry for it, and no forward-mode derivative follows it."""
        raise NotImplementedError

    def close(self) -> None:
        self._alive.clear()

    def record(self, function: Callable[[], Any]) -> Any:
        """`function()`. A recorder that is already at work sees all of it as one op."""
        outer, _state.recorder = getattr(_state, "recorder", None), self
        try:
            entries = internals.other_entries.handled_by(self._see_entry)
            with internals.watching_taped_ops(self._see), entries:
                result = function()
        finally:
            _state.recorder = outer
        if outer is not None and internals.is_taping():
            outer._see_as_one([x.original() for x in list(self._alive.values())], result)
        return result

    def _see_as_one(self, touched: Sequence[Tensor | None], result: Any) -> None:
        inputs = [x for x in touched if x is not None and self._known(x)]
        read = list(filter(None, map(self._known, inputs)))
        wanted = [self._is_wanted(*pair) for pair in zip(inputs, read, strict=True)]
        outputs = [x for x in tf.nest.flatten(result) if isinstance(x, tf.Tensor)]
        made = [self._new(x) for x in outputs if not self._known(x)]
        self._recording.pin(read, traits.RECOMPUTES_ITSELF)
        self._recording.add(traits.HIDDEN, (), read, made, wanted, traits.RECOMPUTES_ITSELF, None)

    def see_own_pass(self, inputs: Sequence[Tensor], result: Any, footprint: Footprint) -> None:
        read = [self._known(x) or self._recording.add_input(self._new(x)) for x in inputs]
        wanted = [self._is_wanted(*pair) for pair in zip(inputs, read, strict=True)]
        made = [self._new(x) for x in tf.nest.flatten(result) if isinstance(x, tf.Tensor)]
        device = devices.short_name(inputs[0].device)
        self._recording.add_own_pass(read, made, wanted, footprint, device)

    def _see(self, kind: str, inputs: Any, attrs: Any, outputs: Any) -> None:
        if not outputs or not internals.is_taping():
            if self._recording.has_budget:
                self._recording.overheads.note_untaped(kind, outputs or ())
            return
        heap.make_room(outputs)
        is_taped = bool(internals.is_recorded(outputs))
        read = self._read(inputs)
        wanted = [is_taped and self._is_wanted(*pair) for pair in zip(inputs, read, strict=True)]
        made = [self._new(tensor) for tensor in outputs]
        attrs = tuple(attrs or ())
        again = functools.partial(_again, kind, attrs, len(outputs), outputs[0].device)
        for value in made:
            value.is_inert = is_taped and not any(wanted)
        if any(wanted):  # an input may still be watched later, so each one's gradient is computed
            wanted = list(map(differentiable, inputs))
        device = devices.short_name(outputs[0].device)
        run = traits.why_not_pure(kind) or again
        taped = self._recording.add(kind, attrs, read, made, wanted, run, device)
        if run is not again and traits.runs_functions(kind):
            self._recording.allow_for_unknown_gradient(taped)
        self._guard.add(taped, inputs, outputs)
        self.on_op(taped, inputs, outputs, is_taped and not internals.has_tangents(outputs))

    def _see_entry(self, record: Callable[..., None], *entry: Any, **options: Any) -> None:
        """A `tf.custom_gradient` ends by giving the results of its ops a new entry."""
        call = None
        if len(entry) == 4 and tf.executing_eagerly() and internals.is_recorded(entry[2]):
            _, outputs, arguments, gradient = entry
            call = custom_gradients.call_on_tape(gradient, arguments, outputs)
            if not call and self._recording.has_budget:
                self._see_unknown_gradient(arguments, outputs, gradient)
        if call is None or internals.has_tangents(call.arguments):
            record(*entry, **options)
            return
        read, count = self._read(call.inputs), len(call.arguments)
        is_wanted = any(map(self._is_wanted, call.arguments, read))
        wanted = [is_wanted and at < count and differentiable(x) for at, x in enumerate(read)]
        made = [self._new(tensor) for tensor in call.results]
        for value in made:
            value.is_inert = not is_wanted
        run = functools.partial(_handed_on, slice(count, count + len(made)))
        device = devices.short_name(call.results[0].device)
        taped = self._recording.add(
            traits.CUSTOM, (), read, made, wanted, run, device, custom=call.gradient
        )
        self._guard.add(taped, call.inputs, call.results)
        take_off_tapes(call.results)
        record(*entry, **options)
        self.on_op(taped, call.arguments, call.results, True)

    def _see_unknown_gradient(
        self, arguments: Sequence[Any], results: Sequence[Tensor], entry: Any
    ) -> None:
        """Of a user's custom gradient, or of a function that stays one op."""
        inputs = [x for x in arguments if isinstance(x, tf.Tensor)]
        held = inner_graphs.kept_by_call(entry, inputs)
        if held is None and not internals.custom_gradient_of(entry):
            return
        read, why = self._read(inputs), traits.HOLDS_IT
        wanted, made = list(map(self._is_wanted, inputs, read)), list(map(self._new, results))
        self._recording.pin(read, why)
        taped = self._recording.add(traits.HIDDEN, (), read, made, wanted, why, None)
        self._recording.allow_for_unknown_gradient(taped, held or 0)

    def _read(self, inputs: Sequence[Tensor]) -> list[Value]:
        return [self._known(x) or self._recording.add_input(self._new(x)) for x in inputs]

    def _known(self, tensor: Tensor) -> Value | None:
        return self._alive.get(internals.tensor_number(tensor))

    def _is_wanted(self, tensor: Tensor, value: Value) -> bool:
        is_inert = value.is_inert or id(tensor) in self._frozen
        return not is_inert and bool(internals.is_recorded([tensor]))

    def _new(self, tensor: Tensor) -> Value:
        alive, number = self._alive, internals.tensor_number(tensor)
        value = alive[number] = Value(tensor, tuple(tensor.shape), internals.TapeIdentity(tensor))
        recording = weakref.ref(self._recording)

        def on_death(_: object) -> None:
            if (dead := alive.pop(number, None)) and (present := recording()):
                present.note_death(dead.memory)

        value.original = weakref.ref(tensor, on_death)
        return value


class _PlanningRecorder(EagerRecorder):
    def __init__(self, planning: Planning, frozen: set[int]) -> None:
        self._planning, self._frozen = planning, frozen
        self._start()

    def _start(self) -> None:
        super().__init__(Recording(self._planning.planner), self._frozen)
        self._backward = EagerBackward()
        self._backward.before = self.plan

    def close(self) -> None:
        self._backward.before = None
        super().close()

    def on_op(self, taped: TapedOp, inputs: Any, outputs: Any, is_taped: bool) -> None:
        if taped.kind in _GIVEN_THEIR_LOGITS and taped.outputs[0].tensor is not None:
            with internals.pause_tape():
                taped.outputs[0].tensor = tf.identity(outputs[0])
        if is_taped and taped.can_save and not traits.why_not_pure(taped.kind):
            scope = tf.get_current_name_scope()
            backward = functools.partial(self._backward.gradient, taped, scope)
            take_off_tapes(outputs)
            internals.record_op(taped.kind, outputs, inputs, backward)

    def plan(self) -> None:
        """Plan what has been recorded, and start a new recording for whatever follows."""
        recording, backward, alive = self._recording, self._backward, self._alive
        backward.before = None
        self._start()
        try:
            if not (walk := recording.walk(x for x in alive.values() if x.call)):
                return
            known, is_new, places, kept = recording.plan(
                walk, lambda: [value for value in alive.values() if value.call]
            )
        finally:
            alive.clear()
        values = [value for each in recording.values if (value := each())]
        backward.begin(known, places, values)
        if recording.has_budget:
            backward.catch_up(known, values)
        self._planning.on_plan(summarise(known.plan, kept), is_new)


def take_off_tapes(outputs: Sequence[Tensor]) -> None:
    """Drop the entry of the op that has just made them, with the tensors that it holds."""
    for tensor in outputs:
        internals.forget_op_of(internals.tensor_number(tensor))


def _handed_on(places: slice, inputs: list[Tensor]) -> Sequence[Tensor]:
    return inputs[places]


def _again(
    kind: str, attrs: tuple[Any, ...], count: int, device: str, inputs: list[Tensor]
) -> Sequence[Tensor]:
    pairs = zip(attrs[::2], attrs[1::2], strict=True)
    given = tuple(each for pair in pairs if pair[1] is not None for each in pair)
    with tf.device(device):
        return internals.run_op(kind, count, inputs, given, internals.context())  # type: ignore[no-any-return]
