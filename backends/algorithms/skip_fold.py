"""An adapter of 1x1 convolution, batch norm and average pool, as one small matrix product.

With μ and Σ the source's channel mean and covariance, the convolution's output has mean Wμ + b and
variance diag(WΣWᵀ). So the norm is known without that output, and norm and gate fold into one scale
and one offset a channel. What is left is affine in each pixel, and commutes with an unpadded
average pool, which can go first. All edges from one source share its μ, Σ and pooled copies.

WΣWᵀ cancels when channels share a large common part, so everything but the last product is done in
float64. That product takes x − μ, so a large mean does not cancel either.
"""

import math

from slimskip.backends.protocol_skips import Fold, FoldOps, Shape, Tensor

# Σ takes in_channels² products a pixel, and the convolution in_channels * out_channels.
_WIDEST_BOTTLENECK = 8


def pays_off(fold: Fold) -> bool:
    return fold.update is None or fold.in_channels <= _WIDEST_BOTTLENECK * fold.out_channels


def suits(fold: Fold, shape: Shape | None) -> bool:
    """Other shapes go to the adapter itself, which knows how to handle or refuse them."""
    return (
        shape is not None
        and len(shape) == fold.rank
        and shape[fold.axis] == fold.in_channels
        and 0 not in shape
    )


def pixel_count(fold: Fold, shape: Shape | None) -> int | None:
    if shape is None or None in shape:
        return None
    return math.prod(size or 0 for size in shape) // fold.in_channels


def coefficients(
    ops: FoldOps, fold: Fold, count: int | None, gated: bool, *inputs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """(W, scale, offset), such that gate * adapter(x) = scale * W · (pool(x) − μ) + offset.

    `inputs` are the moments of the `count` pixels that the norm sees, if it uses them (otherwise
    μ is 0); and then the gate, if there is one.
    """
    weights = fold.read()
    scale = ops.ones(fold.out_channels, weights.matrix)
    offset = scale * 0 if weights.bias is None else ops.widened(weights.bias)

    if fold.epsilon is not None:
        if fold.update is not None:
            mean, variance = ops.output_moments(weights.matrix, *inputs[:2])
            fold.update(mean + offset, variance, count)
            offset = offset * 0  # the bias cancels, but gets its zero gradient: DDP waits for it
        else:
            variance = ops.widened(weights.running_variance)
            offset = offset - ops.widened(weights.running_mean)
        scale = (variance + fold.epsilon) ** -0.5
        if weights.gamma is not None:
            scale = scale * ops.widened(weights.gamma)
        if fold.update is None:
            offset = offset * scale
        if weights.beta is not None:
            offset = offset + ops.widened(weights.beta)

    if gated:
        gate = ops.widened(inputs[-1])
        scale, offset = scale * gate, offset * gate
    return weights.matrix, scale, offset
