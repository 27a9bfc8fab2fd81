"""Norm, activation and 1x1 convolution as one matrix product that reads the store in place.

The normalised features never reach memory. Forward also measures its result, which a bottleneck's
norm needs. Backward reads the store once for all of its results: it adds to the gradient store, and
leaves partial sums for the norm's weights and for the kernel.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl

from slimskip.backends.kernels.dense import moments, sums
from slimskip.backends.kernels.dense.features import (
    Features,
    features,
    fold,
    gate,
    load_at,
    load_panel,
    load_vector,
    locate,
    norm_of,
    normalise,
    panels_of_group,
    rows_of,
    split_rows,
    store_at,
    store_pair,
    store_panel,
)
from slimskip.backends.kernels.runtime.launch import (
    Array,
    ByCard,
    Constant,
    Launch,
    Multiple,
    aligned,
    blocks,
    launch,
    launcher,
)
from slimskip.backends.kernels.runtime.sizes import reaches

# Backward holds all outputs of a row at once.
MOST_OUTPUTS = 128
FEWEST_FORWARD_ROWS = 64
# Tall panels halve the reads of the weights, but need this many rows to keep a large card busy.
_TALL_PANELS_FROM = 256 * 128
# Backward's programs: a large card holds this many at once. Each leaves a panel of partial sums.
_BACKWARD_PROGRAMS = 256
_BACKWARD_INPUTS = 64
_FEWEST_PANELS = 8


class Matrix(NamedTuple):
    pointer: Any
    inputs: Any
    outputs: Any
    input_stride: Any
    output_stride: Any


@triton.jit
def _entries(matrix, inputs, outputs):
    """Offsets and mask, for indices that broadcast against each other."""
    offsets = inputs * matrix.input_stride + outputs * matrix.output_stride
    return offsets, (inputs < matrix.inputs) & (outputs < matrix.outputs)


@triton.jit
def _factor(values, matrix, PRECISION: tl.constexpr):
    """`values` in the product's precision. TF32 is rounded here, as tensor cores would truncate."""
    values = values.to(matrix.pointer.dtype.element_ty)
    if PRECISION == "tf32" and values.dtype == tl.float32:
        bits = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        values = tl.where(values == values, bits.to(tl.float32, bitcast=True), values)
    return values


@triton.jit
def pointwise_forward(
    x,
    norm,
    matrix,
    bias,
    output,
    partials,
    SLOPE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
):
    panel, outputs = locate(output, BLOCK_OUTPUTS)
    rows = panel * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    result = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32)
    for start in range(0, x.channels, BLOCK_INPUTS):
        inputs = start + tl.arange(0, BLOCK_INPUTS)
        mean, scale, beta = fold(norm, inputs, matrix.inputs)
        normalised = normalise(load_panel(x, rows, inputs), mean, scale, beta)
        activated = _factor(gate(normalised, normalised, SLOPE), matrix, PRECISION)
        offsets, inside = _entries(matrix, inputs[:, None], outputs[None, :])
        weights = _factor(tl.load(matrix.pointer + offsets, inside, 0.0), matrix, PRECISION)
        result = tl.dot(activated, weights, result, input_precision=PRECISION)
    if bias is not None:
        result += load_vector(bias, outputs, output.channels, 0.0)[None, :]
    rounded = result.to(output.pointer.dtype.element_ty)
    store_panel(output, rows, outputs, rounded)
    if partials is not None:
        real = (rows < x.rows)[:, None]
        count = tl.minimum(x.rows - panel * BLOCK_ROWS, BLOCK_ROWS).to(tl.float32)
        average = tl.sum(tl.where(real, rounded.to(tl.float32), 0.0), 0) / count
        centred = tl.where(real, rounded.to(tl.float32) - average[None, :], 0.0)
        store_pair(partials, panel, outputs, output.channels, average, tl.sum(centred * centred, 0))


