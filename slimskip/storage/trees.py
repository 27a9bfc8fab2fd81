"""Nested containers of tensors and plain values: their limits, and their form in JSON."""

import base64
import math
import pathlib
import reprlib
import sys
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from slimskip.backends.frameworks import framework_of
from slimskip.storage import objects
from slimskip.storage.checks import expect, expect_count
from slimskip.storage.dtypes import NUMPY_CODE, dtype_named
from slimskip.storage.views import View

MAX_DEPTH = 64
# The most levels of JSON that one key or leaf takes. A generator needs all of them.
_LEAF_DEPTH = 5
MAX_VALUES = 2_000_000
MAX_INTEGER_BITS = 2039  # the most that torch.load(weights_only=True) reads

Trail = tuple[object, ...]  # the keys and indices that lead to a value
_PLAIN: tuple[type, ...] = (bool, int, float, complex, str, bytes)
_HOW_TO_SKIP = "To take all the rest, pass `skip_unknown=True` to `load`. "


@dataclass(frozen=True)
class TorchValue:
    """A torch.Size, dtype, device or Generator (its device and state), held without torch."""

    kind: str
    value: Any


@dataclass(eq=False, repr=False)
class Foreign:
    """Something in a file that is not understood as data, with what it was made from.

    `meaning` is set if a state that comes later makes it understood after all.
    """

    name: str
    parts: list[Any] = field(default_factory=list)
    meaning: Any = None

    def refusal(self, trail: Trail) -> ValueError:
        return ValueError(
            "Only dense tensors and plain values are read, so that no file can run code. If you "
            "trust this one, open it with the library that wrote it. "
            + _HOW_TO_SKIP * bool(trail)  # without a trail, this object is all that the file holds
            + f"Received: {self.name!r:.200}"
            + (f" at {name_of(trail)!r}" if trail else "")
        )


def path_of(kind: object, *parts: str) -> pathlib.PurePath | None:
    """The path of that class of `pathlib`. One from another system becomes a pure path."""
    if kind == type(pathlib.Path()).__name__:
        return pathlib.Path(*parts)
    if kind in ("PosixPath", "PurePosixPath"):
        return pathlib.PurePosixPath(*parts)
    return pathlib.PureWindowsPath(*parts) if kind in ("WindowsPath", "PureWindowsPath") else None


def name_of(trail: Trail) -> str:
    return ".".join(map(str, trail))


def check_size(tree: object) -> None:
    """Refuse cycles and huge trees, in time that grows with the distinct containers alone."""
    measured: dict[int, tuple[object, int, int]] = {}

    def measure(node: Any, depth: int) -> tuple[int, int]:
        node = _attributes_of(node) if hasattr(node, "__dict__") else node
        if not isinstance(node, Mapping | list | tuple | set):
            return 1, 0
        if id(node) not in measured and depth < MAX_DEPTH:
            children = [*node.values()] if isinstance(node, Mapping) else [*node]
            if (metadata := _metadata_of(node)) is not None:
                children.append(metadata)
            count, height = 1, 0
            for child in children if len(children) < MAX_VALUES else ():
                child_count, child_height = measure(child, depth + 1)
                count, height = count + child_count, max(height, child_height)
            if max(count, len(children) + 1) > MAX_VALUES:
                raise ValueError(
                    f"A file may hold at most {MAX_VALUES:,} values; put long lists in tensors."
                )
            measured[id(node)] = node, count, height + 1
        _, count, height = measured.get(id(node), (node, 0, 1))
        if depth + height > MAX_DEPTH:
            raise ValueError(
                f"Containers may be nested at most {MAX_DEPTH} deep, and none may hold itself."
            )
        return count, height

    measure(tree, 0)


def _attributes_of(node: object) -> object:
    """The attributes, where those are what is stored of `node` or with it. Otherwise `node`."""
    if isinstance(node, View):
        return node.attributes or node
    if isinstance(node, Namespace | SimpleNamespace):
        return vars(node)
    return vars(node) if vars(node) and framework_of(node) == "torch" else node


def _metadata_of(node: object) -> Any:
    """A torch state dict carries its layers' versions in an attribute."""
    return getattr(node, "_metadata", None) if isinstance(node, OrderedDict) else None


