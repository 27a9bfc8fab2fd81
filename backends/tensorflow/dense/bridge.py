"""The bridge from the dense passes into TensorFlow's autodiff: one custom gradient a block.

The forward pass is hidden from the tape, and backward closes over what it needs: the block's own
output (which its reader usually keeps anyway) and the statistics.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from slimskip.backends.algorithms import dense
from slimskip.backends.protocols.dense import GradientStore, Moments, StageWeights, Store
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.dense.choice import dense_ops_for
from slimskip.backends.tensorflow.gradients import attach
from slimskip.backends.tensorflow.internals import after, pause_tape
from slimskip.backends.tensorflow.tensors import from_channels_last, to_channels_last

Backward = Callable[[Tensor], tuple[Tensor, list[StageWeights]]]
Pass = tuple[Tensor, list[Moments | None], Backward]

_TRAINED = ("kernel", "bias", "gamma", "beta")


@tf.autograph.experimental.do_not_convert
def run_dense(
    x: Tensor,
    layers: Sequence[dense.Layer],
    *,
    channel_axis: int,
    keep_input: bool = True,
    keep_bottlenecks: bool = False,
) -> tuple[Tensor, list[Moments | None]]:
    """A block, or a transition: one layer of one stage that pools. `channel_axis` is 1 or -1."""
    x = to_channels_last(x, channel_axis)
    is_transition = layers[0].stages[0].spec.pool
    with pause_tape():
        if is_transition:
            output, moments, backward = _transition(x, layers)
        else:
            output, moments, backward = _block(x, layers, keep_input, keep_bottlenecks)
    stages = [stage for layer in layers for stage in layer.stages]
    trained = [
        (index, name)
        for index, stage in enumerate(stages)
        for name in _TRAINED[int(stage.frozen_kernel) :]
        if getattr(stage.weights, name) is not None
    ]
    weights = [getattr(stages[index].weights, name) for index, name in trained]

    def gradients(_: list[Tensor], upstream: list[Tensor]) -> list[Tensor]:
        gradient, found = backward(upstream[0])
        shares = [getattr(found[index], name) for index, name in trained]
        shares = [tf.cast(*pair) for pair in zip(shares, (w.dtype for w in weights), strict=True)]
        # The layers before must not start while this one's weight gradients hold its features.
        (gradient,), shares = after([gradient], shares)
        return [gradient, *shares]

    rereads = [weight for stage in stages for weight in stage.weights]
    rereads += [x] if is_transition or not keep_input else []
    (output,) = attach([output], [x, *weights], gradients, rereads)
    return from_channels_last(output, channel_axis), moments


def keep_mask(dropped_ones: Tensor, channel_axis: int) -> Tensor:
    return to_channels_last(tf.not_equal(dropped_ones, 0), channel_axis)


def _block(
    x: Tensor, layers: Sequence[dense.Layer], keep_input: bool, keep_bottlenecks: bool
) -> Pass:
    ops = dense_ops_for(x, x.shape[-1] + sum(each.stages[-1].spec.out_channels for each in layers))
    store = ops.start(x, measure=dense.needs_moments(layers))
    store, bottlenecks = dense.block_forward(ops, store, layers, keep_bottlenecks=keep_bottlenecks)
    output = ops.contents(store, 0 if keep_input else x.shape[-1])
    store = store._replace(data=None)

    def backward(upstream: Tensor) -> tuple[Tensor, list[StageWeights]]:
        parts, (upstream,) = after([output] if keep_input else [x, output], [upstream])
        owed = [upstream] if keep_input else [tf.zeros_like(parts[0]), upstream]
        return dense.block_backward(
            ops,
            store._replace(data=ops.reopen(parts)),
            bottlenecks,
            layers,
            GradientStore(ops.reopen(owed)),
        )

    return output, dense.batch_moments(store, bottlenecks, layers), backward


def _transition(x: Tensor, layers: Sequence[dense.Layer]) -> Pass:
    ops, stage = dense_ops_for(x, x.shape[-1]), layers[0].stages[0]
    output, store = dense.stage_forward(ops, x, stage)
    store = store._replace(data=None)

    def backward(upstream: Tensor) -> tuple[Tensor, list[StageWeights]]:
        parts, (upstream,) = after([x], [upstream])
        reopened: Store = store._replace(data=ops.reopen(parts))
        gradient, weights = dense.stage_backward(ops, reopened, stage, upstream)
        return gradient, [weights]

    return output, dense.batch_moments(store, [None], layers), backward
