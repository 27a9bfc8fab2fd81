"""Reaching a framework's private names, such that a rename breaks only what needs them.

Only modules called `internals` use these, and no other module touches a private name.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

from slimskip.backends.frameworks import warn


class MissingInternal(RuntimeError):
    def __init__(self, name: object) -> None:
        super().__init__(
            f"slimskip needs `{name}`, which this version of the framework does not have. Upgrade "
            "slimskip, or go back to an earlier version of the framework."
        )


class Internal:
    """The function or class at "module:name". Without it, a call uses `fallback` or else raises.

    `loss` says what the fallback gives up, and becomes a warning. `call` is for code that runs at
    every op: it does what a call of this object does, with no frame of Python in between.
    """

    call: Callable[..., Any]

    def __init__(self, path: str, fallback: Callable[..., Any] | None = None, loss: str = ""):
        self.path, self.fallback, self.loss = path, fallback, loss
        try:
            self.found: Any = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            self.found = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "found":
            super().__setattr__("call", self.__call__ if value is None else value)

    def get(self) -> Any:
        if self.found is not None:
            return self.found
        if self.fallback is None:
            raise MissingInternal(self.path)
        if self.loss:
            warn(f"The framework has no `{self.path}`. Results are unchanged, but {self.loss}.")
        return self.fallback

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return (self.found or self.get())(*arguments, **options)


class Attribute:
    """An attribute of a framework's objects. Call this on one to read it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, owner: Any) -> Any:
        try:
            return getattr(owner, self.name)
        except AttributeError:
            raise MissingInternal(f"{type(owner).__name__}.{self.name}") from None

    def set(self, owner: Any, value: Any) -> None:
        # Raise if the attribute has been renamed, since setting it would then have no effect.
        self(owner)
        setattr(owner, self.name, value)
