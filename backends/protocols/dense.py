"""The primitives that the dense block and the transition need from a framework.

Unless a primitive says otherwise, feature tensors are indexed [batch, *spatial, channels], with any
strides, and per-channel vectors are float32 (float64 for float64 features). A store or gradient
store passed to a primitive is consumed: use the one that comes back.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from slimskip.backends.protocols.types import Tensor


class Moments(NamedTuple):
    """Each channel's mean and biased variance."""

    mean: Tensor
    variance: Tensor


class StageSpec(NamedTuple):
    """One norm → activation → convolution, with stride 1 and "same" zero padding."""

    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    dilation: tuple[int, ...]
    slope: float  # of the activation below zero, from 0 (ReLU) to 1 (none)
    eps: float | None  # None without a norm
    batch_statistics: bool
    pool: bool = False  # an unpadded 2x average pool follows; pointwise stages only

    @property
    def pointwise(self) -> bool:
        return max(self.kernel_size) == 1


class StageWeights(NamedTuple):
    """A stage's tensors, or their gradients; None for what it lacks.

    The kernel has the backend's own layout, and its dtype is the one that the convolution
    multiplies in and returns. `mean` and `variance` are the fixed statistics of a norm that does
    not use the batch's.
    """

    kernel: Tensor = None
    bias: Tensor = None
    gamma: Tensor = None
    beta: Tensor = None
    mean: Tensor = None
    variance: Tensor = None


class Stage(NamedTuple):
    spec: StageSpec
    weights: StageWeights
    frozen_kernel: bool = False  # its gradient may be skipped


class Store(NamedTuple):
    """Features, of which the first `filled` channels are written.

    `moments` is None if no reader needs batch statistics. Otherwise it covers at least the channels
    that such a reader has read.
    """

    data: Any  # opaque: one buffer in torch, a list of pieces in TensorFlow
    filled: int
    moments: Moments | None


class GradientStore(NamedTuple):
    """The gradient G of a store, less the terms that run through the batch statistics.

    Those are owed as two sums per channel: dx = G − (offset + (x − mean)·tilt) / rows. They are
    None until a norm adds to them, and only as many channels stay valid as the last stage read.
    """

    data: Any
    offset: Tensor = None
    tilt: Tensor = None


class DenseOps(Protocol):
    """The primitives of the dense block and the transition."""

    def wrap(self, features: Tensor, *, measure: bool) -> Store:
        """A full store that reads `features` in place, with its moments if `measure`."""

    def append(self, store: Store, features: Tensor) -> Store:
        """Write `features` after the filled channels, and their moments if the store keeps any."""

    def convolve(self, store: Store, stage: Stage) -> Tensor:
        """Apply the stage to the store's first `in_channels` channels."""

    def convolve_backward(
        self, store: Store, gradient: GradientStore | None, stage: Stage, upstream: Tensor
    ) -> tuple[GradientStore, StageWeights]:
        """Add the stage's share to `gradient` (None is zero); return its weights' gradients too."""

    def settle(self, store: Store, gradient: GradientStore, start: int, stop: int) -> Tensor:
        """The finished gradient of channels `start:stop`, which are not valid in G afterwards."""

    def drop(self, features: Tensor, mask: Tensor, scale: float) -> Tensor:
        """Scale what the backend's `mask` keeps and zero the rest. Consumes `features`."""

    def wait(
        self, store: Store, gradient: GradientStore, done: Sequence[StageWeights]
    ) -> tuple[Store, GradientStore, list[StageWeights]]:
        """Hold back every reader of the store until `gradient` and `done` are computed."""
