"""The dense passes as functions from flat lists of tensors to flat lists of tensors.

That is the form which both `autograd.Function` and `torch.library` need. Tensors here are in the
caller's axis order; the algorithms see views of them with channels last.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from slimskip.backends.algorithms import dense
from slimskip.backends.protocol import (
    GradientStore,
    Moments,
    Stage,
    StageSpec,
    StageWeights,
    Store,
)
from slimskip.backends.torch.dense_select import dense_ops_for
from slimskip.backends.torch.dtypes import statistics_dtype
from slimskip.backends.torch.tiles import channels_adjacent, empty_store, tile_elements

Tensors = Sequence[Tensor | None]


class Plan(NamedTuple):
    """All that is not a tensor. A transition is one layer of one stage, which pools."""

    layers: tuple[tuple[StageSpec, ...], ...]
    mask_scales: tuple[float, ...]
    frozen_kernels: tuple[bool, ...]
    channel_axis: int
    adjacent: bool  # the result's channels lie side by side in memory
    keep_input: bool
    keep_bottlenecks: bool

    @property
    def is_transition(self) -> bool:
        return self.layers[0][0].pool

    @property
    def in_channels(self) -> int:
        return self.layers[0][0].in_channels


def flatten(layers: Sequence[dense.Layer]) -> list[Tensor | None]:
    """Every stage's weights, then every layer's mask."""
    weights = [tensor for layer in layers for stage in layer.stages for tensor in stage.weights]
    return weights + [layer.mask for layer in layers]


def unflatten(plan: Plan, tensors: Tensors) -> list[dense.Layer]:
    width, count = len(StageWeights._fields), len(plan.frozen_kernels)
    weights = (StageWeights(*tensors[at * width : (at + 1) * width]) for at in range(count))
    frozen = iter(plan.frozen_kernels)
    stages = [
        tuple(Stage(spec, next(weights), next(frozen)) for spec in specs) for specs in plan.layers
    ]
    masks = tensors[count * width :]
    return [dense.Layer(*parts) for parts in zip(stages, masks, plan.mask_scales, strict=True)]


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
    """The result (a block's includes its input), then what `read_stores` needs beside the data."""
    layers = unflatten(plan, tensors)
    first = layers[0].stages[0]
    features = x.movedim(plan.channel_axis, -1)
    bottlenecks: list[Store | None] = []
    if plan.is_transition:
        ops = dense_ops_for(features, first.weights.kernel)
        result, store = dense.stage_forward(ops, features, first)
        if not plan.adjacent:
            result = new_result(plan, x, first.weights.kernel).copy_(result)
    else:
        result = new_result(plan, x, first.weights.kernel)
        ops = dense_ops_for(result, first.weights.kernel)
        moments = None
        if dense.needs_moments(layers):
            dtype = statistics_dtype(result.dtype)
            moments = Moments(*(x.new_empty(result.shape[-1], dtype=dtype) for _ in range(2)))
        for samples in _independent_samples(plan, layers, result):
            store = ops.append(Store(result[samples], 0, moments), features[samples])
            store, bottlenecks = dense.block_forward(
                ops, store, layers, keep_bottlenecks=plan.keep_bottlenecks
            )
    saved = list(store.moments or ())
    for bottleneck in filter(None, bottlenecks):
        saved += bottleneck.moments or ()
        saved += [bottleneck.data] if plan.keep_bottlenecks else []
    return [to_caller(plan, result), *saved]


def read_stores(
    plan: Plan, data: Tensor, saved: Sequence[Tensor]
) -> tuple[Store, list[Store | None]]:
    """The stores of a forward pass; `data` is a block's result or a transition's input."""
    remaining = iter(saved)
    data = data.movedim(plan.channel_axis, -1)
    measured = any(specs[0].batch_statistics for specs in plan.layers)
    store = Store(data, data.shape[-1], _next_moments(remaining, measured))
    bottlenecks: list[Store | None] = [None] * len(plan.layers)
    for index, specs in enumerate(plan.layers):
        for spec in specs[1:]:
            moments = _next_moments(remaining, spec.batch_statistics)
            kept = next(remaining) if plan.keep_bottlenecks else None
            bottlenecks[index] = Store(kept, spec.in_channels, moments)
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
    layers = unflatten(plan, tensors)
    first = layers[0].stages[0]
    store, bottlenecks = read_stores(plan, data, saved)
    ops = dense_ops_for(store.data, first.weights.kernel)
    upstream = upstream.movedim(plan.channel_axis, -1)
    if plan.is_transition:
        gradient, weights = dense.stage_backward(ops, store, first, upstream)
        found = [weights]
    else:
        gradient, found = dense.block_backward(
            ops, store, bottlenecks, layers, GradientStore(upstream)
        )
    flat = [tensor for weights in found for tensor in weights] + [None] * len(layers)
    wanted = [None if given is None else each for given, each in zip(tensors, flat, strict=True)]
    return [to_caller(plan, gradient), *wanted]


def result_is_adjacent(x: Tensor, channel_axis: int) -> bool:
    """The result follows the input's memory layout, as a concatenation would."""
    if channel_axis == -1:
        return True
    return channels_adjacent(x.movedim(1, -1)) and not x.is_contiguous()


def to_caller(plan: Plan, features: Tensor) -> Tensor:
    # Detached, it is no view: autograd allows writing to it, and no base tensor shares its memory.
    return features.movedim(-1, plan.channel_axis).detach()


def _next_moments(saved: Iterator[Tensor], measured: bool) -> Moments | None:
    return Moments(next(saved), next(saved)) if measured else None


def _independent_samples(plan: Plan, layers: Sequence[dense.Layer], data: Tensor) -> list[slice]:
    """Without batch statistics a few samples can run at a time, in a smaller workspace."""
    specs = [spec for specs in plan.layers for spec in specs]
    if (
        plan.keep_bottlenecks
        or any(spec.batch_statistics for spec in specs)
        or any(layer.mask is not None for layer in layers)
    ):
        return [slice(None)]
    per_sample = math.prod(data.shape[1:-1]) * max(spec.out_channels for spec in specs)
    step = max(1, 2 * tile_elements(data.device) // per_sample)
    return [slice(start, start + step) for start in range(0, data.shape[0], step)]
