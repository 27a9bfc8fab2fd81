"""`DenseBlock` and `Transition` for Keras.

Saved files name weights by the classes and attributes of the sublayers, so those are fixed.
"""

import functools
import random
from collections.abc import Sequence
from typing import Any

from slimskip.backends.keras.internals import flatten_layers
from slimskip.backends.protocols.types import Shape, Tensor
from slimskip.layers import dense_options as options
from slimskip.layers.checks import Mode, check_choice, check_count, check_mode, check_number
from slimskip.layers.keras import fused, stock
from slimskip.layers.keras.dispatch import backend, keras, runs_lean, supports


def _can_fuse(owner: Any) -> bool:
    inner = flatten_layers(owner, include_self=False)
    return not any(stock.alteration(layer, reads_lora=True) for layer in inner)


def _run(lean: bool, call: Any, layers: Sequence[Any], *inputs: Tensor) -> Tensor:
    recompute = backend.recompute if lean and supports("recompute") else None
    return recompute(call, layers, *inputs) if recompute else call(*inputs)


def _call_on_concatenation(layer: Any, axis: int, training: bool, *features: Tensor) -> Tensor:
    return layer(keras.ops.concatenate(features, axis), training=training)


class Stage(keras.layers.Layer):
    """Norm, activation and convolution, with the settings of the layer that owns them."""

    def __init__(self, owner: "_DenseBase", filters: int, name: str, **window: Any) -> None:
        shared = {"dtype": owner.dtype_policy, "trainable": owner.trainable}
        super().__init__(name=name, **shared)
        self.slope = owner.slope
        self.norm = None
        if owner.norm is not None:
            axis = fused.channel_axis(owner)
            self.norm = keras.layers.BatchNormalization(
                axis, owner.momentum, owner.epsilon, name="norm", **shared
            )
        self.conv = stock.CONVOLUTIONS[owner.spatial_dims - 1](
            filters,
            **({"kernel_size": 1} | window),
            padding="same",
            data_format=owner.data_format,
            use_bias=owner.use_bias,
            # A copy each, since one initialiser gives the same numbers every time.
            kernel_initializer=keras.initializers.serialize(owner.kernel_initializer),
            kernel_regularizer=owner.kernel_regularizer,
            name="conv",
            **shared,
        )

    def build(self, input_shape: Shape) -> None:
        if self.norm is not None:
            self.norm.build(input_shape)
        self.conv.build(input_shape)

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        if self.norm is not None:
            x = self.norm(x, training=training)
        return self.conv(keras.ops.leaky_relu(x, self.slope) if self.slope else keras.ops.relu(x))

    def for_fusing(self) -> options.StageModules:
        return options.StageModules(self.norm, self.slope, self.conv)


class DenseLayer(keras.layers.Layer):
    """One layer of a block. Called, it runs ordinary ops."""

    def __init__(self, owner: "DenseBlock", index: int) -> None:
        super().__init__(
            name=f"denselayer{index + 1}", dtype=owner.dtype_policy, trainable=owner.trainable
        )
        stages = []
        if owner.bottleneck is not None:
            stages.append(Stage(owner, owner.bottleneck * owner.growth_rate, "stage1"))
        window = {
            "kernel_size": options.per_axis("kernel_size", owner.kernel_size, owner.spatial_dims),
            "dilation_rate": options.per_axis(
                "dilation_rate", owner.dilation_rate, owner.spatial_dims
            ),
        }
        stages.append(Stage(owner, owner.growth_rate, f"stage{len(stages) + 1}", **window))
        self.stages = stages
        self.dropout = None
        if owner.dropout:
            # Always seeded: on torch, an unseeded mask depends on the features' memory layout.
            seed = random.randrange(1 << 30) if owner.seed is None else owner.seed + index
            self.dropout = keras.layers.Dropout(
                owner.dropout, seed=seed, name="dropout", dtype=owner.dtype_policy
            )

    def build(self, input_shape: Shape) -> None:
        for stage in self.stages:
            stage.build(input_shape)
            input_shape = stage.conv.compute_output_shape(input_shape)

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        for stage in self.stages:
            x = stage(x, training=training)
        return x if self.dropout is None else self.dropout(x, training=training)

    def for_fusing(self) -> options.LayerModules:
        return options.LayerModules(
            tuple(stage.for_fusing() for stage in self.stages), self.dropout
        )


