"""Following one slab back through a stage: what each op is given, and what it then makes.

An op runs unchanged on its input less a multiple of its stride at each end. Its result then loses
as many positions, and is right wherever it read nothing that was dropped.
"""

import functools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from slimskip.backends.algorithms.slabs.geometry import Reads
from slimskip.backends.algorithms.slabs.program import Box, SlabNode

Span = tuple[int, int]


class Frame(NamedTuple):
    """One run of an op. `made` holds what is wanted of it, and may be wrong outside that."""

    inputs: Sequence[Box]
    made: Box
    padding: Mapping[int, Span]


def follow(
    nodes: Sequence[SlabNode], slab: Box
) -> tuple[dict[SlabNode, Box], dict[SlabNode, Frame]]:
    """What is wanted of each of `nodes` and of their inputs, for a `slab` of the last one."""
    wanted, frames = {nodes[-1]: slab}, {}
    for node in reversed(nodes):
        frame = frames[node] = _frame(node, wanted[node])
        for source, box in zip(node.inputs, frame.inputs, strict=True):
            wanted[source] = _hull(wanted[source], box) if source in wanted else box
    return wanted, frames


def _hull(first: Box, second: Box) -> Box:
    return tuple((min(a, c), max(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))


def _frame(node: SlabNode, wanted: Box) -> Frame:
    if node.reduction is not None:  # its slabs are those of its input
        return Frame([wanted], node.box, {})
    inputs, made, padding = [list(each.box) for each in node.inputs], list(node.box), {}
    for dim, (reads, sources) in node.links.items():
        length = node.inputs[sources[0][0]].shape[sources[0][1]] if sources else node.shape[dim]
        if node.pads_itself:
            made[dim] = start, stop = wanted[dim]
            low, high = start * reads.step + reads.low, (stop - 1) * reads.step + reads.high + 1
            given = max(low, 0), min(high, length)
            padding[dim] = max(-low, 0), max(high - length, 0)
        else:
            given, made[dim] = _spans(reads, wanted[dim], length, node.shape[dim])
        for position, own in sources:
            inputs[position][own] = given
    return Frame([tuple(each) for each in inputs], tuple(made), padding)


@functools.lru_cache(maxsize=1 << 14)
def _spans(reads: Reads, wanted: Span, length: int, result: int) -> tuple[Span, Span]:
    """The least input that gives the `wanted` positions of a `result`, and all that it gives."""
    up, down = Fraction(reads.divisor, reads.step).as_integer_ratio()
    low, high = map(int, reads.span(np.array(wanted[0]), np.array(wanted[1] - 1), length))
    most = max(0, (length - reads.shortest) // down)
    before = min(low // down, wanted[0] // up, most)
    after = min((length - 1 - high) // down, (result - wanted[1]) // up, most - before)
    return (before * down, length - after * down), (before * up, result - after * up)
