"""Replacing a method of objects that the original model shares, for a while and for one thread."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

_lock = threading.Lock()


class _Switch:
    """Sits on an object in place of a method, as long as any thread has a stand-in for it."""

    def __init__(self, owner: Any, method: str) -> None:
        self.__wrapped__ = getattr(owner, method)
        self.was_patched = method in vars(owner)
        self.stand_ins: dict[int, Callable[..., Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.stand_ins.get(threading.get_ident(), self.__wrapped__)(*args, **kwargs)


def own_method(owner: Any, method: str = "call") -> Callable[..., Any]:
    """The method as it is without stand-ins."""
    found = getattr(owner, method)
    return found.__wrapped__ if isinstance(found, _Switch) else found  # type: ignore[no-any-return]


def is_patched(owner: Any, method: str = "call") -> bool:
    """Whether the user has set it on the object itself."""
    found = vars(owner).get(method)
    return found.was_patched if isinstance(found, _Switch) else found is not None


def overridden(model: Any, *methods: str) -> list[str]:
    """Those of the methods that are not Keras's own, leaving aside what `convert` has added."""
    classes = [
        cls
        for cls in type(model).__mro__
        if not cls.__module__.startswith("keras.") and "_slimskip_conversion" not in vars(cls)
    ]
    return [x for x in methods if is_patched(model, x) or any(x in vars(cls) for cls in classes)]


class StandIns:
    """A context in which each object runs the given function in place of its `method`.

    An outer context takes precedence, unless this one `prevails`.
    """

    def __init__(
        self,
        functions: Mapping[Any, Callable[..., Any]],
        method: str = "call",
        *,
        prevails: bool = False,
    ) -> None:
        self._functions, self._method, self._prevails = functions, method, prevails
        self._taken: list[tuple[Any, _Switch, Callable[..., Any] | None]] = []

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with _lock:
            for owner, function in self._functions.items():
                if not isinstance(switch := getattr(owner, self._method), _Switch):
                    switch = vars(owner)[self._method] = _Switch(owner, self._method)
                outer = switch.stand_ins.get(thread)
                if outer is None or self._prevails:
                    switch.stand_ins[thread] = function
                    self._taken.append((owner, switch, outer))

    def __exit__(self, *error: object) -> None:
        thread = threading.get_ident()
        with _lock:
            while self._taken:
                owner, switch, outer = self._taken.pop()
                del switch.stand_ins[thread]
                if outer is not None:
                    switch.stand_ins[thread] = outer
                if switch.stand_ins:
                    continue
                if switch.was_patched:
                    vars(owner)[self._method] = switch.__wrapped__
                else:
                    del vars(owner)[self._method]
