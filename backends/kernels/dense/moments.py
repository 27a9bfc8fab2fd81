"""Each channel's mean and variance, measured while the channel is written into the store.

A group of rows leaves its mean and its sum of squares about that mean, and a second launch merges
the groups. So a large mean costs no accuracy, and no atomic makes the order of a sum vary.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Iterator

import triton
import triton.language as tl

from slimskip.backends.kernels.dense.features import (
    features,
    load_pairs,
    load_panel,
    locate,
    panelling,
    panels_of_group,
    part_of,
    rows_of,
    split_rows,
    store_pair,
    store_panel,
)
from slimskip.backends.kernels.runtime.launch import Array, Launch, blocks, launch, launcher
from slimskip.backends.kernels.runtime.sizes import larger

MERGE_PANEL = {"BLOCK_GROUPS": 256, "BLOCK_CHANNELS": 8}


@triton.jit
def write_and_measure(
    x, target, partials, panels_per_group, BLOCK_ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr
):
    group, channels = locate(x, BLOCK_CHANNELS)
    first, last = panels_of_group(x, group, panels_per_group, BLOCK_ROWS)
    remaining = x.rows - first * BLOCK_ROWS
    # Sums are taken about the first panel's mean, which is close to the group's.
    leading = load_panel(x, first * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), channels)
    pivot = tl.sum(leading, 0) / tl.minimum(remaining, BLOCK_ROWS).to(tl.float32)
    sums = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    squares = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for panel in range(first, last):
        rows = panel * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS).to(x.rows.dtype)
        values = load_panel(x, rows, channels)
        if target is not None:
            store_panel(target, rows, channels, values)
        centred = tl.where((rows < x.rows)[:, None], values - pivot[None, :], 0.0)
        sums += centred
        squares += centred * centred
    if partials is not None:
        count = tl.minimum(remaining, (last - first) * BLOCK_ROWS).to(tl.float32)
        total = tl.sum(sums, 0)
        spread = tl.sum(squares, 0) - total * (total / count)
        spread = tl.where(spread < 0.0, 0.0, spread)
        store_pair(partials, group, channels, x.channels, pivot + total / count, spread)


@triton.jit
def _sizes(groups, rows, rows_per_group):
    remaining = rows - groups.to(tl.int64) * rows_per_group
    return tl.maximum(tl.minimum(remaining, rows_per_group), 0).to(tl.float32)[:, None]


@triton.jit
def merge_moments(
    partials,
    means,
    variances,
    group_count,
    count,
    rows,
    rows_per_group,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    channels = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    pivot = tl.load(partials + channels, (channels < count) & (group_count > 0), 0.0)
    sums = tl.zeros((BLOCK_GROUPS, BLOCK_CHANNELS), tl.float32)
    for start in range(0, group_count, BLOCK_GROUPS):
        groups = start + tl.arange(0, BLOCK_GROUPS)
        pairs = load_pairs(partials, groups, group_count, channels, count)
        sums += _sizes(groups, rows, rows_per_group) * (pairs[0] - pivot[None, :])
    mean = pivot + tl.sum(sums, 0) / rows.to(tl.float32)
    squares = tl.zeros((BLOCK_GROUPS, BLOCK_CHANNELS), tl.float32)
    for start in range(0, group_count, BLOCK_GROUPS):
        groups = start + tl.arange(0, BLOCK_GROUPS)
        pairs = load_pairs(partials, groups, group_count, channels, count)
        distance = pairs[0] - mean[None, :]
        squares += pairs[1] + _sizes(groups, rows, rows_per_group) * distance * distance
    tl.store(means + channels, mean, channels < count)
    tl.store(variances + channels, tl.sum(squares, 0) / rows.to(tl.float32), channels < count)


def merging(
    partials: Array, mean: Array | None, variance: Array | None, rows: int, rows_per_group: int
) -> Launch:
    groups, _, channels = partials.shape
    grid = [blocks(channels, MERGE_PANEL["BLOCK_CHANNELS"])]
    sizes = (groups, channels, rows, rows_per_group)
    return launch(merge_moments, grid, partials, mean, variance, *sizes, **MERGE_PANEL)


@launcher
def append(
    source: Array,
    store: Array | None,
    mean: Array | None,
    variance: Array | None,
    partials: Array | None,
    *,
    start: int,
) -> Iterator[Launch]:
    """Write `source` and its moments from channel `start` on. Either job may be left out."""
    rows, stop = rows_of(source), start + source.shape[-1]
    block_rows, block_channels, channel_panels = panelling(source.shape[-1])
    most = partials.shape[0] if partials else larger(1, blocks(rows, 4 * block_rows))
    groups, panels_per_group = split_rows(rows, block_rows, most)
    partials = partials and partials.narrow(0, 0, groups)
    yield launch(
        write_and_measure,
        [groups * channel_panels],
        features(source),
        store and features(store, start, stop),
        partials,
        panels_per_group,
        BLOCK_ROWS=block_rows,
        BLOCK_CHANNELS=block_channels,
    )
    if partials:
        parts = [part_of(each, start, stop, hinted=False) for each in (mean, variance)]
        yield merging(partials, parts[0], parts[1], rows, panels_per_group * block_rows)
