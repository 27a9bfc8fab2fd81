"""The bridge from the dense passes into autograd."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.algorithms import dense
from slimskip.backends.protocols.dense import Moments
from slimskip.backends.torch import internals
from slimskip.backends.torch.dense import masks, passes
from slimskip.backends.torch.dense.compiled import run_compiled
from slimskip.backends.torch.dense.operands import PassConfig
from slimskip.backends.torch.dense.ownership import count_holders, sole_holder
from slimskip.backends.torch.dense.scratch import most_scratch
from slimskip.backends.torch.dtypes import without_autocast
from slimskip.backends.torch.guards import refuse_second_derivative
from slimskip.backends.torch.internals import untracked_views
from slimskip.backends.torch.replay import functions
from slimskip.backends.torch.replay.rereading import seal_for_backward


def run_dense(
    x: Tensor,
    layers: Sequence[dense.Layer],
    *,
    channel_axis: int,
    keep_input: bool = True,
    keep_bottlenecks: bool = False,
) -> tuple[Tensor, list[Moments | None]]:
    """A block, or a transition: one layer of one stage that pools. `channel_axis` is 1 or -1."""
    tensors = passes.flatten(layers)
    training = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in [x, *tensors]
    )
    config = PassConfig(
        layers=tuple(tuple(stage.spec for stage in layer.stages) for layer in layers),
        mask_scales=tuple(layer.mask_scale for layer in layers),
        frozen_kernels=tuple(
            not stage.weights.kernel.requires_grad for layer in layers for stage in layer.stages
        ),
        channel_axis=channel_axis,
        adjacent=passes.result_is_adjacent(x, channel_axis),
        keep_input=keep_input,
        keep_bottlenecks=keep_bottlenecks and training,
    )
    if torch.compiler.is_compiling():
        output, *saved = run_compiled(config, x, tensors)
    else:
        saved = []
        output = functions.apply(_Dense, config, saved, x, *tensors)
        name, weights = _name_of(config), tensors[: -len(layers)]
        seal_for_backward(output, f"a {name}", weights, [x if config.is_transition else output])
    stores = passes.read_stores(config, output.movedim(channel_axis, -1), saved)
    return output, dense.batch_moments(*stores, layers)


def keep_mask(dropped_ones: Tensor, channel_axis: int) -> Tensor:
    return masks.pack(dropped_ones.movedim(channel_axis, -1) != 0)


def _name_of(config: PassConfig) -> str:
    return "Transition" if config.is_transition else "DenseBlock"


class _Dense(internals.AutogradFunction):
    @staticmethod
    def work(config: PassConfig, saved: list[Tensor], x: Tensor, *tensors: Tensor | None) -> int:
        stages = (stage for layer in config.layers for stage in layer)
        weights = sum(s.in_channels * s.out_channels * math.prod(s.kernel_size) for s in stages)
        return 2 * weights * x.numel() // config.in_channels

    @staticmethod
    def allowance(
        config: PassConfig, saved: list[Tensor], x: Tensor, *tensors: Tensor | None
    ) -> int:
        kernel = next(each for each in tensors if each is not None)
        return most_scratch(config, x, kernel.dtype)

    @staticmethod
    def forward_bytes(config: PassConfig, saved: list[Tensor], x: Tensor, *tensors: Any) -> int:
        channels = config.in_channels + sum(layer[-1].out_channels for layer in config.layers)
        buffer = x.nbytes // config.in_channels * channels
        return buffer + _Dense.allowance(config, saved, x, *tensors)

    @staticmethod
    def forward(
        ctx: Any, config: PassConfig, saved: list[Tensor], x: Tensor, *tensors: Tensor | None
    ) -> Any:
        """Fills `saved` for backward. As outputs, so many tensors would slow autograd down."""
        # The passes write only to buffers of their own, and tracking costs as much as a small op.
        with without_autocast(x), untracked_views():
            result, *saved[:] = passes.forward(config, x, tensors)
        ctx.config, ctx.tensor_count = config, len(tensors)
        ctx.save_for_backward(x if config.is_transition else result, *tensors, *saved)
        ctx.set_materialize_grads(False)
        if not config.keep_input:
            result = result.tensor_split([config.in_channels], config.channel_axis)[1].detach()
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *others: Tensor) -> Any:
        holders = count_holders(gradient)
        config: PassConfig = ctx.config
        refuse_second_derivative(_name_of(config))
        if gradient is None:
            return (None,) * (3 + ctx.tensor_count)
        data, *rest = ctx.saved_tensors
        tensors, saved = rest[: ctx.tensor_count], rest[ctx.tensor_count :]
        if not config.is_transition:
            ours = sole_holder() is not None and holders == sole_holder()
            gradient = passes.gradient_store(config, data, gradient, ours=ours)
        with without_autocast(data), untracked_views():
            return None, None, *passes.backward(config, data, saved, tensors, gradient)
