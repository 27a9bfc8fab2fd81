"""The per-channel mathematics of one norm → activation → convolution.

Forward, a norm is one scale and one shift per channel. Backward, with d the gradient behind the
activation, σ = √(variance + eps) and x̂ = (x − mean)/σ:

    dβ = Σd      dγ = Σd·x̂      G += d·γ/σ

A norm that uses batch statistics also owes dx −= (γ·dβ/σ + (x − mean)·γ·dγ/σ²)/rows. That is linear
in two numbers per channel, so all readers of a channel add theirs up, and it is paid once.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from slimskip.backends.protocols.dense import GradientStore, Moments, Stage, StageWeights, Store
from slimskip.backends.protocols.types import Tensor


class Affine(NamedTuple):
    """A norm as x·scale + shift, with what its backward needs to form x̂."""

    scale: Tensor
    shift: Tensor
    mean: Tensor
    inverse_deviation: Tensor


class Line(NamedTuple):
    """intercept + x·slope, per channel."""

    intercept: Tensor
    slope: Tensor


def moments_read_by(stage: Stage, store: Store) -> Moments:
    """The statistics that the stage's norm uses."""
    if not stage.spec.batch_statistics:
        return Moments(stage.weights.mean, stage.weights.variance)
    assert store.moments is not None
    channels = stage.spec.in_channels
    if store.moments.mean.shape[0] == channels:
        return store.moments
    return Moments(store.moments.mean[:channels], store.moments.variance[:channels])


def fold_norm(stage: Stage, store: Store) -> Affine | None:
    if stage.spec.eps is None:
        return None
    mean, variance = moments_read_by(stage, store)
    gamma, beta = stage.weights.gamma, stage.weights.beta
    inverse_deviation = (variance + stage.spec.eps) ** -0.5
    scale = inverse_deviation if gamma is None else gamma * inverse_deviation
    shift = -mean * scale if beta is None else beta - mean * scale
    return Affine(scale, shift, mean, inverse_deviation)


class StageMaths(ABC):
    """The stage primitives of `DenseOps`, built from four that know nothing of batch norm."""

    @abstractmethod
    def rows(self, data: Any) -> Tensor:
        """How many values each channel of a store holds."""

    @abstractmethod
    def apply(self, data: Any, affine: Affine | None, stage: Stage) -> Tensor:
        """convolution(activation(affine(x))), pooled before the convolution if the stage pools."""

    @abstractmethod
    def apply_backward(
        self, data: Any, gradient: Any, affine: Affine | None, stage: Stage, upstream: Tensor
    ) -> tuple[Any, StageWeights]:
        """Add d·scale to `gradient` (None is zero). Return it, with Σd as β's and Σd·x̂ as γ's."""

    @abstractmethod
    def subtract_line(
        self, data: Any, gradient: Any, start: int, stop: int, line: Line | None
    ) -> Tensor:
        """Channels `start:stop` of gradient − line(x), which the caller may overwrite."""

    def convolve(self, store: Store, stage: Stage) -> Tensor:
        return self.apply(store.data, fold_norm(stage, store), stage)

    def convolve_backward(
        self, store: Store, gradient: GradientStore | None, stage: Stage, upstream: Tensor
    ) -> tuple[GradientStore, StageWeights]:
        data, offset, tilt = gradient or GradientStore(None)
        affine = fold_norm(stage, store)
        data, found = self.apply_backward(store.data, data, affine, stage, upstream)
        if affine is not None and stage.spec.batch_statistics:
            channels = stage.spec.in_channels
            own_offset = affine.scale * found.beta
            own_tilt = affine.scale * affine.inverse_deviation * found.gamma
            offset = own_offset if offset is None else offset[:channels] + own_offset
            tilt = own_tilt if tilt is None else tilt[:channels] + own_tilt
        return GradientStore(data, offset, tilt), found

    def settle(self, store: Store, gradient: GradientStore, start: int, stop: int) -> Tensor:
        line = None
        if gradient.offset is not None:
            assert store.moments is not None
            rows = self.rows(store.data)
            slope = gradient.tilt[start:stop] / rows
            mean = store.moments.mean[start:stop]
            line = Line(gradient.offset[start:stop] / rows - mean * slope, slope)
        return self.subtract_line(store.data, gradient.data, start, stop, line)
