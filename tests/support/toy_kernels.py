"""The smallest kernel on the shared machinery, for testing that machinery."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from slimskip.backends.kernels.runtime.launch import InPlace, New, aligned, blocks, launch, launcher


class Matrix(NamedTuple):
    pointer: Any
    columns: Any
    row_stride: Any
    column_stride: Any


@triton.jit
def _row(matrix, row, columns):
    return matrix.pointer + row * matrix.row_stride + columns * matrix.column_stride


@triton.jit
def _add_and_sum(total, source, sums, factor, OVERRUN: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    running = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, total.columns, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < total.columns + OVERRUN
        values = tl.load(_row(total, row, columns), inside, 0.0).to(tl.float32)
        values += factor * tl.load(_row(source, row, columns), inside, 0.0).to(tl.float32)
        tl.store(_row(total, row, columns), values, inside)
        running += values
    if sums is not None:
        tl.store(sums + row, tl.sum(running, 0))


@launcher
def add_and_sum(total, source, sums, *, factor, overrun=0):
    matrices = [Matrix(each, *aligned(each.shape[1], *each.strides)) for each in (total, source)]
    grid = [blocks(total.shape[0], 1)]
    yield launch(_add_and_sum, grid, *matrices, sums, factor, OVERRUN=overrun, BLOCK=1024)


def run_toy(runner, total, source, factor=2.0, **settings):
    """total + factor·source, written over `total`, and its row sums."""
    sums = New(runner.shape(total)[:1], "float32")
    return runner.run(add_and_sum, InPlace(total), source, sums, factor=factor, **settings)