def plain_leaf(value: Any) -> Any:
    """A leaf in the form in which it is stored. What a reader has made stays as it is."""
    if isinstance(value, View | TorchValue | Foreign) or objects.described(value):
        return value
    if isinstance(value, pathlib.PurePath):
        kinds = (
            cls.__name__ for cls in type(value).__mro__ if cls.__module__.startswith("pathlib")
        )
        if path := path_of(next(kinds), str(value)):
            return path
    if isinstance(value, type) and issubclass(value, np.number | np.bool_):
        value = np.dtype(value)
    if isinstance(value, np.dtype) and NUMPY_CODE.fullmatch(value.str):
        return np.dtype(value.str)
    if torch := sys.modules.get("torch"):
        if isinstance(value, torch.dtype):
            return TorchValue("dtype", dtype_named(str(value).removeprefix("torch.")).name)
        if isinstance(value, torch.device):
            return TorchValue("device", str(value))
        if isinstance(value, torch.Generator):
            state = bytes(value.get_state().tolist())
            return TorchValue("Generator", (str(value.device), state))
    return plain_value(value)


def plain_value(value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":  # times would lose units
        value = value.item()
    if value is None:
        return None
    kind = next((kind for kind in _PLAIN if isinstance(value, kind)), None)
    if kind is None:
        raise ValueError(
            "Only tensors, containers, numbers, strings, bytes, paths, dtypes, devices, random "
            "generators and None can be stored; for a model, pass its weights. "
            f"Received: a {type(value).__name__}"
        )
    if kind is int and value.bit_length() > MAX_INTEGER_BITS:
        raise ValueError(f"An integer may have at most {MAX_INTEGER_BITS} bits.")
    return str.__str__(value) if kind is str else kind(value)  # str() names an enum's member


def plain_key(key: object) -> Any:
    try:
        if isinstance(key, tuple) and len(key) <= 32:
            return tuple(map(plain_value, key))
        return plain_value(key)
    except ValueError:
        raise ValueError(
            "A key or a member of a set must be a plain value, or a tuple of at most 32 of them. "
            + _HOW_TO_SKIP * isinstance(key, Foreign)
            + f"Received: a {key.name if isinstance(key, Foreign) else type(key).__name__:.200}"
        ) from None


def map_leaves(node: Any, change: Callable[[Any, Trail], object], trail: Trail = ()) -> Any:
    """A copy of the tree, in built-in containers, with `change` applied to all else."""
    if isinstance(node, Namespace | SimpleNamespace):
        return _namespace(map_leaves(vars(node), change, trail))
    if isinstance(node, Mapping):
        keys = map(plain_key, node)
        items = {
            key: map_leaves(value, change, (*trail, key))
            for key, value in zip(keys, node.values(), strict=True)
        }
        if isinstance(node, OrderedDict):
            return _ordered(items, map_leaves(_metadata_of(node), change, (*trail, "_metadata")))
        return Counter(items) if isinstance(node, Counter) else items
    if isinstance(node, list | tuple):
        values = [map_leaves(value, change, (*trail, i)) for i, value in enumerate(node)]
        return values if isinstance(node, list) else tuple(values)
    if isinstance(node, set):
        return set(map(plain_key, node))
    return change(node, trail)


def map_with_attributes(tree: object, change: Callable[[Any, Trail], object]) -> Any:
    """`map_leaves`, and then the same, in place, for the attributes of each view that it gives."""
    waiting: list[tuple[View, Trail]] = []
    seen: set[View] = set()

    def visit(leaf: object, trail: Trail) -> object:
        found = change(leaf, trail)
        if isinstance(found, View) and found.attributes and found not in seen:
            seen.add(found)
            waiting.append((found, trail))
        return found

    mapped = map_leaves(tree, visit)
    for view, trail in waiting:  # `visit` appends to this list meanwhile
        view.attributes.update(map_leaves(view.attributes, visit, trail))
    return mapped


def _ordered(items: dict[Any, Any], metadata: object) -> OrderedDict[Any, Any]:
    ordered = OrderedDict(items)
    if metadata is not None:
        vars(ordered)["_metadata"] = metadata
    return ordered


def _namespace(items: dict[Any, Any]) -> Namespace:
    namespace = Namespace()
    vars(namespace).update({expect(key, str, "An attribute's name"): items[key] for key in items})
    return namespace


def leaves(tree: object) -> list[tuple[Trail, Any]]:
    found = []
    map_leaves(tree, lambda leaf, trail: found.append((trail, leaf)))
    return found


def to_json(node: Any, tensor_numbers: Mapping[View, int]) -> object:
    """JSON's own scalars stand for themselves; all else is an object that names its kind."""

    def encode(values: Iterable[object]) -> list[object]:
        return [to_json(value, tensor_numbers) for value in values]

    if isinstance(node, View):
        return {"tensor": tensor_numbers[node]}
    if isinstance(node, dict):
        pairs = [encode(pair) for pair in node.items()]
        if isinstance(node, OrderedDict):
            return {"ordered_dict": [pairs, *encode([_metadata_of(node)])]}
        return {"counter" if isinstance(node, Counter) else "dict": pairs}
    if isinstance(node, list | tuple | set):
        return {type(node).__name__: encode(sorted(node, key=repr) if type(node) is set else node)}
    if isinstance(node, bytes):
        return {"bytes": base64.b64encode(node).decode()}
    if isinstance(node, complex):
        return {"complex": repr(node)}
    if isinstance(node, float) and not math.isfinite(node):
        return {"float": repr(node)}
    if isinstance(node, Namespace):
        return {"namespace": [encode(pair) for pair in vars(node).items()]}
    if isinstance(node, pathlib.PurePath):
        return {"path": [type(node).__name__, str(node)]}
    if isinstance(node, np.dtype):
        return {"numpy_dtype": node.str}
    if isinstance(node, TorchValue):
        value = to_json(node.value, {})
        return value if node.kind == "Size" else {f"torch_{node.kind.lower()}": value}
    if description := objects.described(node):
        return {"object": encode(description)}
    return node


def from_json(node: object, tensors: list[View], depth: int = 0) -> Any:
    def decode(values: object) -> list[Any]:
        return [from_json(value, tensors, depth + 1) for value in expect(values, list, "A list")]

    def decode_pairs(pairs: object) -> dict[Any, Any]:
        return {plain_key(key): value for key, value in map(decode, expect(pairs, list, "A dict"))}

    if depth > MAX_DEPTH + _LEAF_DEPTH:
        raise ValueError(f"Containers may be nested at most {MAX_DEPTH} deep.")
    if not isinstance(node, dict | list):
        return node
    match list(node.items()) if isinstance(node, dict) else None:
        case [("tensor", number)] if expect_count(number, "A tensor's number") < len(tensors):
            return tensors[number]
        case [("dict", pairs)]:
            return decode_pairs(pairs)
        case [("counter", pairs)]:
            return Counter(decode_pairs(pairs))
        case [("ordered_dict", [pairs, metadata])]:
            return _ordered(decode_pairs(pairs), *decode([metadata]))
        case [("list", values)]:
            return decode(values)
        case [("tuple", values)]:
            return tuple(decode(values))
        case [("set", values)]:
            return set(map(plain_key, decode(values)))
        case [("bytes", str(text))]:
            return base64.b64decode(text, validate=True)
        case [("complex", str(text))]:
            return complex(text)
        case [("float", str(text))]:
            return float(text)
        case [("namespace", pairs)]:
            return _namespace(decode_pairs(pairs))
        case [("path", [kind, str(text)])] if path := path_of(kind, text):
            return path
        case [("numpy_dtype", str(code))] if NUMPY_CODE.fullmatch(code):
            return np.dtype(code)
        case [("torch_dtype", name)]:
            return TorchValue("dtype", dtype_named(name).name)
        case [("torch_device", str(name))]:
            return TorchValue("device", name)
        case [("torch_generator", {"tuple": [str(device), {"bytes": str(text)}]})]:
            return TorchValue("Generator", (device, base64.b64decode(text, validate=True)))
        case [("object", parts)] if (found := objects.built(*decode(parts))) is not None:
            return found
    raise ValueError(f"The metadata holds an unknown value. Received: {reprlib.repr(node)}")
