"""The primitives that the chunked loss needs from a framework."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from slimskip.backends.protocols.types import Tensor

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

    def tanh(self, values: Tensor) -> Tensor: ...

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


class CompiledHeads(Protocol):
    """What `convert` needs to chunk a head within Keras's own step."""

    def chunk_rows(self, classes: int, width: int, is_fast: bool) -> int: ...

    def gradient_at(self, function: Callable[[Tensor], Tensor], point: Tensor) -> Tensor: ...

    def losses_and_predictions(
        self,
        features: Tensor,
        head: Any,
        targets: Tensor,
        scales: Tensor | None,
        smoothing: float,
        cap: float | None,
        *,
        training: bool,
        is_fast: bool,
        predicts: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """`DecoderOps.head_losses` and, if it `predicts`, from the same pass the best classes."""


class RowOps(ChunkOps, Protocol):
    """What a chain of any row-wise ops needs besides. The framework differentiates each chunk."""

    def tracking(self) -> AbstractContextManager[object]: ...

    def tracked(self, tensor: Tensor) -> Tensor: ...

    def untracked(self, tensor: Tensor, copy: bool) -> Tensor: ...

    def gradients(
        self, result: Tensor, upstream: Tensor, leaves: Sequence[Tensor]
    ) -> Sequence[Tensor | None]: ...

    def product(
        self, total: Tensor | None, is_read: bool, rows: Tensor, weight: Tensor, bias: Tensor = None
    ) -> Tensor:
        """rows · weight + bias, whose backward adds the weight's gradient to `total`.

        Unless it `is_read`, the result need have only the right shape.
        """

    def put_rows(self, whole: Tensor | None, count: int, part: slice, chunk: Tensor) -> Tensor:
        """`whole` with `chunk` in it. The first call makes it, with `count` rows."""
