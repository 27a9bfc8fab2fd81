"""What the Keras skip layers share: choosing the primitives, building, and saving their layers."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from slimskip.backends.frameworks import SlimskipWarning
from slimskip.backends.keras.skips import PlainOps, has_mask
from slimskip.backends.protocols.skips import SkipOps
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
        self._makes_masks = False
        if not self.trainable:
            self.trainable = False  # only the setter reaches the parts

    def _run(self, forward: Forward, inputs: Sequence[Any]) -> list[Any]:
        backend = lean_backend(self.mode)
        # A mask hangs on a tensor object, which a second run would not get back.
        if self._makes_masks or has_mask(inputs):
            if backend:
                warnings.warn(
                    f"A Keras mask passes through `{self.name}`, so it runs in plain mode; pass "
                    'mode="plain" to say so yourself.',
                    SlimskipWarning,
                    stacklevel=2,
                )
        elif keras.backend.backend() == "torch":
            import torch

            from slimskip.backends.torch.skips import ops as on_torch

            # Keras finds shapes by calling a model on the meta device.
            mode = self.mode if backend and not inputs[0].is_meta else "plain"
            dtype = getattr(torch, self.compute_dtype)
            return on_torch.run_pass(
                lambda ops, mode: forward(ops, mode, list(inputs)), mode, dtype
            )
        elif backend == "tensorflow":
            from slimskip.backends.tensorflow.replay.checks import CannotReplay
            from slimskip.backends.tensorflow.skips import ops as on_tensorflow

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
        """Run on symbolic tensors or on shapes, which builds the parts and finds their masks."""
        symbolic = [
            keras.KerasTensor(x.shape, x.dtype)
            if isinstance(x, keras.KerasTensor)
            else keras.KerasTensor(tuple(x), self.compute_dtype)
            for x in inputs
        ]
        ops = PlainOps(self.compute_dtype)
        outputs = forward(ops, "plain", symbolic)
        self._makes_masks = ops.passed_mask or has_mask(outputs)
        return outputs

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
        if isinstance(gate, int | float) and keras.backend.backend() == "torch":
            return keras.ops.ones((), self.variable_dtype) * gate  # a copy would wait for a GPU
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
