"""What the Keras skip layers share: choosing the primitives, building, and saving their layers."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from slimskip.backends.frameworks import SlimskipWarning
from slimskip.backends.protocol_skips import Shape, SkipOps, Store
from slimskip.layers.checks import Mode, check_mode
from slimskip.layers.keras.dispatch import keras, lean_backend
from slimskip.layers.skip_options import check_axis

# (ops, mode, inputs) -> outputs
Forward = Callable[[SkipOps, str, list[Any]], list[Any]]


class SkipLayer(keras.layers.Layer):
    """A layer made of the user's layers, which `parts` lists once each."""

    trainable: bool

    def __init__(self, layers: Iterable[Any], mode: Mode, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mode = check_mode(mode)
        self.parts = list({id(layer): layer for layer in layers if layer is not None}.values())
        if not self.trainable:
            self.trainable = False  # only the setter reaches the parts

    def _run(self, forward: Forward, inputs: Sequence[Any]) -> list[Any]:
        backend = lean_backend(self.mode)
        if backend and any(getattr(x, "_keras_mask", None) is not None for x in inputs):
            warnings.warn(
                f"`{self.name}` was given a Keras mask, so it runs in plain mode; pass "
                'mode="plain" to say so yourself.',
                SlimskipWarning,
                stacklevel=2,
            )
            backend = None
        if keras.backend.backend() == "torch":
            import torch

            from slimskip.backends.torch import skip_ops as on_torch

            # Keras finds shapes by calling a model on the meta device.
            mode = self.mode if backend and not inputs[0].is_meta else "plain"
            dtype = getattr(torch, self.compute_dtype)
            return on_torch.run_pass(
                lambda ops, mode: forward(ops, mode, list(inputs)), mode, dtype
            )
        if backend == "tensorflow":
            from slimskip.backends.tensorflow import skip_ops as on_tensorflow
            from slimskip.backends.tensorflow.replay import CannotReplay

            try:
                return on_tensorflow.run_pass(  # type: ignore[no-any-return]
                    lambda ops, values: forward(ops, self.mode, values),
                    self.parts,
                    [keras.ops.convert_to_tensor(x) for x in inputs],
                    self.compute_dtype,
                )
            except CannotReplay as obstacle:
                obstacle.warn()
        return forward(PlainOps(self.compute_dtype), "plain", list(inputs))

    def _trace(self, forward: Forward, inputs: Sequence[Any]) -> list[Any]:
        """Run on symbolic tensors or on shapes, which builds the parts."""
        symbolic = [
            keras.KerasTensor(x.shape, x.dtype)
            if isinstance(x, keras.KerasTensor)
            else keras.KerasTensor(tuple(x), self.compute_dtype)
            for x in inputs
        ]
        return forward(PlainOps(self.compute_dtype), "plain", symbolic)

    def _add_gate_logits(self, count: int) -> Any:
        if not count:
            return None
        with self._open_name_scope():
            return self.add_weight(
                shape=(count,),
                initializer="zeros",
                trainable=self.trainable,
                autocast=False,
                name="gate_logits",
            )

    def _as_gate(self, gate: Any) -> Any:
        return keras.ops.convert_to_tensor(gate, self.variable_dtype)

    def _indices(self) -> dict[int, int | None]:
        """Configs refer to `parts` by position, so a layer that is used twice stays one layer."""
        return {id(None): None} | {id(part): index for index, part in enumerate(self.parts)}

    def get_config(self) -> dict[str, Any]:
        parts = [keras.saving.serialize_keras_object(part) for part in self.parts]
        return {**super().get_config(), "mode": self.mode, "parts": parts}

    @staticmethod
    def _restore_parts(config: dict[str, Any]) -> dict[int | None, Any]:
        parts = map(keras.saving.deserialize_keras_object, config.pop("parts"))
        return {None: None, **dict(enumerate(parts))}


def channel_axis(axis: int | None) -> int:
    if axis is None:
        return -1 if keras.config.image_data_format() == "channels_last" else 1
    return check_axis(axis)


def is_shape(structure: Any) -> bool:
    """Whether Keras has passed one shape, and not a list or a dict of them."""
    if isinstance(structure, dict):
        return False
    return all(size is None or isinstance(size, int) for size in structure)


class PlainOps:
    """The skip primitives in ordinary Keras ops, for any backend and for symbolic tensors."""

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

    def store(self, axis: int, widths: list[int | None], reverse: bool, reread: bool) -> Store:
        return _ListStore(self, axis, widths, reverse)

    def scaled(self, term: Any, gate: Any) -> Any:
        self.shape(term)
        return self._cast(term) * self._cast(gate)

    gated = scaled

    def private(self, tensor: Any) -> Any:
        return tensor

    def concatenate(self, pieces: Sequence[Any], axis: int) -> Any:
        return keras.ops.concatenate([self._cast(piece) for piece in pieces], axis)

    def _cast(self, tensor: Any) -> Any:
        same = keras.backend.standardize_dtype(tensor.dtype) == self.dtype
        return tensor if same else keras.ops.cast(tensor, self.dtype)


class _ListStore:
    def __init__(self, ops: PlainOps, axis: int, widths: list[int | None], reverse: bool) -> None:
        self.ops, self.axis, self.widths, self.reverse = ops, axis, widths, reverse
        self.pieces: list[Any] = []

    def append(self, piece: Any) -> Any:
        self.pieces.append(piece)
        return piece

    def finish(self) -> Any:
        self.widths[:] = [piece.shape[self.axis] for piece in self.pieces]
        return self.ops.concatenate(self.pieces[::-1] if self.reverse else self.pieces, self.axis)