@triton.jit
def pointwise_backward(
    x,
    norm,
    matrix,
    upstream,
    gradient,
    norm_partials,
    kernel_partials,
    panels_per_group,
    SLOPE: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
):
    """Panels are [channels, rows], so that a thread sees few channels and sums stay in a warp."""
    group, inputs = locate(x, BLOCK_INPUTS)
    down, outputs = inputs[:, None], tl.arange(0, BLOCK_OUTPUTS)[None, :]
    mean, scale, beta = fold(norm, inputs, matrix.inputs, 1)
    offsets, inside = _entries(matrix, down, outputs)
    weights = _factor(tl.load(matrix.pointer + offsets, inside, 0.0), matrix, PRECISION)
    plain = tl.zeros((BLOCK_INPUTS,), tl.float32)
    weighted = tl.zeros((BLOCK_INPUTS,), tl.float32)
    kernel_share = tl.zeros((BLOCK_INPUTS, BLOCK_OUTPUTS), tl.float32)
    first, last = panels_of_group(x, group, panels_per_group, BLOCK_ROWS)
    for panel in tl.range(first, last, num_stages=STAGES):
        rows = panel * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS).to(x.rows.dtype)
        across, real = rows[None, :], rows[None, :] < x.rows
        ahead = load_at(upstream, rows[:, None], rows[:, None] < upstream.rows, outputs)
        ahead = _factor(ahead, matrix, PRECISION)
        values = load_at(x, across, real, down).to(tl.float32)
        normalised = normalise(values, mean, scale, beta)
        if gradient is not None:
            behind = tl.dot(weights, tl.trans(ahead), input_precision=PRECISION)
            behind = gate(behind, normalised, SLOPE)
            before = load_at(gradient, across, real, down).to(tl.float32)
            store_at(gradient, across, down, before + behind * scale)
            plain += tl.sum(behind, 1)
            weighted += tl.sum(behind * (values - mean), 1)
        if kernel_partials is not None:
            # Rows past the end are zeroed. They were loaded as 0, whose norm could overflow
            # float16.
            activated = tl.where(real, gate(normalised, normalised, SLOPE), 0.0)
            activated = _factor(activated, matrix, PRECISION)
            kernel_share = tl.dot(activated, ahead, kernel_share, input_precision=PRECISION)
    if norm_partials is not None:
        store_pair(norm_partials, group, inputs, x.channels, plain, weighted)
    if kernel_partials is not None:
        offsets, inside = _entries(kernel_partials, down, outputs)
        earlier = group.to(tl.int64) * kernel_partials.inputs * kernel_partials.outputs
        tl.store(kernel_partials.pointer + earlier + offsets, kernel_share, inside)


def _matrix(kernel: Array, outputs_first: bool) -> Matrix:
    """A kernel [out, in, 1...] or [1..., in, out]."""
    axes = (1, 0) if outputs_first else (-2, -1)
    sizes = [kernel.shape[axis] for axis in axes] + [kernel.strides[axis] for axis in axes]
    if sizes[0] * sizes[2] + sizes[1] * sizes[3] >= 2**31:
        raise ValueError(f"Expected a kernel within 2^31 elements of memory. Received: {kernel}")
    return Matrix(kernel, *aligned(*sizes))


