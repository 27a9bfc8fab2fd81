"""Any layers, connected densely or as a chain, with their outputs concatenated once."""

from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

from slimskip.backends.algorithms.skips import Concatenation, run_concat
from slimskip.backends.protocols.skips import SkipOps
from slimskip.layers.checks import Mode, check_choice, check_flag
from slimskip.layers.keras.dispatch import keras
from slimskip.layers.keras.skip_base import SkipLayer, channel_axis, is_shape
from slimskip.layers.keras.user_layers import describe
from slimskip.layers.skip_options import CONNECTS, Connect, check_layers


@keras.saving.register_keras_serializable(package="slimskip")
class SkipConcat(SkipLayer):
    """The concatenation of the input and of every layer's output.

    Args:
        layers: layers that take one tensor and return one.
        connect: "dense" gives each layer everything so far; "chain" gives it the last output.
        keep_input: whether the input is part of the result.
        new_first: whether new features go before the old ones, in the result and in what the
            layers read.
        axis: the axis to concatenate along; by default the channels of Keras's data format.
        mode: "lean" keeps only the result. "fast" recomputes less on torch, and is the same on
            TensorFlow. "plain" uses ordinary ops.
    """

    def __init__(
        self,
        layers: Iterable[Any],
        *,
        connect: Connect = "dense",
        keep_input: bool = True,
        new_first: bool = False,
        axis: int | None = None,
        mode: Mode = "lean",
        **kwargs: Any,
    ) -> None:
        layers = check_layers("layers", layers, keras.Layer, optional=False)
        super().__init__(layers, mode, **kwargs)
        self.connect = check_choice("connect", connect, CONNECTS)
        self.keep_input = check_flag("keep_input", keep_input)
        self.new_first = check_flag("new_first", new_first)
        self.axis = channel_axis(axis)
        # In a namespace, Keras neither tracks nor saves these lists a second time.
        self._chain = SimpleNamespace(layers=layers, widths=[])

    def _forward(self, training: bool | None, ops: SkipOps, mode: str, inputs: list[Any]) -> Any:
        options = Concatenation(self.connect == "dense", self.keep_input, self.new_first, self.axis)
        described = [describe(layer, training) for layer in self._chain.layers]
        return [run_concat(ops, mode, options, described, self._chain.widths, inputs[0])]

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)

    def compute_output_shape(self, input_shape: Any) -> Any:
        if not is_shape(input_shape):
            raise TypeError(f"SkipConcat takes one tensor. Received: {type(input_shape).__name__}")
        return self._trace(partial(self._forward, None), [input_shape])[0].shape

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self._run(partial(self._forward, training), [inputs])[0]

    def get_config(self) -> dict[str, Any]:
        indices = self._indices()
        return {
            **super().get_config(),
            "layers": [indices[id(layer)] for layer in self._chain.layers],
            "connect": self.connect,
            "keep_input": self.keep_input,
            "new_first": self.new_first,
            "axis": self.axis,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SkipConcat":
        config = dict(config)
        parts = cls._restore_parts(config)
        return cls([parts[index] for index in config.pop("layers")], **config)
