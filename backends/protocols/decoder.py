"""The primitives that the decoder needs from a framework."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from slimskip.backends.protocols.types import Nest, Tensor

Named = dict[str, Nest]

# advance(carry, context, column) -> (carry, outputs). `column` holds one step of each input.
Advance = Callable[[Nest, Nest, Named], tuple[Nest, Named]]


class DecoderOps(Protocol):
    """Differentiable operations. Reductions without an axis in their name work on the last."""

    @property
    def scans_in_place(self) -> bool:
        """Whether `scan` writes each step straight into its result, with no copy at the end."""

    @property
    def loops_on_values(self) -> bool:
        """Whether `repeat_while` can be used now. Under a tracer it may not."""

    def made_by_softmax(self, outputs: Tensor) -> bool | None:
        """True if the last op was a softmax, False if it gives logits, and None if unknown."""

    def scan(
        self, advance: Advance, carry: Nest, context: Nest, columns: Named, *, calls_head: bool
    ) -> tuple[Nest, Named]:
        """Run `advance` over axis 1 of `columns`, and stack its outputs on that axis."""

    def repeat_while(
        self, condition: Callable[[Nest], Tensor], body: Callable[[Nest], Nest], carry: Nest
    ) -> Nest: ...

    def new_buffer(self, steps: Any) -> Any:
        """A step buffer on axis 1."""

    def flatten(self, nest: Nest) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Nest]]:
        """The tensors in `nest`, and a function that puts others in their places."""

    def leaves(self, nest: Nest) -> list[Any]: ...

    def head_logits(self, features: Tensor, head: Any) -> Tensor: ...

    def head_losses(
        self,
        features: Tensor,
        head: Any,
        targets: Tensor,
        scales: Tensor | None,
        smoothing: float,
        cap: float | None,
    ) -> Tensor:
        """Each token's loss or, given `scales`, Σ scale·loss; `head` is (weight, bias)."""

    def head_log_probs(self, features: Tensor, head: Any) -> Tensor: ...

    def head_predictions(self, features: Tensor, head: Any, like: Tensor) -> Tensor: ...

    def require_all(self, holds: Tensor, values: Tensor, message: str) -> Tensor:
        """Raise `message`, followed by a value at fault, unless `holds` is true everywhere.

        Returns a scalar to add to the results: 0, or NaN where the engine could not raise.
        """

    def without_gradients(self) -> AbstractContextManager[object]: ...

    def log_softmax(self, logits: Tensor) -> Tensor: ...

    def argmax(self, logits: Tensor, like: Tensor) -> Tensor:
        """In the dtype of `like`."""

    def pick(self, rows: Tensor, indices: Tensor) -> Tensor: ...

    def top_k(self, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The values, the largest first, and their indices."""

    def take(self, values: Tensor, rows: Tensor) -> Tensor:
        """`values[rows]`."""

    def along(self, values: Tensor, rows: Tensor, columns: Tensor | None = None) -> Tensor:
        """`values[rows, columns]`. By default the columns count up the last axis of `rows`."""

    def arange(self, count: Any, like: Tensor) -> Tensor:
        """On the device of `like`."""

    def shape(self, values: Tensor) -> Sequence[Any]:
        """With a scalar tensor for each size that a graph does not know."""

    def reshape(self, values: Tensor, shape: Sequence[Any]) -> Tensor: ...

    def tanh(self, values: Tensor) -> Tensor: ...

    def log(self, values: Tensor) -> Tensor: ...

    def mean(self, rows: Tensor) -> Tensor: ...

    def total(self, values: Tensor) -> Tensor:
        """The sum of every element."""

    def any(self, flags: Tensor) -> Tensor:
        """Whether any element at all is true."""

    def where(self, condition: Tensor, chosen: Tensor | float, otherwise: Tensor | float) -> Tensor:
        """One of the two may be a number, which takes the dtype of the other."""

    def cast(self, values: Tensor, like: Tensor) -> Tensor: ...

    def widen(self, values: Tensor) -> Tensor:
        """In float32 at least."""


class Recurrence(Protocol):
    """What Keras's recurrent layers need to run in segments. `tensors` are all that one reads."""

    @property
    def takes_whole_segments(self) -> bool:
        """Whether `scan` gives `advance` a segment at a time, and calls it again in backward."""

    def trains(self, tensors: Sequence[Tensor], training: bool | None) -> bool:
        """Whether a backward pass may follow."""

    def has_cudnn(self, weights: Sequence[Tensor], is_masked: bool) -> bool:
        """Whether Keras would give cuDNN a layer whose settings suit it."""

    def obstacle(self, tensors: Sequence[Tensor]) -> str | None:
        """Why `scan` cannot serve this call."""

    def scan(
        self, cell: Any, advance: Advance, carry: Nest, context: Nest, columns: Named
    ) -> tuple[Nest, Named]: ...


class DecoderOpsMaker(Protocol):
    def __call__(
        self, step: Any, head: Any, mode: str, length: int | None, training: bool
    ) -> tuple[DecoderOps, bool]:
        """The ops, and whether the head's weights may be read in place of a call of it.

        `step` is None for a loss alone, and `length` is that of a segment.
        """
