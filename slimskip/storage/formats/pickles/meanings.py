"""The calls and objects of a pickle that are understood as data. All others stay `Foreign`."""

import math
from argparse import Namespace
from collections import Counter, OrderedDict
from dataclasses import replace
from typing import Any

import numpy as np

from slimskip.backends import buffers
from slimskip.storage import objects, trees
from slimskip.storage.checks import expect_counts, expect_shape
from slimskip.storage.dtypes import BYTE, DTYPES, NUMPY_CODE
from slimskip.storage.formats.pickles.nodes import Name, Storage
from slimskip.storage.trees import Foreign, TorchValue
from slimskip.storage.views import View, contiguous_strides, stored_view

_MOVED = {
    "__builtin__.": "builtins.",
    "numpy._core.": "numpy.core.",
    "pathlib._local.": "pathlib.",
}
_LONGEST_TORCH_STATE = 1 << 14


def of_name(dotted: str) -> Name | TorchValue:
    for old, new in _MOVED.items():
        if dotted.startswith(old):
            dotted = new + dotted.removeprefix(old)
    if dotted.startswith("torch.") and dotted.removeprefix("torch.") in DTYPES:
        return TorchValue("dtype", dotted.removeprefix("torch."))
    return Name(dotted)


def of_key(key: object) -> object:
    """A dict's key as a plain value, or else `Foreign`. Hashing a very deep tuple would crash."""
    try:
        return trees.plain_key(key)
    except ValueError:
        return Foreign(key.name if isinstance(key, Foreign) else type(key).__name__, [key])


def of_python_2_string(data: bytes) -> str | bytes:
    """Python 2 had one type for text and for bytes. As in torch.load, UTF-8 is taken for text."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _binary(data: Any) -> Any:
    """NumPy's data from Python 2 may have been taken for text."""
    return data.encode() if isinstance(data, str) else data


def name_of_function(function: object) -> str:
    return function.dotted if isinstance(function, Name) else "a computed function"


def of_call(function: object, arguments: object) -> object:
    name = name_of_function(function)
    found = (
        _of_tensor(name, arguments) if name.startswith("torch._") else _of_value(name, arguments)
    )
    return Foreign(name, [arguments]) if found is None else found


def _of_value(name: str, arguments: object) -> Any:
    match name, arguments:
        case "collections.OrderedDict", ():
            return OrderedDict()
        case "collections.OrderedDict", (list(pairs),):  # as Python 2 wrote it
            if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
                return OrderedDict((of_key(key), value) for key, value in pairs)
        case "torch.nn.parameter.Parameter", (View() as view, bool(learns)):  # torch 0.4
            return replace(view, parameter=True, requires_grad=learns)
        case "collections.defaultdict", () | (Name(),):
            return {}
        case "collections.Counter", (dict(items),):
            return Counter(items)
        case "argparse.Namespace" | "types.SimpleNamespace", ():
            return Namespace()
        case "builtins.set", (list(members),):
            return set(map(of_key, members))
        case "builtins.complex", (float(real), float(imaginary)):
            return complex(real, imaginary)
        case "torch.torch_version.TorchVersion", (str(version),):
            return version
        case "builtins.bytes", ():
            return b""
        case "_codecs.encode", (str(text), "latin1"):
            return text.encode("latin1")
        case "torch.Size", (sizes,):
            return TorchValue("Size", expect_counts(sizes, "A torch.Size"))
        case "torch.device", ((str(),) | (str(), int())) as parts:
            return TorchValue("device", ":".join(map(str, parts)))
        case "numpy.core.multiarray.scalar", (np.dtype() as dtype, bytes() | str() as given):
            if len(data := _binary(given)) == dtype.itemsize:
                return np.frombuffer(data, dtype).item() if data else dtype.type().item()
        case "numpy.core.numeric._frombuffer", (data, dtype, shape, "C" | "F" as order):
            return _array(shape, dtype, order == "F", data)
        case "numpy.random._pickle.__generator_ctor", (bits,):
            return objects.built("Generator", bits)
        case _, (*parts,) if name.startswith("pathlib.") and all(type(x) is str for x in parts):
            return trees.path_of(name.removeprefix("pathlib."), *map(str, parts))
    return None


def _of_tensor(name: str, arguments: object) -> View | None:
    match name.removeprefix("torch._utils."), arguments:
        case "_rebuild_tensor", (Storage() as storage, offset, shape, strides):  # before torch 0.4
            return _tensor(storage, storage.dtype, [offset, shape, strides, False, None], [])
        case "_rebuild_tensor_v2", (Storage() as storage, *rest) if len(rest) >= 5:
            return _tensor(storage, storage.dtype, rest[:5], rest[5:])
        case "_rebuild_tensor_v3", (Storage() as storage, *rest) if len(rest) >= 6:
            if isinstance(rest[5], TorchValue) and rest[5].kind == "dtype":
                return _tensor(storage, DTYPES[rest[5].value], rest[:5], rest[6:])
        case "_rebuild_parameter", (View() as view, bool(learns), _):
            return replace(view, parameter=True, requires_grad=learns)
        case "_rebuild_parameter_with_state", (View() as view, bool(learns), _, state):
            return _with_state(replace(view, parameter=True, requires_grad=learns), state)
        case "torch._tensor._rebuild_from_type_v2", (Name(inner), kind, given, state):
            found = _of_tensor(inner, given) if inner.startswith("torch._utils.") else None
            if found and isinstance(kind, Name):  # if not, its bytes have been found all the same
                subclass = None if kind.dotted == "torch.Tensor" else kind.dotted
                return _with_state(replace(found, subclass=subclass), state)
    return None


