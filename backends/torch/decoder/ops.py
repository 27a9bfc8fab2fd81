"""The decoder's primitives in torch."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.algorithms import nests, segments
from slimskip.backends.protocols.decoder import Advance, Named
from slimskip.backends.protocols.types import Nest
from slimskip.backends.torch import internals
from slimskip.backends.torch.decoder.step_buffer import StepBufferBase
from slimskip.backends.torch.dtypes import statistics_dtype
from slimskip.backends.torch.guards import is_intercepted, is_ordinary, traced
from slimskip.backends.torch.loss import head_ops
from slimskip.backends.torch.replay.regions import Recomputer
from slimskip.backends.torch.replay.watching.collector import CollectorAtRest

# Autograd's nodes, by the start of their names.
_IS_SOFTMAX = {"Softmax": True, "LogSoftmax": False, "Addmm": False}
_KEEP_VALUES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Clone", "ToCopy", "Alias"}


def flatten(nest: Nest) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Nest]]:
    leaves, structure = internals.tree_flatten(nest)
    return nests.split(leaves, torch.is_tensor, lambda x: internals.tree_unflatten(x, structure))


@dataclass(frozen=True)
class TorchDecoderOps:
    step: nn.Module | None
    head: nn.Module | None
    mode: str
    segment_steps: int | None
    scans_in_place: bool = True

    @property
    def loops_on_values(self) -> bool:
        return not traced()

    def made_by_softmax(self, outputs: Tensor) -> bool | None:
        node = None if traced() else outputs.grad_fn
        while node and (kind := node.name().partition("Backward")[0]) in _KEEP_VALUES:
            node = node.next_functions[0][0]
        return _IS_SOFTMAX.get(kind) if node else None

    def scan(
        self, advance: Advance, carry: Nest, context: Nest, columns: Named, *, calls_head: bool
    ) -> tuple[Nest, Named]:
        recomputes = segments.recomputes(self.mode, self.step)
        if not recomputes or not torch.is_grad_enabled() or columns["tokens"].is_meta:
            return segments.scan(self, advance, carry, context, columns)
        layers = [x for x in (self.step, self.head if calls_head else None) if x is not None]
        recomputer = Recomputer()

        def replayed(segment: Callable[..., Any], *tensors: Tensor) -> Any:
            return recomputer(segment, layers, *tensors)

        # Autograd cannot keep a tensor that was made under `inference_mode`.
        columns = {name: x.clone() if x.is_inference() else x for name, x in columns.items()}
        with CollectorAtRest(layers[0]), contextlib.closing(recomputer):
            length = self.segment_steps
            return segments.scan(self, advance, carry, context, columns, replayed, length)

    def repeat_while(
        self, condition: Callable[[Nest], Any], body: Callable[[Nest], Nest], carry: Nest
    ) -> Nest:
        # A meta tensor has no value to stop on; one step has already given the shapes.
        while not getattr(more := condition(carry), "is_meta", False) and more:
            carry = body(carry)
        return carry

    def new_buffer(self, steps: int) -> StepBufferBase:
        return StepBufferBase(steps, 1, self.mode)

    def without_gradients(self) -> contextlib.AbstractContextManager[object]:
        return torch.no_grad()

    flatten = staticmethod(flatten)
    leaves = staticmethod(internals.tree_leaves)
    top_k = staticmethod(torch.topk)
    reshape = staticmethod(torch.reshape)
    tanh = staticmethod(torch.tanh)
    log = staticmethod(torch.log)
    total = staticmethod(torch.sum)
    any = staticmethod(torch.any)
    head_logits = staticmethod(head_ops.head_logits)
    head_predictions = staticmethod(head_ops.head_predictions)
    head_log_probs = staticmethod(head_ops.head_log_probs)

    def head_losses(self, *given: Any) -> Tensor:
        return head_ops.head_losses(*given, is_fast=self.mode == "fast")  # type: ignore[misc]

    def require_all(self, holds: Tensor, values: Tensor, message: str) -> Tensor:
        if traced() or holds.is_meta:
            return torch.where(holds.all(), 0.0, torch.nan)
        if not holds.all():
            raise ValueError(f"{message} {values[~holds][0].item()}")
        return torch.zeros((), device=holds.device)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def argmax(self, logits: Tensor, like: Tensor) -> Tensor:
        return logits.detach().argmax(-1).to(like.dtype)

    def pick(self, rows: Tensor, indices: Tensor) -> Tensor:
        return rows.gather(-1, indices.long()[..., None])[..., 0]

    def take(self, values: Tensor, rows: Tensor) -> Tensor:
        return values[rows.long()]

    def along(self, values: Tensor, rows: Tensor, columns: Tensor | None = None) -> Tensor:
        columns = self.arange(rows.shape[-1], rows) if columns is None else columns
        return values[rows.long(), columns.long()]

    def arange(self, count: int, like: Tensor) -> Tensor:
        return torch.arange(count, device=like.device)

    def shape(self, values: Tensor) -> Sequence[int]:
        return values.shape

    def mean(self, rows: Tensor) -> Tensor:
        return rows.mean(-1)

    def where(self, condition: Tensor, chosen: Tensor | float, otherwise: Tensor | float) -> Tensor:
        return torch.where(condition, chosen, otherwise)

    def cast(self, values: Tensor, like: Tensor) -> Tensor:
        return values.to(like.dtype)

    def widen(self, values: Tensor) -> Tensor:
        return values.to(statistics_dtype(values.dtype))


def can_read_weights(head: nn.Module) -> bool:
    """Whether nothing but its class decides what a call of the head does with its weights."""
    hooked = is_intercepted(head) or internals.has_global_hooks()
    return not hooked and all(map(is_ordinary, head.parameters()))
