"""The dense passes as two custom operators, for `torch.compile`.

The compiler sees each pass as one opaque call, so it neither unrolls the chunks nor chooses to keep
what the block would recompute.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.protocols.dense import StageSpec, StageWeights
from slimskip.backends.torch.chunks import empty_store
from slimskip.backends.torch.dense import passes
from slimskip.backends.torch.dense.operands import PassConfig
from slimskip.backends.torch.dense.passes import Tensors
from slimskip.backends.torch.dtypes import statistics_dtype, without_autocast


def run_compiled(config: PassConfig, x: Tensor, tensors: Tensors) -> list[Tensor]:
    """The output, then the tensors saved for backward."""
    present = [tensor for tensor in tensors if tensor is not None]
    result, *saved = _forward(x, present, _encode(config, tensors))
    if not config.keep_input:
        channels = result.shape[config.channel_axis] - config.in_channels
        result = result.narrow(config.channel_axis, config.in_channels, channels)
    return [result, *(tensor.detach() for tensor in saved)]


def _encode(config: PassConfig, tensors: Tensors) -> list[float]:
    """An operator takes no objects, so the config travels as numbers."""
    dimensions = len(config.layers[0][0].kernel_size)
    # The flag may be symbolic, and a branch makes the compiler fix its value.
    adjacent = 1 if config.adjacent else 0
    numbers: list[float] = [config.channel_axis, adjacent, config.keep_bottlenecks]
    numbers += [dimensions, len(config.layers)]
    for specs in config.layers:
        numbers.append(len(specs))
        for spec in specs:
            numbers += [spec.in_channels, spec.out_channels, *spec.kernel_size, *spec.dilation]
            eps = -1.0 if spec.eps is None else spec.eps
            numbers += [spec.slope, eps, spec.batch_statistics, spec.pool]
    numbers += [*config.mask_scales, *config.frozen_kernels]
    numbers += [tensor is not None for tensor in tensors]
    return [float(number) for number in numbers]


def _decode(numbers: Sequence[float], present: Sequence[Tensor]) -> tuple[PassConfig, Tensors]:
    remaining = iter(numbers)
    axis, adjacent, keep_bottlenecks, dimensions, count = _integers(remaining, 5)
    layers = tuple(
        tuple(_decode_stage(remaining, dimensions) for _ in range(int(next(remaining))))
        for _ in range(count)
    )
    scales = tuple(next(remaining) for _ in layers)
    frozen = tuple(bool(next(remaining)) for specs in layers for _ in specs)
    config = PassConfig(layers, scales, frozen, axis, bool(adjacent), True, bool(keep_bottlenecks))
    given = iter(present)
    return config, [next(given) if is_there else None for is_there in remaining]


def _decode_stage(numbers: Iterator[float], dimensions: int) -> StageSpec:
    in_channels, out_channels = _integers(numbers, 2)
    kernel_size, dilation = _integers(numbers, dimensions), _integers(numbers, dimensions)
    slope, eps = next(numbers), next(numbers)
    flags = map(bool, _integers(numbers, 2))
    return StageSpec(
        in_channels, out_channels, kernel_size, dilation, slope, None if eps < 0 else eps, *flags
    )


def _integers(numbers: Iterator[float], count: int) -> tuple[int, ...]:
    return tuple(int(next(numbers)) for _ in range(count))


def _differentiated(config: PassConfig, tensors: Tensors) -> dict[int, Tensor]:
    """Those of `tensors` for which backward returns a gradient, by their place."""
    width = len(StageWeights._fields)
    return {
        place: tensor
        for stage, frozen in enumerate(config.frozen_kernels)
        for field in range(int(frozen), StageWeights._fields.index("mean"))
        if (tensor := tensors[place := stage * width + field]) is not None
    }


def _empty_input_gradient(config: PassConfig, data: Tensor) -> Tensor:
    shape = (*data.movedim(config.channel_axis, -1).shape[:-1], config.in_channels)
    return passes.to_caller(config, empty_store(shape, data, data.dtype, config.adjacent))


@torch.library.custom_op("slimskip::dense_forward", mutates_args=())
def _forward(x: Tensor, present: list[Tensor], numbers: list[float]) -> list[Tensor]:
    config, tensors = _decode(numbers, present)
    with without_autocast(x):
        return passes.forward(config, x, tensors)


@_forward.register_fake
def _forward_shapes(x: Tensor, present: list[Tensor], numbers: list[float]) -> list[Tensor]:
    config, _ = _decode(numbers, present)
    result = passes.new_result(config, x, present[0])
    dtype = statistics_dtype(result.dtype)
    saved, kept = [], []
    if config.measures_store:
        channels = config.in_channels if config.is_transition else result.shape[-1]
        saved += [x.new_empty(channels, dtype=dtype) for _ in range(2)]
    for spec in [spec for specs in config.layers for spec in specs[1:]]:
        if spec.batch_statistics:
            saved += [x.new_empty(spec.in_channels, dtype=dtype) for _ in range(2)]
        if config.keep_bottlenecks:
            kept.append(present[0].new_empty((*result.shape[:-1], spec.in_channels)))
    return [passes.to_caller(config, result), *saved, *kept]


@torch.library.custom_op("slimskip::dense_backward", mutates_args=("upstream",))
def _backward(
    upstream: Tensor, data: Tensor, saved: list[Tensor], present: list[Tensor], numbers: list[float]
) -> tuple[Tensor, Tensor]:
    """The input's gradient, and those of the weights joined into one tensor.

    An operator that writes to an argument cannot return a list.
    """
    config, tensors = _decode(numbers, present)
    with without_autocast(data):
        found: list[Any] = passes.backward(config, data, saved, tensors, upstream)
    gradient, promised = found[0], _empty_input_gradient(config, data.to("meta"))
    if gradient.stride() != promised.stride():  # compiled code relies on them
        gradient = torch.empty_like(promised, device=data.device).copy_(gradient)
    dtype = statistics_dtype(data.dtype)
    shares = [found[1 + place].flatten().to(dtype) for place in _differentiated(config, tensors)]
    return gradient, torch.cat([data.new_empty(0, dtype=dtype), *shares])


@_backward.register_fake
def _backward_shapes(
    upstream: Tensor, data: Tensor, saved: list[Tensor], present: list[Tensor], numbers: list[float]
) -> tuple[Tensor, Tensor]:
    config, tensors = _decode(numbers, present)
    size = sum(weight.numel() for weight in _differentiated(config, tensors).values())
    weights = data.new_empty(size, dtype=statistics_dtype(data.dtype))
    return _empty_input_gradient(config, data), weights


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, present, ctx.numbers = inputs
    config, _ = _decode(ctx.numbers, present)
    ctx.count = len(present)
    ctx.save_for_backward(x if config.is_transition else output[0], *present, *output[1:])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    data, *rest = ctx.saved_tensors
    present, saved = rest[: ctx.count], rest[ctx.count :]
    config, tensors = _decode(ctx.numbers, present)
    # The operator overwrites this copy. Inductor drops it where nothing else reads the original.
    upstream = gradients[0].clone()
    gradient, joined = _backward(upstream, data, saved, present, ctx.numbers)
    weights = _differentiated(config, tensors)
    shares = joined.split([weight.numel() for weight in weights.values()]) if weights else []
    by_place = {
        place: share.view(weight.shape).to(weight.dtype)
        for (place, weight), share in zip(weights.items(), shares, strict=True)
    }
    places = [place for place, tensor in enumerate(tensors) if tensor is not None]
    return gradient, [by_place.get(place) for place in places], None


_forward.register_autograd(_differentiate, setup_context=_save)
