"""The buffers in which oneDNN finds a kernel's gradient. Only a budget counts them.

It has direct routines for the usual convolutions. For the others it unfolds the image and takes a
matrix product, with large buffers for each thread.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

BLOCK = 16  # channels, in its layouts
_WIDEST_WINDOW = 13
# The image axes that its direct routines can pad. With AVX2, a volume's depth is not among them.
_PADDED_AXES = {"AVX512": 3, "AVX2": 2}
_POSITIONS_PER_THREAD = 256  # of a plane; with fewer, each thread takes whole samples
_KERNELS_PER_THREAD = 4
_LEAST_PER_THREAD = 1 << 16
_MOST_PER_THREAD = 1 << 19  # threads divide a larger kernel among them by its channels


def for_further_threads(kernel_bytes: int) -> int:
    """Even in a direct routine, each thread may sum its own part of the gradient."""
    per_thread = min(_LEAST_PER_THREAD + 2 * kernel_bytes, _MOST_PER_THREAD)
    return (torch.get_num_threads() - 1) * per_thread


def pads_directly(sides: Sequence[int], window: Sequence[int]) -> list[bool]:
    """For each axis of an image, whether a direct routine can pad it."""
    first = len(window) - _PADDED_AXES.get(torch.backends.cpu.get_cpu_capability(), len(window))
    pairs = enumerate(zip(sides, window, strict=True))
    return [at >= first and side >= size for at, (side, size) in pairs]


class KernelGradient(NamedTuple):
    """`sides` are those of the image that the kernel slides over, and `positions` of its stops."""

    batch: int
    sides: Sequence[int]
    positions: Sequence[int]
    kernel_shape: Sequence[int]
    itemsize: int
    dilations: Sequence[int]
    groups: int = 1

    @property
    def is_never_direct(self) -> bool:
        """However the image is padded."""
        outputs, inputs, *window = self.kernel_shape
        fills_blocks = not (inputs % BLOCK or outputs // self.groups % BLOCK)
        return (
            torch.backends.cpu.get_cpu_capability() not in _PADDED_AXES
            or max(self.dilations) > 1
            or window[-1] > _WIDEST_WINDOW
            or (self.groups > 1 and not fills_blocks)
        )

    @property
    def buffer_bytes(self) -> int:
        """An upper bound."""
        if not self.is_never_direct and all(pads_directly(self.sides, self.kernel_shape[2:])):
            return 0
        plane = math.prod(self.positions[-2:])
        unfolded = plane * math.prod(self.kernel_shape[1:])
        sample = math.prod(self.sides) * self.kernel_shape[1]
        threads = self.threads if plane < self.threads * _POSITIONS_PER_THREAD else 1
        return threads * (self.sum_bytes + (unfolded + sample) * self.itemsize)

    @property
    def threads(self) -> int:
        """The most that have buffers of their own in a product."""
        return 1 if self.batch == 1 and self.groups <= 2 else torch.get_num_threads()

    @property
    def sum_bytes(self) -> int:
        """What each of those threads has for its sum."""
        return _KERNELS_PER_THREAD * math.prod(self.kernel_shape) * self.itemsize
