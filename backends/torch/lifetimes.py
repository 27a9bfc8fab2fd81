"""Following storages until they die, for the tape and for the recorder of fake tensors."""

import weakref
from typing import Any, Generic, Protocol, TypeVar

import torch

from slimskip.backends import frameworks
from slimskip.backends.torch import internals


class StorageReference(weakref.ref[Any]):
    """Any weak reference that is to give its storage. A follower sets `key`, the storage's id."""

    __slots__ = ("key",)
    key: int

    if frameworks.version_of(torch) < (2, 11):

        def __call__(self) -> Any:
            """Older versions give an object that neither holds its memory nor counts as a user."""
            if (storage := super().__call__()) is not None:
                internals.take_ownership(storage)()
            return storage


class _Followed(Protocol):
    storage: StorageReference


Entry = TypeVar("Entry", bound=_Followed)


class StorageFollower(Generic[Entry]):
    """`entries` has what is known of each living storage, by its id.

    A death only joins a list, since Python would swallow a Ctrl-C that struck in a callback. So
    call `forget_dead` before reading `entries`.
    """

    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self._dead: list[StorageReference] = []
        self._on_death = self._dead.append

    def known_entry(self, storage: object) -> Entry | None:
        if self._dead:
            self.forget_dead()
        return self.entries.get(id(storage))

    def follow(self, storage: object) -> StorageReference:
        """The reference that the storage's new entry must hold."""
        reference = StorageReference(storage, self._on_death)
        reference.key = id(storage)
        return reference

    def forget_dead(self) -> None:
        while self._dead:
            dead = self._dead.pop()
            if (entry := self.entries.get(dead.key)) is not None and entry.storage is dead:
                self.forget(entry)

    def forget(self, entry: Entry) -> None:
        """For one of `entries`."""
        del self.entries[entry.storage.key]
