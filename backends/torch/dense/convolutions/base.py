"""What every convolution of a chunk offers."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from slimskip.backends.protocols.dense import Stage
from slimskip.backends.torch.dtypes import cast, statistics_dtype


class Convolution(ABC):
    """Lives for one pass over a stage's chunks, and adds up the kernel's gradient."""

    adjacent = True  # the layout in which it wants its input
    halo = 0

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.backward_width = stage.spec.in_channels  # of the widest tensor that backward makes
        self._total: Tensor | None = None

    @abstractmethod
    def whole(self, activated: Tensor) -> Tensor:
        """The output, with its channels adjacent, for an input that is not cut into strips."""

    @abstractmethod
    def forward(self, activated: Tensor, output: Tensor, margin: int) -> None:
        """Write a chunk's output; its input starts with `margin` rows of halo."""

    @abstractmethod
    def backward(
        self, activated: Tensor, upstream: Tensor, margin: int, room: Tensor | None = None
    ) -> Tensor:
        """The gradient of `activated`, in its dtype and layout, halo included.

        It may be made in `room`, a contiguous tensor of the kernel's dtype.
        """

    def kernel_gradient(self) -> Tensor | None:
        return None if self._total is None else self._as_kernel(self._total)

    @abstractmethod
    def _as_kernel(self, total: Tensor) -> Tensor: ...

    def _add(self, share: Tensor) -> None:
        total = self._total
        self._total = (
            share if total is None else cast(total, statistics_dtype(total.dtype)).add_(share)
        )


def product_in(rows: Tensor, matrix: Tensor, room: Tensor | None) -> Tensor:
    return torch.mm(rows, matrix, out=None if room is None else room.view(-1, matrix.shape[1]))
