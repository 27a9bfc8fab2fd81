"""The memory of a forward pass that no backward pass follows, as on a tile."""

from collections.abc import Sequence

from slimskip.backends.algorithms.liveness import Stay, loads
from slimskip.backends.algorithms.planning.graph import Graph


def bytes_in_order(graph: Graph) -> int:
    """The most that is in use, if each op runs in its turn."""
    count, stays = len(graph.ops), []
    for at, op in enumerate(graph.ops):
        stays.append((op.scratch, at, at + 1))
        stays += [(graph.sizes[x], at, graph.dropped[x] or count) for x in op.makes]
    return graph.extra + max(loads(stays, count), default=0)


def bytes_in_any_order(graph: Graph) -> int:
    """A bound, if an op may run as soon as it has its inputs, and a value dies with its readers.

    A value counts at every op that is not sure to run before it is made or after it is read.
    """
    ops, makers = graph.ops, {value: at for at, op in enumerate(graph.ops) for value in op.makes}
    readers: dict[int, list[int]] = {value: [] for value in makers}
    # Sets of ops, as bits.
    everything, earlier, later = (1 << len(ops)) - 1, [0] * len(ops), [0] * len(ops)
    for at, op in enumerate(ops):
        for value in filter(makers.__contains__, op.reads):
            readers[value].append(at)
            earlier[at] |= earlier[makers[value]] | 1 << makers[value]
    for at, op in reversed(list(enumerate(ops))):
        for value in filter(makers.__contains__, op.reads):
            later[makers[value]] |= later[at] | 1 << at

    def stay(nbytes: int, maker: int, users: Sequence[int]) -> Stay:
        finished = everything
        for user in (maker, *users):
            finished &= later[user]
        alive = everything & ~earlier[maker] & ~finished
        return nbytes, (alive & -alive).bit_length() - 1, alive.bit_length()

    stays = [stay(op.scratch, at, ()) for at, op in enumerate(ops)]
    for value, at in makers.items():
        size, is_result = graph.sizes[value], graph.dropped[value] is None
        stays.append((size, 0, len(ops)) if is_result else stay(size, at, readers[value]))
    return graph.extra + max(loads(stays, len(ops)), default=0)
