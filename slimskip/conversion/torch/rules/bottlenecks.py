"""Choosing the blocks of a network that keep their bottlenecks even in lean mode.

The peak lies in the backward pass of the first block, whose features are the largest. A later
block spends as long on recomputing its bottlenecks, but they are small and are freed by then.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from slimskip.conversion.torch.rules import dense
from slimskip.conversion.torch.rules.rule import rule_of

# How far the features alive at once may exceed the least possible. Weights' gradients come on top
# of both, so the peak grows by less.
_SLACK = 1.5


class _Sizes(NamedTuple):
    """A block's features, counted in channels at the first block's resolution."""

    block: Any
    store: float
    bottlenecks: list[float]


def keep_cheap_bottlenecks(children: Sequence[Any]) -> None:
    """`children` are called one after another."""
    blocks = _measure(children)
    kept: set[int] = set()
    for index in reversed(range(1, len(blocks))):
        if _peak(blocks, kept | {index}) <= _SLACK * _peak(blocks, set()):
            kept.add(index)
    for index, sizes in enumerate(blocks):
        setattr(sizes.block, dense.KEEPS_BOTTLENECKS, index in kept)


def _measure(children: Sequence[Any]) -> list[_Sizes]:
    blocks, area = [], 1.0
    for child in children:
        rule = rule_of(child)
        area /= rule.shrinkage(child) if rule else 1
        if rule and (layers := rule.fused_layers(child)):
            first, last = (layers[-1].stages[at].convolution for at in (0, -1))
            inner = [stage.convolution.in_channels for each in layers for stage in each.stages[1:]]
            store = area * (first.in_channels + last.out_channels)
            blocks.append(_Sizes(child, store, [area * width for width in inner]))
    return blocks


def _peak(blocks: Sequence[_Sizes], kept: set[int]) -> float:
    """Each block's backward adds a gradient store, and one bottleneck with its gradient."""
    held = peak = 0.0
    for index, (_, store, bottlenecks) in enumerate(blocks):
        held += store + (sum(bottlenecks) if index in kept else 0)
        peak = max(peak, held + store + max(bottlenecks, default=0) * (1 if index in kept else 2))
    return peak
