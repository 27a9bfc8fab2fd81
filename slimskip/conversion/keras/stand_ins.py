"""Giving shared layers another `call`, for a while and for one thread."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

_lock = threading.Lock()


class _Switch:
    """Sits on a layer as its `call`, as long as any thread has a stand-in for it."""

    def __init__(self, layer: Any) -> None:
        self.__wrapped__ = layer.call
        self.was_own = "call" in vars(layer)
        self.stand_ins: dict[int, Callable[..., Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.stand_ins.get(threading.get_ident(), self.__wrapped__)(*args, **kwargs)


def own_call(layer: Any) -> Callable[..., Any]:
    call = layer.call
    return call.__wrapped__ if isinstance(call, _Switch) else call  # type: ignore[no-any-return]


class StandIns:
    """A context in which each layer runs the given call. An outer one takes precedence."""

    def __init__(self, calls: Mapping[Any, Callable[..., Any]]) -> None:
        self._calls = calls
        self._taken: list[tuple[Any, _Switch]] = []

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with _lock:
            for layer, call in self._calls.items():
                if not isinstance(switch := layer.call, _Switch):
                    switch = vars(layer)["call"] = _Switch(layer)
                if thread not in switch.stand_ins:
                    switch.stand_ins[thread] = call
                    self._taken.append((layer, switch))

    def __exit__(self, *error: object) -> None:
        with _lock:
            while self._taken:
                layer, switch = self._taken.pop()
                del switch.stand_ins[threading.get_ident()]
                if switch.stand_ins:
                    continue
                if switch.was_own:
                    vars(layer)["call"] = switch.__wrapped__
                else:
                    del vars(layer)["call"]
