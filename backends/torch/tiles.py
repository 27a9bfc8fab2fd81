"""Cutting [batch, *spatial, channels] tensors into pieces that fit a cache."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Elements in a tile. On a CPU a few tiles should stay in cache; elsewhere launches cost more than
# memory traffic, so tiles only bound the workspace.
CPU_ELEMENTS_PER_THREAD = 1 << 18
CPU_MOST_THREADS = 8
ACCELERATOR_ELEMENTS = 1 << 23


class Tile(NamedTuple):
    """Some samples, or a strip of one sample along its first spatial axis."""

    samples: slice
    rows: slice  # the strip itself
    padded_rows: slice  # the strip with its halo, cut off at the borders


def tile_elements(device: torch.device) -> int:
    if device.type != "cpu":
        return ACCELERATOR_ELEMENTS
    return CPU_ELEMENTS_PER_THREAD * min(torch.get_num_threads(), CPU_MOST_THREADS)


def tiles(like: Tensor, channels: int, halo: int = 0) -> list[Tile]:
    """Cover `like`, for work that is `channels` wide. Strips start on even rows, for pooling."""
    batch, height, *others, _ = like.shape
    rows = tile_elements(like.device) // (channels * math.prod(others))
    rows = max(2, rows - rows % 2, 8 * halo)  # a thin strip would be mostly halo
    if 2 * rows > height:
        whole, samples = slice(0, height), max(1, rows // height)
        return [Tile(slice(at, at + samples), whole, whole) for at in range(0, batch, samples)]
    starts = list(range(0, height - 1, rows))  # a last single row joins the strip before it
    return [
        Tile(
            slice(sample, sample + 1),
            slice(start, stop),
            slice(max(0, start - halo), min(height, stop + halo)),
        )
        for sample in range(batch)
        for start, stop in zip(starts, [*starts[1:], height], strict=True)
    ]


def channels_adjacent(features: Tensor) -> bool:
    """Whether a position's channels lie side by side in memory."""
    return features.stride(-1) == 1 and (features.shape[-1] > 1 or features.stride(-2) == 1)


def empty_store(shape: Sequence[int], like: Tensor, dtype: torch.dtype, adjacent: bool) -> Tensor:
    """A dense tensor in channels-last memory if `adjacent`, else in torch's usual order."""
    if adjacent:
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty((shape[0], shape[-1], *shape[1:-1]), dtype=dtype).movedim(1, -1)


def empty_matrix(like: Tensor, dtype: torch.dtype, adjacent: bool) -> Tensor:
    """A tensor of `like`'s shape that can be viewed as [positions, channels] in either layout."""
    if adjacent:
        return like.new_empty(like.shape, dtype=dtype)
    return like.new_empty((like.shape[-1], *like.shape[:-1]), dtype=dtype).movedim(0, -1)
