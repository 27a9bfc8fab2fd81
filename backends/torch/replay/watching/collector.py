"""Sparing a forward pass the work of Python's cyclic collector.

A recording makes about ten objects for each op, which all live until backward. They set off
collections of the whole heap, at a fifth of a step's time on the host. A model that makes cycles of
its own needs the collector, however, or those would hold its tensors.
"""

import gc
import weakref

from slimskip.backends.interrupts import Temporary

_THRESHOLD = 1_000_000  # new objects; an endless pass is still collected now and then

_makes_no_cycles: "weakref.WeakSet[object]" = weakref.WeakSet()


class CollectorAtRest(Temporary):
    """It rests only if it found nothing during the previous pass of `subject`."""

    def __init__(self, subject: object) -> None:
        self._subject, self._thresholds, self._found = subject, gc.get_threshold(), _found_so_far()
        self._rests = subject in _makes_no_cycles and 0 < self._thresholds[0] < _THRESHOLD

    def begin(self) -> None:
        if self._rests:
            gc.set_threshold(_THRESHOLD)

    def end(self, failed: bool) -> None:
        if self._rests and gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(*self._thresholds)
            if gc.isenabled():
                gc.collect(0)
        if _found_so_far() == self._found:
            _makes_no_cycles.add(self._subject)
        else:
            _makes_no_cycles.discard(self._subject)


def _found_so_far() -> int:
    return sum(generation["collected"] for generation in gc.get_stats())
