"""Following a pickle's opcodes, without importing or calling what it names."""

import pickletools
from collections.abc import Callable, Sized
from typing import Any

import numpy as np

from slimskip.backends.buffers import Bytes
from slimskip.storage.checks import expect, expect_count
from slimskip.storage.dtypes import BYTE, DTYPES
from slimskip.storage.formats.pickles import meanings
from slimskip.storage.formats.pickles.nodes import Name, Storage, StorageId
from slimskip.storage.trees import Foreign, plain_leaf

PUTS, GETS = {"BINPUT", "LONG_BINPUT", "MEMOIZE"}, {"BINGET", "LONG_BINGET"}

STORAGE_DTYPES = {f"torch.{d.torch_storage}": d for d in DTYPES.values() if d.torch_storage}
STORAGE_DTYPES["torch.storage.UntypedStorage"] = BYTE
_SCALAR_TYPES = {f"numpy.{name}": d for name, d in DTYPES.items() if name in np.sctypeDict}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "BINUNICODE"}
_LITERALS |= {"SHORT_BINUNICODE", "SHORT_BINBYTES", "BINBYTES", "BYTEARRAY8", "INT"}
_PYTHON_2_STRINGS = {"SHORT_BINSTRING", "BINSTRING"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_CONTAINERS = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
# How many values each takes from the stack. None stands for all since the last mark.
_COMBINING: dict[str, int | None] = {
    **dict.fromkeys(["TUPLE1", "BINPERSID"], 1),
    **dict.fromkeys(["TUPLE2", "STACK_GLOBAL", "REDUCE", "NEWOBJ", "BUILD"], 2),
    **dict.fromkeys(["TUPLE3", "NEWOBJ_EX"], 3),
    **dict.fromkeys(["TUPLE", "FROZENSET", "OBJ"]),
}
_CONSUMING: dict[str, int | None] = {
    **{"APPEND": 1, "POP": 1, "SETITEM": 2},
    **dict.fromkeys(["APPENDS", "SETITEMS", "ADDITEMS", "POP_MARK"]),
}
_MOST_COPIES = 3  # an array's bytes are decoded and then aligned
_NO_SUCH_STORAGE = "The pickle inside describes a storage that the file does not hold."


class Pickle:
    """`tree` has views as its tensors. It may be too deep, hold itself, or hold foreign objects.

    Without `storage_bytes`, the storages are only listed, and their tensors stay foreign.
    """

    def __init__(
        self, data: bytes, storage_bytes: Callable[[str], Bytes] | None, *, is_legacy: bool = False
    ) -> None:
        self.data, self._storage_bytes, self.is_legacy = data, storage_bytes, is_legacy
        self.storages: list[Storage] = []
        self.memo: dict[int, Any] = {}
        self._stack: list[Any] = []
        self._starts: list[int] = []  # where in `data` each value on the stack begins
        self._marks: list[tuple[int, int]] = []
        self._may_copy = _MOST_COPIES * len(data)
        try:
            for opcode, argument, position in pickletools.genops(data):
                self._follow(opcode.name, argument, position or 0)
            self.tree = self._stack.pop()
        except (IndexError, KeyError) as error:
            raise ValueError(f"The pickle inside is damaged ({error!r}).") from None

    def _follow(self, name: str, argument: Any, position: int) -> None:
        if name in _LITERALS:
            self._push(argument, position)
        elif name in _PYTHON_2_STRINGS:
            self._push(meanings.of_python_2_string(argument.encode("latin1")), position)
        elif name in PUTS:
            if isinstance(self._stack[-1], Storage):
                raise ValueError("The pickle inside is damaged (it shares a storage's mention).")
            self.memo[len(self.memo) if argument is None else argument] = self._stack[-1]
        elif name in GETS:
            self._push(meanings.current(self.memo[argument]), position)
        elif name in _CONSTANTS:
            self._push(_CONSTANTS[name], position)
        elif name in _CONTAINERS:
            self._push(_CONTAINERS[name](), position)
        elif name == "GLOBAL":
            self._push(meanings.of_name(argument.replace(" ", ".")), position)
        elif name == "MARK":
            self._marks.append((len(self._stack), position))
        elif name in _COMBINING:
            items, starts, start = self._take(_COMBINING[name])
            if name == "TUPLE" and len(items) >= 4 and isinstance(items[0], Storage):
                items[0].span = starts[0], [*starts, position][4]
            self._push(self._combine(name, items), start)
        elif name in _CONSUMING:
            items, _, _ = self._take(_CONSUMING[name])
            if not name.startswith("POP"):
                _add(name, items, self._stack[-1])
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(
                f"The pickle must use protocol 2 or later. Received: the opcode {name}"
            )

    def _push(self, value: object, start: int) -> None:
        self._stack.append(value)
        self._starts.append(start)

    def _take(self, count: int | None) -> tuple[list[Any], list[int], int]:
        first, start = self._marks.pop() if count is None else (-count, self._starts[-count])
        taken = self._stack[first:], self._starts[first:], start
        del self._stack[first:], self._starts[first:]
        return taken

    def _combine(self, name: str, items: list[Any]) -> object:
        if name.startswith("TUPLE"):
            return tuple(items)
        if name == "BINPERSID":
            return self._persistent(*items)
        if name == "STACK_GLOBAL":
            return meanings.of_name(".".join(expect(each, str, "A name") for each in items))
        if name == "FROZENSET":
            return Foreign("builtins.frozenset", items)
        if name in ("NEWOBJ_EX", "OBJ"):
            return Foreign(meanings.name_of_function(items[0]), [items[1:]])
        found = (meanings.of_state if name == "BUILD" else meanings.of_call)(*items)
        if not isinstance(found, Foreign):  # converting one large value again and again blows it up
            given = items[1] if isinstance(items[1], tuple) else items[1:]
            self._may_copy -= sum(len(x) if isinstance(x, Sized) else 1 for x in given)
            if self._may_copy < 0:
                raise ValueError("The pickle inside expands to much more than its own size.")
        return found

    def _persistent(self, identifier: object) -> Storage | Name:
        match identifier:
            case ("module", Name() as layer_class, _, _) if self.is_legacy:  # with its source code
                return layer_class
            case ("storage", Name(kind), str(key), str(location), int(count), *sliced):
                if len(sliced) == (1 if self.is_legacy else 0):
                    named = StorageId(kind, key, location, count, self.is_legacy)
                    self.storages.append(self._storage(named, *sliced))
                    return self.storages[-1]
        raise ValueError(_NO_SUCH_STORAGE)

    def _storage(self, named: StorageId, sliced: object = None) -> Storage:
        if self._storage_bytes is None:
            return Storage(named, nothing := np.empty(0, np.uint8), None, nothing)
        buffer, dtype = self._storage_bytes(named.key), STORAGE_DTYPES.get(named.kind)
        if dtype is None:
            return Storage(named, buffer, None, buffer)
        match ("", 0, named.count) if sliced is None else sliced:
            case (_, first, count) if len(buffer) == named.count * dtype.size:
                start = expect_count(first, "A storage's offset") * dtype.size
                end = start + expect_count(count, "A storage's size") * dtype.size
                if end <= len(buffer):
                    return Storage(named, buffer, dtype, buffer[start:end])
        raise ValueError(_NO_SUCH_STORAGE)


def _add(opcode: str, items: list[Any], target: object) -> None:
    if opcode.startswith("SETITEM"):
        pairs = zip(map(meanings.of_key, items[::2]), items[1::2], strict=True)
        if isinstance(target, Foreign):
            target.parts.append(dict(pairs))
        else:
            expect(target, dict, "What is assigned to").update(pairs)
    elif isinstance(target, Foreign):
        target.parts.append(items)
    elif opcode == "ADDITEMS":
        expect(target, set, "What is added to").update(map(meanings.of_key, items))
    else:
        expect(target, list, "What is appended to").extend(items)


def as_leaf(leaf: object) -> object:
    """A leaf of a tree that was read: a view, a plain value, or else something `Foreign`."""
    if isinstance(leaf, Name) and (dtype := _SCALAR_TYPES.get(leaf.dotted)):
        return dtype.for_numpy()
    if isinstance(leaf, Name | Storage):
        return Foreign(f"the class {leaf.dotted}" if isinstance(leaf, Name) else "a bare storage")
    if isinstance(leaf, np.dtype) and leaf.kind == "O":
        return Foreign("numpy.dtype")
    if isinstance(leaf, bytearray):
        return Foreign("builtins.bytearray")
    return plain_leaf(leaf)
