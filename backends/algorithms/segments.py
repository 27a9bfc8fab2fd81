"""A loop in Python over known steps, recomputed a segment at a time.

Only the carry at each segment's start is kept for backward. Outputs go into step buffers, outside
the recomputed part.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from slimskip.backends.protocols.decoder import Advance, DecoderOps, Named
from slimskip.backends.protocols.types import Nest, Tensor

# recompute(function, *tensors) gives function(*tensors), and keeps only `tensors` for backward.
Recompute = Callable[..., Any]


def recomputes(mode: str, step: object) -> bool:
    """Whether the loop is recomputed. One over a head's chunks always is, unless it is plain."""
    return mode == "lean" or (mode == "fast" and step is None)


def segment_length(steps: int) -> int:
    """A quarter of √steps.

    The peak is least at √(steps · state / activations), and a step's activations are ten to
    a hundred times its state.
    """
    return max(2, math.ceil(math.sqrt(steps) / 4))


def square_root(steps: int) -> int:
    """The length of a recurrent layer's segments, whose activations are few times its state."""
    return math.ceil(math.sqrt(steps))


class WholeSegments(NamedTuple):
    """For an `advance` that takes all steps of a segment at once, as a fused loop does."""

    split: Callable[[Tensor, list[int]], Sequence[Tensor]]  # a column, by the segments' lengths
    join: Callable[[list[Tensor]], Tensor]  # their outputs


def scan(
    ops: DecoderOps,
    advance: Advance,
    carry: Nest,
    context: Nest,
    columns: Named,
    recompute: Recompute | None = None,
    length: int | None = None,
    whole: WholeSegments | None = None,
) -> tuple[Nest, Named]:
    """Call `advance` on each column. What a step adds to the context reaches the next step."""
    steps = columns["tokens"].shape[1]
    length = (length or segment_length(steps)) if recompute else 1
    buffers: list[Any] = []
    pieces: list[Named] = []
    for start, part in _parts(columns, length, whole):
        tensors, rebuild = ops.flatten((carry, context, part))
        if whole and recompute:
            carry, piece = recompute(functools.partial(_at_once, advance, rebuild), *tensors)
            pieces.append(piece)
            continue
        segment = _Segment(advance, rebuild)
        carry, outputs = recompute(segment, *tensors) if recompute else segment(*tensors)
        context, segment.context = segment.context, None
        for step, output in enumerate(outputs, start):
            leaves, rebuild_output = ops.flatten(output)
            buffers = buffers or [ops.new_buffer(steps) for _ in leaves]
            if len(leaves) != len(buffers):
                raise ValueError(
                    "`step` must return extras of the same structure every time. "
                    f"Received: another structure at step {step}"
                )
            buffers = [into.write(step, x) for into, x in zip(buffers, leaves, strict=True)]
    if whole and pieces:
        return carry, {name: whole.join([piece[name] for piece in pieces]) for name in pieces[0]}
    return carry, rebuild_output([buffer.stack() for buffer in buffers])


def _parts(columns: Named, length: int, whole: WholeSegments | None) -> Iterator[tuple[int, Named]]:
    """Each segment's first step, and its columns. A slice's gradient is as large as the whole."""
    steps = columns["tokens"].shape[1]
    starts = range(0, steps, length)
    if whole is None:
        return ((at, {k: x[:, at : at + length] for k, x in columns.items()}) for at in starts)
    lengths = [min(length, steps - start) for start in starts]
    split = {name: whole.split(column, lengths) for name, column in columns.items()}
    return ((at, {k: x[at // length] for k, x in split.items()}) for at in starts)


def _at_once(advance: Advance, rebuild: Callable[..., Nest], *tensors: Tensor) -> Nest:
    return advance(*rebuild(tensors))


class _Segment:
    """A run of consecutive steps. Afterwards `context` holds the context as they left it."""

    def __init__(self, advance: Advance, rebuild: Callable[[Sequence[Tensor]], Nest]) -> None:
        self.context: Nest = None
        self._advance, self._rebuild = advance, rebuild

    def __call__(self, *tensors: Tensor) -> tuple[Nest, list[Named]]:
        carry, self.context, columns = self._rebuild(tensors)
        outputs = []
        for step in range(columns["tokens"].shape[1]):
            column = {name: values[:, step] for name, values in columns.items()}
            carry, output = self._advance(carry, self.context, column)
            outputs.append(output)
        return carry, outputs
