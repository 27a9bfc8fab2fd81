"""Recognising runs of stock Keras layers that the fused passes compute exactly."""

from collections.abc import Sequence

from slimskip.conversion.keras.graph import LayerNode, Region
from slimskip.layers.dense_options import LayerModules, StageModules, shares_a_norm
from slimskip.layers.keras import fused, stock
from slimskip.layers.keras.dispatch import keras

_layers = keras.layers
POOLS = (*stock.AVERAGE_POOLS, _layers.MaxPooling1D, _layers.MaxPooling2D, _layers.MaxPooling3D)
_TRANSPOSED = (_layers.Conv1DTranspose, _layers.Conv2DTranspose, _layers.Conv3DTranspose)
DROPOUTS = (
    _layers.Dropout,
    _layers.SpatialDropout1D,
    _layers.SpatialDropout2D,
    _layers.SpatialDropout3D,
)


def as_layers(regions: Sequence[Region], axis: int) -> list[LayerModules] | None:
    """The layers of a dense block that concatenates along `axis`."""
    if not _uniform(regions):
        return None
    layers = []
    for region in regions:
        first, rest = _take_stage(region.calls, axis)
        second, rest = _take_stage(rest, axis)
        if first is None or len(rest) > 1 or (rest and not rest[0].is_layer(*DROPOUTS)):
            return None
        stages = (first,) if second is None else (first, second)
        layers.append(LayerModules(stages, rest[0].operation if rest else None))
    return None if shares_a_norm(layers) else layers


def as_transition(region: Region, axis: int) -> StageModules | None:
    stage, rest = _take_stage(region.calls, axis)
    if stage is None or len(rest) != 1 or not rest[0].is_layer(*stock.AVERAGE_POOLS):
        return None
    pool, shape = rest[0].operation, region.source.shape
    sizes = [size for at, size in enumerate(shape) if at not in (0, axis)]
    halves = (
        {*pool.pool_size, *pool.strides} == {2}
        and pool.data_format == stage.convolution.data_format
        and (pool.padding == "valid" or all(size and size % 2 == 0 for size in sizes))
    )
    pointwise = max(stage.convolution.kernel_size) == 1
    return stage if halves and pointwise and _uniform([region]) else None


def why_not_fused(regions: Sequence[Region], axis: int) -> str:
    for call in (call for region in regions for call in region.calls):
        if isinstance(call.operation, keras.Layer) and (odd := stock.alteration(call.operation)):
            return f"`{call.operation.name}` {odd}"
    if all(region.is_linear for region in regions) and not _uniform(regions):
        return "its layers differ in dtype policy or in `training`"
    first = next((each for each in regions if as_layers([each], axis) is None), None)
    if first is None:
        return "a norm is shared"
    return f"no hand-written pass for {', '.join(type(c.operation).__name__ for c in first.calls)}"


def joins_one_tensor(call: LayerNode) -> bool:
    """Whether it adds or concatenates one tensor alone, and so may return that very tensor."""
    return _joins(call) and len(call.inputs) == 1


def makes_a_new_tensor(call: LayerNode) -> bool:
    if _joins(call):
        return len(call.inputs) > 1
    return call.is_layer(*stock.CONVOLUTIONS, *_TRANSPOSED, *POOLS, _layers.BatchNormalization)


def _joins(call: LayerNode) -> bool:
    return call.is_op("Concatenate") or call.is_layer(_layers.Concatenate, _layers.Add)


def _uniform(regions: Sequence[Region]) -> bool:
    calls = [call for region in regions for call in region.calls]
    layers = [call.operation for call in calls if isinstance(call.operation, keras.Layer)]
    return (
        all(region.is_linear for region in regions)
        and len({layer.dtype_policy.name for layer in layers}) == 1
        and len({call.pinned for call in calls}) == 1
    )


def _take_stage(
    calls: Sequence[LayerNode], axis: int
) -> tuple[StageModules | None, Sequence[LayerNode]]:
    norm, rest = None, calls
    if calls and calls[0].is_layer(_layers.BatchNormalization):
        norm, rest = calls[0].operation, calls[1:]
    if len(rest) < 2 or not rest[1].is_layer(*stock.CONVOLUTIONS):
        return None, calls
    slope, convolution = _slope(rest[0]), rest[1].operation
    rank = len(convolution.kernel_size) + 2
    exact = (
        fused.channel_axis(convolution) % rank == axis
        and (norm is None or norm.axis % rank == axis)
        and {*convolution.strides, convolution.groups} == {1}
        and (convolution.padding == "same" or max(convolution.kernel_size) == 1)
        and convolution.activation in (None, keras.activations.linear)
    )
    if slope is None or not exact or not 0 <= slope <= 1:
        return None, calls
    return StageModules(norm, float(slope), convolution), rest[2:]


def _slope(call: LayerNode) -> float | None:
    """The slope below zero of a ReLU or a leaky ReLU; None for anything else."""
    operation = call.operation
    if call.is_op("Relu"):
        return 0.0
    if call.is_layer(_layers.Activation):
        return 0.0 if operation.activation is keras.activations.relu else None
    if call.is_layer(_layers.ReLU) and (operation.max_value is not None or operation.threshold):
        return None
    if call.is_layer(_layers.ReLU, _layers.LeakyReLU) or call.is_op("LeakyRelu"):
        return float(operation.negative_slope)
    return None
