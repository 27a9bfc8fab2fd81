"""The gradient of an op that has been taken over: TensorFlow's own, on tensors made again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms.planning.leases import Leases
from slimskip.backends.algorithms.planning.planner import Known
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import heap, internals
from slimskip.backends.tensorflow.planning.order import Places
from slimskip.backends.tensorflow.planning.recording import TapedOp
from slimskip.backends.tensorflow.values import Replay, Value


class ReplayingBackward:
    """Follows a plan. It makes whatever it finds missing, so no plan can change a number."""

    def __init__(self) -> None:
        self._leases = Leases[Value]()
        self._places: dict[int, int] = {}

    def begin(self, known: Known, places: Places, values: Sequence[Value]) -> None:
        """Hold what the plan keeps of `values`, and nothing else."""
        self._leases, self._places = Leases(), places.of_op
        self._leases.follow(known.plan, values)
        for value in values:
            is_kept = self._leases.grant(value, places.length)
            value.tensor = self.to_keep(value) if is_kept else None

    def catch_up(self, known: Known, values: Sequence[Value]) -> None:
        """After `begin`, for a budget: the first replay makes what forward should have kept."""
        self._leases.catch_up(x for x in values if x.tensor is None and x.index in known.kept)

    def to_keep(self, value: Value) -> Tensor | None:
        """The tensor of the forward pass, if it still exists."""
        return value.original()

    def held(self, value: Value) -> Tensor | None:
        return value.tensor

    def wait(self, replay: Replay, incoming: list[Any]) -> list[Any]:
        """Keep `replay` from starting before `incoming` exist. Returns those to go on with."""
        return incoming

    def note_replayed(self, tensors: Sequence[Tensor]) -> None:
        """Between a replay that has made `tensors`, and the gradient that it was run for."""

    def for_gradient(self, taped: TapedOp, value: Value, tensor: Tensor, incoming: Any) -> Tensor:
        """What a gradient gets for a value that it reads, if `tensor` was kept or made for it."""
        return _tied_to_original(value, tensor)

    def unsaved(self, taped: TapedOp, value: Value, incoming: Sequence[Any]) -> Tensor | None:
        """What a gradient gets for a value that it was not expected to read, or None to make it."""
        raise NotImplementedError

    def differentiate(
        self, taped: TapedOp, inputs: Any, outputs: Any, incoming: Any, scope: str
    ) -> Any:
        if taped.custom:
            return taped.custom.run(taped.custom.held_among(inputs), incoming)
        return internals.gradient_function(
            taped.kind, taped.attrs, len(inputs), inputs, outputs, incoming, None, scope
        )

    def gradient(self, taped: TapedOp, scope: str, *given: Any) -> Any:
        due, incoming = self._places.get(taped.number), list(given)
        starting = [] if due is None else self._leases.starting(due)
        replay = Replay([*taped.saved, *starting], self.held)
        if due is not None:
            self._leases.end(due)
        if replay.calls:
            incoming = self.wait(replay, incoming)
        made = replay.run(functools.partial(self._offer, due))
        if replay.calls:
            self.note_replayed(list(made.values()))
        made = {x: self.for_gradient(taped, x, made[x], incoming) for x in taped.saved}

        def fetch(value: Value) -> Tensor:
            if value not in made and (stand_in := self.unsaved(taped, value, incoming)) is not None:
                return stand_in
            if value not in made:
                again = Replay([value], self.held).run(lambda *_: None)
                made[value] = _tied_to_original(value, again[value])
            return made[value]

        if tf.executing_eagerly():
            heap.make_room(incoming)
        inputs, outputs = _OnDemand(taped.inputs, fetch), _OnDemand(taped.outputs, fetch)
        found = self.differentiate(taped, inputs, outputs, incoming, scope)
        return list(found) if isinstance(found, list | tuple) else [found]

    def _offer(self, due: int | None, value: Value, tensor: Tensor) -> None:
        if due is not None and value.tensor is None and self._leases.grant(value, due):
            value.tensor = tensor


def _tied_to_original(value: Value, tensor: Tensor) -> Tensor:
    """A tape that watches backward, for a second derivative, must take it for the original."""
    if tensor is value.original() or not internals.is_taping():
        return tensor
    with internals.pause_tape():
        tied = tf.identity(tensor)
    internals.record_op("Identity", [tied], [value.identity], lambda gradient: [gradient])
    return tied


class _OnDemand(Sequence[Tensor]):
    def __init__(self, values: Sequence[Value], fetch: Callable[[Value], Tensor]) -> None:
        self._values, self._fetch = values, fetch

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, at: Any) -> Any:
        found = self._values[at]
        return tuple(map(self._fetch, found)) if isinstance(at, slice) else self._fetch(found)
