"""A traced network as a list of nodes, each of which is one op and the one tensor that it gives."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from slimskip.backends.algorithms.slabs.geometry import AxisLine, Reads
from slimskip.backends.protocols.types import Tensor

Box = tuple[tuple[int, int], ...]  # the start and the stop along each dimension


class Link(NamedTuple):
    """What one dimension of a result reads. A source is an input's position, and its dimension."""

    reads: Reads
    sources: tuple[tuple[int, int], ...]


class Reduction(NamedTuple):
    """It keeps `dims`, with a size of one. "moments" stacks mean and variance on a new first."""

    kind: Literal["sum", "max", "min", "moments"]
    dims: tuple[int, ...]


class NodePart(NamedTuple):
    """What a node is asked to make.

    Attributes:
        padding: for a node that pads itself, how much before and after each dimension.
        is_read: false if only a gradient is to flow through the result.
    """

    shape: tuple[int, ...]
    padding: Mapping[int, tuple[int, int]]
    is_read: bool = True


class Scratch(NamedTuple):
    """An upper bound on what an op takes while it runs."""

    copies: float = 0  # of its inputs and its result
    per_result: float = 0  # bytes for each element of its result
    fixed: int = 0

    def bytes_for(self, moved: int, elements: int) -> int:
        """If it reads and writes `moved` bytes, and its result has so many `elements`."""
        return int(self.copies * moved + self.per_result * elements) + self.fixed


@dataclass(eq=False, repr=False)
class SlabNode:
    """A node with `links` can make any part of its result, and one without only all of it.

    Attributes:
        run: None for a tensor that is given, such as an input or a weight.
        lines: the dimensions that are axes of the image.
        work: floating-point operations for each element of the result, if they count.
        pads_itself: it takes just the positions that it reads, and is told of the padding.
        has_effect: it must run even if nothing reads it.
        refusal: why it must run whole, although it reads the image.
    """

    shape: tuple[int, ...]
    itemsize: int
    dtype: Any
    where: str
    inputs: Sequence["SlabNode"] = ()
    run: Callable[[list[Tensor], NodePart], Tensor] | None = None
    lines: Mapping[int, AxisLine] = field(default_factory=dict)
    links: Mapping[int, Link] = field(default_factory=dict)
    reduction: Reduction | None = None
    work: int = 0
    scratch: Scratch = field(default_factory=Scratch)
    pads_itself: bool = False
    needs_gradient: bool = False
    has_effect: bool = False
    refusal: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def is_whole(self) -> bool:
        return not self.links and self.reduction is None

    @property
    def box(self) -> Box:
        return tuple((0, size) for size in self.shape)


class Program:
    """`nodes` are those that `outputs` or an effect need, in the order in which they ran."""

    def __init__(self, nodes: Sequence[SlabNode], outputs: Sequence[SlabNode]) -> None:
        needed = {*outputs, *(node for node in nodes if node.has_effect)}
        for node in reversed(nodes):
            if node in needed:
                needed.update(node.inputs)
        self.nodes, self.outputs = [node for node in nodes if node in needed], outputs
        self.position = {node: at for at, node in enumerate(self.nodes)}

    def signature(self) -> tuple[object, ...]:
        """Equal for programs that one schedule suits."""

        def described(node: SlabNode) -> object:
            inputs = tuple(self.position[each] for each in node.inputs)
            facts = node.itemsize, node.work, node.scratch, node.needs_gradient, node.reduction
            return node.where, node.shape, inputs, tuple(node.links.items()), facts

        return *map(described, self.nodes), *(self.position[each] for each in self.outputs)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def size_of(box: Box) -> int:
    return math.prod(stop - start for start, stop in box)
