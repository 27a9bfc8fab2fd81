"""Values, and the bookkeeping that makes a graph or XLA run steps one after another."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms import nests
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.internals import after


@dataclass(eq=False)
class Origin:
    """What backward knows of a value: the tensor, or how to compute it again."""

    region: object | None = None
    cheap: bool = False  # never kept
    kept: Tensor | None = None
    remake: Callable[["Backward"], Tensor] | None = None


@dataclass(eq=False)
class Value:
    """A tensor that can be swapped for its copy from a barrier. Recorded steps hold no values."""

    tensor: Tensor
    origin: Any


class Sequencer:
    """Each step waits for the results of the one before."""

    def __init__(self) -> None:
        self._last: list[Value] = []

    def done(self, results: Sequence[Value]) -> None:
        if not tf.executing_eagerly():
            self._last = [value for value in results if tf.is_tensor(value.tensor)] or self._last

    def wait(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if not self._last or not tensors:
            return list(tensors)
        tensors, tied = after(tensors, [value.tensor for value in self._last])
        for value, tensor in zip(self._last, tied, strict=True):
            value.tensor = tensor
        return tensors


class Backward:
    """One backward pass: the gradients so far, by origin or by the id of a variable."""

    def __init__(self) -> None:
        self.sequencer = Sequencer()
        self._gradients: dict[Hashable, Value] = {}
        self._remade: dict[Origin, Tensor] = {}

    def add(self, gradients: Iterable[tuple[Hashable, Tensor | None]]) -> None:
        changed = {}
        for key, gradient in gradients:
            if gradient is not None:
                total = changed[key] = self._gradients.setdefault(key, Value(None, key))
                total.tensor = gradient if total.tensor is None else total.tensor + gradient
        self.sequencer.done(list(changed.values()))

    def reaches(self, keys: Iterable[Hashable]) -> bool:
        return any(key in self._gradients for key in keys)

    def take(self, key: Hashable) -> Tensor | None:
        return self._gradients.pop(key).tensor if key in self._gradients else None

    def take_in_turn(self, keys: Sequence[Hashable]) -> list[Tensor | None]:
        """These gradients, once the step before has finished."""
        gradients, refill = nests.present([self.take(key) for key in keys])
        return refill(self.sequencer.wait(gradients))

    def compute(self, origin: Origin) -> Tensor:
        if origin.kept is not None:
            return origin.kept
        assert origin.remake is not None
        return origin.remake(self)

    def fetch(self, origin: Origin) -> Tensor:
        """`compute`, remembered until the value's own step."""
        if origin not in self._remade:
            self._remade[origin] = self.compute(origin)
        return self._remade[origin]

    def release(self, origins: Iterable[Origin]) -> None:
        for origin in origins:
            self._remade.pop(origin, None)
