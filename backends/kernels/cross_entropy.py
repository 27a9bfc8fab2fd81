"""A chunk's softmax, loss and gradient in one kernel, written over the logits.

One program takes one row, in blocks, so any vocabulary fits. The first sweep keeps a running
maximum and sum in float32; the second writes the gradient. That is two reads and one write of the
chunk, and no scratch. Separate operations read it five times and write it twice, and in half
precision make a float32 copy too.
"""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from slimskip.backends.kernels.runtime.launch import (
    Array,
    InPlace,
    Launch,
    New,
    Runner,
    aligned,
    launch,
    launcher,
)

# Two block sizes only, since each is a compilation of its own.
_SMALL_BLOCK, _LARGE_BLOCK = 512, 4096


@triton.jit
def _softmax_loss(  # type: ignore[no-untyped-def]
    logits,
    targets,
    scales,
    losses,
    classes,
    row_stride,
    class_stride,
    target_stride,
    scale_stride,
    smoothing,
    SMOOTHED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    target = tl.load(targets + row * target_stride)
    lanes = tl.arange(0, BLOCK)

    # The maximum starts at the least float32. With −inf, a block of −inf logits would give NaN.
    top = tl.full((), -3.4028234e38, tl.float32)
    total = tl.zeros((), tl.float32)
    picked = tl.zeros((BLOCK,), tl.float32)
    spread = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, classes, BLOCK):
        columns = start + lanes
        inside = columns < classes
        values = tl.load(logits + columns.to(tl.int64) * class_stride, inside, float("-inf"))
        values = values.to(tl.float32)
        higher = tl.maximum(top, tl.max(values, 0))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher), 0)
        top = higher
        # The target's logit is picked from the loaded block. Loading it again could race with
        # another warp, which overwrites the logits below.
        picked += tl.where(columns == target, values, 0.0)
        if SMOOTHED:
            spread += tl.where(inside, values, 0.0)

    loss = tl.log(total) + (1.0 - smoothing) * (top - tl.sum(picked, 0))
    if SMOOTHED:
        loss += smoothing * (top - tl.sum(spread, 0) / classes)
    tl.store(losses + row, tl.where(target < 0, 0.0, loss))

    if scales is not None:
        scale = tl.load(scales + row * scale_stride).to(tl.float32)
        inverse = 1.0 / total
        for start in range(0, classes, BLOCK):
            columns = start + lanes
            inside = columns < classes
            cells = logits + columns.to(tl.int64) * class_stride
            gradient = tl.exp(tl.load(cells, inside, float("-inf")).to(tl.float32) - top) * inverse
            gradient -= tl.where(columns == target, 1.0 - smoothing, 0.0)
            if SMOOTHED:
                gradient -= smoothing / classes
            tl.store(cells, gradient * scale, inside)


@launcher
def softmax_loss_rows(
    logits: Array, targets: Array, scales: Array | None, losses: Array, *, smoothing: float
) -> Iterator[Launch]:
    rows, classes = logits.shape
    small = classes <= 2 * _SMALL_BLOCK
    yield launch(
        _softmax_loss,
        [rows],
        logits,
        targets.unhinted(),
        scales and scales.unhinted(),
        losses,
        *aligned(classes, *logits.strides),
        targets.strides[0],
        0 if scales is None else scales.strides[0],
        float(smoothing),
        SMOOTHED=smoothing > 0,
        BLOCK=_SMALL_BLOCK if small else _LARGE_BLOCK,
        num_warps=2 if small else 8,
    )


def softmax_loss(
    runner: Runner, logits: Any, targets: Any, scales: Any, smoothing: float
) -> tuple[Any, Any]:
    """`ChunkOps.softmax_loss`, in one launch."""
    losses = New(runner.shape(logits)[:1], "float32")
    operands = (logits if scales is None else InPlace(logits), targets, scales, losses)
    *gradient, found = runner.run(softmax_loss_rows, *operands, smoothing=smoothing)
    return found, gradient[0] if gradient else None
