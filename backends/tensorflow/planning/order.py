"""The order of ops for which a plan is made. It is the reverse of the one in which a tape walks."""

from collections import Counter, deque
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Edges(NamedTuple):
    """The ops that made an op's inputs, and those of them to which its gradient flows."""

    sources: Sequence[int]
    flows: Sequence[int]
    takes_gradient: bool


def walk_of_tape(
    ops: Sequence[Edges], results: Collection[int], read: Collection[int]
) -> list[int]:
    """A tape goes breadth first. An op whose result nothing has `read` may be part of a loss."""
    ends = [at for at, op in enumerate(ops) if op.takes_gradient]
    ends = [at for at in ends if at in results or at not in read]
    reached, waiting = set(ends), Counter[int]()
    for at in reversed(range(len(ops))):
        if at in reached:
            reached.update(ops[at].flows)
            waiting.update(ops[at].flows)
    walk, ready = [], deque(at for at in ends if not waiting[at])
    while ready:
        walk.append(ready.popleft())
        for source in ops[walk[-1]].flows:
            waiting[source] -= 1
            if not waiting[source]:
                ready.append(source)
    return walk


def forward_order(ops: Sequence[Edges], walk: Sequence[int]) -> list[int]:
    """The walk in reverse, with each op that is not in it just before its first reader."""
    order: dict[int, None] = {}
    waiting = list(walk)
    while waiting:
        if missing := [source for source in ops[waiting[-1]].sources if source not in order]:
            waiting += missing
        else:
            order.setdefault(waiting.pop())
    return list(order)


class Places(NamedTuple):
    """How many ops a plan has, and the place of each that backward reaches in that order."""

    length: int
    of_op: dict[int, int]


def places_in_order(order: Sequence[int], walk: Sequence[int]) -> Places:
    """Leaves out the ops that backward reaches earlier than `order` says.

    That happens to an op whose result is read through a stopped gradient, as a norm's mean is. If
    backward took it for progress, it would drop what it still needs.
    """
    places, found, highest = {op: place for place, op in enumerate(order)}, {}, -1
    for op in reversed(walk):
        if places.get(op, -1) > highest:
            found[op] = highest = places[op]
    return Places(len(order), found)
