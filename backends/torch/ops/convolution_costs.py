"""A convolution's work and scratch memory, from shapes and layouts, for plans, tiles and slabs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from slimskip.backends.algorithms.slabs.program import Scratch
from slimskip.backends.torch.ops.onednn_buffers import (
    BLOCK,
    FEW_CHANNELS,
    SUM_ITEMSIZE,
    WORKSPACE,
    Buffers,
    filled,
    for_further_threads,
    uses_onednn,
)
from slimskip.backends.torch.ops.scratch import SUNDRIES

# Up to this, in the first four dimensions of a batch of one, torch unfolds the image instead.
FEWEST_FOR_ONEDNN = 20480
_WIDEST_DIRECT = 8


def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and uses_onednn(device, dtype)


class ConvolutionCosts(NamedTuple):
    """`x`, `kernel` and `y` are tensors, or a recording's descriptions of them.

    A library copies the kernel into a layout of its own. It either does that to the images too, or
    unfolds one of them to a matrix.
    """

    x: Any
    kernel: Any
    y: Any
    strides: Sequence[int]
    dilations: Sequence[int]
    is_transposed: bool
    groups: int

    @property
    def work(self) -> int:
        """In floating-point operations."""
        return int(2 * math.prod(self._positions.shape) * math.prod(self.kernel.shape[1:]))

    def scratch(self, unfolds: bool) -> tuple[int, int]:
        """What forward and backward take, on the tensors' own layouts. A plan adds a margin."""
        x, kernel, y = self[:3]
        wide_x, wide_y = self._in_blocks(x), self._in_blocks(y)
        if unfolds:
            forward = backward = self._unfolded
        elif x.shape[1] < FEW_CHANNELS and x.is_cpu and x.stride(1) == kernel.stride(1) == 1:
            forward = backward = wide_x * (y.shape[1] < BLOCK) + x.nbytes  # it reads them in place
        elif x.shape[1] < FEW_CHANNELS:
            forward = backward = (wide_x if y.shape[1] < BLOCK else x.nbytes) + 2 * wide_y
        elif y.stride(1) == 1:
            # Where layouts are mixed, the gradient may arrive in the other one too.
            forward = x.nbytes * (x.stride(1) != 1)
            mixed = forward + y.nbytes + kernel.nbytes if forward or kernel.stride(1) != 1 else 0
            backward = max(mixed, (wide_x + wide_y) * (self.groups > 1))
        else:
            forward = max(wide_x + wide_y, 2 * wide_y * self.is_transposed)
            backward = max(forward, 2 * wide_x * (max(self.strides) > 1 or x.ndim > 4))
        copies = self._kernel_copies(y.stride(1) == 1) + self._dilated_sums
        if self.is_transposed and not unfolds:
            forward += self._strided_copies
        return kernel.nbytes + forward, copies + backward

    def most_in_a_tile(self, is_padded: bool) -> int:
        """A bound for forward, whichever layout and algorithm the library chooses."""
        x, kernel, y = self[:3]
        wider = math.prod(filled(n) / n for n in map(self._channels, (x, y)))
        # The kernel is first copied to the input's layout, and from there to the blocked one.
        most = self._in_blocks(x) + self._in_blocks(y) + int(kernel.nbytes * (1 + wider))
        if is_padded or max(self.strides) > 1:
            most += x.nbytes  # a padded or a thinned copy
        if x.device.type != "cpu":
            return 2 * most
        if self.is_transposed:
            most += self._strided_copies
        is_usual = self.groups == 1 and max(self.dilations) == 1 and not self.is_transposed
        is_large = math.prod(x.shape[:4]) > FEWEST_FOR_ONEDNN
        if is_usual and is_large and has_onednn(x.device, y.dtype):
            return most
        in_float32 = 2 * x.nbytes * (x.dtype.itemsize < 4)  # some kernels widen half precision
        return most + max(self._unfolded, in_float32) + self._buffers.widened_samples

    def most_in_a_slab(self, trains: bool, padding: Sequence[int] | None) -> Scratch:
        """A bound for each pass. `slabs.convolution` sends even a thin slab to oneDNN.

        `padding` is None if that module pads by hand wherever this keeps to a direct routine.
        """
        x, _, y = self[:3]
        per_result = 2 * BLOCK / self._channels(y) * y.dtype.itemsize
        is_direct = x.device.type != "cpu" or (has_onednn(x.device, y.dtype) and x.ndim > 3)
        results = max(math.prod(y.shape), 1)
        if self.is_transposed or not is_direct:
            per_result += (self._unfolded + self._widened(y.nbytes)) / results
        fixed = self._kernel_copies(True) + self._filled_channels + SUNDRIES
        if uses_onednn(x.device, y.dtype):
            buffers = self._buffers
            copies = self._strided_copies + buffers.widened_samples
            per_result += (copies + self._beyond_in_forward(True)) / results
            # The halo and the padding of those copies do not shrink with the slab.
            border = (max(self.kernel.shape[2:]) - 1) / max(min(buffers.positions), 1)
            fixed += int(copies * min(border, 1)) + buffers.widened_kernels
            fixed += (WORKSPACE + for_further_threads(self.kernel.nbytes)) * trains
            may_unfold = buffers.may_unfold(padding)
            if trains and (may_unfold or self.is_transposed):
                fixed += buffers.threads * buffers.sum_bytes
            if may_unfold:
                summed = max(self._unfolded, self._widened(self._unfolded)) / results
                per_result += summed * buffers.threads / max(buffers.batch * self.groups, 1)
        return Scratch(1.5, per_result, fixed)

    def allowance(self, unfolds: bool, padding: Sequence[int]) -> int:
        """What it may take beyond `scratch`. Only a budget counts this, until it is measured."""
        if self.x.device.type != "cpu":
            return 0
        x, kernel, y = self[:3]
        if unfolds:
            # torch copies each group's images, or those in another layout, and joins the results.
            is_copied = self.groups > 1 or self.is_transposed or x.stride(-1) != 1
            return int(x.nbytes + y.nbytes) * is_copied + self._widened(y.nbytes)
        buffers = self._buffers.most_bytes(padding)
        backward = buffers - self._kernel_copies(False) - self._dilated_sums
        strided = 0 if self.is_transposed else self._strided_copies  # `scratch` has forward's
        forward = self._beyond_in_forward(y.stride(1) == 1) + buffers * self.is_transposed
        forward += kernel.nbytes * (y.stride(1) == 1 != kernel.stride(1))  # reordered twice
        for_threads = WORKSPACE + for_further_threads(kernel.nbytes)
        return max(self._filled_channels + strided, backward, forward) + for_threads

    def _beyond_in_forward(self, is_channels_last: bool) -> int:
        """A transposed one sums its whole result apart."""
        x, _, y = self[:3]
        if not self.is_transposed:
            return 0
        wide_x, wide_y = self._in_blocks(x), self._in_blocks(y)
        copies = int(y.nbytes) + wide_y if is_channels_last else min(wide_x, wide_y)
        return copies + self._widened(wide_y)

    def _widened(self, nbytes: int) -> int:
        """The bytes of a copy in float32, which is made only from half precision."""
        itemsize = self.y.dtype.itemsize
        return int(nbytes // itemsize * SUM_ITEMSIZE * (itemsize < SUM_ITEMSIZE))

    def _kernel_copies(self, is_channels_last: bool) -> int:
        """What backward takes for the kernel and its gradient, in the library's layouts."""
        kernel = self.kernel
        copies: int = 2 * kernel.nbytes
        if self.x.device.type != "cpu":
            return copies
        if self.groups > 1 and kernel.shape[-1] > 3 and is_channels_last:
            copies += self._kernel_in_blocks
        return copies

    @property
    def _dilated_sums(self) -> int:
        """What each thread's own sum of such a kernel's gradient adds to the kernel's copies."""
        if self.x.device.type != "cpu" or max(self.dilations) == 1:
            return 0
        sums = torch.get_num_threads() * self._buffers.sum_bytes
        return int(sums - 2 * self.kernel.nbytes)

    @property
    def _strided_copies(self) -> int:
        """To undo a stride, each thread pads its own copy of a sample. One image is counted."""
        if max(self.strides) == 1 or self.x.device.type != "cpu":
            return 0
        buffers, image = self._buffers, self.y if self.is_transposed else self.x
        axes = zip(buffers.positions, self.kernel.shape[2:], strict=True)
        padded = math.prod(side + (window - 1) // 2 * 2 for side, window in axes)
        sample = padded * filled(self._channels(self._positions)) * buffers.itemsize
        return max(0, int(torch.get_num_threads() * sample) - self._in_blocks(image))

    @property
    def _buffers(self) -> Buffers:
        kernel, axes = self.kernel, self.kernel.ndim - 2
        image = self.y if self.is_transposed else self.x
        sides, positions = (each.shape[-axes:] for each in (image, self._positions))
        batch, itemsize = math.prod(image.shape[: -axes - 1]), self.y.dtype.itemsize
        steps = self.dilations, self.groups, max(self.strides) > 1
        return Buffers(batch, sides, positions, kernel.shape, itemsize, *steps)

    @property
    def _filled_channels(self) -> int:
        """oneDNN fills up a kernel's channels. It may spare those of a first layer."""
        if self.x.device.type != "cpu":
            return 0
        if self._channels(self.x) < FEW_CHANNELS:
            has_gradient = getattr(self.x, "requires_grad", True)  # a description does not say
            is_filled = has_gradient or self.is_transposed or self.kernel.shape[-1] > _WIDEST_DIRECT
        else:
            is_filled = self.groups == 1
        return max(0, self._kernel_in_blocks - 2 * self.kernel.nbytes) * is_filled

    @property
    def _kernel_in_blocks(self) -> int:
        """Its bytes, with each group's channels filled up to whole blocks."""
        outputs, inputs, *window = self.kernel.shape
        pairs = self.groups * filled(outputs // self.groups) * filled(inputs)
        return int(pairs * math.prod(window) * self.kernel.dtype.itemsize)

    @property
    def _positions(self) -> Any:
        """The image at each of whose positions the kernel is applied once."""
        return self.x if self.is_transposed else self.y

    @property
    def _unfolded(self) -> int:
        per_channel = self._positions.nbytes // self._channels(self._positions)
        return int(per_channel * math.prod(self.kernel.shape[1:]) * self.groups)

    def _channels(self, image: Any) -> int:
        return int(image.shape[1 - self.kernel.ndim])

    def _in_blocks(self, image: Any) -> int:
        """Its bytes, with the channels filled up to whole blocks."""
        return int(image.nbytes // self._channels(image) * filled(self._channels(image)))