class _DenseBase(keras.layers.Layer):
    """The options and input checks that the block and the transition share."""

    def __init__(
        self,
        *,
        mode: Mode = "lean",
        use_bias: bool = False,
        norm: options.NormKind = "batch",
        epsilon: float = 1e-3,
        momentum: float = 0.99,
        activation: options.Activation = "relu",
        negative_slope: float | None = None,
        data_format: str | None = None,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.mode = check_mode(mode)
        self.use_bias = check_choice("use_bias", use_bias, (True, False))
        self.norm = norm if options.check_norm(norm) else None
        self.epsilon = options.check_eps("epsilon", epsilon)
        self.momentum = check_number("momentum", momentum, 0, 1)
        self.slope = options.check_activation(activation, negative_slope, default=0.3)
        self.activation = activation
        self.data_format = check_choice(
            "data_format",
            keras.config.image_data_format() if data_format is None else data_format,
            ("channels_last", "channels_first"),
        )
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "mode": self.mode,
            "use_bias": self.use_bias,
            "norm": self.norm,
            "epsilon": self.epsilon,
            "momentum": self.momentum,
            "activation": self.activation,
            "negative_slope": None if self.activation == "relu" else self.slope,
            "data_format": self.data_format,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "kernel_regularizer": keras.regularizers.serialize(self.kernel_regularizer),
        }

    def _take_shape(self, input_shape: Shape) -> None:
        name = type(self).__name__
        if not all(size is None or isinstance(size, int) for size in input_shape):
            raise TypeError(f"{name} expects one tensor. Received: inputs of shapes {input_shape}")
        if len(input_shape) not in (3, 4, 5) or not input_shape[fused.channel_axis(self)]:
            raise ValueError(
                f"{name} expects a batch axis, one to three spatial axes and a known number of "
                f"channels ({self.data_format}). Reshape the input, or give `keras.Input` its "
                f"channels. Received: shape={tuple(input_shape)}"
            )
        self.spatial_dims = len(input_shape) - 2
        self.in_channels: Any = input_shape[fused.channel_axis(self)]

    def _check_shape(self, shape: Sequence[int | None]) -> None:
        options.check_input_shape(
            type(self).__name__,
            shape,
            self.spatial_dims,
            self.in_channels,
            fused.channel_axis(self),
        )

    def _check_call(self, x: Tensor, training: bool, mask: Any) -> tuple[Tensor, bool]:
        """The input, and whether it takes a path that saves memory."""
        self._check_shape(x.shape)
        if mask is not None and training and self.norm and self.trainable:
            raise ValueError(
                f"The norms of `{self.name}` would count masked positions in their statistics. Use "
                "stock layers, or drop the mask, as with `mask_zero=False`. Received: a Keras mask"
            )
        if not keras.backend.is_float_dtype(x.dtype):
            raise TypeError(
                f"{type(self).__name__} expects floating-point features. Cast or rescale them "
                f"first. Received: dtype={keras.backend.standardize_dtype(x.dtype)}"
            )
        lean = 0 not in x.shape and runs_lean(self.mode, "dense")
        return keras.ops.cast(x, self.compute_dtype), lean

    def _with_channels(self, shape: Shape, channels: int) -> Shape:
        result = list(shape)
        result[fused.channel_axis(self)] = channels
        return tuple(result)


