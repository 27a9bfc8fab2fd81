"""A network's stem, run a few output channels at a time.

Convolution → norm → activation → pool widens a small image into the largest activations of the
whole network. But no step after the convolution mixes channels, so each group of its filters is a
stem of its own, with exact statistics. Backward recomputes one group at a time from the image.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from slimskip.backends.torch.dtypes import cast, statistics_dtype
from slimskip.backends.torch.replay.regions import Recomputer

# Each group reads the whole image again, and a narrow convolution is a slow one.
MOST_GROUPS = 4
CHANNEL_MULTIPLE = 8
SMALL_RESULT = 1 << 19  # elements; up to here, one group will do


class StemSpec(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    eps: float
    per_sample: bool  # instance norm
    slope: float
    pool: Callable[[Tensor], Tensor] | None  # must treat each channel on its own


def grouped_stem(x: Tensor, spec: StemSpec, weights: dict[str, Tensor]) -> list[Tensor]:
    """The output and, if a batch norm measured them, the mean and the unbiased variance.

    `weights` has a "kernel", and may have "bias", "gamma", "beta", and a fixed "mean" and
    "variance". Updating running statistics is the caller's job.
    """
    function = functools.partial(_run_group, spec, tuple(weights))
    width = _group_width(x, spec, weights["kernel"].shape[0])
    groups = list(zip(*(tensor.split(width) for tensor in weights.values()), strict=True))
    # A group is a pure function, so torch's checkpoint gives the same numbers.
    if torch.compiler.is_compiling():
        return _joined([checkpoint(function, x, *group, use_reentrant=False) for group in groups])
    with contextlib.closing(Recomputer()) as recomputer:
        return _joined([recomputer(function, [], x, *group) for group in groups])


def _joined(results: list[Any]) -> list[Tensor]:
    outputs, *statistics = zip(*results, strict=True)
    return [outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1), *map(torch.cat, statistics)]


def _group_width(x: Tensor, spec: StemSpec, channels: int) -> int:
    elements = x.numel() // x.shape[1] // math.prod(spec.stride) * channels
    groups = MOST_GROUPS if elements > SMALL_RESULT else 1
    return CHANNEL_MULTIPLE * math.ceil(channels / groups / CHANNEL_MULTIPLE)


def _run_group(
    spec: StemSpec, names: tuple[str, ...], x: Tensor, *tensors: Tensor
) -> tuple[Tensor, ...]:
    given = dict(zip(names, tensors, strict=True))
    convolve = getattr(functional, f"conv{len(spec.stride)}d")
    x = convolve(x, given["kernel"], given.get("bias"), spec.stride, spec.padding, spec.dilation)
    affine = (given.get("gamma"), given.get("beta"))
    measured: list[Tensor] = []
    if spec.per_sample:
        x = functional.instance_norm(x, None, None, *affine, eps=spec.eps)
    elif "mean" in given:
        x = functional.batch_norm(x, given["mean"], given["variance"], *affine, eps=spec.eps)
    else:
        # With a momentum of 1, batch norm writes the batch's own statistics into these.
        dtype = statistics_dtype(x.dtype)  # float16 may not hold a batch's variance
        gamma, beta = (each if each is None else cast(each, dtype) for each in affine)
        measured = [x.new_zeros(x.shape[1], dtype=dtype) for _ in range(2)]
        x = functional.batch_norm(x, measured[0], measured[1], gamma, beta, True, 1.0, spec.eps)
    x = functional.leaky_relu(x, spec.slope, inplace=True) if spec.slope else x.relu_()
    return (x if spec.pool is None else spec.pool(x), *measured)
