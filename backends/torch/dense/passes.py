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
from slimskip.backends.torch.chunks import channels_adjacent, empty_store, tile_elements
from slimskip.backends.torch.dense.choice import run_pass
from slimskip.backends.torch.dense.operands import Operands, Plan
from slimskip.backends.torch.dtypes import statistics_dtype

Tensors = Sequence[Tensor | None]


def flatten(layers: Sequence[dense.Layer]) -> list[Tensor | None]:
    """Every stage's weights, then every layer's mask."""
    weights = [tensor for layer in layers for stage in layer.stages for tensor in stage.weights]
    return weights + [layer.mask for layer in layers]


def new_result(plan: Plan, x: Tensor, kernel: Tensor) -> Tensor:
    """An empty result, channels last; for a block, the store with room for the input."""
    batch, *sizes, _ = x.movedim(plan.channel_axis, -1).shape
    first, last = plan.layers[-1][0], plan.layers[-1][-1]
    if plan.is_transition:
        shape = (batch, *(size // 2 for size in sizes), last.out_channels)
        return empty_store(shape, x, kernel.dtype, plan.adjacent)
    shape = (batch, *sizes, first.in_channels + last.out_channels)
    return empty_store(shape, x, torch.promote_types(x.dtype, kernel.dtype), plan.adjacent)


def forward(plan: Plan, x: Tensor, tensors: Tensors) -> list[Tensor]:
    """The result (a block's includes its input), all moments, and the bottlenecks that are kept."""
    weights, masks = _weights_and_masks(plan, tensors)
    features = x.movedim(plan.channel_axis, -1)
    if plan.is_transition:
        operands = Operands([features], [], weights, masks)
        result, *saved = run_pass(_transition_forward, plan, operands)
        if not plan.adjacent:
            result = new_result(plan, x, weights[0]).copy_(result)
        return [to_caller(plan, result), *saved]
    result, moments = new_result(plan, x, weights[0]), []
    if plan.measures_store:
        dtype = statistics_dtype(result.dtype)
        moments = [x.new_empty(result.shape[-1], dtype=dtype) for _ in range(2)]
    for samples in _independent_samples(plan, masks, result):
        operands = Operands([result[samples], features[samples]], moments, weights, masks)
        _, *saved = run_pass(_block_forward, plan, operands)
    return [to_caller(plan, result), *saved]


def read_stores(plan: Plan, data: Any, saved: Sequence[Any]) -> tuple[Store, list[Store | None]]:
    """The stores of a forward pass. `data` is a block's result or a transition's input."""
    moments, kept = map(iter, _moments_and_bottlenecks(plan, saved))
    store = Store(data, data.shape[-1], _next_moments(moments, plan.measures_store))
    bottlenecks: list[Store | None] = [None] * len(plan.layers)
    for index, specs in enumerate(plan.layers):
        for spec in specs[1:]:
            measured = _next_moments(moments, spec.batch_statistics)
            bottlenecks[index] = Store(next(kept, None), spec.in_channels, measured)
    return store, bottlenecks


def gradient_store(plan: Plan, data: Tensor, upstream: Tensor, *, ours: bool) -> Tensor:
    """A block's upstream gradient as a buffer like `data`, which backward may overwrite."""
    if ours and plan.keep_input and upstream.stride() == data.stride():
        return upstream
    gradient = torch.empty_like(data)
    hidden = 0 if plan.keep_input else plan.in_channels
    left_out, returned = gradient.tensor_split([hidden], plan.channel_axis)
    left_out.zero_()
    returned.copy_(upstream)
    return gradient


def backward(
    plan: Plan, data: Tensor, saved: Sequence[Tensor], tensors: Tensors, upstream: Tensor
) -> list[Tensor | None]:
    """The gradients of the input and of `tensors`. A block overwrites `upstream`."""
    moments, kept = _moments_and_bottlenecks(plan, saved)
    features = [*(each.movedim(plan.channel_axis, -1) for each in (data, upstream)), *kept]
    operands = Operands(features, moments, *_weights_and_masks(plan, tensors))
    gradient, *found = run_pass(_backward, plan, operands)
    return [to_caller(plan, gradient), *found, *[None] * len(plan.layers)]


def result_is_adjacent(x: Tensor, channel_axis: int) -> bool:
    """The result follows the input's memory layout, as a concatenation would."""
    if channel_axis == -1:
        return True
    return channels_adjacent(x.movedim(1, -1)) and not x.is_contiguous()


def to_caller(plan: Plan, features: Tensor) -> Tensor:
    # Detached, it is no view: autograd allows writing to it, and no base tensor shares its memory.
    return features.movedim(-1, plan.channel_axis).detach()


def _transition_forward(ops: DenseOps, plan: Plan, operands: Operands) -> list[Any]:
    result, store = dense.stage_forward(
        ops, operands.features[0], _layers(plan, operands)[0].stages[0]
    )
    return [result, *(store.moments or ())]


def _block_forward(ops: DenseOps, plan: Plan, operands: Operands) -> list[Any]:
    data, features = operands.features
    moments = Moments(*operands.moments) if operands.moments else None
    store, bottlenecks = dense.block_forward(
        ops,
        ops.append(Store(data, 0, moments), features),
        _layers(plan, operands),
        keep_bottlenecks=plan.keep_bottlenecks,
    )
    stores = [store, *filter(None, bottlenecks)]
    vectors = [vector for each in stores for vector in each.moments or ()]
    return [store.data, *vectors, *(each.data for each in stores[1:] if plan.keep_bottlenecks)]


def _backward(ops: DenseOps, plan: Plan, operands: Operands) -> list[Any]:
    (data, upstream, *kept), layers = operands.features, _layers(plan, operands)
    store, bottlenecks = read_stores(plan, data, [*operands.moments, *kept])
    if plan.is_transition:
        gradient, *found = dense.stage_backward(ops, store, layers[0].stages[0], upstream)
    else:
        gradient, found = dense.block_backward(
            ops, store, bottlenecks, layers, GradientStore(upstream)
        )
    pairs = zip(operands.weights, (each for weights in found for each in weights), strict=True)
    return [gradient, *(None if given is None else each for given, each in pairs)]


def _layers(plan: Plan, operands: Operands) -> list[dense.Layer]:
    width, flat = len(StageWeights._fields), operands.weights
    weights = (StageWeights(*flat[at : at + width]) for at in range(0, len(flat), width))
    frozen = iter(plan.frozen_kernels)
    stages = [
        tuple(Stage(spec, next(weights), next(frozen)) for spec in specs) for specs in plan.layers
    ]
    return [
        dense.Layer(*each) for each in zip(stages, operands.masks, plan.mask_scales, strict=True)
    ]


def _weights_and_masks(plan: Plan, tensors: Tensors) -> tuple[Sequence[Any], Tensors]:
    return tensors[: -len(plan.layers)], tensors[-len(plan.layers) :]


def _moments_and_bottlenecks(plan: Plan, saved: Sequence[Any]) -> tuple[Sequence[Any], ...]:
    kept = sum(len(specs) - 1 for specs in plan.layers) if plan.keep_bottlenecks else 0
    return saved[: len(saved) - kept], saved[len(saved) - kept :]


def _next_moments(saved: Iterator[Tensor], measured: bool) -> Moments | None:
    return Moments(next(saved), next(saved)) if measured else None


def _independent_samples(plan: Plan, masks: Tensors, data: Tensor) -> list[slice]:
    """Without batch statistics a few samples can run at a time, in a smaller workspace."""
    specs = [spec for specs in plan.layers for spec in specs]
    if (
        plan.keep_bottlenecks
        or any(spec.batch_statistics for spec in specs)
        or any(mask is not None for mask in masks)
    ):
        return [slice(None)]
    per_sample = math.prod(data.shape[1:-1]) * max(spec.out_channels for spec in specs)
    step = max(1, 2 * tile_elements(data.device) // per_sample)
    return [slice(start, start + step) for start in range(0, data.shape[0], step)]
