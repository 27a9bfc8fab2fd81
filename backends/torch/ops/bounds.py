"""The work of a traced op, and the most scratch memory that it may take on any part of an image."""

import math

import torch

from slimskip.backends.algorithms.slabs.program import Scratch
from slimskip.backends.torch.ops import reach
from slimskip.backends.torch.ops.costs import BLOCK, in_blocks
from slimskip.backends.torch.ops.operation import Operation, Traced, traced_in

# Up to this, in the first four dimensions of a batch of one, torch unfolds the image instead.
FEWEST_FOR_ONEDNN = 20480
_INDEX_BYTES = 8


def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    is_on = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return is_on and device.type == "cpu" and dtype == torch.float32


def work_of(op: Operation) -> int:
    """Floating-point operations for each element of its result, if they count."""
    if reach.is_convolution(op.name):
        return math.ceil(2 * _window_of(op) / int(op.arguments["groups"]))
    is_product = op.name in ("linear", "matmul", "einsum")
    return 2 * traced_in(op.given)[0].shape[-1] if is_product else 0


def scratch_in_a_tile(op: Operation) -> int:
    """In bytes. The model's own kernel runs, on the tensors that were traced."""
    if reach.is_convolution(op.name):
        return _convolution_in_a_tile(op)
    copies, per_result, fixed = _scratch(op, result := op.results[0])
    moved = sum(each.nbytes for each in (*traced_in(op.given), result))
    return int(copies * moved + per_result * math.prod(result.shape)) + fixed


def scratch_in_a_slab(op: Operation, result: Traced) -> Scratch:
    if reach.is_convolution(op.name):
        return _convolution_in_a_slab(op)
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


def _channels_of(op: Operation) -> tuple[int, int]:
    """Of a convolution's input and of its result."""
    axis = 1 - op.arguments["weight"].ndim
    return op.arguments["input"].shape[axis], op.results[0].shape[axis]


def _window_of(op: Operation) -> float:
    """How many values of a convolution's input lie under one position of its result."""
    taps = op.arguments["weight"].shape[2:]
    strides = reach.per_axis(op.arguments["stride"], len(taps))
    spread = math.prod(strides) if reach.is_transposed(op.name, op.arguments) else 1
    return float(math.prod(taps) * _channels_of(op)[0] / spread)


def _convolution_in_a_tile(op: Operation) -> int:
    a, y, (inputs, filters) = op.arguments, op.results[0], _channels_of(op)
    x, kernel = a["input"], a["weight"]
    # Vector units want channels in blocks, so a kernel copies both sides to a padded layout.
    wider_x, wider_y = in_blocks(inputs) / inputs, in_blocks(filters) / filters
    scratch = int(x.nbytes * wider_x + y.nbytes * wider_y)
    # The weight is first copied to the input's layout, and from there to the padded one.
    scratch += int(kernel.nbytes * (1 + wider_x * wider_y))
    if a["padding"] == "same" or max(a["stride"]) > 1:
        scratch += x.nbytes  # a padded or a thinned copy
    if x.device.type != "cpu":
        return 2 * scratch
    taps = math.prod(kernel.shape[2:])
    if reach.is_transposed(op.name, a):
        return int(scratch + x.nbytes // inputs * filters * taps)
    is_usual = a["groups"] == 1 and max(a["dilation"]) == 1
    if is_usual and has_onednn(x.device, x.dtype) and math.prod(x.shape[:4]) > FEWEST_FOR_ONEDNN:
        return scratch
    return int(scratch + y.nbytes // filters * inputs * taps)  # the input, unfolded to a matrix


def _convolution_in_a_slab(op: Operation) -> Scratch:
    """`slabs.convolution` sends even a thin slab to oneDNN, where that can take it."""
    x, kernel = op.arguments["input"], op.arguments["weight"]
    (inputs, filters), per_result = _channels_of(op), 0.0
    if reach.is_transposed(op.name, op.arguments):
        per_result = _window_of(op) / inputs
    elif x.device.type == "cpu" and not (has_onednn(x.device, x.dtype) and x.ndim > 3):
        per_result = _window_of(op) / filters
    per_result += 2 * BLOCK / filters
    return Scratch(1.5, per_result * op.results[0].dtype.itemsize, 2 * kernel.nbytes)
