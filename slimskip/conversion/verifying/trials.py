"""What `verify` needs from a model, whichever library it belongs to."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimskip.backends.algorithms.random_streams import GLOBAL_GENERATORS, stream_of
from slimskip.backends.frameworks import framework_of

Array = NDArray[np.float64]
Named = list[tuple[str, Any]]
Loss = Callable[[Any], Any]


class Trial(ABC):
    """One model and one batch. Make it before either model runs: it notes their state.

    Attributes:
        weights, statistics: names and variables, in an order that `verify` may change.
        weight_precision: as `precision`, for the floats that hold its weights and their gradients.
    """

    weights: Named
    statistics: Named
    weight_precision: float
    compares_inputs = True

    def __init__(self) -> None:
        self.streams = [stream_of(generator) for generator in GLOBAL_GENERATORS]

    @property
    @abstractmethod
    def precision(self) -> float:
        """The spacing of the coarsest floats that it computes in, relative to 1.

        It may get finer after the first step, which shows the ops that the model runs.
        """

    @property
    @abstractmethod
    def finer_dtypes(self) -> Sequence[str]:
        """Those that `running` may try, the finest first."""

    def restore(self) -> None:
        """Put the model and every random generator back as they were found."""
        for stream in self.streams:
            stream.put(stream.before)

    @contextlib.contextmanager
    def running(self, dtype: str | None = None) -> Iterator[None]:
        """With a `dtype`, the model computes in that, without mixed precision or TF32."""
        try:
            self.restore()
            yield
        finally:
            self.restore()

    def draw_like(self, other: "Trial") -> None:
        """Take over the states of `other`'s own random generators, if this model has its own."""
        return None

    @abstractmethod
    def step(self) -> tuple[Named, list[Any]]:
        """Forward and backward: the outputs, and the gradient (or None) of each of `weights`."""

    def latest_weights(self) -> list[Any]:
        """What the model now has in the place of each of `weights`."""
        return [weight for _, weight in self.weights]

    @abstractmethod
    def input_gradients(self) -> Named:
        """A step in which each floating-point input asks for its gradient, which may be None."""

    @abstractmethod
    def read(self, value: Any) -> Array:
        """A float64 copy of a tensor or a variable."""

    @abstractmethod
    def scale(self, weight: Any, factors: Array) -> None:
        """Multiply a floating-point weight, element by element."""


def card_takes_tf32(capability: Sequence[int]) -> bool:
    """Whether NVIDIA's libraries use TF32 on a card of this compute capability, where allowed."""
    return capability[0] >= 8 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def without_weights(received: str) -> ValueError:
    return ValueError(
        "`verify` needs models whose weights exist. Call the model once first. "
        f"Received: {received}"
    )


def apply_loss(loss: Loss, result: Any) -> Any:
    value = loss(result)
    if framework_of(value) is None:
        raise TypeError(f"`loss` must return a tensor. Received: a {type(value).__name__}")
    return value


def projection(index: int, shape: Sequence[int]) -> NDArray[np.float32]:
    """The gradient given to an output. It is random: the sum of a softmax or a norm is constant."""
    return np.asarray(np.random.default_rng(index).standard_normal(tuple(shape), np.float32))
