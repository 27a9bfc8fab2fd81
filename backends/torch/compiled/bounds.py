"""The kernels of a pass as a budget counts them, since Inductor may write and fuse others."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from torch import fx

from slimskip.backends.torch.compiled import nodes
from slimskip.backends.torch.compiled.kernels import Kernel, Step

MARGIN = 0.05  # of the peak under Inductor, for what is not foreseen here either


def at_worst(step: Step, kernels: Sequence[Kernel], graph: fx.Graph) -> list[Kernel]:
    """`kernels` are those of `graph`, with any copies of the other graph's among them."""
    bounds = [each._replace(scratch=each.scratch + each.allowance) for each in kernels]
    if not step.fuses:
        return bounds
    stretches = itertools.groupby(bounds, lambda each: nodes.may_be_fused(each.node))
    fused = (x for fuses, some in stretches for x in (_hoisted(step, some) if fuses else some))
    return list(_writing_shared(fused, graph))


def _hoisted(step: Step, loops: Iterable[Kernel]) -> list[Kernel]:
    """A loop may be fused into an earlier one of its size that makes or reads what it reads.

    It still comes after the loops of other sizes that it reads, such as sums.
    """
    found: list[Kernel] = []
    first_readers: dict[tuple[fx.Node, int], int] = {}
    makers: dict[fx.Node, tuple[int, int]] = {}  # each one's place and size
    for at, loop in enumerate(loops):
        size = sum(step.sizes.example(each.meta["val"]).numel() for each in loop.makes)
        first = min((first_readers.setdefault((x, size), at) for x in loop.reads), default=at)
        sources = [makers[each] for each in loop.reads if each in makers]
        first = max([first, *(place + (other != size) for place, other in sources)])
        makers.update(dict.fromkeys(loop.makes, (first, size)))
        first_readers.update({(each, size): first for each in loop.makes})
        if first < at:
            found[first] = found[first]._replace(makes=found[first].makes + loop.makes)
            loop = loop._replace(reads=loop.reads + loop.makes, makes=())
        found.append(loop)
    return found


def _writing_shared(kernels: Iterable[Kernel], graph: fx.Graph) -> Iterator[Kernel]:
    """The first reader of a shared expression makes it. A copy has expressions of its own."""
    made: set[fx.Node] = set()
    for kernel in kernels:
        shared = [each for each in kernel.shared if each.graph is graph]
        old, new = ([x for x in shared if (x in made) == is_old] for is_old in (True, False))
        made.update(new)
        yield kernel._replace(reads=(*kernel.reads, *old), makes=(*kernel.makes, *new))
