"""An adapter of 1x1 convolution, batch norm and average pool, as one small matrix product.

With μ and Σ the source's channel mean and covariance, the convolution's output has mean Wμ + b and
variance diag(WΣWᵀ). So the norm is known without that output, and norm and gate fold into W. What
is left is affine in each pixel, and commutes with an unpadded average pool, which can go first.
All edges from one source share its μ, its Σ and its pooled copies.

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


def folded(
    ops: FoldOps,
    fold: Fold,
    count: int | None,
    pooled: Tensor,
    mean: Tensor | None = None,
    covariance: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """gate * adapter(x), given pool(x) and the moments of what the norm sees, over `count` pixels."""
    weights = fold.read()
    matrix = ops.widened(weights.matrix)
    offset = None if weights.bias is None else ops.widened(weights.bias)

    if fold.epsilon is not None:
        if fold.update is not None:
            assert mean is not None
            variance = abs(ops.row_sums((matrix @ covariance) * matrix))
            output_mean = ops.row_sums(matrix * mean)
            fold.update(output_mean if offset is None else output_mean + offset, variance, count)
            # The bias cancels. It still gets its zero gradient, which DDP waits for.
            offset = None if offset is None else offset * 0
        else:
            variance = ops.widened(weights.running_variance)
            running_mean = ops.widened(weights.running_mean)
            offset = -running_mean if offset is None else offset - running_mean
        scale = (variance + fold.epsilon) ** -0.5
        if weights.gamma is not None:
            scale = scale * ops.widened(weights.gamma)
        matrix = matrix * scale[:, None]
        offset = None if offset is None else offset * scale
        if weights.beta is not None:
            beta = ops.widened(weights.beta)
            offset = beta if offset is None else offset + beta

    if gate is not None:
        gate = ops.widened(gate)
        matrix = matrix * gate
        offset = None if offset is None else offset * gate
    return ops.project(pooled, mean, matrix, offset, fold)
