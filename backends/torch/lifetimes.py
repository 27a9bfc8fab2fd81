"""Following storages until they die, for the tape and for the recorder of fake tensors."""

import weakref
from typing import Any, Generic, Protocol, TypeVar


class _Keyed(Protocol):
    key: int  # the id of its storage


Entry = TypeVar("Entry", bound=_Keyed)


class _Death(weakref.ref[Any]):
    __slots__ = ("entry",)
    entry: Any


class StorageFollower(Generic[Entry]):
    """`entries` has what is known of each living storage, by its id.

    A death only joins a list, since Python would swallow a Ctrl-C that struck in a callback. So
    call `forget_dead` before reading `entries`.
    """

    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self._deaths: dict[int, _Death] = {}
        self._dead: list[_Death] = []
        self._on_death = self._dead.append

    def known_entry(self, storage: object) -> Entry | None:
        if self._dead:
            self.forget_dead()
        return self.entries.get(id(storage))

    def follow(self, storage: object, entry: Entry) -> None:
        death = _Death(storage, self._on_death)
        death.entry, self._deaths[entry.key], self.entries[entry.key] = entry, death, entry

    def forget_dead(self) -> None:
        while self._dead:
            self.forget(self._dead.pop().entry)

    def forget(self, entry: Entry) -> None:
        if self.entries.get(entry.key) is entry:
            del self.entries[entry.key], self._deaths[entry.key]

    def forget_all(self) -> None:
        self._deaths.clear()
        self._dead.clear()
        self.entries.clear()
