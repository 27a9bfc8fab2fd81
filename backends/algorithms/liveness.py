"""Orders in which steps can run, and how long their values live. Nothing here recurses."""

import heapq
import itertools
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
Stay = tuple[int, int, int]  # in memory: the bytes, the first step, and the first step without them


def earliest_first(needs: Sequence[Collection[int]]) -> list[int]:
    """Always the first step whose `needs` have run. Steps that wait on a cycle are left out."""
    waiting = [len(needed) for needed in needs]
    followers: list[list[int]] = [[] for _ in needs]
    for step, needed in enumerate(needs):
        for earlier in needed:
            followers[earlier].append(step)
    ready, order = [step for step, count in enumerate(waiting) if not count], []
    while ready:
        order.append(heapq.heappop(ready))
        for step in followers[order[-1]]:
            waiting[step] -= 1
            if not waiting[step]:
                heapq.heappush(ready, step)
    return order


def dying(uses: Sequence[Iterable[Key]], kept: Iterable[Key]) -> list[list[Key]]:
    """Given what each step makes or reads, the values that nothing needs after it."""
    last = {key: step for step, keys in enumerate(uses) for key in keys}
    found: list[list[Key]] = [[] for _ in range(len(uses) + 1)]
    for key, step in (last | dict.fromkeys(kept, len(uses))).items():
        found[step].append(key)
    return found[:-1]


def loads(stays: Iterable[Stay], steps: int) -> list[int]:
    """The bytes in use at each step. Plans, tiles and slabs all count memory in this way."""
    changes = [0] * (steps + 1)
    for nbytes, start, stop in stays:
        changes[start] += nbytes
        changes[stop] -= nbytes
    return list(itertools.accumulate(changes[:-1]))
