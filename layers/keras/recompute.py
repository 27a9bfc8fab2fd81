"""One Keras layer under a plan of its own."""

import functools
from typing import Any

from slimskip.conversion.goals import check_goal
from slimskip.conversion.keras.conversion import Conversion
from slimskip.layers.checks import Mode, check_layer
from slimskip.layers.keras.dispatch import keras


@keras.saving.register_keras_serializable(package="slimskip")
class Recompute(keras.layers.Layer):
    """`layer`, with the same numbers in less memory. It takes and gives whatever `layer` does.

    Unlike under `keras.remat`, statistics move once, and backward sees forward's dropout masks.

    Args:
        mode: "lean" (least memory), "fast" (recomputes only what is nearly free) or "plain".
        max_bytes: instead of a mode, the most that the layer's forward and backward may take,
            or "auto" for a share of the free memory.
        bitwise: only recompute, so that no sum is taken in another order than in plain code.
    """

    def __init__(
        self,
        layer: Any,
        mode: Mode = "lean",
        *,
        max_bytes: int | str | None = None,
        bitwise: bool = False,
        **kwargs: Any,
    ) -> None:
        check_layer("`layer`", layer, keras.Layer, optional=False)
        goal = check_goal(mode, max_bytes, bitwise)
        # Keras reads the signature of `call`, to learn which masks and flags to pass.
        call = functools.partial(type(self).call, self)
        self.__dict__["call"] = functools.update_wrapper(call, layer.call, ("__doc__",), ())
        super().__init__(**{"dtype": layer.dtype_policy, **kwargs, "autocast": False})
        self.layer = layer
        self.mode, self.max_bytes, self.bitwise = goal.mode, goal.given_bytes, goal.bitwise
        self.supports_masking = True
        self._slimskip_state = Conversion(goal, is_part=True)
        if not kwargs.get("trainable", True):
            self.trainable = False  # only the setter reaches the layer

    def _slimskip_conversion(self) -> Conversion:
        self._slimskip_state.goal = check_goal(self.mode, self.max_bytes, self.bitwise)
        return self._slimskip_state

    def build(self, *shapes: Any, **named: Any) -> None:
        """Keras passes no shapes, and the layer then builds itself when it is called."""
        if (shapes or named) and not self.layer.built:
            self.layer.build(*shapes, **named)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self._slimskip_conversion().call(self, _call_layer, *args, **kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)

    def compute_output_shape(self, *shapes: Any, **named: Any) -> Any:
        return self.layer.compute_output_shape(*shapes, **named)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The layer's results already have their masks."""

    def get_build_config(self) -> None:
        """The layer's own config says how to build it."""

    def get_config(self) -> dict[str, Any]:
        own = {"mode": self.mode, "max_bytes": self.max_bytes}
        own |= {"bitwise": True} if self.bitwise else {}
        layer = keras.saving.serialize_keras_object(self.layer)
        return {**super().get_config(), "layer": layer, **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Recompute":
        return cls(**{**config, "layer": keras.saving.deserialize_keras_object(config["layer"])})


def _call_layer(wrapper: Recompute, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper.layer(*args, **kwargs)
