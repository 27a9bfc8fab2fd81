"""The second stage of a backward kernel: its groups' partial sums, added up in a fixed order."""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl

from slimskip.backends.kernels.dense.features import (
    Norm,
    inverse_deviation,
    load_pairs,
    load_vector,
    part_of,
)
from slimskip.backends.kernels.dense.moments import MERGE_PANEL
from slimskip.backends.kernels.runtime.launch import Array, Launch, aligned, blocks, launch

_KERNEL_PANEL = {"KERNEL_GROUPS": 16, "KERNEL_ELEMENTS": 256}


class NormSums(NamedTuple):
    """Σd and Σd·(x − mean) by group, and what is made of them. The last four may be None."""

    partials: Any
    gamma: Any
    beta: Any
    old_offset: Any
    old_tilt: Any
    offset: Any
    tilt: Any


class KernelSums(NamedTuple):
    """A kernel's gradient by group. Each group is laid out as `total`, which is dense."""

    partials: Any
    total: Any
    size: Any


@triton.jit
def _merge_norm(sums, norm, channels, count, group_count, BLOCK_GROUPS: tl.constexpr):
    plain = tl.zeros((BLOCK_GROUPS, channels.shape[0]), tl.float32)
    weighted = tl.zeros((BLOCK_GROUPS, channels.shape[0]), tl.float32)
    for start in range(0, group_count, BLOCK_GROUPS):
        groups = start + tl.arange(0, BLOCK_GROUPS)
        pairs = load_pairs(sums.partials, groups, group_count, channels, count)
        plain += pairs[0]
        weighted += pairs[1]
    inverse = inverse_deviation(norm, channels, count)
    beta = tl.sum(plain, 0)
    gamma = tl.sum(weighted, 0) * inverse
    tl.store(sums.beta + channels, beta, channels < count)
    tl.store(sums.gamma + channels, gamma, channels < count)
    if sums.offset is not None:
        scale = load_vector(norm.gamma, channels, count, 1.0) * inverse
        offset = load_vector(sums.old_offset, channels, count, 0.0) + scale * beta
        tilt = load_vector(sums.old_tilt, channels, count, 0.0) + scale * inverse * gamma
        tl.store(sums.offset + channels, offset, channels < count)
        tl.store(sums.tilt + channels, tilt, channels < count)


@triton.jit
def _merge_kernel(sums, elements, group_count, BLOCK_GROUPS: tl.constexpr):
    totals = tl.zeros((BLOCK_GROUPS, elements.shape[0]), tl.float32)
    for start in range(0, group_count, BLOCK_GROUPS):
        groups = start + tl.arange(0, BLOCK_GROUPS)
        pointers = sums.partials + groups.to(tl.int64)[:, None] * sums.size + elements[None, :]
        inside = (groups < group_count)[:, None] & (elements < sums.size)[None, :]
        totals += tl.load(pointers, inside, 0.0)
    total = tl.sum(totals, 0).to(sums.total.dtype.element_ty)
    tl.store(sums.total + elements, total, elements < sums.size)


@triton.jit
def merge_sums(
    norm_sums,
    kernel_sums,
    norm,
    count,
    group_count,
    norm_programs,
    HAS_NORM: tl.constexpr,  # Triton 3.6 cannot compare a tuple with None if it holds one
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    KERNEL_GROUPS: tl.constexpr,
    KERNEL_ELEMENTS: tl.constexpr,
):
    """Two jobs share the launch: the first programs serve the norm, the others the kernel."""
    program = tl.program_id(0)
    if program < norm_programs:
        if HAS_NORM:
            channels = program * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
            _merge_norm(norm_sums, norm, channels, count, group_count, BLOCK_GROUPS)
    elif kernel_sums is not None:
        first = (program - norm_programs).to(tl.int64) * KERNEL_ELEMENTS
        elements = first + tl.arange(0, KERNEL_ELEMENTS)
        _merge_kernel(kernel_sums, elements, group_count, KERNEL_GROUPS)


def norm_sums_of(vectors: tuple[Array | None, ...], groups: int, channels: int) -> NormSums | None:
    partials, *rest = vectors
    if partials is None:
        return None
    return NormSums(partials.narrow(0, 0, groups), *(part_of(each, 0, channels) for each in rest))


def merging(
    norm: Norm, sums: NormSums | None, groups: int, kernel: tuple[Array, Array] | None = None
) -> Iterator[Launch]:
    """`kernel` is the partial sums of a kernel's gradient, and the gradient."""
    channels = sums.gamma.size if sums else 0
    norm_programs = blocks(channels, MERGE_PANEL["BLOCK_CHANNELS"])
    size = kernel[1].size if kernel else 0
    grid = [norm_programs + blocks(size, _KERNEL_PANEL["KERNEL_ELEMENTS"])]
    arguments = (
        sums,
        kernel and KernelSums(*kernel, *aligned(size)),
        norm._replace(mean=None, beta=None),
    )
    sizes = (channels, groups, norm_programs)
    constants = {"HAS_NORM": sums is not None, **MERGE_PANEL, **_KERNEL_PANEL}
    yield launch(merge_sums, grid, *arguments, *sizes, **constants)
