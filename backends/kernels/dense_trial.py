"""The first-use check of the dense kernels: a small block and a transition, both ways.

Its widths are DenseNet-121's, so most of what it compiles is used again.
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

INPUT_SHAPE = (3, 8, 6, 72)
_GROWTH, _BOTTLENECK, _LAYERS = 32, 128, 2
STORE_SHAPE = (*INPUT_SHAPE[:-1], INPUT_SHAPE[-1] + _LAYERS * _GROWTH)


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
    """Every result, for a `store` that holds an input of `INPUT_SHAPE` and has room for the rest."""

    def stage(inputs: int, outputs: int, size: int, *, pool: bool = False) -> Stage:
        shape = (outputs, inputs, size, size) if outputs_first else (size, size, inputs, outputs)
        kernel = sample(shape, kernel_dtype) * (inputs * size * size) ** -0.5
        gamma, beta = 1 + sample((inputs,), "float32") / 4, sample((inputs,), "float32") / 2
        spec = StageSpec(inputs, outputs, (size, size), (1, 1), 0.0, 1e-5, True, pool)
        return Stage(spec, StageWeights(kernel, None, gamma, beta))

    layers = [
        dense.Layer((stage(inputs, _BOTTLENECK, 1), stage(_BOTTLENECK, _GROWTH, 3)))
        for inputs in range(INPUT_SHAPE[-1], STORE_SHAPE[-1], _GROWTH)
    ]
    transition = stage(STORE_SHAPE[-1], 16, 1, pool=True)
    store, bottlenecks = dense.block_forward(ops, store, layers, keep_bottlenecks=False)
    features = joined(store)
    output, source = dense.stage_forward(ops, features, transition)
    upstream = sample(tuple(output.shape), kernel_dtype)
    gradient, last = dense.stage_backward(ops, source, transition, upstream)
    gradient, found = dense.block_backward(ops, store, bottlenecks, layers, as_gradient(gradient))
    weights = [each for stage in [*found, last] for each in stage if each is not None]
    return [features, output, gradient, *weights]