@keras.saving.register_keras_serializable(package="slimskip")
class DenseBlock(_DenseBase):
    """Layers that each read all features before them, and add `growth_rate` more.

    The input has one to three spatial axes, whose sizes the output keeps.

    Args:
        bottleneck: each layer first projects to `bottleneck * growth_rate` channels with a 1x1
            convolution; None leaves that out.
        dropout, seed: the rate at which each layer's new features are dropped, and its seed.
        mode: "lean" (least memory), "fast" (keeps the bottlenecks) or "plain" (ordinary ops).
        kernel_size, dilation_rate: of each layer's last convolution, which pads to the same size.
        keep_input: whether the output starts with the input's channels.
        norm: "batch" or None. `epsilon` and `momentum` are `BatchNormalization`'s.
        activation: "relu" or "leaky_relu", whose `negative_slope` is 0.3 unless given.
        use_bias, data_format, kernel_initializer, kernel_regularizer: for every convolution.
    """

    def __init__(
        self,
        num_layers: int,
        growth_rate: int,
        *,
        bottleneck: int | None = 4,
        dropout: float = 0.0,
        mode: Mode = "lean",
        kernel_size: int | Sequence[int] = 3,
        dilation_rate: int | Sequence[int] = 1,
        keep_input: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(mode=mode, **kwargs)
        self.num_layers = check_count("num_layers", num_layers)
        self.growth_rate = check_count("growth_rate", growth_rate)
        self.bottleneck = None if bottleneck is None else check_count("bottleneck", bottleneck)
        self.dropout = check_number("dropout", dropout, 0, 1)
        self.kernel_size = options.check_sizes("kernel_size", kernel_size)
        self.dilation_rate = options.check_sizes("dilation_rate", dilation_rate)
        self.keep_input = check_choice("keep_input", keep_input, (True, False))
        self.seed = seed

    @property
    def out_channels(self) -> int:
        """Known once the block is built."""
        return self.num_layers * self.growth_rate + (self.in_channels if self.keep_input else 0)

    def build(self, input_shape: Shape) -> None:
        self._take_shape(input_shape)
        with keras.RematScope(None):  # under a user's scope, the layers could not be fused
            self.dense_layers = [DenseLayer(self, index) for index in range(self.num_layers)]
        for index, layer in enumerate(self.dense_layers):
            layer.build(
                self._with_channels(input_shape, self.in_channels + index * self.growth_rate)
            )

    def call(self, x: Tensor, training: bool = False, mask: Any = None) -> Tensor:
        x, lean = self._check_call(x, training, mask)
        if lean and _can_fuse(self):
            return fused.fused_block(
                x,
                [layer.for_fusing() for layer in self.dense_layers],
                training=bool(training),
                keep_input=self.keep_input,
                fast=self.mode == "fast",
            )
        axis, features = fused.channel_axis(self), [x]
        for layer in self.dense_layers:
            call = functools.partial(_call_on_concatenation, layer, axis, training)
            features.append(_run(lean, call, [layer], *features))
        return keras.ops.concatenate(features if self.keep_input else features[1:], axis)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if self.built:
            self._check_shape(input_shape)
        kept = input_shape[fused.channel_axis(self)] if self.keep_input else 0
        return self._with_channels(input_shape, (kept or 0) + self.num_layers * self.growth_rate)

    def get_config(self) -> dict[str, Any]:
        names = ["num_layers", "growth_rate", "bottleneck", "dropout", "kernel_size"]
        names += ["dilation_rate", "keep_input", "seed"]
        return super().get_config() | {name: getattr(self, name) for name in names}


@keras.saving.register_keras_serializable(package="slimskip")
class Transition(_DenseBase):
    """Norm, activation, 1x1 convolution and 2x average pool, keeping only its input for backward.

    The options are `DenseBlock`'s; "lean" and "fast" are the same here.
    """

    def __init__(self, out_channels: int, *, mode: Mode = "lean", **kwargs: Any) -> None:
        super().__init__(mode=mode, **kwargs)
        self.out_channels = check_count("out_channels", out_channels)

    def build(self, input_shape: Shape) -> None:
        self._take_shape(input_shape)
        pool = stock.AVERAGE_POOLS[self.spatial_dims - 1]
        with keras.RematScope(None):
            self.stage = Stage(self, self.out_channels, "stage")
            self.pool = pool(2, data_format=self.data_format, name="pool", dtype=self.dtype_policy)
        self.stage.build(input_shape)

    def call(self, x: Tensor, training: bool = False, mask: Any = None) -> Tensor:
        x, lean = self._check_call(x, training, mask)
        options.check_poolable("Transition", self._spatial(x.shape))
        if lean and _can_fuse(self):
            return fused.fused_transition(x, self.stage.for_fusing(), training=bool(training))

        def call(x: Tensor) -> Tensor:
            return self.pool(self.stage(x, training=training))

        return _run(lean, call, [self.stage, self.pool], x)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if self.built:
            self._check_shape(input_shape)
        options.check_poolable("Transition", self._spatial(input_shape))
        halved = (input_shape[0], *(size and size // 2 for size in input_shape[1:]))
        return self._with_channels(halved, self.out_channels)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"out_channels": self.out_channels}

    def _spatial(self, shape: Sequence[int | None]) -> Sequence[int | None]:
        return tuple(shape)[2:] if self.data_format == "channels_first" else tuple(shape)[1:-1]
