"""The buffers that oneDNN takes for a convolution. Only a budget counts them.

It has direct routines for the usual convolutions. For the others it unfolds the image and takes a
matrix product, with large buffers for each thread.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from slimskip.backends.torch import internals

BLOCK = 16  # channels, in its layouts
FEW_CHANNELS = 4  # an image with fewer, as in a first layer, has routines of its own
_WIDEST_WINDOW = 13
_KNOWN_CPUS = ("AVX512", "AVX2")
_POSITIONS_PER_THREAD = 256  # of a plane; with fewer, each thread takes whole samples
_KERNELS_PER_THREAD = 4
SUM_ITEMSIZE = 4  # it sums in float32, whatever it is given
WORKSPACE = 1 << 18  # bytes that it may take on one thread, however small the op
_LEAST_PER_THREAD = 1 << 16
_MOST_PER_THREAD = 1 << 19  # threads divide a larger kernel among them by its channels


def uses_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    is_on = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return is_on and device.type == "cpu" and (dtype == torch.float32 or _takes_half(dtype))


@functools.cache
def _takes_half(dtype: torch.dtype) -> bool:
    """That depends on the CPU's instructions. torch tells it through ops, which no tape may see."""
    with internals.without_dispatch_modes(), internals.without_functions():
        if dtype == torch.bfloat16:
            return bool(internals.onednn_takes_bfloat16())
        return dtype == torch.float16 and bool(internals.onednn_takes_float16())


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


def filled(channels: int) -> int:
    """Up to whole blocks."""
    return -(-channels // BLOCK) * BLOCK


class Buffers(NamedTuple):
    """`sides` are those of the image that the kernel slides over, and `positions` of its stops."""

    batch: int
    sides: Sequence[int]
    positions: Sequence[int]
    kernel_shape: Sequence[int]
    itemsize: int
    dilations: Sequence[int]
    groups: int = 1
    is_strided: bool = False

    def most_bytes(self, padding: Sequence[int]) -> int:
        """An upper bound for each pass."""
        return max(self._for_products(padding), self.widened_samples + self.widened_kernels)

    def may_unfold(self, padding: Sequence[int] | None) -> bool:
        """For the kernel's gradient. Without `padding`: however the image is padded."""
        _, inputs, *window = self.kernel_shape
        return (
            torch.backends.cpu.get_cpu_capability() not in _KNOWN_CPUS
            or max(self.dilations) > 1
            or window[-1] > _WIDEST_WINDOW
            or self._has_odd_groups
            or (self._is_half and inputs < BLOCK and max(window) > 1)
            or not all(pads_directly(self.sides, self.kernel_shape, padding) if padding else ())
        )

    @property
    def threads(self) -> int:
        """The most that have buffers of their own in a product."""
        return 1 if self.batch == 1 == self.groups else torch.get_num_threads()

    @property
    def sum_bytes(self) -> int:
        """What each of those threads has for its sum."""
        return _KERNELS_PER_THREAD * math.prod(self.kernel_shape) * SUM_ITEMSIZE

    @property
    def widened_samples(self) -> int:
        """In half precision, each thread transposes its own sample, or sums one in float32."""
        if not self._is_half:
            return 0
        outputs, inputs, *window = self.kernel_shape
        padded = math.prod(side + size for side, size in zip(self.sides, window, strict=True))
        both = padded * filled(inputs), math.prod(self.positions) * filled(outputs // self.groups)
        return torch.get_num_threads() * max(both) * SUM_ITEMSIZE * min(self.groups, 2)

    @property
    def widened_kernels(self) -> int:
        """In half precision, the kernel's whole gradient is first summed in float32."""
        if not self._is_half:
            return 0
        outputs, inputs, *window = self.kernel_shape
        pairs = self.groups * filled(outputs // self.groups) * filled(inputs)
        return pairs * math.prod(window) * SUM_ITEMSIZE

    def _for_products(self, padding: Sequence[int]) -> int:
        if not self.may_unfold(padding):
            return 0
        plane = math.prod(self.positions[-2:])
        unfolded = plane * math.prod(self.kernel_shape[1:])
        sample = math.prod(self.sides) * self.kernel_shape[1]
        threads = self.threads if plane < self.threads * _POSITIONS_PER_THREAD else 1
        # These have no direct routine for the other two passes either, which share out any plane.
        never_direct = self._has_odd_groups or (self.is_strided and max(self.dilations) > 1)
        images = (self.threads if never_direct else threads) * (unfolded + sample)
        return threads * self.sum_bytes + images * SUM_ITEMSIZE

    @property
    def _has_odd_groups(self) -> bool:
        outputs, inputs, *_ = self.kernel_shape
        return self.groups > 1 and bool(inputs % BLOCK or outputs // self.groups % BLOCK)

    @property
    def _is_half(self) -> bool:
        return self.itemsize < SUM_ITEMSIZE
