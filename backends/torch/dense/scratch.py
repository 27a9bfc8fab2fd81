"""A bound on what a dense pass takes besides its buffer. Only a budget counts it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from slimskip.backends.protocols.dense import StageSpec
from slimskip.backends.torch.chunks import LEAST_ROWS_PER_HALO, chunk_elements
from slimskip.backends.torch.dense.convolutions.spatial import geometry_of
from slimskip.backends.torch.dense.operands import PassConfig
from slimskip.backends.torch.dense.whole_ops import WORKSPACE_ELEMENTS
from slimskip.backends.torch.ops.convolution_costs import has_onednn
from slimskip.backends.torch.ops.onednn_buffers import (
    WORKSPACE,
    Buffers,
    for_further_threads,
    uses_onednn,
)
from slimskip.backends.torch.ops.product_buffers import for_chunk

_CHUNKS = 3  # that exist at once
_CPU = torch.device("cpu")


def most_scratch(config: PassConfig, x: Tensor, kernel_dtype: torch.dtype) -> int:
    """In bytes: the pass's bottleneck, and the chunks that it works on."""
    stages = [stage for layer in config.layers for stage in layer]
    shape = x.movedim(config.channel_axis, -1).shape[:-1]
    positions, itemsize = math.prod(shape), max(4, x.itemsize)
    bottleneck = max((s.out_channels for layer in config.layers for s in layer[:-1]), default=0)
    if x.is_cpu:
        chunks = _chunks_on_cpu(stages, shape, itemsize, kernel_dtype)
    else:
        chunks = _CHUNKS * min(_widest(stages) * positions, WORKSPACE_ELEMENTS) * itemsize
    return bottleneck * positions * itemsize + chunks


def _widest(stages: Sequence[StageSpec]) -> int:
    """In channels. A stage unfolds its outputs' windows only if under three times its input."""
    windows = (min(s.out_channels * math.prod(s.kernel_size), 3 * s.in_channels) for s in stages)
    return max(*windows, *(max(s.in_channels, s.out_channels) for s in stages))


def _chunks_on_cpu(
    stages: Sequence[StageSpec], shape: Sequence[int], itemsize: int, kernel_dtype: torch.dtype
) -> int:
    """In bytes. `shape` is the input's, without its channels."""
    batch, height, *others = shape
    row = _widest(stages) * math.prod(others)
    halo = max(geometry_of(stage)[1][0] for stage in stages)
    most = max(2 * chunk_elements(_CPU), (LEAST_ROWS_PER_HALO + 2) * halo * row)
    chunk = min(batch * height * row, most) * itemsize
    if has_onednn(_CPU, kernel_dtype):
        # A chunk of one thin volume is copied to oneDNN's layout.
        copies = 2 if len(others) == 2 and (batch == 1 or batch * height * row > most) else 0
    else:  # torch may unfold a chunk
        copies = max(math.prod(stage.kernel_size) for stage in stages)
    sides = (min(height, most // max(1, row)), *others)
    return chunk * (_CHUNKS + copies) + max(_buffers(s, batch, sides, kernel_dtype) for s in stages)


def _buffers(stage: StageSpec, batch: int, sides: Sequence[int], dtype: torch.dtype) -> int:
    """What the threads take for a stage's norm, and for its convolution or product."""
    shape = (stage.out_channels, stage.in_channels, *stage.kernel_size)
    most = WORKSPACE + for_further_threads(math.prod(shape) * dtype.itemsize)
    if stage.pointwise:
        return most + for_chunk(batch * math.prod(sides), shape[:2], _CPU, dtype)
    buffers = Buffers(batch, sides, sides, shape, dtype.itemsize, stage.dilation)
    padding = [size // 2 for size in stage.kernel_size]
    return most + buffers.most_bytes(padding) * uses_onednn(_CPU, dtype)
