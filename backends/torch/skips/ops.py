"""The skip primitives in torch, for torch modules and for Keras layers."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from slimskip.backends.protocols.skips import Collector, Fold, SkipOps
from slimskip.backends.protocols.types import Shape
from slimskip.backends.torch.dtypes import cast, compute_dtype, statistics_dtype
from slimskip.backends.torch.guards import exporting, uncompiled, usable_mode
from slimskip.backends.torch.replay import functions
from slimskip.backends.torch.replay.regions import Recomputer
from slimskip.backends.torch.replay.rereading import seal_for_backward
from slimskip.backends.torch.replay.watching.tape import active_tape
from slimskip.backends.torch.skips import gates
from slimskip.backends.torch.skips.collectors import BufferCollector, ListCollector
from slimskip.backends.torch.skips.fold_ops import Moments, OutputMoments, Projection

Result = TypeVar("Result")


def run_pass(
    forward: Callable[[SkipOps, str], Result], mode: str, dtype: torch.dtype | None = None
) -> Result:
    """Call `forward(ops, mode)`. `dtype`, if given, is what merged values are cast to."""
    if usable_mode(mode, "A skip layer") == "plain":
        return forward(PlainOps(dtype), "plain")
    if torch.compiler.is_compiling():
        return uncompiled(run_pass)(forward, mode, dtype)
    ops = LeanOps(dtype)
    try:
        return forward(ops, mode)
    finally:
        ops.recomputer.close()


class PlainOps:
    def __init__(self, dtype: torch.dtype | None) -> None:
        self.dtype = dtype
        self.tracing = exporting()

    def shape(self, value: Any) -> Shape | None:
        if isinstance(value, Tensor):
            return None if self.tracing else tuple(value.shape)
        if isinstance(value, torch.fx.Proxy):
            return None
        raise TypeError(f"A layer must return one tensor. Received: {type(value).__name__}")

    def keep(self, function: Callable[..., Any], layers: Sequence[Any], *inputs: Tensor) -> Any:
        return function(*inputs)

    recompute = forget = keep

    def total(self, terms: Iterable[tuple[Tensor, Tensor | None]]) -> Tensor:
        total, count = None, 0
        for term, _ in terms:
            total = self._cast(term) if total is None else total + self._cast(term)
            count += 1
        assert total is not None
        return total.clone() if count == 1 else total

    def collector(
        self, axis: int, widths: list[int | None], reverse: bool, reread: bool
    ) -> Collector:
        return ListCollector(axis, reverse, self.dtype)

    def scaled(self, term: Tensor, gate: Tensor) -> Tensor:
        self.shape(term)
        return term * gate

    gated = scaled

    def private(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def concatenate(self, pieces: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat([self._cast(piece) for piece in pieces], axis)

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor if self.dtype is None else tensor.to(self.dtype)


class LeanOps(PlainOps):
    def __init__(self, dtype: torch.dtype | None) -> None:
        super().__init__(dtype)
        self.recomputer = Recomputer()
        self._sealed: dict[int, weakref.ref[Tensor]] = {}  # sources, which many edges read

    def recompute(
        self, function: Callable[..., Any], layers: Sequence[Any], *inputs: Tensor
    ) -> Any:
        return self.recomputer(function, layers, *inputs)

    forget = recompute

    def total(self, terms: Iterable[tuple[Tensor, Tensor | None]]) -> Tensor:
        total = None
        for term, gate in terms:
            total = gates.accumulate(total, self._cast(term), gate)
            del term  # or it would live while the next one is computed
        assert total is not None
        return total

    def collector(
        self, axis: int, widths: list[int | None], reverse: bool, reread: bool
    ) -> Collector:
        if active_tape():  # the pieces can be made again one by one, and a buffer could not
            return super().collector(axis, widths, reverse, reread)
        on_write = self.recomputer.replace if reread and torch.is_grad_enabled() else None
        return BufferCollector(axis, reverse, self.dtype, widths, on_write)

    def gated(self, term: Tensor, gate: Tensor) -> Tensor:
        self.shape(term)
        return functions.apply(gates.Gated, term, gate)  # type: ignore[no-any-return]

    def can_fold(self, value: Tensor) -> bool:
        return type(value) is Tensor and value.is_floating_point() and not value.is_meta

    def derive(self, layer: Any, x: Tensor) -> Tensor:
        return self.recomputer.derive(layer, x)

    def moments(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        mean, covariance = functions.apply(Moments, x, axis)
        self._seal(covariance, x)
        return mean, covariance

    def widened(self, tensor: Tensor, like: Tensor) -> Tensor:
        return cast(tensor, statistics_dtype(like.dtype))

    def ones(self, count: int, like: Tensor) -> Tensor:
        return like.new_ones(count, dtype=statistics_dtype(like.dtype))

    def output_moments(
        self, matrix: Tensor, mean: Tensor, covariance: Tensor
    ) -> tuple[Tensor, Tensor]:
        return functions.apply(OutputMoments, matrix, mean, covariance)  # type: ignore[no-any-return]

    def project(
        self,
        fold: Fold,
        x: Tensor,
        matrix: Tensor,
        scale: Tensor,
        offset: Tensor,
        centre: Tensor | None = None,
    ) -> Tensor:
        dtype = compute_dtype(x, getattr(torch, fold.dtype) if fold.dtype else None)
        layout = fold.axis, fold.channels_last
        result: Tensor = functions.apply(
            Projection, x, centre, matrix, scale, offset, *layout, dtype
        )
        self._seal(result, x, matrix)
        return result

    def _seal(self, result: Tensor, source: Tensor, *weights: Tensor) -> None:
        """Have backward check that `source` and `weights` have not changed since now.

        Each source is checked once, by its first reader, whose backward runs last.
        """
        is_new = id(source) not in self._sealed or self._sealed[id(source)]() is not source
        if result.requires_grad:
            self._sealed[id(source)] = weakref.ref(source)
            seal_for_backward(result, "a skip layer's adapter", weights, [source] * is_new)
