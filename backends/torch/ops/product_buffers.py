"""The buffers of a CPU's matrix products and attention. Only a budget counts them.

In half precision torch gives a product to oneDNN, where each thread packs panels of the factors and
sums in float32. The library for wider numbers does not use torch's allocator.
"""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from slimskip.backends.torch import internals
from slimskip.backends.torch.ops.onednn_buffers import SUM_ITEMSIZE, uses_onednn

_PANEL = 256  # rows or columns
_LEAST_PER_THREAD, _MOST_PER_THREAD = 1 << 17, 7 << 18
_LONG_SUM = 2048  # terms, from which threads may share a sum
_SHARED_PER_THREAD = 1 << 19  # elements; a larger result gives them all enough to do
_KEYS_IN_A_BLOCK = 512
_QUERIES_IN_A_BLOCK = {768: 256, 192: 64, 0: 32}  # by the least length of the sequence


def for_product(left: Tensor, right: Tensor) -> int:
    """The most in either pass, in bytes. The factors may be vectors, or batches of matrices."""
    if not _packs(left.device, left.dtype) or left.layout != torch.strided or left.is_nested:
        return 0
    rows, inner = left.shape[-2:] if left.ndim > 1 else (1, len(left))
    width = right.numel() // inner if right.ndim < 3 else right.shape[-1]
    is_transposed = left.stride(-1) != 1
    most = max(
        _for_one(left.dtype, rows, inner, width, is_transposed),
        _for_one(left.dtype, rows, width, inner, is_transposed) * left.requires_grad,
        _for_one(left.dtype, inner, rows, width, True) * right.requires_grad,
    )
    if left.ndim < 3 or not _may_emulate(left.dtype):
        return most
    largest = max(rows * inner, inner * width, rows * width)  # each thread takes whole matrices
    return max(most, torch.get_num_threads() * largest * SUM_ITEMSIZE)


def for_chunk(
    rows: int, weight: Sequence[int], device: torch.device, dtype: torch.dtype, spare: int = 0
) -> int:
    """The same for a chunk of rows, and a weight of that shape which trains.

    `spare` bytes are counted already, and still free while forward's product runs.
    """
    if not _packs(device, dtype):
        return 0
    inner, width = weight
    return max(
        _for_one(dtype, rows, inner, width, False) - spare,
        _for_one(dtype, rows, width, inner, False),
        _for_one(dtype, inner, rows, width, True),
    )


def for_attention(query: Tensor, key: Tensor, value: Tensor) -> int:
    """Each thread has a block of the scores and one of their gradient, in any precision."""
    (queries, width), keys = query.shape[-2:], min(key.shape[-2], _KEYS_IN_A_BLOCK)
    queries = min(queries, next(n for least, n in _QUERIES_IN_A_BLOCK.items() if queries >= least))
    is_half = query.itemsize < SUM_ITEMSIZE
    itemsize = query.itemsize + SUM_ITEMSIZE * is_half
    blocks = torch.get_num_threads() * queries * (2 * keys + width) * itemsize
    if not _packs(query.device, query.dtype):
        return blocks
    packed = key.nbytes + value.nbytes  # by a CPU with matrix units
    return blocks + packed + for_chunk(queries, (width, keys), query.device, query.dtype)


def _packs(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype.itemsize < SUM_ITEMSIZE and uses_onednn(device, dtype)


def _for_one(dtype: torch.dtype, rows: int, inner: int, width: int, is_transposed: bool) -> int:
    threads, result = torch.get_num_threads(), rows * width
    tall, wide = min(rows, _PANEL), min(width, _PANEL)
    panels = (inner * (tall + wide) + 2 * tall * wide) * SUM_ITEMSIZE
    most = threads * min(_LEAST_PER_THREAD + panels, _MOST_PER_THREAD)
    if is_transposed and inner >= _LONG_SUM and result <= (threads - 1) * _SHARED_PER_THREAD:
        return most + threads * result * SUM_ITEMSIZE
    return max(most, result * SUM_ITEMSIZE * _may_emulate(dtype))


def _may_emulate(dtype: torch.dtype) -> bool:
    """Without instructions for bfloat16, oneDNN makes the whole result in float32 first."""
    is_held_back = any(f"{prefix}_MAX_CPU_ISA" in os.environ for prefix in ("ONEDNN", "DNNL"))
    return dtype == torch.bfloat16 and (is_held_back or not internals.cpu_has_bfloat16())
