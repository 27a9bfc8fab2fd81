"""What the executor of slabs needs from torch."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends import allocator
from slimskip.backends.algorithms.slabs.executor import Index, SlabStore
from slimskip.backends.algorithms.slabs.program import SlabNode
from slimskip.backends.algorithms.slabs.spilling import Spill
from slimskip.backends.torch.layouts import inverse, order_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class _Spilled:
    """Holds the bits, since NumPy lacks some dtypes, in the order that the slabs have in memory."""

    def __init__(self, shape: Sequence[int], like: Tensor, spill: Spill) -> None:
        self._order, self._dtype, self._device = order_of(like.stride()), like.dtype, like.device
        self._bits, shape = _INTEGERS[like.itemsize], [shape[dim] for dim in self._order]
        array = spill(shape, torch.empty(0, dtype=self._bits).numpy().dtype)
        self._array: Any = torch.empty(shape, dtype=self._bits).numpy() if array is None else array

    def __getitem__(self, index: Index) -> Tensor:
        part = torch.from_numpy(self._array[tuple(index[dim] for dim in self._order)])
        return part.to(self._device).view(self._dtype).permute(inverse(self._order))

    def __setitem__(self, index: Index, part: Tensor) -> None:
        part = part.resolve_conj().resolve_neg()
        bits = part.permute(self._order).view(self._bits).numpy(force=True)
        self._array[tuple(index[dim] for dim in self._order)] = bits


class TorchSlabOps:
    def __init__(self, spill: Spill = lambda shape, dtype: None) -> None:
        self._spill = spill

    def make_room(self, latest: Tensor) -> None:
        if latest.is_cpu:
            allocator.make_room(nbytes := latest.nbytes)
            if latest.grad_fn is not None:  # so also between the ops of its backward
                latest.register_hook(lambda _: allocator.make_room(nbytes))

    def new_store(self, node: SlabNode, like: Tensor, is_spilled: bool) -> SlabStore:
        if is_spilled:
            return _Spilled(node.shape, like, self._spill)
        order = order_of(like.stride()) if all(like.stride()) else list(range(like.ndim))
        return torch.empty_permuted(node.shape, order, dtype=like.dtype, device=like.device)

    stack = staticmethod(torch.stack)
    maximum = staticmethod(torch.maximum)
    minimum = staticmethod(torch.minimum)

    def tracking(self) -> contextlib.AbstractContextManager[object]:
        return torch.enable_grad()

    def tracked(self, tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_()

    def gradients(
        self, result: Tensor, upstream: Tensor, leaves: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        if not result.requires_grad:
            return [None] * len(leaves)
        upstream = upstream.to(result.dtype).expand_as(result)
        return torch.autograd.grad(result, leaves, upstream, allow_unused=True)

    def add_into(self, total: Tensor | None, like: Tensor, index: Index, part: Tensor) -> Tensor:
        total = torch.zeros_like(like) if total is None else total
        total[index].add_(part)
        return total
