"""The buffers in which oneDNN finds a kernel's gradient. Only a budget counts them.

It has direct routines for the usual convolutions. For the others it unfolds the image and takes a
matrix product, with large buffers for each thread.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

BLOCK = 16  # channels, in its layouts
FEW_CHANNELS = 4  # an image with fewer, as in a first layer, has routines of its own
_WIDEST_WINDOW = 13
_KNOWN_CPUS = ("AVX512", "AVX2")
_POSITIONS_PER_THREAD = 256  # of a plane; with fewer, each thread takes whole samples
_KERNELS_PER_THREAD = 4
WORKSPACE = 1 << 18  # bytes that it may take on one thread, however small the op
_LEAST_PER_THREAD = 1 << 16
_MOST_PER_THREAD = 1 << 19  # threads divide a larger kernel among them by its channels


def for_further_threads(kernel_bytes: int) -> int:
    """Even in a direct routine, each thread may sum its own part of the gradient."""
    per_thread = min(_LEAST_PER_THREAD + 2 * kernel_bytes, _MOST_PER_THREAD)
    return (torch.get_num_threads() - 1) * per_thread


def pads_directly(
    sides: Sequence[int], kernel_shape: Sequence[int], padding: Sequence[int]
) -> list[bool]:
    """For each axis of an image, whether a direct routine can pad both its ends by that much."""
    _, channels, *window = kernel_shape
    suits_avx512 = channels < FEW_CHANNELS or channels >= BLOCK
    has_avx512 = suits_avx512 and torch.backends.cpu.get_cpu_capability() == "AVX512"

    def in_avx512_routine(axis: int) -> bool:
        is_too_shallow = axis == -3 and sides[axis] < window[axis]
        return has_avx512 and padding[axis] <= window[axis] // 2 and not is_too_shallow

    def in_avx2_routine(axis: int) -> bool:
        return padding[axis] < window[axis] <= sides[axis] and not (axis == -3 and padding[axis])

    axes = range(-len(window), 0)
    routines = ([can_pad(x) for x in axes] for can_pad in (in_avx512_routine, in_avx2_routine))
    return max(routines, key=sum)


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
            torch.backends.cpu.get_cpu_capability() not in _KNOWN_CPUS
            or max(self.dilations) > 1
            or window[-1] > _WIDEST_WINDOW
            or (self.groups > 1 and not fills_blocks)
        )

    def buffer_bytes(self, padding: Sequence[int]) -> int:
        """An upper bound."""
        can_pad = pads_directly(self.sides, self.kernel_shape, padding)
        if all(can_pad) and not self.is_never_direct:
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
