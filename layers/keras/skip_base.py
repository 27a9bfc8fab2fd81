"""What the Keras skip layers share: choosing the primitives, building, and saving their layers."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, cast

from slimskip.backends.algorithms.step_checks import as_integer
from slimskip.backends.keras import internals
from slimskip.backends.keras.skips import PlainOps, WithMasks
from slimskip.backends.protocols.skips import SkipOps, SkipPass
from slimskip.layers.checks import Mode, check_mode
from slimskip.layers.keras.dispatch import backend, keras, runs_lean


class SkipLayer(keras.layers.Layer):
    """A layer made of the user's layers, which `parts` lists once each."""

    trainable: bool

    def __init__(self, layers: Iterable[Any], mode: Mode, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mode = check_mode(mode)
        self.parts = list({id(layer): layer for layer in layers if layer is not None}.values())
        if not self.trainable:
            self.trainable = False  # only the setter reaches the parts

    def _run(self, forward: SkipPass, inputs: list[Any]) -> list[Any]:
        mode, outputs = self.mode if runs_lean(self.mode, "skips") else "plain", None
        forward = partial(_with_masks, forward)
        if backend.skips:
            outputs = backend.skips(forward, mode, self.parts, inputs, self.compute_dtype)
        return outputs or forward(PlainOps(self.compute_dtype), "plain", inputs)

    def _trace(self, forward: SkipPass, inputs: Sequence[Any]) -> list[Any]:
        """Run on symbolic tensors or on shapes, which builds the parts."""
        symbolic = [
            keras.KerasTensor(x.shape, x.dtype)
            if isinstance(x, keras.KerasTensor)
            else keras.KerasTensor(tuple(x), self.compute_dtype)
            for x in inputs
        ]
        return _with_masks(forward, PlainOps(self.compute_dtype), "plain", symbolic)

    def _add_gate_logits(self, count: int) -> Any:
        if not count:
            return None
        with internals.name_scope(self):
            return self.add_weight(
                shape=(count,),
                initializer="zeros",
                trainable=self.trainable,
                autocast=False,
                name="gate_logits",
            )

    def _as_gate(self, gate: Any) -> Any:
        if isinstance(gate, int | float):  # a copy would wait for a GPU
            return keras.ops.ones((), self.variable_dtype) * float(gate)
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


def _with_masks(forward: SkipPass, ops: Any, mode: str, inputs: list[Any]) -> list[Any]:
    return forward(cast(SkipOps, WithMasks(ops)), mode, inputs)


def channel_axis(axis: int | None) -> int:
    if axis is None:
        return -1 if keras.config.image_data_format() == "channels_last" else 1
    return as_integer("axis", axis)


def is_shape(structure: Any) -> bool:
    """Whether Keras has passed one shape, and not a list or a dict of them."""
    if isinstance(structure, dict):
        return False
    return all(size is None or isinstance(size, int) for size in structure)
