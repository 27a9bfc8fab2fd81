"""The dense primitives through the kernels, for any framework that can run them.

A store is one buffer. Spatial convolutions, and a transition's after its pool, stay with the
framework. Two results are put off until their use is known, which saves a pass over each:

- a 1x1 convolution, until it is known whether its result is to be measured;
- the gradient of a store with one reader, until the correction can be applied as it is written.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from slimskip.backends.kernels.dense import activation, moments, pointwise
from slimskip.backends.kernels.dense.features import most_groups
from slimskip.backends.kernels.runtime import selection
from slimskip.backends.kernels.runtime.launch import InPlace, New, Runner, blocks
from slimskip.backends.protocols.dense import GradientStore, Moments, Stage, StageWeights, Store
from slimskip.backends.protocols.types import Tensor


class _Product(NamedTuple):
    """A pointwise stage that has not been run yet."""

    store: Store
    stage: Stage


class _Behind(NamedTuple):
    """The gradient of a stage's activated input, standing in for that of its input."""

    source: Tensor
    stage: Stage
    gradient: Tensor


class KernelDenseOps(ABC):
    """`DenseOps` through the kernels. A subclass supplies its framework's convolution."""

    # Kernels are [out, in, *size] if so, and [*size, in, out] if not.
    outputs_first: bool

    def __init__(self, runner: Runner, *, tf32: bool) -> None:
        self.runner = runner
        self._tf32 = tf32

    def is_fused(self, stage: Stage) -> bool:
        """Whether the kernels run the stage's convolution too.

        Float32 without TF32 has no tensor cores to use, so on a GPU it is left to the framework.
        """
        spec = stage.spec
        fits = spec.pointwise and not spec.pool and spec.out_channels <= pointwise.MOST_OUTPUTS
        return fits and (self._precision(stage) == "tf32" or selection.interpreting())

    @abstractmethod
    def convolution(self, activated: Tensor, stage: Stage) -> Tensor:
        """The stage's convolution and bias alone."""

    @abstractmethod
    def convolution_backward(
        self, activated: Tensor, stage: Stage, upstream: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `activated` and of the kernel (None if that is frozen)."""

    @abstractmethod
    def channel_sums(self, features: Tensor) -> Tensor: ...

    @abstractmethod
    def apply_mask(self, features: Tensor, mask: Tensor, scale: float) -> Tensor: ...

    def wait(
        self, store: Store, gradient: GradientStore, done: Sequence[StageWeights]
    ) -> tuple[Store, GradientStore, list[StageWeights]]:
        return store, gradient, list(done)

    def addressable(self, tensor: Tensor) -> Tensor:
        """`tensor` or a copy: a vector dense, and features with one stride for their positions."""
        return tensor

    def wrap(self, features: Tensor, *, measure: bool) -> Store:
        if isinstance(features, _Product):
            return self._multiply(*features, measure=measure)
        features, channels = self.addressable(features), features.shape[-1]
        if not measure:
            return Store(features, channels, None)
        vector = New((channels,), "float32")
        mean, variance, _ = self.runner.run(
            moments.append, features, None, vector, vector, _partials(channels), start=0
        )
        return Store(features, channels, Moments(mean, variance))

    def allocate(self, features: Tensor, channels: int, *, measure: bool) -> Store:
        """A new store with room for `channels` channels, which begins with `features`."""
        data = New((*self.runner.shape(features)[:-1], channels), self.runner.dtype(features))
        vector = New((channels,), "float32")
        return self._write(features, data, [vector, vector] if measure else [], 0)

    def append(self, store: Store, features: Tensor) -> Store:
        vectors = [InPlace(vector) for vector in store.moments or ()]
        return self._write(self._computed(features), InPlace(store.data), vectors, store.filled)

    def drop(self, features: Tensor, mask: Tensor, scale: float) -> Tensor:
        return self.apply_mask(self._computed(features), mask, scale)

    def convolve(self, store: Store, stage: Stage) -> Tensor:
        if self.is_fused(stage):
            return _Product(store, stage)
        return self.convolution(self._activate(store, stage), stage)

    def convolve_backward(
        self, store: Store, gradient: GradientStore | None, stage: Stage, upstream: Tensor
    ) -> tuple[GradientStore, StageWeights]:
        """If `gradient` is None, the store that comes back may only be given to `settle`."""
        store = store._replace(data=self.addressable(store.data))
        _, offset, tilt = gradient or GradientStore(None)
        if gradient is not None and self.is_fused(stage):
            data, kernel, sums = self._multiply_backward(store, gradient, stage, upstream)
        else:
            data, kernel, sums = self._activate_backward(store, gradient, stage, upstream)
        _, gamma, beta, *owed = sums or [None] * 3
        bias = None if stage.weights.bias is None else self.channel_sums(upstream)
        return GradientStore(data, *(owed or (offset, tilt))), StageWeights(
            kernel, bias, gamma, beta
        )

    def settle(self, store: Store, gradient: GradientStore, start: int, stop: int) -> Tensor:
        owed = [None] * 3
        if gradient.offset is not None:
            assert store.moments is not None
            owed = [gradient.offset, gradient.tilt, store.moments.mean]
        # The input's gradient follows the store's layout; the others go to a convolution.
        shape = (*self.runner.shape(store.data)[:-1], stop - start)
        output = New(shape, self.runner.dtype(store.data), None if start else store.data)
        if isinstance(gradient.data, _Behind):
            source, stage, behind = gradient.data
            output = output._replace(like=source)  # the store's own order may not be addressable
            operands = (source, behind, output, *self._norm(store, stage), *owed)
            settings = {**_settings(stage), "pool": stage.spec.pool}
            return self.runner.run(activation.settle_behind, *operands, **settings)[0]
        operands = (store.data, gradient.data, output, *owed)
        return self.runner.run(activation.settle, *operands, start=start)[0]

    def _write(self, features: Tensor, data: Any, vectors: Sequence[Any], start: int) -> Store:
        channels = features.shape[-1]
        measuring = [*vectors, _partials(channels)] if vectors else [None] * 3
        data, *measured = self.runner.run(
            moments.append, self.addressable(features), data, *measuring, start=start
        )
        return Store(data, start + channels, Moments(*measured[:2]) if measured else None)

    def _computed(self, features: Tensor) -> Tensor:
        if isinstance(features, _Product):
            return self._multiply(*features, measure=False).data
        return features

    def _norm(self, store: Store, stage: Stage) -> list[Tensor]:
        """Mean, variance, gamma and beta. The first two may be longer than the stage needs."""
        spec, weights = stage.spec, stage.weights
        if spec.eps is None:
            return [None] * 4
        statistics = store.moments if spec.batch_statistics else (weights.mean, weights.variance)
        assert statistics is not None
        return [self.addressable(each) for each in (*statistics, weights.gamma, weights.beta)]

    def _precision(self, stage: Stage) -> str:
        exact = not self._tf32 and self.runner.dtype(stage.weights.kernel) == "float32"
        return "ieee" if exact else "tf32"

    def _product_settings(self, stage: Stage) -> dict[str, Any]:
        precision = self._precision(stage)
        return {**_settings(stage), "precision": precision, "outputs_first": self.outputs_first}

    def _multiply(self, store: Store, stage: Stage, *, measure: bool) -> Store:
        kernel, outputs = stage.weights.kernel, stage.spec.out_channels
        sizes = self.runner.shape(store.data)[:-1]
        measuring: list[Any] = [None] * 3
        if measure:
            rows = sizes[0]
            for size in sizes[1:]:
                rows = rows * size
            groups = blocks(rows, pointwise.FEWEST_FORWARD_ROWS)
            measuring = [*[New((outputs,), "float32")] * 2, _partials(outputs, groups)]
        data, *measured = self.runner.run(
            pointwise.forward,
            store.data,
            kernel,
            self.addressable(stage.weights.bias),
            New((*sizes, outputs), self.runner.dtype(kernel)),
            *measuring,
            *self._norm(store, stage),
            **self._product_settings(stage),
        )
        return Store(data, outputs, Moments(*measured[:2]) if measure else None)

    def _multiply_backward(
        self, store: Store, gradient: GradientStore, stage: Stage, upstream: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        kernel, (inputs, outputs, *_) = stage.weights.kernel, stage.spec
        dtype = self.runner.dtype(kernel)
        groups = pointwise.most_backward_groups(inputs)
        learning: list[Any] = [None] * 2
        if not stage.frozen_kernel:
            whole = New(self.runner.shape(kernel), dtype, kernel)
            learning = [New((groups, inputs * outputs), "float32"), whole]
        data, *sums = self.runner.run(
            pointwise.backward,
            store.data,
            self.addressable(upstream),
            InPlace(gradient.data),
            kernel,
            *learning,
            *self._norm(store, stage),
            *_norm_sums(stage, gradient, groups),
            **self._product_settings(stage),
        )
        return (data, None, sums) if stage.frozen_kernel else (data, sums[1], sums[2:])

    def _activate(self, store: Store, stage: Stage) -> Tensor:
        spec = stage.spec
        batch, *sizes, _ = self.runner.shape(store.data)
        shape = (batch, *(size // 2 if spec.pool else size for size in sizes), spec.in_channels)
        output = New(shape, self.runner.dtype(stage.weights.kernel))
        operands = (store.data, output, *self._norm(store, stage))
        return self.runner.run(activation.forward, *operands, **_settings(stage), pool=spec.pool)[0]

    def _activate_backward(
        self, store: Store, gradient: GradientStore | None, stage: Stage, upstream: Tensor
    ) -> tuple[Any, Tensor, list[Tensor]]:
        behind, kernel = self.convolution_backward(self._activate(store, stage), stage, upstream)
        if gradient is None and stage.spec.eps is None:
            return _Behind(store.data, stage, behind), kernel, []
        written = self.runner.run(
            activation.backward,
            store.data,
            behind,
            gradient and InPlace(gradient.data),
            *self._norm(store, stage),
            *_norm_sums(stage, gradient, most_groups(stage.spec.in_channels)),
            **_settings(stage),
            pool=stage.spec.pool,
        )
        if gradient is None:
            return _Behind(store.data, stage, behind), kernel, written
        return written[0], kernel, written[1:]


def _settings(stage: Stage) -> dict[str, Any]:
    return {"channels": stage.spec.in_channels, "eps": stage.spec.eps, "slope": stage.spec.slope}


def _partials(channels: int, groups: Any = None) -> New:
    return New((most_groups(channels) if groups is None else groups, 2, channels), "float32")


def _norm_sums(stage: Stage, gradient: GradientStore | None, groups: int) -> list[Any]:
    """The operands of `sums.NormSums`."""
    spec = stage.spec
    if spec.eps is None:
        return [None] * 7
    vector = New((spec.in_channels,), "float32")
    _, offset, tilt = gradient or GradientStore(None)
    owed = [offset, tilt, vector, vector] if spec.batch_statistics else [None] * 4
    return [_partials(spec.in_channels, groups), vector, vector, *owed]