def _tensor(storage: Storage, dtype: Any, arguments: list[Any], lazy: list[Any]) -> View | None:
    if storage.dtype not in (dtype, BYTE) or dtype is None:
        return None
    offset, shape, strides, requires_grad, _ = arguments
    view = replace(stored_view(storage.part, dtype, offset, shape, strides), owner=storage.buffer)
    storage.view = replace(view, requires_grad=requires_grad is True, location=storage.id.location)
    return None if any(lazy) else storage.view  # conjugated or negated as it is read


def _with_state(view: View, state: object) -> View | None:
    if isinstance(state, dict) and all(type(name) is str for name in state):
        return replace(view, attributes=dict(state))
    return None


def of_state(target: object, state: object) -> object:
    """`target` once it has been given its state. NumPy's objects are understood only then."""
    match target, state:
        case Namespace(), dict() if all(type(key) is str for key in state):
            vars(target).update(state)
        case OrderedDict(), dict() if list(state) == ["_metadata"]:
            vars(target).update(state)
        case OrderedDict(), _:
            vars(target)["_metadata"] = Foreign("a dict with attributes", [state])
        case Foreign("numpy.dtype", [(str(code), _, _)]), (3, str(order), None, None, None, *_):
            is_known = NUMPY_CODE.fullmatch(order + code) or order + code in ("|O4", "|O8")
            target.meaning = np.dtype(order + code) if is_known else None
        case Foreign(_, [(Name("numpy.ndarray"), _, _)]), (1, shape, dtype, bool(fortran), data):
            target.meaning = _array(shape, dtype, fortran, _binary(data))
        case Foreign(), _:
            target.meaning = _generator(target, state)
            target.parts.append(state)
        case _:
            raise ValueError("The pickle inside is damaged (it gives a state to a plain value).")
    return current(target)


def _generator(target: Foreign, state: object) -> object:
    """Before its version 2, NumPy pickled each generator as a name and the state of its bits."""
    match target.name.removeprefix("numpy.random."), state:
        case "random.Random", _:
            return objects.built("Random", state)
        case "_pickle.__randomstate_ctor", _:
            return objects.built("RandomState", state)
        case "_pickle.__generator_ctor", _:
            return objects.built("Generator", objects.built("BitGenerator", state, None))
        case "_pickle.__bit_generator_ctor", _:
            parts = state if isinstance(state, tuple) else (state, None)
            return objects.built("BitGenerator", *parts)
        case "bit_generator.__pyx_unpickle_SeedSequence", (entropy, spawned, _, size, key):
            return objects.built("SeedSequence", entropy, key, size, spawned)
        case "torch._C.Generator", (_, _, data):
            match target.parts, _bytes_of(data):
                case [(TorchValue("device", device),)], bytes(found):
                    return TorchValue("Generator", (device, found))
    return None


def _bytes_of(tensor: object) -> bytes | None:
    match tensor:
        case View(shape=(count,)) if tensor.dtype == BYTE and count <= _LONGEST_TORCH_STATE:
            return tensor.raw_array().tobytes()
        case Foreign("torch.ByteTensor", [(list(data),)]) if len(data) <= _LONGEST_TORCH_STATE:
            # This is how `save` writes it.
            return bytes(data) if all(type(x) is int and 0 <= x < 256 for x in data) else None
    return None


def current(value: object) -> object:
    return value.meaning if isinstance(value, Foreign) and value.meaning is not None else value


def _array(shape: object, dtype: object, is_fortran: bool, data: object) -> object:
    if not isinstance(dtype, np.dtype):
        return None
    sizes = expect_shape(shape, "An array's shape")
    if dtype.name not in DTYPES:
        is_reversed = is_fortran and dtype.kind != "O"  # objects are always listed row by row
        text = objects.built("ndarray", dtype.str, sizes[::-1] if is_reversed else sizes, data)
        return text.T if is_reversed and text is not None else text
    if not isinstance(data, bytes | bytearray) or len(data) != math.prod(sizes) * dtype.itemsize:
        raise ValueError("The pickle inside is damaged (an array lacks its data).")
    buffer = buffers.aligned_bytes(len(data))
    buffer.view(dtype.name)[:] = np.frombuffer(data, dtype)
    order = slice(None, None, -1 if is_fortran else 1)
    strides = contiguous_strides(sizes[order], 1)[order]
    return replace(stored_view(buffer, DTYPES[dtype.name], 0, sizes, strides), is_array=True)
