"""An adapter of 1x1 convolution, batch norm and average pool, as one small matrix product.

With μ and Σ the source's channel mean and covariance, the convolution's output has mean Wμ + b and
variance diag(WΣWᵀ). So the norm is known without that output, and norm and gate fold into one scale
and one offset a channel. What is left is affine in each pixel, and commutes with an unpadded
average pool, which can go first. All edges from one source share its μ, Σ and pooled copies.

WΣWᵀ cancels when channels share a large common part, so Σ and that product are in float64. Where
that costs too much the adapter is not folded: in float32 the error would be the square of the plain
code's. The last product takes x − μ, so a large mean does not cancel either.
"""

import math

from slimskip.backends.protocols.dense import Moments
from slimskip.backends.protocols.skips import Float64, Fold, FoldOps
from slimskip.backends.protocols.types import Shape, Tensor

# Σ takes in_channels² products a pixel, and the convolution in_channels * out_channels.
_WIDEST_BOTTLENECK = 8
# On a card with slow float64, so many products for each output channel and pixel take as long as
# the unfolded adapter does. The figure follows from a T4's specification.
_SLOW_PRODUCTS = 32
# P100, V100, A100 and B200. Major version 9 is H100, and AMD's Instinct cards under ROCm.
_FAST_FLOAT64 = {(6, 0), (7, 0), (8, 0), (10, 0)}


def float64_of_card(capability: tuple[int, int]) -> Float64:
    return "fast" if capability in _FAST_FLOAT64 or capability[0] == 9 else "slow"


def pays_off(fold: Fold) -> bool:
    if fold.update is None:  # it needs no Σ, and no float64
        return True
    if fold.float64 == "missing" or fold.in_channels > _WIDEST_BOTTLENECK * fold.out_channels:
        return False
    return fold.float64 == "fast" or fold.in_channels**2 <= _SLOW_PRODUCTS * fold.out_channels


def suits(fold: Fold, shape: Shape | None) -> bool:
    """Whether the fold takes this shape. If not, the adapter is called, and may raise itself."""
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
    matrix = weights.matrix

    def wide(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else ops.widened(tensor, matrix)

    # None stands for a scale of 1 or an offset of 0, which cost no op.
    scale, offset = None, wide(weights.bias)
    if fold.epsilon is not None:
        if fold.update is not None:
            mean, variance = ops.output_moments(matrix, *inputs[:2])
            fold.update(Moments(_plus(mean, offset), variance), count)
            # The bias cancels, but gets its zero gradient: DDP waits for it.
            offset = None if offset is None else offset * 0
        else:
            variance = ops.widened(weights.running_variance, matrix)
            offset = _plus(offset, -ops.widened(weights.running_mean, matrix))
        scale = _times((variance + fold.epsilon) ** -0.5, wide(weights.gamma))
        offset = _plus(offset if fold.update else offset * scale, wide(weights.beta))

    scale = ops.ones(fold.out_channels, matrix) if scale is None else scale
    offset = ops.ones(fold.out_channels, matrix) * 0 if offset is None else offset
    gate = wide(inputs[-1]) if gated else None
    return matrix, _times(scale, gate), _times(offset, gate)


def _plus(first: Tensor | None, second: Tensor | None) -> Tensor:
    return second if first is None else first if second is None else first + second


def _times(tensor: Tensor, factor: Tensor | None) -> Tensor:
    return tensor if factor is None else tensor * factor
