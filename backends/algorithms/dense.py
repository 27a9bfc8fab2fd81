"""The dense block and the transition, forward and backward.

A block keeps one feature store and each channel's batch statistics, measured once when the channel
is written. Every layer reads a prefix of the store in place and appends to it. Backward walks the
layers in reverse with one gradient store, and recomputes the bottleneck unless it was kept. What
the norms owe through the mean and variance is summed over all readers and paid once.

Two cheaper formulas are not used. Finding γ's gradient from the kernel's divides by γ, which
training drives to zero. Folding a norm's scale into the kernel makes the product cancel large
terms.

Sharing statistics between layers is right for batch norm, not for group or layer norm. There is a
first derivative only.
"""

from collections.abc import Sequence
from typing import NamedTuple

from slimskip.backends.algorithms.stage import moments_read_by
from slimskip.backends.protocols.dense import (
    DenseOps,
    GradientStore,
    Moments,
    Stage,
    StageWeights,
    Store,
)
from slimskip.backends.protocols.types import Tensor


class Layer(NamedTuple):
    """One stage, or a bottleneck and a second stage; then dropout if there is a mask."""

    stages: tuple[Stage, ...]
    mask: Tensor = None
    mask_scale: float = 1.0


def needs_moments(layers: Sequence[Layer]) -> bool:
    """Whether the block's store has to measure its channels."""
    return any(layer.stages[0].spec.batch_statistics for layer in layers)


def block_forward(
    ops: DenseOps, store: Store, layers: Sequence[Layer], *, keep_bottlenecks: bool
) -> tuple[Store, list[Store | None]]:
    """Fill a store that holds the input. Also return each layer's bottleneck, if it has one.

    A bottleneck that is not kept comes back without its data, for the sake of its moments.
    """
    bottlenecks: list[Store | None] = []
    for layer in layers:
        features = ops.convolve(store, layer.stages[0])
        bottleneck = None
        if len(layer.stages) == 2:
            bottleneck = ops.wrap(features, measure=layer.stages[1].spec.batch_statistics)
            features = ops.convolve(bottleneck, layer.stages[1])
            if not keep_bottlenecks:
                bottleneck = bottleneck._replace(data=None)
        bottlenecks.append(bottleneck)
        if layer.mask is not None:
            features = ops.drop(features, layer.mask, layer.mask_scale)
        store = ops.append(store, features)
        del features
    return store, bottlenecks


def block_backward(
    ops: DenseOps,
    store: Store,
    bottlenecks: Sequence[Store | None],
    layers: Sequence[Layer],
    gradient: GradientStore,
) -> tuple[Tensor, list[StageWeights]]:
    """The gradient of the input, and of every stage's weights in forward order."""
    found: list[StageWeights] = []
    latest: list[StageWeights] = []
    for layer, bottleneck in zip(reversed(layers), reversed(bottlenecks), strict=True):
        store, gradient, latest = ops.wait(store, gradient, latest)
        found[:0] = latest
        gradient, latest = _layer_backward(ops, store, bottleneck, layer, gradient)
    return ops.settle(store, gradient, 0, layers[0].stages[0].spec.in_channels), latest + found


def _layer_backward(
    ops: DenseOps, store: Store, bottleneck: Store | None, layer: Layer, gradient: GradientStore
) -> tuple[GradientStore, list[StageWeights]]:
    first, last = layer.stages[0], layer.stages[-1]
    start = first.spec.in_channels
    upstream = ops.settle(store, gradient, start, start + last.spec.out_channels)
    if layer.mask is not None:
        upstream = ops.drop(upstream, layer.mask, layer.mask_scale)
    later: list[StageWeights] = []
    if bottleneck is not None:
        if bottleneck.data is None:
            recomputed = ops.wrap(ops.convolve(store, first), measure=False)
            bottleneck = recomputed._replace(moments=bottleneck.moments)
            del recomputed
        upstream, weights = stage_backward(ops, bottleneck, last, upstream)
        later.append(weights)
        del bottleneck
    gradient, weights = ops.convolve_backward(store, gradient, first, upstream)
    return gradient, [weights, *later]


def stage_forward(ops: DenseOps, features: Tensor, stage: Stage) -> tuple[Tensor, Store]:
    """A stage on its own, such as a transition. Backward needs only the store that comes back."""
    store = ops.wrap(features, measure=stage.spec.batch_statistics)
    return ops.convolve(store, stage), store


def stage_backward(
    ops: DenseOps, store: Store, stage: Stage, upstream: Tensor
) -> tuple[Tensor, StageWeights]:
    """The gradients of a stage that is its store's only reader."""
    gradient, weights = ops.convolve_backward(store, None, stage, upstream)
    return ops.settle(store, gradient, 0, stage.spec.in_channels), weights


def batch_moments(
    store: Store, bottlenecks: Sequence[Store | None], layers: Sequence[Layer]
) -> list[Moments | None]:
    """What each stage measured, in forward order, for the update of running statistics."""
    return [
        moments_read_by(stage, source) if source and stage.spec.batch_statistics else None
        for layer, bottleneck in zip(layers, bottlenecks, strict=True)
        for stage, source in zip(
            layer.stages, (store, bottleneck)[: len(layer.stages)], strict=True
        )
    ]
