"""Following a plan through one backward pass."""

import heapq
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from slimskip.backends.algorithms.planning.search import Plan


class Holder(Protocol):
    """A value of the plan. `tensor` is set while it is held."""

    index: int
    tensor: Any


Value = TypeVar("Value", bound=Holder)


def end_of_lease(leases: Iterable[tuple[int, int]], due: int) -> int | None:
    """The last op of the lease that holds a value beyond the op `due`, if it has one."""
    for first, last in leases:
        if last < due <= first:
            return last
    return None


class Leases(Generic[Value]):
    """The values that backward holds, each until the op that the plan names."""

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._starting: dict[int, list[weakref.ref[Value]]] = {}
        self._overdue: list[weakref.ref[Value]] = []
        self._ending: list[tuple[int, int, weakref.ref[Value]]] = []
        self._count = itertools.count()

    def follow(self, plan: Plan, values: Iterable[Value]) -> None:
        self._plan = plan
        for value in values:
            for first, _ in plan.leases.get(value.index, ()):
                self._starting.setdefault(first, []).append(weakref.ref(value))

    def starting(self, due: int) -> list[Value]:
        """What the plan wants made now, while what it is made from is still held."""
        references = self._starting.get(due, [])
        if self._overdue:
            references, self._overdue = [*references, *self._still_leased(due)], []
        return [x for reference in references if (x := reference()) and x.tensor is None]

    def catch_up(self, values: Iterable[Value]) -> None:
        """The plan counts on these, which forward did not keep. The first replay makes them all.

        Made one by one, they would repeat ops at times for which the plan has no room.
        """
        self._overdue = list(map(weakref.ref, values))

    def _still_leased(self, due: int) -> Iterator[weakref.ref[Value]]:
        assert self._plan is not None
        for reference in self._overdue:
            value = reference()
            if value and end_of_lease(self._plan.leases.get(value.index, ()), due) is not None:
                yield reference

    def grant(self, value: Value, due: int) -> bool:
        last = end_of_lease(self._plan.leases.get(value.index, ()) if self._plan else (), due)
        if last is not None:
            heapq.heappush(self._ending, (-last, next(self._count), weakref.ref(value)))
        return last is not None

    def end(self, due: int) -> None:
        while self._ending and -self._ending[0][0] >= due:
            if value := heapq.heappop(self._ending)[2]():
                value.tensor = None
