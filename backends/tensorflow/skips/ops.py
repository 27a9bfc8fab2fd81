"""The skip primitives in TensorFlow: ordinary ops, in regions that backward makes again."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.keras.skips import PlainOps
from slimskip.backends.kernels.runtime.launch import Runner
from slimskip.backends.protocols.skips import Collector
from slimskip.backends.protocols.types import Shape, Tensor
from slimskip.backends.tensorflow.internals import eagerly, pause_tape
from slimskip.backends.tensorflow.regions.marks import Regions
from slimskip.backends.tensorflow.regions.traced import OwnOp, TracedRegions
from slimskip.backends.tensorflow.skips import gate_kernels
from slimskip.backends.tensorflow.skips.fold_ops import FoldArithmetic
from slimskip.backends.tensorflow.tensors import differentiable


class LeanOps(FoldArithmetic, PlainOps):
    """Merged values are cast to `dtype`."""

    def __init__(self, regions: Regions, dtype: str) -> None:
        super().__init__(dtype)
        self.regions = regions

    def shape(self, value: Tensor) -> Shape | None:
        return None if tf.is_tensor(value) and value.shape.rank is None else super().shape(value)

    def recompute(
        self, function: Callable[..., Any], layers: Sequence[Any], *inputs: Tensor
    ) -> Any:
        with self.regions.region():
            return self.done(function(*map(self.regions.wait_for_done, inputs)))

    # Keeping would leave a block's activations to the end of backward, for little gain in time.
    keep = recompute

    def forget(
        self, function: Callable[..., Tensor], layers: Sequence[Any], *inputs: Tensor
    ) -> Tensor:
        return self.regions.recompute(function, *inputs)

    def done(self, result: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(self.regions.signal_done(result))
        return self.regions.signal_done([result])[0]

    def total(self, terms: Iterable[tuple[Tensor, Tensor | None]]) -> Tensor:
        total = None
        for term, gate in terms:
            if gate is not None and self._runner:  # without kernels, `gated` has applied the gate
                given = () if total is None else (total,)
                total = self._apply(gate_kernels.addition(self._runner), term, gate, *given)
            else:
                total = self._cast(term) if total is None else total + self._cast(term)
            total = self.done(total)
            del term  # or it would live while the next one is computed
        return total

    def gated(self, term: Tensor, gate: Tensor) -> Tensor:
        if self._runner is None:
            return self.scaled(term, gate)
        self.shape(term)
        return self._apply(gate_kernels.gating(self._runner), self._cast(term), gate)

    @functools.cached_property
    def _runner(self) -> Runner | None:
        return gate_kernels.FAMILY.runner(tf.zeros((), self.dtype))

    def _apply(self, own: OwnOp, *inputs: Tensor) -> Tensor:
        assert isinstance(self.regions, TracedRegions)  # kernels run only under XLA
        return self.regions.apply(own, *inputs)

    def collector(
        self, axis: int, widths: list[int | None], reverse: bool, reread: bool
    ) -> Collector:
        return _Collector(self, axis, reverse, reread)

    def can_fold(self, value: Tensor) -> bool:
        return bool(value.dtype.is_floating)

    def derive(self, layer: Any, x: Tensor) -> Tensor:
        result = self.recompute(layer, [layer], x)
        self.regions.never_keep(result)
        return result


class _Collector:
    """A list of pieces and one `concat`: no write in place works in eager, graph and XLA alike."""

    def __init__(self, ops: LeanOps, axis: int, reverse: bool, reread: bool) -> None:
        self.ops, self.axis, self.reverse, self.reread = ops, axis, reverse, reread
        self.pieces: list[Tensor] = []

    def append(self, piece: Tensor) -> Tensor:
        self.pieces.append(piece)
        return piece

    def finish(self) -> Tensor:
        pieces = self.pieces[::-1] if self.reverse else self.pieces
        result = self.ops.done(self.ops.concatenate(pieces, self.axis))
        if self.reread and differentiable(result):
            self._keep_result_only(result, pieces)
        return result

    def _keep_result_only(self, result: Tensor, pieces: list[Tensor]) -> None:
        leading = (slice(None),) * (self.axis % result.shape.rank)
        start, exact, cuts = 0, [], []
        for piece in pieces:
            stop = start + (piece.shape[self.axis] or tf.shape(piece)[self.axis])
            if piece.dtype == result.dtype:
                exact.append(piece)
                cuts.append(functools.partial(_cut, (*leading, slice(start, stop)), piece.shape))
            start = stop
        self.ops.regions.keep_instead(result, exact, cuts)


def _cut(where: tuple[slice, ...], shape: Any, whole: Tensor) -> Tensor:
    place = contextlib.nullcontext() if tf.is_symbolic_tensor(whole) else eagerly()
    with place, pause_tape():
        piece = whole[where]
    piece.set_shape(shape)
    return piece
