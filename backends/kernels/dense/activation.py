"""Norm, activation and pool on either side of a convolution that the framework runs, and the
once-per-channel correction that finishes a gradient.

`sizes` are the spatial sizes of the features, innermost first, if a 2x average pool follows the
activation; POOL is their number.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl

from slimskip.backends.kernels.dense import sums
from slimskip.backends.kernels.dense.features import (
    features,
    fold,
    gate,
    load_panel,
    load_rows,
    load_vector,
    locate,
    most_groups,
    norm_of,
    normalise,
    panelling,
    panels_of_group,
    part_of,
    rows_of,
    split_rows,
    store_pair,
    store_panel,
)
from slimskip.backends.kernels.runtime.launch import Array, Launch, blocks, launch, launcher


class Owed(NamedTuple):
    """The correction that batch statistics subtract from a gradient.

    It is (offset + (x − mean)·tilt) / rows, for each channel.
    """

    offset: Any
    tilt: Any
    mean: Any


@triton.jit
def _window_row(pooled_rows, sizes, POOL: tl.constexpr, CORNER: tl.constexpr):
    """The row at one corner of each pooled row's window. Each bit of CORNER serves an axis."""
    rows = tl.zeros_like(pooled_rows)
    rest = pooled_rows
    stride = tl.full((), 1, pooled_rows.dtype)
    for axis in tl.static_range(POOL):
        rows += (rest % (sizes[axis] // 2) * 2 + (CORNER >> axis) % 2) * stride
        rest = rest // (sizes[axis] // 2)
        stride *= sizes[axis]
    return rows + rest * stride


@triton.jit
def _load_behind(behind, x, rows, channels, sizes, POOL: tl.constexpr):
    """The gradient of the activation's result, given that of the pool's."""
    wanted = rows < x.rows
    pooled_rows = rows
    if POOL > 0:
        pooled_rows = tl.zeros_like(rows)
        rest = rows
        stride = tl.full((), 1, rows.dtype)
        for axis in tl.static_range(POOL):
            place = rest % sizes[axis] // 2
            wanted &= place < sizes[axis] // 2  # the pool leaves out an odd last row
            pooled_rows += place * stride
            rest = rest // sizes[axis]
            stride *= sizes[axis] // 2
        pooled_rows += rest * stride
    return load_rows(behind, pooled_rows, wanted, channels) * (1.0 / (1 << POOL))


@triton.jit
def activate_forward(
    x,
    norm,
    output,
    sizes,
    POOL: tl.constexpr,
    SLOPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    panel, channels = locate(x, BLOCK_CHANNELS)
    rows = panel * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    mean, scale, beta = fold(norm, channels, x.channels)
    if POOL == 0:
        normalised = normalise(load_panel(x, rows, channels), mean, scale, beta)
        result = gate(normalised, normalised, SLOPE)
    else:
        result = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
        for corner in tl.static_range(1 << POOL):
            window_rows = _window_row(rows, sizes, POOL, corner)
            values = load_rows(x, window_rows, rows < output.rows, channels)
            normalised = normalise(values, mean, scale, beta)
            result += gate(normalised, normalised, SLOPE) * (1.0 / (1 << POOL))
    store_panel(output, rows, channels, result)


@triton.jit
def activate_backward(
    x,
    norm,
    behind,
    gradient,
    partials,
    sizes,
    panels_per_group,
    POOL: tl.constexpr,
    SLOPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    group, channels = locate(x, BLOCK_CHANNELS)
    mean, scale, beta = fold(norm, channels, x.channels)
    plain = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    weighted = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    first, last = panels_of_group(x, group, panels_per_group, BLOCK_ROWS)
    for panel in range(first, last):
        rows = panel * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS).to(x.rows.dtype)
        values = load_panel(x, rows, channels)
        share = _load_behind(behind, x, rows, channels, sizes, POOL)
        share = gate(share, normalise(values, mean, scale, beta), SLOPE)
        if gradient is not None:
            store_panel(
                gradient, rows, channels, load_panel(gradient, rows, channels) + share * scale
            )
        plain += share
        weighted += share * (values - mean)
    if partials is not None:
        store_pair(partials, group, channels, x.channels, tl.sum(plain, 0), tl.sum(weighted, 0))


@triton.jit
def settle_gradient(
    x,
    norm,
    source,
    owed,
    output,
    sizes,
    BEHIND: tl.constexpr,
    POOL: tl.constexpr,
    SLOPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    """`source` is the gradient store or, if BEHIND, the gradient behind `norm`'s activation."""
    panel, channels = locate(output, BLOCK_CHANNELS)
    rows = panel * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    if x is not None:
        values = load_panel(x, rows, channels)
    if not BEHIND:
        result = load_panel(source, rows, channels)
    else:
        mean, scale, beta = fold(norm, channels, x.channels)
        result = _load_behind(source, x, rows, channels, sizes, POOL)
        result = gate(result, normalise(values, mean, scale, beta), SLOPE) * scale
    if owed is not None:
        offset = load_vector(owed.offset, channels, x.channels, 0.0) / x.rows.to(tl.float32)
        tilt = load_vector(owed.tilt, channels, x.channels, 0.0) / x.rows.to(tl.float32)
        centred = values - load_vector(owed.mean, channels, x.channels, 0.0)[None, :]
        result -= offset[None, :] + centred * tilt[None, :]
    store_panel(output, rows, channels, result)


def _geometry(store: Array, channels: int, slope: float, pool: bool) -> tuple[Any, dict[str, Any]]:
    sizes = store.shape[-2:0:-1] if pool else ()
    block_rows, block_channels, _ = panelling(channels)
    constants = {"POOL": len(sizes), "SLOPE": float(slope)}
    return sizes or None, constants | {"BLOCK_ROWS": block_rows, "BLOCK_CHANNELS": block_channels}


def _panels(output: Array) -> list[int]:
    block_rows, _, channel_panels = panelling(output.shape[-1])
    return [blocks(rows_of(output), block_rows) * channel_panels]


@launcher
def forward(
    store: Array,
    output: Array,
    *norm: Array | None,
    channels: int,
    eps: float | None,
    slope: float,
    pool: bool,
) -> Iterator[Launch]:
    sizes, constants = _geometry(store, channels, slope, pool)
    arguments = (features(store, 0, channels), norm_of(norm, channels, eps), features(output))
    yield launch(activate_forward, _panels(output), *arguments, sizes, **constants)


@launcher
def backward(
    store: Array,
    behind: Array,
    gradient: Array | None,
    *vectors: Array | None,
    channels: int,
    eps: float | None,
    slope: float,
    pool: bool,
) -> Iterator[Launch]:
    """Add to `gradient`, if given. `vectors` are the four of a `Norm`, then those of `NormSums`."""
    sizes, constants = _geometry(store, channels, slope, pool)
    block_rows, _, channel_panels = panelling(channels)
    groups, panels_per_group = split_rows(rows_of(store), block_rows, most_groups(channels))
    norm = norm_of(vectors[:4], channels, eps)
    norm_sums = sums.norm_sums_of(vectors[4:], groups, channels)
    yield launch(
        activate_backward,
        [groups * channel_panels],
        features(store, 0, channels),
        norm,
        features(behind),
        gradient and features(gradient, 0, channels),
        norm_sums and norm_sums.partials,
        sizes,
        panels_per_group,
        **constants,
    )
    yield from sums.merging(norm, norm_sums, groups)


@launcher
def settle(
    store: Array, gradient: Array, output: Array, *vectors: Array | None, start: int
) -> Iterator[Launch]:
    """Finish channels of the gradient store from `start` on. `vectors` are those of `Owed`."""
    stop = start + output.shape[-1]
    owed = vectors[0] and Owed(*(part_of(each, start, stop, hinted=False) for each in vectors))
    _, constants = _geometry(store, stop - start, 0.0, False)
    x = features(store, start, stop) if owed else None
    arguments = (x, None, features(gradient, start, stop), owed, features(output), None)
    yield launch(settle_gradient, _panels(output), *arguments, BEHIND=False, **constants)


@launcher
def settle_behind(
    store: Array,
    behind: Array,
    output: Array,
    *vectors: Array | None,
    channels: int,
    eps: float | None,
    slope: float,
    pool: bool,
) -> Iterator[Launch]:
    """The finished gradient of a store with one reader. `vectors` are a `Norm`'s, then `Owed`'s."""
    sizes, constants = _geometry(store, channels, slope, pool)
    owed = vectors[4] and Owed(*(part_of(each, 0, channels) for each in vectors[4:]))
    arguments = (
        features(store, 0, channels),
        norm_of(vectors[:4], channels, eps),
        features(behind),
    )
    yield launch(
        settle_gradient,
        _panels(output),
        *arguments,
        owed,
        features(output),
        sizes,
        BEHIND=True,
        **constants,
    )
