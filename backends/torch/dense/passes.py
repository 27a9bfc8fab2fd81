"""The dense passes as functions from flat lists of tensors to flat lists of tensors.

That is the form which both `autograd.Function` and `torch.library` need. Tensors here are in the
caller's axis order; the algorithms see views of them with channels last.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.algorithms import dense
from slimskip.backends.protocols.dense import (
    DenseOps,
    GradientStore,
    Moments,
    Stage,
    StageWeights,
    Store,
)
from slimskip.backends.torch.chunks import channels_adjacent, chunk_elements, empty_store
from slimskip.backends.torch.dense.choice import run_pass
from slimskip.backends.torch.dense.operands import Operands, PassConfig
from slimskip.backends.torch.dtypes import statistics_dtype

Tensors = Sequence[Tensor | None]


def flatten(layers: Sequence[dense.Layer]) -> list[Tensor | None]:
    """Every stage's weights, then every layer's mask."""
    weights = [tensor for layer in layers for stage in layer.stages for tensor in stage.weights]
    return weights + [layer.mask for layer in layers]


def new_result(config: PassConfig, x: Tensor, kernel: Tensor) -> Tensor:
    """An empty result, channels last; for a block, the store with room for the input."""
    batch, *sizes, _ = x.movedim(config.channel_axis, -1).shape
    first, last = config.layers[-1][0], config.layers[-1][-1]
    if config.is_transition:
        shape = (batch, *(size // 2 for size in sizes), last.out_channels)
        return empty_store(shape, x, kernel.dtype, config.adjacent)
    shape = (batch, *sizes, first.in_channels + last.out_channels)
    return empty_store(shape, x, torch.promote_types(x.dtype, kernel.dtype), config.adjacent)


def forward(config: PassConfig, x: Tensor, tensors: Tensors) -> list[Tensor]:
    """The result (a block's includes its input), all moments, and the bottlenecks that are kept."""
    weights, masks = _weights_and_masks(config, tensors)
    features = x.movedim(config.channel_axis, -1)
    if config.is_transition:
        operands = Operands([features], [], weights, masks)
        result, *saved = run_pass(_transition_forward, config, operands)
        if not config.adjacent:
            result = new_result(config, x, weights[0]).copy_(result)
        return [to_caller(config, result), *saved]
    result, moments = new_result(config, x, weights[0]), []
    if config.measures_store:
        dtype = statistics_dtype(result.dtype)
        moments = [x.new_empty(result.shape[-1], dtype=dtype) for _ in range(2)]
    for samples in _independent_samples(config, masks, result):
        operands = Operands([result[samples], features[samples]], moments, weights, masks)
        _, *saved = run_pass(_block_forward, config, operands)
    return [to_caller(config, result), *saved]


def read_stores(
    config: PassConfig, data: Any, saved: Sequence[Any]
) -> tuple[Store, list[Store | None]]:
    """The stores of a forward pass. `data` is a block's result or a transition's input."""
    moments, kept = map(iter, _moments_and_bottlenecks(config, saved))
    store = Store(data, data.shape[-1], _next_moments(moments, config.measures_store))
    bottlenecks: list[Store | None] = [None] * len(config.layers)
    for index, specs in enumerate(config.layers):
        for spec in specs[1:]:
            measured = _next_moments(moments, spec.batch_statistics)
            bottlenecks[index] = Store(next(kept, None), spec.in_channels, measured)
    return store, bottlenecks


def gradient_store(config: PassConfig, data: Tensor, upstream: Tensor, *, ours: bool) -> Tensor:
    """A block's upstream gradient as a buffer like `data`, which backward may overwrite."""
    if ours and config.keep_input and upstream.stride() == data.stride():
        return upstream
    gradient = torch.empty_like(data)
    hidden = 0 if config.keep_input else config.in_channels
    left_out, returned = gradient.tensor_split([hidden], config.channel_axis)
    left_out.zero_()
    returned.copy_(upstream)
    return gradient


def backward(
    config: PassConfig, data: Tensor, saved: Sequence[Tensor], tensors: Tensors, upstream: Tensor
) -> list[Tensor | None]:
    """The gradients of the input and of `tensors`. A block overwrites `upstream`."""
    moments, kept = _moments_and_bottlenecks(config, saved)
    features = [*(each.movedim(config.channel_axis, -1) for each in (data, upstream)), *kept]
    operands = Operands(features, moments, *_weights_and_masks(config, tensors))
    gradient, *found = run_pass(_backward, config, operands)
    return [to_caller(config, gradient), *found, *[None] * len(config.layers)]


def result_is_adjacent(x: Tensor, channel_axis: int) -> bool:
    """The result follows the input's memory layout, as a concatenation would."""
    if channel_axis == -1:
        return True
    return channels_adjacent(x.movedim(1, -1)) and not x.is_contiguous()


def to_caller(config: PassConfig, features: Tensor) -> Tensor:
    # Detached so that autograd does not take it for a view, and allows writing to it.
    return features.movedim(-1, config.channel_axis).detach()


def _transition_forward(ops: DenseOps, config: PassConfig, operands: Operands) -> list[Any]:
    result, store = dense.stage_forward(
        ops, operands.features[0], _layers(config, operands)[0].stages[0]
    )
    return [result, *(store.moments or ())]


def _block_forward(ops: DenseOps, config: PassConfig, operands: Operands) -> list[Any]:
    data, features = operands.features
    moments = Moments(*operands.moments) if operands.moments else None
    store, bottlenecks = dense.block_forward(
        ops,
        ops.append(Store(data, 0, moments), features),
        _layers(config, operands),
        keep_bottlenecks=config.keep_bottlenecks,
    )
    stores = [store, *filter(None, bottlenecks)]
    vectors = [vector for each in stores for vector in each.moments or ()]
    return [store.data, *vectors, *(each.data for each in stores[1:] if config.keep_bottlenecks)]


def _backward(ops: DenseOps, config: PassConfig, operands: Operands) -> list[Any]:
    (data, upstream, *kept), layers = operands.features, _layers(config, operands)
    store, bottlenecks = read_stores(config, data, [*operands.moments, *kept])
    if config.is_transition:
        gradient, *found = dense.stage_backward(ops, store, layers[0].stages[0], upstream)
    else:
        gradient, found = dense.block_backward(
            ops, store, bottlenecks, layers, GradientStore(upstream)
        )
    pairs = zip(operands.weights, (each for weights in found for each in weights), strict=True)
    return [gradient, *(None if given is None else each for given, each in pairs)]


def _layers(config: PassConfig, operands: Operands) -> list[dense.Layer]:
    width, flat = len(StageWeights._fields), operands.weights
    weights = (StageWeights(*flat[at : at + width]) for at in range(0, len(flat), width))
    frozen = iter(config.frozen_kernels)
    stages = [
        tuple(Stage(spec, next(weights), next(frozen)) for spec in specs) for specs in config.layers
    ]
    return [
        dense.Layer(*each) for each in zip(stages, operands.masks, config.mask_scales, strict=True)
    ]


def _weights_and_masks(config: PassConfig, tensors: Tensors) -> tuple[Sequence[Any], Tensors]:
    return tensors[: -len(config.layers)], tensors[-len(config.layers) :]


def _moments_and_bottlenecks(config: PassConfig, saved: Sequence[Any]) -> tuple[Sequence[Any], ...]:
    kept = sum(len(specs) - 1 for specs in config.layers) if config.keep_bottlenecks else 0
    return saved[: len(saved) - kept], saved[len(saved) - kept :]


def _next_moments(saved: Iterator[Tensor], measured: bool) -> Moments | None:
    return Moments(next(saved), next(saved)) if measured else None


def _independent_samples(config: PassConfig, masks: Tensors, data: Tensor) -> list[slice]:
    """Without batch statistics a few samples can run at a time, in a smaller workspace."""
    specs = [spec for specs in config.layers for spec in specs]
    if (
        config.keep_bottlenecks
        or any(spec.batch_statistics for spec in specs)
        or any(mask is not None for mask in masks)
    ):
        return [slice(None)]
    per_sample = math.prod(data.shape[1:-1]) * max(spec.out_channels for spec in specs)
    step = max(1, 2 * chunk_elements(data.device) // per_sample)
    return [slice(start, start + step) for start in range(0, data.shape[0], step)]
