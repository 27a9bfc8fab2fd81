"""A convolution's work and scratch memory, from shapes and layouts, for plans, tiles and slabs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from slimskip.backends.algorithms.slabs.program import Scratch
from slimskip.backends.torch.ops.onednn_buffers import (
    BLOCK,
    FEW_CHANNELS,
    WORKSPACE,
    KernelGradient,
    for_further_threads,
)

# Up to this, in the first four dimensions of a batch of one, torch unfolds the image instead.
FEWEST_FOR_ONEDNN = 20480
_WIDEST_DIRECT = 8
_GENERATOR_STATES = 16 << 10  # bytes that a try at slabs holds; `WORKSPACE` has room for them too


def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    is_on = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return is_on and device.type == "cpu" and dtype == torch.float32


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
        wider = math.prod(_filled(n) / n for n in map(self._channels, (x, y)))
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
        if is_usual and is_large and has_onednn(x.device, x.dtype):
            return most
        in_float32 = 2 * x.nbytes * (x.dtype.itemsize < 4)  # some kernels widen half precision
        return most + max(self._unfolded, in_float32)

    def most_in_a_slab(self, trains: bool, padding: Sequence[int] | None) -> Scratch:
        """A bound for each pass. `slabs.convolution` sends even a thin slab to oneDNN.

        `padding` is None if that module pads by hand wherever this keeps to a direct routine.
        """
        x, _, y = self[:3]
        per_result = 2 * BLOCK / self._channels(y) * y.dtype.itemsize
        is_direct = x.device.type != "cpu" or (has_onednn(x.device, x.dtype) and x.ndim > 3)
        unfolded = self._unfolded / max(math.prod(y.shape), 1)
        if self.is_transposed or not is_direct:
            per_result += unfolded
        fixed = self._kernel_copies(True) + self._filled_channels
        if has_onednn(x.device, x.dtype):
            gradient = self._kernel_gradient
            per_result += self._strided_copies / max(math.prod(y.shape), 1)
            # The halo and the padding of those copies do not shrink with the slab.
            border = (max(self.kernel.shape[2:]) - 1) / max(min(gradient.positions), 1)
            fixed += int(self._strided_copies * min(border, 1))
            fixed += (WORKSPACE + for_further_threads(self.kernel.nbytes)) * trains
            may_unfold = gradient.is_never_direct or (padding and gradient.buffer_bytes(padding))
            if trains and (may_unfold or self.is_transposed):
                fixed += gradient.threads * gradient.sum_bytes
            if may_unfold:
                per_result += unfolded * gradient.threads / max(gradient.batch * self.groups, 1)
        return Scratch(1.5, per_result, fixed)

    def allowance(self, unfolds: bool, padding: Sequence[int]) -> int:
        """What it may take beyond `scratch`. Only a budget counts this, until it is measured."""
        if self.x.device.type != "cpu":
            return 0
        if unfolds:  # torch copies each group's input and result, and then joins the results
            return int(self.x.nbytes + self.y.nbytes) * (self.groups > 1) + _GENERATOR_STATES
        counted = self._kernel_copies(False) + self._dilated_sums
        beyond = self._kernel_gradient.buffer_bytes(padding) - counted
        for_threads = WORKSPACE + for_further_threads(self.kernel.nbytes)
        strided = 0 if self.is_transposed else self._strided_copies  # `scratch` has forward's
        return max(self._filled_channels, beyond, strided) + for_threads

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
        sums = torch.get_num_threads() * self._kernel_gradient.sum_bytes
        return int(sums - 2 * self.kernel.nbytes)

    @property
    def _strided_copies(self) -> int:
        """To undo a stride, each thread pads its own copy of a sample. One image is counted."""
        if max(self.strides) == 1 or self.x.device.type != "cpu":
            return 0
        gradient, image = self._kernel_gradient, self.y if self.is_transposed else self.x
        axes = zip(gradient.positions, self.kernel.shape[2:], strict=True)
        padded = math.prod(side + (window - 1) // 2 * 2 for side, window in axes)
        sample = padded * _filled(self._channels(self._positions)) * gradient.itemsize
        return max(0, int(torch.get_num_threads() * sample) - self._in_blocks(image))

    @property
    def _kernel_gradient(self) -> KernelGradient:
        kernel, axes = self.kernel, self.kernel.ndim - 2
        image = self.y if self.is_transposed else self.x
        sides, positions = (each.shape[-axes:] for each in (image, self._positions))
        batch, itemsize = math.prod(image.shape[: -axes - 1]), kernel.dtype.itemsize
        return KernelGradient(
            batch, sides, positions, kernel.shape, itemsize, self.dilations, self.groups
        )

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
        pairs = self.groups * _filled(outputs // self.groups) * _filled(inputs)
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
        return int(image.nbytes // self._channels(image) * _filled(self._channels(image)))


def _filled(channels: int) -> int:
    return -(-channels // BLOCK) * BLOCK
