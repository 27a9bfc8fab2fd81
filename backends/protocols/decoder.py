"""The primitives that the decoder and its loss need from a framework."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

Tensor = Any
Nest = Any
Named = dict[str, Nest]

# advance(carry, context, column, prediction) -> (carry, outputs). `column` holds one step of each
# input. A replay passes the `prediction` of the first run, so that no near tie can fall otherwise.
Advance = Callable[[Nest, Nest, Named, Tensor | None], tuple[Nest, Named]]
ChunkBody = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]


class ChunkOps(Protocol):
    """Row-wise work on one chunk of logits. None of it is differentiated by the framework."""

    def fold_chunks(
        self, body: ChunkBody, arrays: Sequence[Tensor], totals: Sequence[Tensor], head: Any
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Run `body(chunks, totals) -> (outputs, totals)` over the rows; join the outputs.

        A chunk is sized for the logits of `head`. The last may be filled up with zeros.
        """

    def linear(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """features [..., width] · weight [classes, width]ᵀ + bias."""

    def matmul(self, left: Tensor, right: Tensor) -> Tensor: ...

    def softmax_loss(
        self, logits: Tensor, targets: Tensor, scales: Tensor | None, smoothing: float
    ) -> tuple[Tensor, Tensor | None]:
        """Each row's cross-entropy and, given `scales`, the gradient of Σ scale·loss.

        Consumes `logits`. A row with a negative target has a loss of 0, and needs a scale of 0.
        """

    def log_softmax_gradient(self, log_probs: Tensor, gradient: Tensor, like: Tensor) -> Tensor:
        """The gradient of the logits, in the dtype of `like`."""

    def add_outer(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """total + leftᵀ·right. Consumes `total`, whose dtype may be the wider."""

    def accumulator(self, like: Tensor) -> Tensor:
        """Zeros shaped as `like`, in float32 at least."""

    def row_total(self, rows: Tensor) -> Tensor:
        """The sum over axis 0, in float32 at least."""


class DecoderOps(Protocol):
    """Differentiable operations. Reductions without an axis in their name work on the last."""

    @property
    def scans_in_place(self) -> bool:
        """Whether `scan` writes each step straight into its result, with no copy at the end."""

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

    def head_logits(self, features: Tensor, head: Any) -> Tensor: ...

    def head_losses(
        self, features: Tensor, head: Any, targets: Tensor, scales: Tensor | None, smoothing: float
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

    def kth_largest(self, rows: Tensor, k: int) -> Tensor:
        """Keeps the last axis, with a size of 1."""

    def mean(self, rows: Tensor) -> Tensor: ...

    def total(self, values: Tensor) -> Tensor:
        """The sum of every element."""

    def any(self, flags: Tensor) -> Tensor:
        """Whether any element at all is true."""

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor: ...

    def cast(self, values: Tensor, like: Tensor) -> Tensor: ...

    def widen(self, values: Tensor) -> Tensor:
        """In float32 at least."""
