"""Cutting [batch, *spatial, channels] tensors into pieces that fit a cache, and room for them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from slimskip.backends.torch.dtypes import statistics_dtype

WIDE_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX512"
# Elements in a chunk. On a CPU a few chunks should stay in cache; elsewhere launches cost more than
# memory traffic, so chunks only bound the workspace.
CPU_ELEMENTS_PER_THREAD = 1 << 19
CPU_MOST_THREADS = 8
ACCELERATOR_ELEMENTS = 1 << 23
LEAST_ROWS_PER_HALO = 8  # a thinner strip would be mostly halo


def chunk_elements(device: torch.device) -> int:
    if device.type != "cpu":
        return ACCELERATOR_ELEMENTS
    return CPU_ELEMENTS_PER_THREAD * min(torch.get_num_threads(), CPU_MOST_THREADS)


class Chunking:
    """`like` cut into groups of samples or, if one sample is too large, into strips of each.

    Strips run along the first spatial axis and start on even rows, so that they can be pooled.
    """

    def __init__(self, like: Tensor, channels: int, halo: int = 0) -> None:
        self.batch, height, *others, _ = like.shape
        rows = chunk_elements(like.device) // (channels * math.prod(others))
        rows = max(2, rows - rows % 2, LEAST_ROWS_PER_HALO * halo)
        self.halo = halo
        self.samples = max(1, rows // height)
        # A last single row joins the strip before it.
        starts = list(range(0, height - 1, rows)) if 2 * rows <= height else [0]
        self.strips = list(zip(starts, [*starts[1:], height], strict=True))

    def cut(
        self, features: Tensor, *, halo: bool = False, pooled: bool = False
    ) -> Sequence[Tensor]:
        """Each chunk's view of `features`, which may be the pooled counterpart of `like`."""
        if len(self.strips) == 1:
            return [features] if self.samples >= self.batch else features.split(self.samples)
        margin, step = self.halo if halo else 0, 2 if pooled else 1
        return [
            sample[:, max(0, start - margin) // step : (stop + margin) // step]
            for sample in features.split(1)
            for start, stop in self.strips
        ]

    def margins(self) -> list[int]:
        """The rows of halo above each chunk, which the image's border cuts off."""
        groups = math.ceil(self.batch / self.samples)
        return [min(start, self.halo) for start, _ in self.strips] * groups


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


class Workspace:
    """Named buffers that every chunk of a pass uses again, so that they stay in cache."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}
        self._views: dict[tuple[str, torch.dtype, torch.Size, bool], Tensor] = {}

    def matrix(self, name: str, like: Tensor, adjacent: bool) -> Tensor:
        """As `empty_matrix`, in the statistics' dtype; valid until `name` is asked for again."""
        key = (name, like.dtype, like.shape, adjacent)
        if (view := self._views.get(key)) is not None:
            return view
        dtype = statistics_dtype(like.dtype)
        if not like.is_cpu:
            return empty_matrix(like, dtype, adjacent)
        buffer = self._buffers.pop((name, dtype), None)
        if buffer is None or buffer.numel() < like.numel():
            del buffer  # before the larger one is made
            self._views.clear()
            buffer = like.new_empty(like.numel(), dtype=dtype)
        self._buffers[name, dtype] = buffer
        view = buffer[: like.numel()]
        if adjacent:
            self._views[key] = view.view(like.shape)
        else:
            self._views[key] = view.view(like.shape[-1], *like.shape[:-1]).movedim(0, -1)
        return self._views[key]
