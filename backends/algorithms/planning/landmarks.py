"""Names by which a value is found again in a step that runs other ops.

A value's kind is the name of the op that made it, a number for a weight, and None for anything else
from outside. Weights are the landmarks: a dropped layer or an idle expert leaves its own unread.
So a value is named as the nth of its kind since the latest weight.
"""

from collections.abc import Hashable

Name = tuple[Hashable, Hashable, int]


def is_weight(kind: Hashable) -> bool:
    return type(kind) is int


def is_made(kind: Hashable) -> bool:
    return type(kind) is str


class Landmarks:
    """Give it each value's kind, in the order of their making."""

    def __init__(self) -> None:
        self._weight: Hashable = None
        self._counts: dict[Hashable, int] = {}

    def name(self, kind: Hashable) -> Name:
        if is_weight(kind):
            self._weight, self._counts = kind, {}
        count = self._counts[kind] = self._counts.get(kind, 0) + 1
        return self._weight, kind, count
