"""Running a launch on host memory in Triton's interpreter, which exists for testing.

The interpreter is mended for the length of a launch, so that kernels need not know about it. As
shipped it multiplies the bits of bfloat16 values and truncates where a GPU rounds, and before
Triton 3.8 it cannot loop to a bound that is known only at run time.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

from slimskip.backends.kernels.runtime.launch import Array, Launch, map_leaves, type_of, value_of

# The interpreter keeps the current program in a global, and patches `triton.language`.
_one_at_a_time = threading.Lock()
_NUMPY_TYPES = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}


def interpret(launch: Launch, addresses: Sequence[int]) -> None:
    if not isinstance(launch.kernel, stock.InterpretedFunction):
        raise RuntimeError("TRITON_INTERPRET=1 was not set when Triton was imported.")
    arguments = map_leaves(functools.partial(_argument, addresses), launch.arguments)
    with _one_at_a_time, _mended(), np.errstate(all="ignore"):
        launch.kernel[launch.grid](*arguments)


def _argument(addresses: Sequence[int], leaf: Any) -> Any:
    name = type_of(leaf)
    if name == "constexpr":
        return value_of(leaf)
    if isinstance(leaf, Array):
        data = np.array([addresses[leaf.slot] + leaf.offset], np.uint64)
    else:
        data = np.array([value_of(leaf)], _NUMPY_TYPES[name])
    kind = tl.str_to_ty(name, None)
    return tl.tensor(stock.TensorHandle(data, kind), kind)


@contextlib.contextmanager
def _mended() -> Iterator[None]:
    builder = stock.interpreter_builder
    with (
        mock.patch.object(stock, "_patch_lang", _once_per_module(stock._patch_lang)),
        mock.patch.multiple(
            builder,
            cast_impl=functools.partial(_cast, builder.cast_impl),
            create_dot=functools.partial(_dot, builder.create_dot),
            # Overflow checks are computed and then ignored, at half the speed.
            options=dataclasses.replace(builder.options, sanitize_overflow=False),
        ),
    ):
        yield


def _once_per_module(patch_language: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The stock interpreter patches again at each call of a helper, which is most of its time."""
    seen = set()

    def patch(function: Any) -> Any:
        names = (function.__globals__.get("tl") is tl, function.__globals__.get("core") is tl.core)
        if names in seen:
            return None
        seen.add(names)
        scope = patch_language(function)
        # Triton 3.5 has no scope, and never undoes its patches.
        (scope.set_attr if scope else setattr)(
            tl.tensor, "__index__", lambda self: int(self.handle.data.item())
        )
        return scope

    return patch


def _widen(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return stock.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast(stock_cast: Callable[[Any, Any], Any], source: Any, wanted: Any) -> Any:
    if wanted.scalar != tl.bfloat16:
        return stock_cast(_widen(source), wanted)
    values = _widen(source).data.astype(np.float32)
    bits = values.view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    rounded = np.where(np.isnan(values), 0x7FFF, nearest_even).astype(np.uint16)
    return stock.TensorHandle(rounded, tl.bfloat16)


def _dot(stock_dot: Callable[..., Any], left: Any, right: Any, *rest: Any) -> Any:
    return stock_dot(_widen(left), _widen(right), *rest)