def most_backward_groups(inputs: int) -> int:
    return max(1, _BACKWARD_PROGRAMS // int(blocks(inputs, _BACKWARD_INPUTS)))


def _stages(usually: int, on_hopper: int) -> ByCard:
    """On Blackwell, Triton's pipelined products can race: triton-lang/triton 9871 and 10590."""
    return ByCard(usually, on_hopper, on_blackwell=1)


def _loads_wide(x: Features) -> bool:
    """Whether four or more values load at once. Otherwise addresses take up many registers."""
    adjacent = x.channels if isinstance(x.channels, Multiple) else x.positions
    ones = Constant(1) in (x.channel_stride, x.position_stride)
    wide = isinstance(adjacent, Multiple) and adjacent.factor >= 4
    return ones and wide and x.pointer.alignment >= 4 * x.pointer.itemsize


@launcher
def forward(
    store: Array,
    kernel: Array,
    bias: Array | None,
    output: Array,
    mean: Array | None,
    variance: Array | None,
    partials: Array | None,
    *norm: Array | None,
    channels: int,
    eps: float | None,
    slope: float,
    precision: str,
    outputs_first: bool,
) -> Iterator[Launch]:
    """Fill `output` and, if `partials` is given, its `mean` and `variance`."""
    rows, outputs = rows_of(store), output.shape[-1]
    half = max(store.itemsize, kernel.itemsize) == 2
    block_rows = FEWEST_FORWARD_ROWS * (2 if reaches(rows, _TALL_PANELS_FROM) else 1)
    block_outputs = 64 if outputs <= 64 else 128
    partials = partials and partials.narrow(0, 0, blocks(rows, block_rows))
    yield launch(
        pointwise_forward,
        [blocks(rows, block_rows) * blocks(outputs, block_outputs)],
        features(store, 0, channels),
        norm_of(norm, channels, eps),
        _matrix(kernel, outputs_first),
        bias,
        features(output),
        partials,
        SLOPE=float(slope),
        PRECISION=precision,
        BLOCK_ROWS=block_rows,
        BLOCK_INPUTS=32 if half else 16,
        BLOCK_OUTPUTS=block_outputs,
        num_warps=block_rows // 16,
        num_stages=_stages(4, 4) if half else _stages(3, 3),
    )
    if partials:
        yield moments.merging(partials, mean, variance, rows, block_rows)


@launcher
def backward(
    store: Array,
    upstream: Array,
    gradient: Array,
    kernel: Array,
    kernel_partials: Array | None,
    kernel_gradient: Array | None,
    *vectors: Array | None,
    channels: int,
    eps: float | None,
    slope: float,
    precision: str,
    outputs_first: bool,
) -> Iterator[Launch]:
    """`vectors` are the four of a `Norm`, then those of `NormSums`."""
    x, ahead, outputs = features(store, 0, channels), features(upstream), upstream.shape[-1]
    half = max(store.itemsize, upstream.itemsize, kernel.itemsize) == 2
    wide = _loads_wide(x) and _loads_wide(ahead)
    block_rows = 32 if wide else 16
    most = most_backward_groups(channels)
    groups, panels_per_group = split_rows(rows_of(store), block_rows, most, _FEWEST_PANELS)
    norm = norm_of(vectors[:4], channels, eps)
    norm_sums = sums.norm_sums_of(vectors[4:], groups, channels)
    jobs: list[tuple[Any, ...]] = [
        (features(gradient, 0, channels), norm_sums and norm_sums.partials, None)
    ]
    kernel_sums = None
    if kernel_partials and kernel_gradient:
        kernel_sums = (kernel_partials.narrow(0, 0, groups), kernel_gradient)
        shares = _matrix(kernel_gradient, outputs_first)._replace(pointer=kernel_sums[0])
        # Both products fit the registers only in half precision, and with wide loads.
        jobs = [(*jobs[0][:2], shares)] if half and wide else [*jobs, (None, None, shares)]
    for job in jobs:
        yield launch(
            pointwise_backward,
            [groups * blocks(channels, _BACKWARD_INPUTS)],
            x,
            norm,
            _matrix(kernel, outputs_first),
            ahead,
            *job,
            panels_per_group,
            SLOPE=float(slope),
            PRECISION=precision,
            STAGES=_stages(2, 4 if half else 2),
            BLOCK_ROWS=block_rows,
            BLOCK_INPUTS=_BACKWARD_INPUTS,
            BLOCK_OUTPUTS=64 if outputs <= 64 else MOST_OUTPUTS,
            num_stages=_stages(3, 3),
        )
    yield from sums.merging(norm, norm_sums, groups, kernel_sums)
