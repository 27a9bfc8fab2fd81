"""The part of the pickle language that a .pt file of tensors and plain values uses.

`pickle` itself cannot serve. It writes a name such as torch.FloatStorage only after importing
torch, and even a restricted unpickler calls and mutates real objects. Here a name in the file is
just a string, and nothing that the file names is ever imported or called.
"""

import pickle
import pickletools
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from slimskip.files import Bytes
from slimskip.storage.checks import check_header_size, expect, expect_counts
from slimskip.storage.dtypes import BYTE, DTYPES, DType, dtype_named
from slimskip.storage.trees import TorchValue, plain_key, plain_value
from slimskip.storage.views import View, stored_view

_STORAGE_DTYPES = {f"torch.{d.torch_storage}": d for d in DTYPES.values() if d.torch_storage}
_STORAGE_DTYPES["torch.storage.UntypedStorage"] = BYTE


@dataclass(frozen=True)
class Name:
    dotted: str


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[object, ...]


@dataclass(frozen=True)
class StorageId:
    kind: str
    key: str
    location: str
    count: int


@dataclass(frozen=True)
class _Storage:
    buffer: Bytes
    dtype: DType
    location: str


def dumps(tree: object, tensors: dict[View, Call]) -> bytes:
    out = bytearray(pickle.PROTO + b"\x02")
    memo: dict[View, bytes] = {}

    def put_marked(values: Iterable[object], closing: bytes) -> None:
        out.extend(pickle.MARK)
        for value in values:
            put(value)
        out.extend(closing)

    def put(node: Any) -> None:
        match node:
            case View() if node in memo:
                out.extend(pickle.LONG_BINGET + memo[node])
            case View():
                put(tensors[node])
                memo[node] = struct.pack("<I", len(memo))
                out.extend(pickle.LONG_BINPUT + memo[node])
            case Name(dotted):
                module, _, name = dotted.rpartition(".")
                out.extend(pickle.GLOBAL + f"{module}\n{name}\n".encode())
            case Call(function, arguments):
                put(Name(function))
                put_marked(arguments, pickle.TUPLE + pickle.REDUCE)
            case StorageId(kind, key, location, count):
                put_marked(["storage", Name(kind), key, location, count], pickle.TUPLE)
                out.extend(pickle.BINPERSID)
            case TorchValue("dtype", name):
                put(Name(f"torch.{name}"))
            case TorchValue(kind, value):
                put(Call(f"torch.{kind}", (value,)))
            case Counter():
                put(Call("collections.Counter", (dict(node),)))
            case dict():
                if isinstance(node, OrderedDict):
                    put(Call("collections.OrderedDict", ()))
                else:
                    out.extend(pickle.EMPTY_DICT)
                if node:
                    put_marked((part for pair in node.items() for part in pair), pickle.SETITEMS)
                if state := getattr(node, "__dict__", None):
                    put(state)
                    out.extend(pickle.BUILD)
            case list():
                out.extend(pickle.EMPTY_LIST)
                put_marked(node, pickle.APPENDS)
            case tuple():
                put_marked(node, pickle.TUPLE)
            case set():
                put(Call("builtins.set", (sorted(node, key=repr),)))
            case bytes():
                put(Call("_codecs.encode", (node.decode("latin1"), "latin1")))
            case complex():
                put(Call("builtins.complex", (node.real, node.imag)))
            case str():
                text = node.encode(errors="surrogatepass")
                out.extend(pickle.BINUNICODE + struct.pack("<I", len(text)) + text)
                check_header_size(len(out))
            case _:  # None or a number, less the opening and closing opcodes
                out.extend(pickle.dumps(node, protocol=2)[2:-1])

    put(tree)
    return bytes(out + pickle.STOP)


