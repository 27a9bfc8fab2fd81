"""What the chunked head's passes cost a plan, which sees each of them as one op."""

from typing import Literal

import torch
from torch import Tensor

from slimskip.backends.algorithms.loss.cross_entropy import chunk_rows
from slimskip.backends.algorithms.planning.graph import prices
from slimskip.backends.torch.dtypes import statistics_dtype
from slimskip.backends.torch.ops import product_buffers
from slimskip.backends.torch.ops.costs import OpCost

HeadResult = Literal["total loss", "losses", "log-probabilities"]

PRODUCT_ELEMENTS = 1 << 24  # the most in one half-precision product for the head's gradient

_OPS_ON_A_CHUNK = 8  # each of which passes over its logits
_BYTES_PER_THREAD = 1 << 18  # that a CPU's product may take for its panels


def head_cost(
    result: HeadResult, features: Tensor, weight: Tensor, is_capped: bool, is_fast: bool
) -> OpCost:
    (classes, width), count = weight.shape, features.shape[:-1].numel()
    rows = max(1, min(count, chunk_rows(classes, width, is_fast, on_cpu=features.is_cpu)))
    wide_size = statistics_dtype(features.dtype).itemsize
    scratch = rows * classes * _bytes_for_a_logit(result, features, is_capped)
    scratch += 2 * (rows * width + count) * wide_size
    scratch += _BYTES_PER_THREAD * torch.get_num_threads() * features.is_cpu
    if weight.dtype != features.dtype:
        scratch += weight.numel() * features.itemsize
    with_gradients = scratch + _bytes_for_sums(features, weight)

    product = 2 * count * classes * width
    moved = _OPS_ON_A_CHUNK * count * classes * wide_size
    time = prices(features.is_cpu).of(moved, _OPS_ON_A_CHUNK * count // rows)
    wide_chunk = rows * classes * wide_size  # which is made only after the product
    like = features.device, features.dtype
    buffers = product_buffers.for_chunk(rows, (width, classes), *like, spare=wide_chunk)
    if result == "total loss":  # whose forward finds the gradients too
        return OpCost(time + 3 * product, with_gradients, 0, allowance=buffers)
    return OpCost(time + product, scratch, with_gradients, allowance=buffers)


def _bytes_for_a_logit(result: HeadResult, features: Tensor, is_capped: bool) -> int:
    """In all the copies of a chunk that are alive at once."""
    own, wide = features.itemsize, statistics_dtype(features.dtype).itemsize
    if result == "log-probabilities":  # the chunk before is still held
        return own + 3 * wide
    casts = 0 if own == wide else wide + own
    softmax = 0 if features.is_cpu else wide  # a CPU's works in place
    return own + casts + softmax + 3 * own * is_capped


def _bytes_for_sums(features: Tensor, weight: Tensor) -> int:
    """In half precision, the head's gradient is summed in float32 from products that are not."""
    if features.itemsize >= 4 or not weight.requires_grad:
        return 0
    product = min(weight.numel(), PRODUCT_ELEMENTS) * (features.itemsize + 4)
    return product + 4 * weight.numel() * (weight.itemsize < 4)
