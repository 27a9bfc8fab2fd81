"""Running stock Keras norm and convolution layers through the fused dense passes.

The layers only supply their weights and settings, which are read afresh on every call.
"""

from collections.abc import Sequence
from typing import Any

from slimskip.backends.algorithms.dense import Layer
from slimskip.backends.protocols.dense import Stage, StageSpec, StageWeights
from slimskip.backends.protocols.types import Tensor
from slimskip.layers.dense_options import LayerModules, StageModules
from slimskip.layers.keras.dispatch import backend, keras
from slimskip.layers.keras.stock import update_statistics


def fused_block(
    x: Tensor,
    layers: Sequence[LayerModules],
    *,
    training: bool,
    keep_input: bool = True,
    fast: bool = False,
) -> Tensor:
    """Each layer reads all features before it; the result is their concatenation."""
    described = [
        Layer(
            tuple(_read_stage(x, stage, training) for stage in layer.stages),
            *_draw_mask(x, layer, training),
        )
        for layer in layers
    ]
    stages = [stage for layer in layers for stage in layer.stages]
    return _run(x, described, stages, keep_input=keep_input, keep_bottlenecks=fast)


def fused_transition(x: Tensor, stage: StageModules, *, training: bool) -> Tensor:
    """The stage, whose convolution is 1x1, and then a 2x average pool."""
    return _run(x, [Layer((_read_stage(x, stage, training, pool=True),))], [stage])


def channel_axis(layer: Any) -> int:
    return 1 if layer.data_format == "channels_first" else -1


def _run(
    x: Tensor, layers: Sequence[Layer], stages: Sequence[StageModules], **options: bool
) -> Tensor:
    axis = channel_axis(stages[0].convolution)
    assert backend.dense is not None
    output, moments = backend.dense.run_dense(x, layers, channel_axis=axis, **options)
    for stage, measured in zip(stages, moments, strict=True):
        if measured is not None:
            update_statistics(stage.norm, measured)
    return output


def _read(variable: Any, dtype: str) -> Tensor:
    return (
        None if variable is None else keras.ops.cast(keras.ops.convert_to_tensor(variable), dtype)
    )


def _read_stage(x: Tensor, modules: StageModules, training: bool, *, pool: bool = False) -> Stage:
    norm, slope, convolution = modules
    dtype = keras.backend.standardize_dtype(x.dtype)
    kernel = _read(convolution.kernel, dtype)
    *kernel_size, in_channels, out_channels = kernel.shape
    tensors = [backend.own_layout(kernel), _read(convolution.bias, dtype)]
    batch_statistics = norm is not None and training and norm.trainable
    if norm is not None:
        dtype = "float64" if dtype == "float64" else "float32"
        tensors += [_read(norm.gamma, dtype), _read(norm.beta, dtype)]
        if not batch_statistics:
            # Copied, since a training call may change them before backward. On torch,
            # `keras.ops.copy` would round float64 to float32.
            fixed = (norm.moving_mean, norm.moving_variance)
            tensors += [_read(each, dtype) * 1 for each in fixed]
    spec = StageSpec(
        in_channels=in_channels,
        out_channels=out_channels,
        kernel_size=tuple(kernel_size),
        dilation=tuple(convolution.dilation_rate),
        slope=slope,
        eps=None if norm is None else norm.epsilon,
        batch_statistics=batch_statistics,
        pool=pool,
    )
    return Stage(spec, StageWeights(*tensors), frozen_kernel=not convolution.trainable_weights)


def _draw_mask(x: Tensor, layer: LayerModules, training: bool) -> tuple[Tensor, float]:
    """Let the dropout layer itself draw, on a tensor like the one it would have been given."""
    dropout, convolution = layer.dropout, layer.stages[-1].convolution
    if dropout is None or not training or dropout.rate == 0:
        return None, 1.0
    axis = channel_axis(convolution)
    shape = list(keras.ops.shape(x))
    shape[axis] = convolution.filters
    dropped = dropout(keras.ops.ones(shape, x.dtype), training=True)
    scale = 1 / (1 - dropout.rate) if dropout.rate < 1 else 0.0
    assert backend.dense is not None
    return backend.dense.keep_mask(dropped, axis), scale
