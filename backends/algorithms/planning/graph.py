"""A forward pass as the planner sees it. Values and ops are numbered in the order of making."""

from collections.abc import Container, Hashable, Sequence, Set
from typing import Literal, NamedTuple

_SCALAR_BYTES = 8

# Of the gradients that an op's backward gives. "given" is that of the gradient that it gets.
GradientLayout = Literal["contiguous", "given", "permuted", "unknown"]


class Prices(NamedTuple):
    """Time is counted in floating-point operations of a matrix product."""

    per_op: int  # to start it
    per_byte: int  # to read or write it
    per_spilled_byte: int  # to read or write it outside the device's memory

    def of(self, moved: int, ops: int = 1) -> int:
        return ops * self.per_op + moved * self.per_byte


_CPU = Prices(500_000, 8, 60)
# For products in half precision. They follow from the data sheets of the A100 and the H100, from a
# launch of five microseconds, and from a bus that is 80 times slower than the card's memory.
_GPU = Prices(2_000_000_000, 200, 16_000)


def prices(on_cpu: bool) -> Prices:
    return _CPU if on_cpu else _GPU


class View(NamedTuple):
    """An op reads `value` through it. Its gradient joins the value's after the backward of `op`."""

    value: int
    op: int  # the first after it was taken
    number: int  # tells it from the value's other views


class Op(NamedTuple):
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    cost: int
    replayable: bool = True
    saves: tuple[int, ...] = ()  # what its backward reads
    gradients: tuple[int, ...] = ()  # the reads to which its backward gives a gradient
    shares: tuple[int, ...] = ()  # those of them that get a view of the incoming gradient
    overwrites: int | None = None  # the read whose memory its result takes over
    scratch: int = 0
    backward_scratch: int = 0
    is_fused: bool = False  # its own backward already repeats much of its work
    allowance: int = 0  # what a budget adds to both kinds of scratch, if those are only guessed
    gradient_layout: GradientLayout = "unknown"
    dense_copies: int = 0  # the bytes that its backward copies, if it gets a permuted gradient
    strided_copies: int = 0  # likewise, unless that gradient is known to be contiguous
    device: Hashable = None  # whose memory its results and its scratch take
    is_inner: bool = False  # it is part of a custom function, whose backward a later op stands for
    views: tuple[View, ...] = ()  # those that were taken before an earlier op


class Graph(NamedTuple):
    """A value that no op makes was there before the step, and takes none of the step's memory.

    Attributes:
        sizes: each value's bytes, which are also those of its gradient.
        dropped: for each value, how many ops had run when the forward code let go of it. None if
            it outlives the forward pass, as a result does.
        extra: bytes that are held throughout, besides the values.
        slowdown: how many times its share of a step a replay takes, beyond what the costs say.
        defers_sums: backward holds all the terms of a value's gradient until it reaches its maker.
        kept: what the forward pass has kept, if a plan can no longer choose that.
        stepped: the weights whose gradient is used and freed as soon as it is complete.
    """

    ops: Sequence[Op]
    sizes: Sequence[int]
    dropped: Sequence[int | None]
    extra: int = 0
    slowdown: float = 1.0
    defers_sums: bool = False
    kept: Container[int] | None = None
    stepped: Set[int] = frozenset()


def tracked_results(graph: Graph) -> set[int]:
    """Those that may get a gradient."""
    tracked = (op for op in graph.ops if op.gradients or op.is_inner)
    return {value for op in tracked for value in op.makes if graph.dropped[value] is None}


def losses(graph: Graph) -> set[int]:
    return {value for value in tracked_results(graph) if graph.sizes[value] <= _SCALAR_BYTES}


def results_beside_a_loss(graph: Graph) -> set[int]:
    """The results that a scalar result is made from and that backward does not read, as logits."""
    ops, results = graph.ops, tracked_results(graph)
    sources = losses(graph)
    for op in reversed(ops):
        if not sources.isdisjoint(op.makes):
            sources.update(op.gradients)
    needed = {x for op in ops for x in (*op.saves, *(() if op.replayable else op.makes))}
    return (results & sources) - losses(graph) - needed


def last_uses(ops: Sequence[Op], values: int, outliving: Container[int]) -> list[int | None]:
    """`Graph.dropped`, for a framework that frees each tensor after its last reader."""
    last = {value: at + 1 for at, op in enumerate(ops) for value in (*op.makes, *op.reads)}
    return [None if value in outliving else last.get(value) for value in range(values)]
