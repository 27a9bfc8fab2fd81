"""The first-use check of the dense kernels: every primitive, forward and backward.

Each activation reads sampled values, never an earlier product. A product's rounding, which differs
between two correct paths, would move values across the kink and so change gradients by percents.
The widths are DenseNet-121's, so most of what is compiled here is used again.
"""

from slimskip.backends.algorithms import dense
from slimskip.backends.kernels.runtime.selection import Sample
from slimskip.backends.protocols.dense import GradientStore, Stage, StageSpec, StageWeights, Store
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.dense.ops import StoreOps

_INPUTS, GROWTH, _BOTTLENECK = 160, 32, 128


def input_shape(rows: int) -> tuple[int, ...]:
    """With a few more rows than these, so that the last panel is ragged."""
    return rows // 24 + 1, 4, 6, _INPUTS


def run(ops: StoreOps, x: Tensor, sample: Sample, dtype: str) -> list[Tensor]:
    """Every result, for a store that starts with `x` and grows by one layer."""

    def stage(inputs: int, outputs: int, size: int, *, pool: bool = False) -> Stage:
        shape = (size, size, inputs, outputs)
        kernel = sample(shape, dtype) * (inputs * size * size) ** -0.5
        gamma, beta = 1 + sample((inputs,), "float32") / 4, sample((inputs,), "float32") / 2
        spec = StageSpec(inputs, outputs, (size, size), (1, 1), 0.0, 1e-5, True, pool)
        return Stage(spec, StageWeights(kernel, None, gamma, beta))

    def sampled(channels: int) -> Tensor:
        return sample((*x.shape[:-1], channels), dtype)

    def joined(store: Store) -> Tensor:
        return ops.contents(store, 0)

    store, inputs, channels = ops.start(x, measure=True), _INPUTS, _INPUTS + GROWTH
    first, spatial = stage(inputs, _BOTTLENECK, 1), stage(_BOTTLENECK, GROWTH, 3)
    product = ops.wrap(ops.convolve(store, first), measure=True)
    store = ops.append(store, sampled(GROWTH))
    results = [joined(product), *(product.moments or ()), joined(store), *(store.moments or ())]

    for source, alone in [
        (sampled(_BOTTLENECK), spatial),
        (joined(store), stage(channels, 16, 1, pool=True)),
    ]:
        output, wrapped = dense.stage_forward(ops, source, alone)
        upstream = sample(tuple(output.shape), dtype)
        incoming, weights = dense.stage_backward(ops, wrapped, alone, upstream)
        results += [output, incoming * 1, *weights]

    gradient = GradientStore(ops.reopen([incoming]))
    for reader, start in [(stage(channels, _BOTTLENECK, 1), inputs), (first, 0)]:
        gradient, weights = ops.convolve_backward(store, gradient, reader, sampled(_BOTTLENECK))
        results += [ops.settle(store, gradient, start, reader.spec.in_channels), *weights]
    return [each for each in results if each is not None]
