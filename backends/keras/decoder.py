"""The plain decoder in `keras.ops`, for a backend that has no decoder of its own.

The loops run in Python, and values cannot be checked, as they may be abstract.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
from keras import ops

from slimskip.backends.algorithms import nests, segments, step_checks
from slimskip.backends.protocols.decoder import Advance, Named
from slimskip.backends.protocols.types import Nest, Tensor


class ListStepBuffer(step_checks.StepList):
    def write(self, step: Any, value: Tensor) -> Self:
        self._slots[self._check_write(step, value)] = value
        return self

    def stack(self) -> Tensor:
        return ops.stack(self._in_order(), self._axis)


class PlainDecoderOps:
    """Lacks the `head_` primitives, which the plain mode never calls."""

    scans_in_place = loops_on_values = False

    def made_by_softmax(self, outputs: Tensor) -> None:
        return None

    def scan(
        self: Any, advance: Advance, carry: Nest, context: Nest, columns: Named, *, calls_head: bool
    ) -> tuple[Nest, Named]:
        return segments.scan(self, advance, carry, context, columns)

    def repeat_while(
        self, condition: Callable[[Nest], Tensor], body: Callable[[Nest], Nest], carry: Nest
    ) -> Nest:
        while condition(carry):
            carry = body(carry)
        return carry

    def new_buffer(self, steps: int) -> ListStepBuffer:
        return ListStepBuffer(steps, 1, "plain")

    def flatten(self, nest: Nest) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Nest]]:
        pack = functools.partial(keras.tree.pack_sequence_as, nest)
        return nests.split(keras.tree.flatten(nest), ops.is_tensor, pack)

    def require_all(self, holds: Tensor, values: Tensor, message: str) -> Tensor:
        return ops.where(ops.all(holds), 0.0, float("nan"))

    def without_gradients(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def argmax(self, logits: Tensor, like: Tensor) -> Tensor:
        return self.cast(ops.argmax(logits, -1), like)

    def pick(self, rows: Tensor, indices: Tensor) -> Tensor:
        return ops.take_along_axis(rows, indices[:, None], -1)[:, 0]

    def take(self, values: Tensor, rows: Tensor) -> Tensor:
        return ops.take(values, rows, 0)

    def along(self, values: Tensor, rows: Tensor, columns: Tensor | None = None) -> Tensor:
        columns = ops.arange(rows.shape[-1]) if columns is None else columns
        flat = ops.reshape(values, [-1, *values.shape[2:]])
        return self.take(flat, rows * values.shape[1] + self.cast(columns, rows))

    def arange(self, count: int, like: Tensor) -> Tensor:
        return ops.arange(count)

    def mean(self, rows: Tensor) -> Tensor:
        return ops.mean(rows, -1)

    def where(self, condition: Tensor, chosen: Tensor | float, otherwise: Tensor | float) -> Tensor:
        like = chosen if ops.is_tensor(chosen) else otherwise
        return ops.where(condition, self.cast(chosen, like), self.cast(otherwise, like))

    def cast(self, values: Tensor, like: Tensor) -> Tensor:
        return ops.cast(values, like.dtype)

    def widen(self, values: Tensor) -> Tensor:
        wide = keras.backend.standardize_dtype(values.dtype) == "float64"
        return values if wide else ops.cast(values, "float32")

    log_softmax = staticmethod(ops.log_softmax)
    leaves = staticmethod(keras.tree.flatten)
    top_k = staticmethod(ops.top_k)
    shape = staticmethod(ops.shape)
    reshape = staticmethod(ops.reshape)
    tanh = staticmethod(ops.tanh)
    log = staticmethod(ops.log)
    total = staticmethod(ops.sum)
    any = staticmethod(ops.any)