_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE"}
_LITERALS |= {"SHORT_BINUNICODE", "SHORT_BINBYTES", "BINBYTES"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_CONTAINERS = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
_COUNTED = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_MARKED = {"TUPLE", "APPENDS", "SETITEMS", "ADDITEMS"}


def loads(data: bytes, storage_bytes: Callable[[str], Bytes]) -> Any:
    """The tree in `data`, with views as its tensors. It may still be too deep, or hold itself."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    unconverted = len(data)
    argument: Any
    try:
        for opcode, argument, _ in pickletools.genops(data):
            name = opcode.name
            if name in _LITERALS:
                stack.append(argument)
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name in _CONTAINERS:
                stack.append(_CONTAINERS[name]())
            elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET"):
                stack.append(memo[argument])
            elif name == "MARK":
                marks.append(len(stack))
            elif name in _COUNTED or name in _MARKED:
                start = marks.pop() if name in _MARKED else -_COUNTED[name]
                items, stack[start:] = stack[start:], []
                _collect(name, items, stack)
            elif name == "GLOBAL":
                stack.append(_global(argument.replace(" ", ".")))
            elif name == "STACK_GLOBAL":
                stack[-2:] = [_global(".".join(expect(s, str, "A name") for s in stack[-2:]))]
            elif name == "REDUCE":
                match stack[-1]:  # converting one large value again and again would blow it up
                    case (str() | list() | dict() as converted, *_):
                        unconverted -= len(converted)
                if unconverted < 0:
                    raise ValueError("The pickle inside expands to more than its own size.")
                stack[-2:] = [_rebuild(stack[-2], stack[-1])]
            elif name == "BINPERSID":
                stack[-1] = _storage(stack[-1], storage_bytes)
            elif name == "BUILD" and isinstance(stack[-2], OrderedDict):
                state = expect(stack.pop(), dict, "A dict's attributes")
                if state.keys() - {"_metadata"}:
                    raise _unsupported("a dict with attributes")
                vars(stack[-1]).update(state)
            elif name not in ("PROTO", "FRAME", "STOP"):
                raise _unsupported(f"the pickle opcode {name}")
        return stack.pop()
    except (IndexError, KeyError) as error:
        raise ValueError(f"The pickle inside is damaged ({error!r}).") from None


def _collect(opcode: str, items: list[Any], stack: list[Any]) -> None:
    if opcode.startswith("TUPLE"):
        stack.append(tuple(items))
    elif opcode.startswith("APPEND"):
        expect(stack[-1], list, "What is appended to").extend(items)
    elif opcode == "ADDITEMS":
        expect(stack[-1], set, "What is added to").update(map(plain_key, items))
    else:
        target = expect(stack[-1], dict, "What is assigned to")
        for key, value in zip(items[::2], items[1::2], strict=True):
            target[plain_key(key)] = value


def _unsupported(what: str) -> ValueError:
    return ValueError(
        "Only dense tensors and plain values are read, so that no file can run code. If you trust "
        f"this one, open it with torch.load and pass its tensors to slimskip.save. Received: {what}"
    )


_FUNCTIONS = {"collections.OrderedDict", "collections.Counter", "_codecs.encode"}
_FUNCTIONS |= {"builtins.set", "builtins.complex", "builtins.bytes", "torch.Size", "torch.device"}
_FUNCTIONS |= {f"torch._utils._rebuild_{name}" for name in ("tensor_v2", "tensor_v3", "parameter")}


def _global(dotted: str) -> Name | TorchValue:
    dotted = dotted.replace("__builtin__.", "builtins.")
    if dotted.startswith("torch.") and dotted.removeprefix("torch.") in DTYPES:
        return TorchValue("dtype", dotted.removeprefix("torch."))
    if dotted not in _FUNCTIONS and dotted not in _STORAGE_DTYPES:
        raise _unsupported(f"{dotted!r:.200}")
    return Name(dotted)


def _storage(identifier: object, storage_bytes: Callable[[str], Bytes]) -> _Storage:
    match identifier:
        case ("storage", Name(kind), str(key), str(location), int(count)):
            if kind in _STORAGE_DTYPES:
                storage = _Storage(storage_bytes(key), _STORAGE_DTYPES[kind], location)
                if len(storage.buffer) == count * storage.dtype.size:
                    return storage
    raise ValueError("The pickle inside describes a storage that the file does not hold.")


def _rebuild(function: object, arguments: object) -> object:
    if not isinstance(function, Name) or not isinstance(arguments, tuple):
        raise ValueError("The pickle inside is damaged (it calls what is not a function).")
    match function.dotted.rpartition(".")[2], arguments:
        case "OrderedDict", ():
            return OrderedDict()
        case "Counter", (dict(items),):
            return Counter(items)
        case "set", (list(members),):
            return set(map(plain_key, members))
        case "complex", (float(real), float(imaginary)):
            return complex(real, imaginary)
        case "bytes", ():
            return b""
        case "encode", (str(text), "latin1"):
            return text.encode("latin1")
        case "Size", (sizes,):
            return TorchValue("Size", expect_counts(sizes, "A torch.Size"))
        case "device", ((str(),) | (str(), int())) as parts:
            return TorchValue("device", ":".join(map(str, parts)))
        case "_rebuild_parameter", (View() as view, bool(learns), _):
            return replace(view, parameter=True, requires_grad=learns)
        case "_rebuild_tensor_v2", (_Storage() as storage, *rest) if len(rest) >= 5:
            return _tensor(storage, storage.dtype, rest[:5], rest[5:])
        case "_rebuild_tensor_v3", (_Storage() as storage, *rest) if len(rest) >= 6:
            if isinstance(rest[5], TorchValue):
                return _tensor(storage, dtype_named(rest[5].value), rest[:5], rest[6:])
    raise _unsupported(f"{function.dotted} with unusual arguments")


def _tensor(storage: _Storage, dtype: DType, arguments: list[Any], lazy_flags: list[Any]) -> View:
    if any(lazy_flags):
        raise _unsupported("a lazily conjugated or negated tensor")
    offset, shape, strides, requires_grad, _ = arguments
    view = stored_view(storage.buffer, dtype, offset, shape, strides)
    return replace(view, requires_grad=requires_grad is True, location=storage.location)


def check_leaf(leaf: object) -> object:
    """Refuse what a pickle may leave among the values, such as a bare storage."""
    if isinstance(leaf, Name | _Storage):
        raise _unsupported("a bare storage or class")
    return leaf if isinstance(leaf, View | TorchValue) else plain_value(leaf)
