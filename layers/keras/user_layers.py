"""What can be known about a user's layer without running it. Only exact stock types are trusted."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from slimskip.backends.keras.internals import flatten_layers, raw_value
from slimskip.backends.protocols.skips import Fold, FoldWeights, UserLayer
from slimskip.layers.keras.dispatch import backend, keras
from slimskip.layers.keras.stock import (
    AVERAGE_POOLS,
    CONVOLUTIONS,
    is_stock,
    update_statistics,
    value_of,
)

_COSTLY = (*CONVOLUTIONS, keras.layers.Dense)


def describe_optional(layer: Any, training: bool | None) -> UserLayer | None:
    return None if layer is None else describe(layer, training)


def describe(layer: Any, training: bool | None) -> UserLayer:
    steps = _steps(layer)
    may_write = backend.mutable_tensors and not all(map(_is_built_in, flatten_layers(layer)))
    halves = None
    costly = [index for index, step in enumerate(steps) if isinstance(step, _COSTLY)]
    if costly and backend.keeps_activations and not backend.is_hooked(layer):
        cut = costly[0] + 1
        halves = partial(_run, steps[:cut], training), partial(_run, steps[cut:], training)
    return UserLayer(
        layer,
        partial(_run, [layer], training),
        partial(flatten_layers, layer),
        may_write,
        _fold(steps, training),
        halves,
    )


def _run(layers: Sequence[Any], training: bool | None, x: Any) -> Any:
    for layer in layers:
        x = layer(x) if training is None else layer(x, training=training)
    return x


def _is_built_in(layer: Any) -> bool:
    runs_user_code = isinstance(layer, keras.layers.Lambda | keras.layers.TorchModuleWrapper)
    activation = getattr(layer, "activation", keras.activations.linear)
    modules = (type(layer).__module__, getattr(activation, "__module__", ""))
    return all(name.startswith("keras.") for name in modules) and not (
        runs_user_code or backend.is_hooked(layer)
    )


def _steps(layer: Any) -> list[Any]:
    """The layers that run, in order, with nested `Sequential`s opened."""
    if is_stock(layer, keras.Sequential):
        return [step for child in layer.layers for step in _steps(child)]
    return [] if is_stock(layer, keras.layers.Identity) else [layer]


def _fold(steps: Sequence[Any], training: bool | None) -> Fold | None:
    conv = next((step for step in steps if is_stock(step, *CONVOLUTIONS)), None)
    if conv is None or not _is_pointwise(conv):
        return None
    rank, axis = conv.rank + 2, -1 if conv.data_format == "channels_last" else 1
    norm = next((step for step in steps if _is_plain_norm(step, axis, rank)), None)
    pool = next((step for step in steps if _is_true_average(step, conv)), None)
    if len(steps) != sum(step is not None for step in (conv, norm, pool)):
        return None
    if norm is not None and steps.index(norm) < steps.index(conv):
        return None
    if any(step.compute_dtype != conv.compute_dtype for step in steps):
        return None
    uses_batch = norm is not None and training and norm.trainable
    return Fold(
        rank=rank,
        axis=axis,
        in_channels=conv.kernel.shape[-2],
        out_channels=conv.filters,
        read=partial(_read, conv, norm),
        norm=norm,
        epsilon=None if norm is None else norm.epsilon,
        update=(lambda moments, _: update_statistics(norm, moments)) if uses_batch else None,
        pool=pool,
        pool_key=pool and f"{pool.pool_size} by {pool.strides}, {axis}, {pool.compute_dtype}",
        norm_follows_pool=None not in (norm, pool) and steps.index(pool) < steps.index(norm),
        dtype=conv.compute_dtype,
        float64=backend.float64_of(raw_value(conv.kernel)),
    )


def _is_pointwise(conv: Any) -> bool:
    sizes = {*conv.kernel_size, *conv.strides, conv.groups}
    return sizes == {1} and conv.activation is keras.activations.linear


def _is_plain_norm(norm: Any, axis: int, rank: int) -> bool:
    return is_stock(norm, keras.layers.BatchNormalization) and norm.axis % rank == axis % rank


def _is_true_average(pool: Any, conv: Any) -> bool:
    return bool(
        is_stock(pool, AVERAGE_POOLS[conv.rank - 1])
        and (pool.padding, pool.data_format) == ("valid", conv.data_format)
    )


def _read(conv: Any, norm: Any) -> FoldWeights:
    kernel = value_of(conv.kernel)
    matrix = keras.ops.transpose(kernel[(0,) * conv.rank])
    if norm is None:
        return FoldWeights(matrix, value_of(conv.bias))
    others = (conv.bias, norm.gamma, norm.beta, norm.moving_mean, norm.moving_variance)
    return FoldWeights(matrix, *map(value_of, others))
