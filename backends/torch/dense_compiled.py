"""The dense passes as two custom operators, for `torch.compile`.

The compiler sees each pass as one opaque call, so it neither unrolls the tiles nor chooses to keep
what the block would recompute.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.protocol import StageSpec, StageWeights
from slimskip.backends.torch import dense_passes as passes
from slimskip.backends.torch.convolutions import statistics_dtype
from slimskip.backends.torch.dense_passes import Plan, Tensors
from slimskip.backends.torch.tiles import empty_store


def run_compiled(plan: Plan, x: Tensor, tensors: Tensors) -> list[Tensor]:
    """The output, then the tensors saved for backward."""
    present = [tensor for tensor in tensors if tensor is not None]
    result, *saved = _forward(x, present, _encode(plan, tensors))
    if not plan.keep_input:
        channels = result.shape[plan.channel_axis] - plan.in_channels
        result = result.narrow(plan.channel_axis, plan.in_channels, channels)
    return [result, *(tensor.detach() for tensor in saved)]


def _encode(plan: Plan, tensors: Tensors) -> list[float]:
    """An operator takes no objects, so the plan travels as numbers."""
    dimensions = len(plan.layers[0][0].kernel_size)
    numbers: list[float] = [plan.channel_axis, plan.adjacent, plan.keep_bottlenecks]
    numbers += [dimensions, len(plan.layers)]
    for specs in plan.layers:
        numbers.append(len(specs))
        for spec in specs:
            numbers += [spec.in_channels, spec.out_channels, *spec.kernel_size, *spec.dilation]
            eps = -1.0 if spec.eps is None else spec.eps
            numbers += [spec.slope, eps, spec.batch_statistics, spec.pool]
    numbers += [*plan.mask_scales, *plan.frozen_kernels]
    numbers += [tensor is not None for tensor in tensors]
    return [float(number) for number in numbers]


def _decode(numbers: Sequence[float], present: Sequence[Tensor]) -> tuple[Plan, Tensors]:
    remaining = iter(numbers)
    axis, adjacent, keep_bottlenecks, dimensions, count = _integers(remaining, 5)
    layers = tuple(
        tuple(_decode_stage(remaining, dimensions) for _ in range(int(next(remaining))))
        for _ in range(count)
    )
    scales = tuple(next(remaining) for _ in layers)
    frozen = tuple(bool(next(remaining)) for specs in layers for _ in specs)
    plan = Plan(layers, scales, frozen, axis, bool(adjacent), True, bool(keep_bottlenecks))
    given = iter(present)
    return plan, [next(given) if is_there else None for is_there in remaining]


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


def _differentiated(plan: Plan, tensors: Tensors) -> list[int]:
    """The places in `tensors` for which backward returns a gradient."""
    width = len(StageWeights._fields)
    return [
        stage * width + field
        for stage, frozen in enumerate(plan.frozen_kernels)
        for field in range(int(frozen), StageWeights._fields.index("mean"))
        if tensors[stage * width + field] is not None
    ]


def _empty_input_gradient(plan: Plan, data: Tensor) -> Tensor:
    shape = (*data.movedim(plan.channel_axis, -1).shape[:-1], plan.in_channels)
    return passes.to_caller(plan, empty_store(shape, data, data.dtype, plan.adjacent))


@torch.library.custom_op("slimskip::dense_forward", mutates_args=())
def _forward(x: Tensor, present: list[Tensor], numbers: list[float]) -> list[Tensor]:
    plan, tensors = _decode(numbers, present)
    with torch.autocast(x.device.type, enabled=False):
        return passes.forward(plan, x, tensors)


@_forward.register_fake
def _forward_shapes(x: Tensor, present: list[Tensor], numbers: list[float]) -> list[Tensor]:
    plan, _ = _decode(numbers, present)
    result = passes.new_result(plan, x, present[0])
    dtype = statistics_dtype(result.dtype)
    saved = []
    if any(specs[0].batch_statistics for specs in plan.layers):
        channels = plan.in_channels if plan.is_transition else result.shape[-1]
        saved += [x.new_empty(channels, dtype=dtype) for _ in range(2)]
    for spec in [spec for specs in plan.layers for spec in specs[1:]]:
        if spec.batch_statistics:
            saved += [x.new_empty(spec.in_channels, dtype=dtype) for _ in range(2)]
        if plan.keep_bottlenecks:
            saved.append(present[0].new_empty((*result.shape[:-1], spec.in_channels)))
    return [passes.to_caller(plan, result), *saved]


@torch.library.custom_op("slimskip::dense_backward", mutates_args=("upstream",))
def _backward(
    upstream: Tensor, data: Tensor, saved: list[Tensor], present: list[Tensor], numbers: list[float]
) -> list[Tensor]:
    plan, tensors = _decode(numbers, present)
    with torch.autocast(data.device.type, enabled=False):
        gradient, *found = passes.backward(plan, data, saved, tensors, upstream)
    promised = _backward_shapes(upstream, data, saved, present, numbers)
    results = [gradient, *(found[place] for place in _differentiated(plan, tensors))]
    return [_laid_out_like(*pair) for pair in zip(results, promised, strict=True)]


@_backward.register_fake
def _backward_fake(*arguments: Any) -> list[Tensor]:
    device = arguments[0].device
    return [torch.empty_like(shape, device=device) for shape in _backward_shapes(*arguments)]


def _backward_shapes(
    upstream: Tensor, data: Tensor, saved: list[Tensor], present: list[Tensor], numbers: list[float]
) -> list[Tensor]:
    plan, tensors = _decode(numbers, present)
    weights: list[Any] = [tensors[place] for place in _differentiated(plan, tensors)]
    return [
        _empty_input_gradient(plan, torch.empty_like(data, device="meta")),
        *(torch.empty_like(weight, device="meta") for weight in weights),
    ]


def _laid_out_like(tensor: Any, promised: Tensor) -> Tensor:
    """The compiler relies on the promised strides, and on results that share no memory."""
    alone = tensor.untyped_storage().nbytes() == math.prod(tensor.shape) * tensor.element_size()
    if alone and tensor.stride() == promised.stride() and tensor.dtype == promised.dtype:
        return torch.as_tensor(tensor)
    return torch.empty_like(promised, device=tensor.device).copy_(tensor)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, present, ctx.numbers = inputs
    plan, _ = _decode(ctx.numbers, present)
    ctx.count = len(present)
    ctx.save_for_backward(x if plan.is_transition else output[0], *present, *output[1:])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    data, *rest = ctx.saved_tensors
    present, saved = rest[: ctx.count], rest[ctx.count :]
    plan, tensors = _decode(ctx.numbers, present)
    # The operator overwrites this copy. Inductor drops it where nothing else reads the original.
    upstream = gradients[0].clone()
    gradient, *found = _backward(upstream, data, saved, present, ctx.numbers)
    by_place = dict(zip(_differentiated(plan, tensors), found, strict=True))
    places = [place for place, tensor in enumerate(tensors) if tensor is not None]
    return gradient, [by_place.get(place) for place in places], None


_forward.register_autograd(_differentiate, setup_context=_save)
