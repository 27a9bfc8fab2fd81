"""Changes to global state that are undone wherever Ctrl-C strikes.

Python may raise `KeyboardInterrupt` inside `__enter__` or `__exit__`, even before their first line,
where no `try` can catch it. But a `with` statement holds the `__exit__` that it looked up for just
as long as it runs. So when that is dropped without having run to its end, it runs once more.
"""

import signal
import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, Self


class _WatchedExit:
    def __get__(self, change: "Temporary | None", owner: type) -> Callable[..., None]:
        if change is None:  # as `ExitStack` asks for it
            return lambda change, *error: change.leave([], *error)
        watch: list[object] = []
        leave = partial(change.leave, watch)
        watch.append(weakref.ref(leave, partial(change.abandon, watch, change.depth)))
        return leave


class Temporary:
    """A context manager. `end` must undo any part of `begin`, and finish any part of itself."""

    depth = 0  # how many of its `with` statements are open

    def begin(self) -> None: ...

    def end(self, failed: bool) -> None: ...

    def __enter__(self) -> Self:
        self.depth += 1
        self.begin()
        return self

    __exit__ = _WatchedExit()

    def leave(self, watch: list[object], kind: object = None, *_: Any) -> None:
        self.end(kind is not None)
        self.depth -= 1
        # Drop the weak reference, since an interrupt inside its callback would be swallowed.
        watch.clear()

    def abandon(self, watch: list[object], depth: int, _: object) -> None:
        watch.clear()
        if self.depth > depth:
            self.leave(watch, BaseException)


class Undoing(Temporary):
    """Calls `undo` at the end of its `with` statement, and again if that call is interrupted."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo = undo

    def end(self, failed: bool) -> None:
        self._undo()


class InterruptDeferred(Temporary):
    """For a short stretch among a framework's own context managers, which have no such guard.

    The first Ctrl-C arrives when the stretch ends. A second one arrives at once.
    """

    def __init__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()  # only it gets signals
        self._handler = signal.getsignal(signal.SIGINT) if is_main else None
        self._is_pending = False

    def begin(self) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._is_pending = not self._is_pending
        if not self._is_pending and callable(self._handler):
            self._handler(number, frame)

    def end(self, failed: bool) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handler)
            if self._is_pending:
                self._note(signal.SIGINT, None)
