"""The first-use check of the dense kernels: every primitive, forward and backward.

Each activation reads sampled values, never an earlier product. A product's rounding, which differs
between two correct paths, would move values across the kink and so change gradients by percents.
The widths are DenseNet-121's, so most of what is compiled here is used again.
"""

from collections.abc import Callable

from slimskip.backends.algorithms import dense
from slimskip.backends.kernels.selection import Sample
from slimskip.backends.protocol import (
    DenseOps,
    GradientStore,
    Stage,
    StageSpec,
    StageWeights,
    Store,
    Tensor,
)

INPUT_SHAPE = (3, 4, 6, 72)
_GROWTH, _BOTTLENECK = 32, 128
STORE_SHAPE = (*INPUT_SHAPE[:-1], INPUT_SHAPE[-1] + _GROWTH)


def run(
    ops: DenseOps,
    store: Store,
    sample: Sample,
    kernel_dtype: str,
    *,
    outputs_first: bool,
    joined: Callable[[Store], Tensor],
    as_gradient: Callable[[Tensor], GradientStore],
) -> list[Tensor]:
    """Every result, for a `store` of `STORE_SHAPE` that holds an input of `INPUT_SHAPE`."""

    def stage(inputs: int, outputs: int, size: int, *, pool: bool = False) -> Stage:
        shape = (outputs, inputs, size, size) if outputs_first else (size, size, inputs, outputs)
        kernel = sample(shape, kernel_dtype) * (inputs * size * size) ** -0.5
        gamma, beta = 1 + sample((inputs,), "float32") / 4, sample((inputs,), "float32") / 2
        spec = StageSpec(inputs, outputs, (size, size), (1, 1), 0.0, 1e-5, True, pool)
        return Stage(spec, StageWeights(kernel, None, gamma, beta))

    def sampled(channels: int) -> Tensor:
        return sample((*INPUT_SHAPE[:-1], channels), kernel_dtype)

    inputs, channels = INPUT_SHAPE[-1], STORE_SHAPE[-1]
    first, spatial = stage(inputs, _BOTTLENECK, 1), stage(_BOTTLENECK, _GROWTH, 3)
    product = ops.wrap(ops.convolve(store, first), measure=True)
    store = ops.append(store, sampled(_GROWTH))
    results = [joined(product), *(product.moments or ()), joined(store), *(store.moments or ())]

    for source, alone in [
        (sampled(_BOTTLENECK), spatial),
        (joined(store), stage(channels, 16, 1, pool=True)),
    ]:
        output, wrapped = dense.stage_forward(ops, source, alone)
        upstream = sample(tuple(output.shape), kernel_dtype)
        incoming, weights = dense.stage_backward(ops, wrapped, alone, upstream)
        results += [output, incoming * 1, *weights]

    gradient = as_gradient(incoming)
    for reader, start in [(stage(channels, _BOTTLENECK, 1), inputs), (first, 0)]:
        gradient, weights = ops.convolve_backward(store, gradient, reader, sampled(_BOTTLENECK))
        results += [ops.settle(store, gradient, start, reader.spec.in_channels), *weights]
    return [each for each in results if each is not None]
