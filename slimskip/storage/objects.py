"""Objects that are wholly described by plain values: random generators and arrays of text.

A file only chooses among the classes listed here, and supplies their numbers.
"""

import math
import random
import sys
from typing import Any

import numpy as np

from slimskip.storage.checks import expect_shape
from slimskip.storage.dtypes import NUMPY_CODE
from slimskip.storage.views import View

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_POSITIONS = {"pos": 624, "buffer_pos": 4}  # NumPy would read past its buffer with a larger one
_LONGEST_STATE = 1024
_SCALARS = (type(None), bool, int, float, str, bytes)


def is_text(value: object) -> bool:
    return type(value) in (np.ndarray, np.memmap) and np.asarray(value).dtype.kind in "OSU"


def described(value: Any) -> tuple[Any, ...] | None:
    """The arguments from which `built` makes `value` again. None for any other object."""
    kind = type(value)
    if is_text(value):
        if value.dtype.kind != "O":
            return "ndarray", value.dtype.str, value.shape, value.tobytes()
        items = value.ravel().tolist()
        return ("ndarray", "|O", value.shape, items) if _are_scalars(items) else None
    if kind is random.Random:
        return "Random", value.getstate()
    if not kind.__module__.startswith("numpy.random"):
        return None
    if kind is np.random.SeedSequence:
        counts = value.pool_size, value.n_children_spawned
        return "SeedSequence", _numbers(value.entropy), _numbers(value.spawn_key), *counts
    if kind is np.random.Generator:
        return ("Generator", value.bit_generator) if described(value.bit_generator) else None
    if kind is np.random.RandomState:
        state = value.get_state(legacy=False)
        return ("RandomState", _state(state)) if state["bit_generator"] in _BIT_GENERATORS else None
    if kind.__name__ in _BIT_GENERATORS:
        return "BitGenerator", _state(value.state), value.seed_seq
    return None


def built(*description: Any) -> Any:
    """None if `description` is of no such object."""
    try:
        return _build(description)
    except (ValueError, TypeError, LookupError, OverflowError):
        return None


def _build(description: tuple[Any, ...]) -> Any:
    found: Any = None
    match description:
        case "ndarray", "|O", shape, list(items) if _are_scalars(items):
            found = np.array(items, object).reshape(expect_shape(shape, "An array's shape"))
        case "ndarray", str(code), shape, bytes(data) | bytearray(data):
            found = _text(code, expect_shape(shape, "An array's shape"), data)
        case "Random", (3, tuple(), None | float()) as state:
            (found := random.Random(0)).setstate(tuple(state))
        case "SeedSequence", entropy, key, int(size), int(spawned) if size <= _LONGEST_STATE:
            found = np.random.SeedSequence(
                _numbers(entropy),
                spawn_key=_numbers(key),
                pool_size=size,
                n_children_spawned=spawned,
            )
        case "BitGenerator", {"bit_generator": str(name)} as state, None | np.random.SeedSequence():
            if name in _BIT_GENERATORS:
                found = getattr(np.random, name)(description[2])
                found.state = _state(state)
        case "Generator", np.random.BitGenerator() as bits:
            found = np.random.Generator(bits)
        case "RandomState", state if bits := built("BitGenerator", state, None):
            (found := np.random.RandomState(bits)).set_state(_state(state))
    return found


def _text(code: str, shape: tuple[int, ...], data: bytes | bytearray) -> Any:
    if not NUMPY_CODE.fullmatch(code) or (dtype := np.dtype(code)).kind not in "SU":
        return None
    if len(data) != math.prod(shape) * dtype.itemsize:
        return None
    if dtype.kind == "U" and np.frombuffer(data, f"{code[0]}u4").max(initial=0) > sys.maxunicode:
        return None
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _are_scalars(items: list[Any]) -> bool:
    return all(type(item) in _SCALARS for item in items)


def _state(state: Any, *, is_inner: bool = False) -> dict[str, Any]:
    """A NumPy generator's state, with lists for its arrays."""
    plain = {}
    for key, value in dict(state).items():
        if key in _POSITIONS and not 0 <= value <= _POSITIONS[key]:
            raise ValueError(f"A generator's position must be in its buffer. Received: {value}")
        nests = key == "state" and not is_inner
        plain[key] = _state(value, is_inner=True) if nests else _numbers(value)
    return plain


def _numbers(value: Any) -> Any:
    """A scalar, or a short list of them."""
    if isinstance(value, View) and len(value.shape) == 1 and value.shape[0] <= _LONGEST_STATE:
        value = value.raw_array().view(value.dtype.for_numpy())
    is_list = isinstance(value, list | tuple | range | np.ndarray)
    items = list(value[: _LONGEST_STATE + 1]) if is_list else [value]
    items = [item.item() if isinstance(item, np.generic) else item for item in items]
    if len(items) > _LONGEST_STATE or not _are_scalars(items):
        raise ValueError(f"A generator's seed may have at most {_LONGEST_STATE} plain numbers.")
    return items if is_list else items[0]
