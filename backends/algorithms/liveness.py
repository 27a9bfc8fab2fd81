"""Orders in which steps can run, and how long their values live. Nothing here recurses."""

import heapq
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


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
