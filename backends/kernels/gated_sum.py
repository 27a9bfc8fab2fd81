"""The two passes of a gated sum, over flat arrays. The gate is read on the device.

total += gate * term reads two arrays and writes one; ordinary ops read three and write two.
Its backward, gate * gradient and Σ gradient * term, reads two and writes one; ordinary ops read
four and write two. That sum is taken in float32 in two stages, so it is the same in every run.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from slimskip.backends.kernels.runtime.launch import (
    InPlace,
    Launch,
    Multiple,
    New,
    Runner,
    blocks,
    launch,
    launcher,
)
from slimskip.backends.protocols.types import Tensor

_BLOCK = 2048


@triton.jit
def _gated_add(total, term, gate, count, BLOCK: tl.constexpr):
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = cells < count
    before = tl.load(total + cells, inside, 0.0).to(tl.float32)
    added = tl.load(term + cells, inside, 0.0).to(tl.float32)
    tl.store(total + cells, before + tl.load(gate).to(tl.float32) * added, inside)


@triton.jit
def _gate_gradients(gradient, term, gate, of_term, partials, count, BLOCK: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    cells = block * BLOCK + tl.arange(0, BLOCK)
    inside = cells < count
    incoming = tl.load(gradient + cells, inside, 0.0).to(tl.float32)
    values = tl.load(term + cells, inside, 0.0).to(tl.float32)
    tl.store(of_term + cells, incoming * tl.load(gate).to(tl.float32), inside)
    tl.store(partials + block, tl.sum(incoming * values, 0))


@triton.jit
def _sum_partials(partials, of_gate, count, BLOCK: tl.constexpr):
    running = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        cells = start + tl.arange(0, BLOCK)
        running += tl.load(partials + cells, cells < count, 0.0)
    tl.store(of_gate, tl.sum(running, 0))


def _count(*arrays: Any) -> int:
    count: int = arrays[0].shape[0]
    if any(each.shape != (count,) or (count > 1 and each.strides != (1,)) for each in arrays):
        raise ValueError(
            "A gated sum takes dense, flat arrays of one length. "
            f"Received: {[(each.shape, each.strides) for each in arrays]}"
        )
    return count


def _hinted(count: int) -> Multiple:
    """Alignment hints that give only two compiled variants, so that one trial covers both."""
    return Multiple(count, 1 if count % 8 else 8)


@launcher
def gated_add(total: Any, term: Any, gate: Any) -> Iterator[Launch]:
    count = _count(total, term)
    grid = [blocks(count, _BLOCK)]
    yield launch(
        _gated_add, grid, total, term, gate.unhinted(), _hinted(count), BLOCK=_BLOCK, num_warps=8
    )


@launcher
def gated_backward(
    gradient: Any, term: Any, gate: Any, of_term: Any, partials: Any, of_gate: Any
) -> Iterator[Launch]:
    count = _count(gradient, term, of_term)
    grid = [blocks(count, _BLOCK)]
    operands = (gradient, term, gate.unhinted(), of_term, partials, _hinted(count))
    yield launch(_gate_gradients, grid, *operands, BLOCK=_BLOCK, num_warps=8)
    yield launch(_sum_partials, [1], partials, of_gate, grid[0], BLOCK=1024)


def add_scaled(runner: Runner, total: Tensor, term: Tensor, gate: Tensor) -> Tensor:
    """total + gate * term, written over `total`. `gate` has shape [1]."""
    return runner.run(gated_add, InPlace(total), term, gate)[0]


def gate_gradients(runner: Runner, gradient: Tensor, term: Tensor, gate: Tensor) -> list[Tensor]:
    """The gradients of the term and, in float32 and shape [1], of the gate."""
    shape = runner.shape(gradient)
    results = (
        New(shape, runner.dtype(gradient)),
        New((blocks(shape[0], _BLOCK),), "float32"),
        New((1,), "float32"),
    )
    of_term, _, of_gate = runner.run(gated_backward, gradient, term, gate, *results)
    return [of_term, of_gate]
