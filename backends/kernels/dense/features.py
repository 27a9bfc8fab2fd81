"""What the dense kernels share: addressing features, and a norm with its activation.

Features [batch, *spatial, channels] are seen as a matrix with a row for each position of each
sample. Arithmetic is float32 whatever the dtype in memory, and offsets are 64-bit.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def"

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from slimskip.backends.kernels.runtime.launch import (
    Array,
    Constant,
    Multiple,
    aligned,
    blocks,
    merged_stride,
)
from slimskip.backends.kernels.runtime.sizes import larger

# Elements in a panel of the kernels that multiply no matrices: 16 for each thread of four warps.
PANEL_ELEMENTS = 2048
# How many programs such a kernel uses when it reduces. The number is fixed, so that every card adds
# up in the same order.
REDUCING_PROGRAMS = 1024


class Features(NamedTuple):
    pointer: Any
    rows: Any
    channels: Any
    positions: Any  # rows in a sample; a constant 1 where one stride walks all rows
    sample_stride: Any
    position_stride: Any
    channel_stride: Any


class Norm(NamedTuple):
    """Per-channel vectors, each of which may be None. Without a mean there is no norm."""

    mean: Any
    variance: Any
    gamma: Any
    beta: Any
    eps: Any


class Panelling(NamedTuple):
    block_rows: int
    block_channels: int
    channel_panels: int


def features(array: Array, start: int = 0, stop: int | None = None) -> Features:
    """Channels `start:stop`, with the hints that make loads along the adjacent axis wide."""
    array = array.narrow(-1, start, array.shape[-1] if stop is None else stop)
    shape, strides = array.shape, array.strides
    rows, positions = math.prod(shape[:-1]), math.prod(shape[1:-1])
    row_stride = merged_stride(shape[:-1], strides[:-1])
    if row_stride is not None and strides[-1] == 1:
        channels, stride = aligned(shape[-1], row_stride)
        return Features(array, rows, channels, Constant(1), stride, Constant(0), Constant(1))
    position_stride = merged_stride(shape[1:-1], strides[1:-1])
    if position_stride is None:
        raise ValueError(f"Expected one stride to walk a sample's positions. Received: {array}")
    hints = aligned(positions, strides[0], position_stride, strides[-1])
    factor = hints[0].factor if isinstance(hints[0], Multiple) else 1
    return Features(array, Multiple(rows, factor), shape[-1], *hints)


def norm_of(vectors: tuple[Array | None, ...], channels: int, eps: float | None) -> Norm:
    mean, variance, gamma, beta = (part_of(each, 0, channels) for each in vectors)
    return Norm(mean, variance, gamma, beta, None if eps is None else float(eps))


def part_of(vector: Array | None, start: int, stop: int, *, hinted: bool = True) -> Array | None:
    part = vector and vector.narrow(0, start, stop)
    return part.unhinted() if part and not hinted else part


def rows_of(array: Array) -> int:
    return math.prod(array.shape[:-1])


def panelling(channels: int) -> Panelling:
    block = 16 if channels <= 16 else 32 if channels <= 32 else 64
    return Panelling(PANEL_ELEMENTS // block, block, blocks(channels, block))


def most_groups(channels: int) -> int:
    """Into how many groups a reducing kernel may split the rows; each leaves partial sums."""
    return max(1, REDUCING_PROGRAMS // panelling(channels).channel_panels)


def split_rows(rows: int, block_rows: int, most: int, fewest_panels: int = 1) -> tuple[int, int]:
    """The number of groups, none of them empty, and the panels in each."""
    panels = blocks(rows, block_rows)
    panels_per_group = larger(fewest_panels, blocks(panels, most))
    return blocks(panels, panels_per_group), panels_per_group


@triton.jit
def locate(x, BLOCK_CHANNELS: tl.constexpr):
    """This program's panel or group of rows, and its channels. Channels vary fastest."""
    channel_panels = (x.channels + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS
    program = tl.program_id(0)
    channels = program % channel_panels * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    return (program // channel_panels).to(x.rows.dtype), channels


@triton.jit
def panels_of_group(x, group, panels_per_group, BLOCK_ROWS: tl.constexpr):
    first = group * panels_per_group
    return first, tl.minimum(first + panels_per_group, (x.rows + BLOCK_ROWS - 1) // BLOCK_ROWS)


@triton.jit
def _pointers(x, rows, channels):
    offsets = (rows // x.positions).to(tl.int64) * x.sample_stride
    offsets += (rows % x.positions).to(tl.int64) * x.position_stride
    return x.pointer + (offsets + channels.to(tl.int64) * x.channel_stride)


@triton.jit
def load_at(x, rows, wanted, channels):
    """In the dtype of `x`, and 0 for rows that are not `wanted`. The indices broadcast."""
    return tl.load(_pointers(x, rows, channels), wanted & (channels < x.channels), 0.0)


@triton.jit
def store_at(x, rows, channels, values):
    inside = (rows < x.rows) & (channels < x.channels)
    tl.store(_pointers(x, rows, channels), values.to(x.pointer.dtype.element_ty), inside)


@triton.jit
def load_rows(x, rows, wanted, channels):
    return load_at(x, rows[:, None], wanted[:, None], channels[None, :]).to(tl.float32)


@triton.jit
def load_panel(x, rows, channels):
    return load_rows(x, rows, rows < x.rows, channels)


@triton.jit
def store_panel(x, rows, channels, values):
    store_at(x, rows[:, None], channels[None, :], values)


@triton.jit
def load_vector(pointer, channels, count, DEFAULT: tl.constexpr):
    if pointer is None:
        values = tl.full(channels.shape, DEFAULT, tl.float32)
    else:
        values = tl.load(pointer + channels, channels < count, DEFAULT).to(tl.float32)
    return values


@triton.jit
def inverse_deviation(norm, channels, count):
    values = load_vector(norm.variance, channels, count, 1.0)
    if norm.variance is not None:
        values = tl.rsqrt(values + norm.eps)
    return values


@triton.jit
def fold(norm, channels, count, AXIS: tl.constexpr = 0):
    """The norm as (x − mean)·scale + beta, each with a new AXIS for the rows."""
    mean = load_vector(norm.mean, channels, count, 0.0)
    scale = load_vector(norm.gamma, channels, count, 1.0) * inverse_deviation(norm, channels, count)
    beta = load_vector(norm.beta, channels, count, 0.0)
    return tl.expand_dims(mean, AXIS), tl.expand_dims(scale, AXIS), tl.expand_dims(beta, AXIS)


@triton.jit
def normalise(values, mean, scale, beta):
    # An explicit fma rounds alike in every kernel, so backward finds the signs that forward did.
    return tl.fma(values - mean, scale, beta)


@triton.jit
def gate(values, normalised, SLOPE: tl.constexpr):
    """`values` times the activation's slope at `normalised`. NaN passes, as in the frameworks."""
    if SLOPE == 0.0:
        values = tl.where(normalised <= 0.0, 0.0, values)
    else:
        values = tl.where(normalised <= 0.0, values * SLOPE, values)
    return values


@triton.jit
def store_pair(partials, group, channels, count, first, second):
    """Write one group's two partial results into [groups, 2, count]."""
    pointers = partials + group.to(tl.int64) * 2 * count + channels
    tl.store(pointers, first, channels < count)
    tl.store(pointers + count, second, channels < count)


@triton.jit
def load_pairs(partials, groups, group_count, channels, count):
    pointers = partials + groups.to(tl.int64)[:, None] * 2 * count + channels[None, :]
    inside = (groups < group_count)[:, None] & (channels < count)[None, :]
    return tl.load(pointers, inside, 0.0), tl.load(pointers + count, inside, 0.0)
