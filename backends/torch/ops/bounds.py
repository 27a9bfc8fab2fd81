"""The work of a traced op, and the most scratch memory that it may take on any part of an image."""

import math

from slimskip.backends.algorithms.slabs.program import Scratch
from slimskip.backends.torch.ops import reach
from slimskip.backends.torch.ops.convolution_costs import ConvolutionCosts
from slimskip.backends.torch.ops.operation import Operation, Traced, traced_in

_INDEX_BYTES = 8


def work_of(op: Operation) -> int:
    """Floating-point operations for each element of its result, if they count."""
    if reach.is_convolution(op.name):
        return math.ceil(_convolution(op).work / max(math.prod(op.results[0].shape), 1))
    is_product = op.name in ("linear", "matmul", "einsum")
    return 2 * traced_in(op.given)[0].shape[-1] if is_product else 0


def scratch_in_a_tile(op: Operation) -> int:
    """In bytes. The model's own kernel runs, on the tensors that were traced."""
    if reach.is_convolution(op.name):
        return _convolution(op).most_in_a_tile(op.arguments["padding"] == "same")
    result = op.results[0]
    moved = sum(each.nbytes for each in (*traced_in(op.given), result))
    return _scratch(op, result).bytes_for(moved, math.prod(result.shape))


def scratch_in_a_slab(op: Operation, result: Traced, trains: bool, pads_itself: bool) -> Scratch:
    if reach.is_convolution(op.name):
        padding = None if pads_itself else [max(ends) for ends in reach.padding_of(op.arguments)]
        return _convolution(op).most_in_a_slab(trains, padding)
    scratch = _scratch(op, result)
    if op.takes_any_layout or all(each.is_contiguous for each in traced_in(op.given)):
        return scratch
    return scratch._replace(copies=scratch.copies + 1)  # into the layout that it had


def _scratch(op: Operation, result: Traced) -> Scratch:
    """A kernel may copy its operands and its result to another layout or precision."""
    operands = traced_in(op.given)[op.reads_only_layout :]
    if "attention" in op.name and operands[0].ndim != 4:  # no fused kernel takes it
        query, key = operands[:2]
        return Scratch(1, fixed=3 * query.nbytes // query.shape[-1] * key.shape[-2])
    if op.func.is_view or op.name == "cat":
        return Scratch()
    if op.rule is reach.elementwise:  # it copies only what it must cast, which may be widened
        return Scratch(min(2, sum(each.dtype != result.dtype for each in operands)))
    return Scratch(1, _INDEX_BYTES * op.name.startswith("max_pool"))


def _convolution(op: Operation) -> ConvolutionCosts:
    a = op.arguments
    x, kernel, transposed = a["input"], a["weight"], reach.is_transposed(op.name, a)
    steps = a["stride"], a["dilation"]
    return ConvolutionCosts(x, kernel, op.results[0], *steps, transposed, int(a["groups"]))
