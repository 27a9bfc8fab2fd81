"""The first-use check of a recorded dense pass, against the same pass in torch's own ops.

Both run on sampled twins of the real operands. A twin keeps all that a compiled kernel depends on:
its dtype, its alignment, its order of axes, and each size and stride modulo 8. So the recording
itself runs, with every variant that it has, on enough rows to fill each panel and each pipeline.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from slimskip.backends.frameworks import dtype_name
from slimskip.backends.kernels.runtime import selection
from slimskip.backends.kernels.runtime.launch import VECTOR_BYTES
from slimskip.backends.kernels.runtime.selection import Obstacle, Sample
from slimskip.backends.protocols.dense import StageWeights, Store
from slimskip.backends.torch.dense.chunked_ops import TorchDenseOps
from slimskip.backends.torch.dense.kernels.recording import Recording, Watch, sizes_of
from slimskip.backends.torch.dense.operands import Operands, Pass, PassConfig
from slimskip.backends.torch.kernel_runner import run_trial

_MODULUS = 8
# A result shorter than this may be near zero by chance, so all such are compared as one.
_FEW_VALUES = 32


class _WatchedOps(TorchDenseOps):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def wrap(self, features: Tensor, *, measure: bool) -> Store:
        store = super().wrap(features, measure=measure)
        self._watch(store.data)
        return store


def check(
    recording: Recording, function: Pass, config: PassConfig, real: Operands
) -> Obstacle | None:
    if (found := twin_layouts(recording, config, real)) is None:
        return Obstacle("they cannot be checked on tensors with these strides", True)
    features, sizes = found

    def trial(with_kernels: bool, sample: Sample) -> list[Tensor]:
        twins, seen = _sampled(real, features, sample), []

        def watch(made: Tensor) -> None:
            # A product's rounding differs between two correct paths. It would move values across
            # the activation's kink, and so change gradients by percents.
            if not any(made is each for each in twins.features):
                seen.append(made.clone())
                made.copy_(sample(made.shape))

        if with_kernels:
            found = recording.run(twins.flat(), sizes, watch)
        else:
            found = function(_WatchedOps(watch), config, twins)
        results = [each.flatten().float() for each in (*seen, *found) if each is not None]
        short = [each for each in results if len(each) < _FEW_VALUES]
        long = [each for each in results if len(each) >= _FEW_VALUES]
        return [*long, torch.cat(short)] if short else long

    dtypes = [dtype_name(each) for each in (real.features[0], real.weights[0])]
    return selection.compare(
        lambda with_kernels: run_trial(trial, with_kernels, recording.runner.device, "float32"),
        max(selection.TOLERANCES[each] for each in dtypes),
    )


def twin_layouts(
    recording: Recording, config: PassConfig, real: Operands
) -> tuple[list[Tensor], tuple[int, ...]] | None:
    """Twins of the features on the meta device, and the recording's sizes for them."""
    store = real.features[0]
    # The batch can shrink too, unless the recording takes a few samples at a time.
    for keep_batch in (False, True):
        positions = _positions(store.shape[:-1], keep_batch, config.is_transition)
        features = [_empty_twin(each, store, positions) for each in real.features]
        if sizes := recording.evaluate(sizes_of(features), False):
            return features, sizes
    return None


def _positions(real: Sequence[int], keep_batch: bool, pools: bool) -> list[int]:
    """The least sizes that are alike modulo 8, with one of them raised to give enough rows."""
    # A size of 1 is compiled in, also if a pool makes it.
    least = [2, *[4 if pools else 2] * len(real[1:])]
    sizes = [min(n, (n - low) % _MODULUS + low) for n, low in zip(real, least, strict=True)]
    sizes[0] = real[0] if keep_batch else sizes[0]
    free = [axis for axis in range(keep_batch, len(sizes)) if sizes[axis] >= least[axis]]
    while free and math.prod(sizes) < selection.trial_rows():
        sizes[free[0]] += _MODULUS
    return sizes


def _empty_twin(real: Tensor, store: Tensor, positions: Sequence[int]) -> Tensor:
    """A tensor laid out as `real`, with these `positions`, or half of them after a pool."""
    pooled = real.shape[:-1] != store.shape[:-1]
    shape = [positions[0], *(size // 2 if pooled else size for size in positions[1:])]
    shape.append(real.shape[-1])
    strides = list(real.stride())
    real_span = span = 1
    for axis in sorted(range(real.ndim), key=lambda axis: (strides[axis], real.shape[axis])):
        if strides[axis] and real.shape[axis] > 1:
            gap, real_span = strides[axis] - real_span, strides[axis] * real.shape[axis]
            strides[axis] = span + (gap and (gap - 1) % _MODULUS + 1)
            span = strides[axis] * shape[axis]
    return torch.empty_strided(shape, strides, dtype=real.dtype, device="meta")


def _sampled(real: Operands, features: Sequence[Tensor], sample: Sample) -> Operands:
    def twin(tensor: Tensor, mean: float, spread: float, layout: Tensor | None = None) -> Tensor:
        shape, strides = (
            (tensor.shape, tensor.stride()) if layout is None else (layout.shape, layout.stride())
        )
        offset = tensor.data_ptr() % VECTOR_BYTES // tensor.itemsize
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        values = sample((offset + span,)).clamp_(-3, 3).mul_(spread).add_(mean)
        return values.to(tensor.dtype).as_strided(shape, strides, offset)  # type: ignore[no-any-return]

    def weights() -> Iterator[Tensor | None]:
        width = len(StageWeights._fields)
        for at in range(0, len(real.weights), width):
            stage = real.weights[at : at + width]
            kernel = (0.0, math.prod(stage[0].shape[1:]) ** -0.5)
            spreads = [kernel, near_zero, near_one, near_zero, near_zero, near_one]
            for each, spread in zip(stage, spreads, strict=True):
                yield None if each is None else twin(each, *spread)

    def bits() -> Tensor:
        count = math.prod(features[0].shape[:-1]) * max(each.shape[0] for each in kernels) // 8 + 1
        return (sample((count,)) * 1e4).int().to(torch.uint8)  # type: ignore[no-any-return]

    near_zero, near_one = (0.0, 0.5), (1.0, 0.25)
    kernels = real.weights[:: len(StageWeights._fields)]
    return Operands(
        [twin(each, 0, 1, layout) for each, layout in zip(real.features, features, strict=True)],
        [twin(each, *(near_zero, near_one)[at % 2]) for at, each in enumerate(real.moments)],
        list(weights()),
        [None if each is None else bits() for each in real.masks],
    )
