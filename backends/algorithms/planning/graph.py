"""A forward pass as the planner sees it. Values and ops are numbered in the order of making."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

# Time is counted in floating-point operations of a matrix product. These are a CPU's prices for
# moving a byte and for starting an op.
PER_BYTE = 8
PER_OP = 500_000
# A GPU's, for products in half precision. They follow from the data sheets of the A100 and the
# H100, and from a launch of five microseconds.
GPU_PER_BYTE = 200
GPU_PER_OP = 2_000_000_000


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
    device: Hashable = None  # whose memory its results and its scratch take


class Graph(NamedTuple):
    """A value that no op makes was there before the step, and takes none of the step's memory.

    Attributes:
        sizes: each value's bytes, which are also those of its gradient.
        dropped: for each value, how many ops had run when the forward code let go of it. None if
            it outlives the forward pass, as a result does.
        extra: bytes that are held throughout, besides the values.
        slowdown: how many times its share of a step a replay takes, beyond what the costs say.
    """

    ops: Sequence[Op]
    sizes: Sequence[int]
    dropped: Sequence[int | None]
    extra: int = 0
    slowdown: float = 1.0
