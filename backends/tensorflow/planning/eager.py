"""Planning in eager mode, where each op is taken over from the tape as soon as it has run."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms.planning.summary import summarise
from slimskip.backends.protocols.backend import Planning
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import heap, internals
from slimskip.backends.tensorflow.gradients import backward_of
from slimskip.backends.tensorflow.planning import devices, traits
from slimskip.backends.tensorflow.planning.account import Account, Step
from slimskip.backends.tensorflow.planning.backward import Backward
from slimskip.backends.tensorflow.planning.values import Value
from slimskip.backends.tensorflow.tensors import differentiable


def run(function: Callable[[], Any], planning: Planning, frozen: set[int]) -> Any:
    """`frozen` has the ids of variables' handles."""
    recorder = _Recorder(planning, frozen)
    try:
        with internals.watching_taped_ops(recorder.see):
            result = function()
        recorder.plan()
    finally:
        recorder.close()
    return result


class _Backward(Backward):
    """`before` plans, in case backward begins while the forward pass is still being recorded."""

    before: Callable[[], None] | None = None

    def held(self, value: Value) -> Tensor | None:
        return value.original() if value.tensor is None else value.tensor

    def unsaved(self, step: Step, value: Value) -> Tensor | None:
        if step.kind in traits.LINEAR and value.dtype.is_floating and self.held(value) is None:
            return tf.zeros(value.shape, value.dtype)
        return None

    def gradient(self, step: Step, scope: str, *given: Any) -> Any:
        if self.before:
            self.before()
        with backward_of(scope):
            return super().gradient(step, scope, *given)


class _Recorder:
    def __init__(self, planning: Planning, frozen: set[int]) -> None:
        self._planning, self._frozen = planning, frozen
        self._start()

    def _start(self) -> None:
        self._account, self._backward = Account(self._planning.planner), _Backward()
        self._backward.before = self.plan
        self._alive: dict[int, Value] = {}

    def close(self) -> None:
        self._backward.before = None
        self._alive.clear()

    def see(self, kind: str, inputs: Any, attrs: Any, outputs: Any) -> None:
        if not outputs or not internals.is_taping():
            return
        heap.make_room(outputs)
        is_taped = bool(internals.is_recorded(outputs))
        run: Any = traits.why_not_pure(kind)
        run = run or functools.partial(
            _again, kind, tuple(attrs or ()), len(outputs), outputs[0].device
        )
        known = (self._alive.get(internals.tensor_number(x)) for x in inputs)
        read = [
            v or self._account.add_input(self._new(x)) for v, x in zip(known, inputs, strict=True)
        ]
        wanted = [is_taped and self._is_wanted(*pair) for pair in zip(inputs, read, strict=True)]
        made = [self._new(tensor) for tensor in outputs]
        for value in made:
            value.is_inert = is_taped and not any(wanted)
        if any(wanted):  # an input may still be watched later, so each one's gradient is computed
            wanted = list(map(differentiable, inputs))
        device = devices.short_name(outputs[0].device)
        step = self._account.add(kind, tuple(attrs or ()), read, made, wanted, run, device)
        if is_taped and callable(run) and step.can_save and not internals.has_tangents(outputs):
            scope = tf.get_current_name_scope()
            backward = functools.partial(self._backward.gradient, step, scope)
            for tensor in outputs:
                internals.forget_op_of(internals.tensor_number(tensor))
            internals.record_op(kind, outputs, inputs, backward)

    def _is_wanted(self, tensor: Tensor, value: Value) -> bool:
        is_inert = value.is_inert or id(tensor) in self._frozen
        return not is_inert and bool(internals.is_recorded([tensor]))

    def _new(self, tensor: Tensor) -> Value:
        alive, number = self._alive, internals.tensor_number(tensor)
        value = alive[number] = Value(tensor, tuple(tensor.shape), internals.Ghost(tensor))
        value.original = weakref.ref(tensor, lambda _: alive.pop(number, None))
        return value

    def plan(self) -> None:
        """Plan what has been recorded, and start a new recording for whatever follows."""
        account, backward, alive = self._account, self._backward, self._alive
        backward.before = None
        self._start()
        try:
            if not (walk := account.walk(x for x in alive.values() if x.call)):
                return
            known, is_new, places, kept = account.plan(
                walk, lambda: [value for value in alive.values() if value.call]
            )
        finally:
            alive.clear()
        backward.begin(known, places, [value for each in account.values if (value := each())])
        self._planning.on_plan(summarise(known.plan, kept), is_new)


def _again(
    kind: str, attrs: tuple[Any, ...], count: int, device: str, inputs: list[Tensor]
) -> Sequence[Tensor]:
    pairs = zip(attrs[::2], attrs[1::2], strict=True)
    given = tuple(each for pair in pairs if pair[1] is not None for each in pair)
    with tf.device(device):
        return internals.run_op(kind, count, inputs, given, internals.context())  # type: ignore[no-any-return]
