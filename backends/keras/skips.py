"""The skip primitives in ordinary Keras ops: for any backend, and for symbolic tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from slimskip.backends.frameworks import framework_of
from slimskip.backends.keras.internals import mask_of, set_mask
from slimskip.backends.protocols.skips import Collector
from slimskip.backends.protocols.types import Shape


def has_mask(tensors: Iterable[Any]) -> bool:
    return any(mask_of(tensor) is not None for tensor in tensors)


class WithMasks:
    """A backend's primitives, whose copies of a tensor get its Keras mask."""

    def __init__(self, ops: Any) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def private(self, tensor: Any) -> Any:
        copy = self._ops.private(tensor)
        set_mask(copy, mask_of(tensor))
        return copy

    def total(self, terms: Iterable[tuple[Any, Any]]) -> Any:
        masks = []

        def noted(pair: tuple[Any, Any]) -> tuple[Any, Any]:
            masks.append(mask_of(pair[0]))
            return pair

        total = self._ops.total(map(noted, terms))
        if len(masks) == 1:
            set_mask(total, masks[0])
        return total


class PlainOps:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def shape(self, value: Any) -> Shape | None:
        if not isinstance(value, keras.KerasTensor) and not keras.ops.is_tensor(value):
            raise TypeError(f"A layer must return one tensor. Received: {type(value).__name__}")
        return tuple(size if isinstance(size, int) else None for size in value.shape)

    def keep(self, function: Callable[..., Any], layers: Sequence[Any], *inputs: Any) -> Any:
        return function(*inputs)

    recompute = forget = keep

    def total(self, terms: Iterable[tuple[Any, Any]]) -> Any:
        total = None
        for term, _ in terms:
            total = self._cast(term) if total is None else total + self._cast(term)
        return total

    def collector(
        self, axis: int, widths: list[int | None], reverse: bool, reread: bool
    ) -> Collector:
        return _ListCollector(self, axis, widths, reverse)

    def scaled(self, term: Any, gate: Any) -> Any:
        self.shape(term)
        return self._cast(term) * self._cast(gate)

    gated = scaled

    def private(self, tensor: Any) -> Any:
        return tensor.clone() if framework_of(tensor) == "torch" else tensor  # no other can change

    def concatenate(self, pieces: Sequence[Any], axis: int) -> Any:
        return keras.ops.concatenate([self._cast(piece) for piece in pieces], axis)

    def _cast(self, tensor: Any) -> Any:
        same = keras.backend.standardize_dtype(tensor.dtype) == self.dtype
        return tensor if same else keras.ops.cast(tensor, self.dtype)


class _ListCollector:
    def __init__(self, ops: PlainOps, axis: int, widths: list[int | None], reverse: bool) -> None:
        self.ops, self.axis, self.widths, self.reverse = ops, axis, widths, reverse
        self.pieces: list[Any] = []

    def append(self, piece: Any) -> Any:
        self.pieces.append(piece)
        return piece

    def finish(self) -> Any:
        self.widths[:] = [piece.shape[self.axis] for piece in self.pieces]
        return self.ops.concatenate(self.pieces[::-1] if self.reverse else self.pieces, self.axis)
