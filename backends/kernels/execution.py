"""Compiling and running a launcher's plan, on addresses and a stream that the caller supplies.

Triton's own launch path is passed over. It would take torch's stream, compile a variant for each
integer that happens to be 1 or a multiple of 16, and yet miss that 12 channels allow vector loads.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import triton
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from slimskip.backends.kernels.launch import (
    DTYPES,
    Array,
    ByCard,
    Constant,
    Launch,
    Launcher,
    Multiple,
)

# An `Array`'s dtype, shape, strides and alignment. Plain tuples are quick to build and to hash.
Description = tuple[str, tuple[int, ...], tuple[int, ...], int]
Descriptions = tuple[Description | None, ...]
Settings = tuple[tuple[str, Any], ...]
Step = Callable[[Sequence[int], int], None]

_compiling = threading.Lock()


class Variant(NamedTuple):
    """All that a compiled kernel depends on. A path is an argument's place, tuples included."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[tuple[int, ...], Any], ...]
    factors: tuple[tuple[tuple[int, ...], int], ...]
    num_warps: int
    num_stages: int


def plan(launcher: Launcher, operands: Descriptions, settings: Settings) -> list[Launch]:
    arrays = [each and Array(slot, *each) for slot, each in enumerate(operands)]
    return [each for each in launcher(*arrays, **dict(settings)) if all(each.grid)]


def execute(
    launcher: Launcher,
    operands: Descriptions,
    settings: Settings,
    addresses: Sequence[int],
    device: int | None,
    stream: int = 0,
) -> None:
    """Enqueue on `stream` of the current CUDA device, or interpret if `device` is None."""
    if device is None:
        from slimskip.backends.kernels import interpreter

        for each in plan(launcher, operands, settings):
            interpreter.interpret(each, addresses)
    else:
        for step in _prepare(launcher, operands, settings, device):
            step(addresses, stream)


def variant_of(launch: Launch) -> Variant:
    constants, factors = [], []
    for path, leaf in leaves(launch.arguments):
        if leaf is None or isinstance(leaf, Constant):
            constants.append((path, value_of(leaf)))
        elif isinstance(leaf, Array | Multiple):
            factors.append((path, leaf.alignment if isinstance(leaf, Array) else leaf.factor))
    types = map_leaves(type_of, launch.arguments)
    options = (launch.num_warps, launch.num_stages)
    return Variant(launch.kernel, types, tuple(constants), tuple(factors), *options)


def compile_variant(variant: Variant, target: Any = None) -> Any:
    """For the current device, unless a `GPUTarget` is given; that needs no GPU."""
    if not isinstance(variant.kernel, JITFunction):
        raise RuntimeError("TRITON_INTERPRET=1 was set when Triton was imported.")
    signature = dict(zip(variant.kernel.arg_names, variant.types, strict=True))
    hints = {path: [["tt.divisibility", factor]] for path, factor in variant.factors if factor > 1}
    target = target or triton.runtime.driver.active.get_current_target()
    constants = dict(variant.constants)
    for path, value in variant.constants:
        if isinstance(value, ByCard):
            constants[path] = value.on_hopper if target.arch == 90 else value.usually
    source = ASTSource(variant.kernel, signature, constants, hints)
    options = {"num_warps": variant.num_warps, "num_stages": variant.num_stages}
    return triton.compile(source, target=target, options=options)


def leaves(arguments: tuple[Any, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    for place, argument in enumerate(arguments):
        if isinstance(argument, tuple):
            yield from (((place, inner), leaf) for inner, leaf in enumerate(argument))
        else:
            yield (place,), argument


def map_leaves(function: Callable[[Any], Any], argument: Any) -> Any:
    if not isinstance(argument, tuple):
        return function(argument)
    mapped = [map_leaves(function, each) for each in argument]
    return type(argument)(*mapped) if hasattr(argument, "_fields") else tuple(mapped)


def type_of(leaf: Any) -> str:
    if leaf is None or isinstance(leaf, Constant):
        return "constexpr"
    if isinstance(leaf, Array):
        return "*" + DTYPES[leaf.dtype][0]
    if isinstance(leaf, float):
        return "fp32"
    # Half the range, so that rounding an index up to a whole tile cannot overflow.
    return "i32" if abs(value_of(leaf)) < 2**30 else "i64"


def value_of(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Multiple | Constant) else leaf


@functools.lru_cache(maxsize=8192)
def _prepare(
    launcher: Launcher, operands: Descriptions, settings: Settings, device: int
) -> tuple[Step, ...]:
    """Every launch is compiled before any runs, so a failure leaves the operands as they were."""
    with _compiling:
        return tuple(_bind(each, device) for each in plan(launcher, operands, settings))


@functools.cache
def _compiled(variant: Variant, device: int) -> Any:
    """One for each device, since it holds that device's handles."""
    _choose_driver()
    return compile_variant(variant)


@functools.cache
def _choose_driver() -> None:
    """Triton's own search for a driver imports torch wherever that is installed."""
    if "torch" not in sys.modules:
        from triton.backends.nvidia.driver import CudaDriver

        triton.runtime.driver.set_active(CudaDriver())


def _bind(launch: Launch, device: int) -> Step:
    enqueue = _compiled(variant_of(launch), device)[launch.grid]
    template = map_leaves(value_of, launch.arguments)
    pointers = [(path, leaf) for path, leaf in leaves(launch.arguments) if isinstance(leaf, Array)]
    direct = [(path[0], leaf.slot, leaf.offset) for path, leaf in pointers if len(path) == 1]
    nested: dict[int, list[tuple[int, int, int]]] = {}
    for path, leaf in pointers:
        if len(path) == 2:
            nested.setdefault(path[0], []).append((path[1], leaf.slot, leaf.offset))

    def step(addresses: Sequence[int], stream: int) -> None:
        arguments = list(template)
        for place, slot, offset in direct:
            arguments[place] = addresses[slot] + offset
        for place, members in nested.items():
            group = list(template[place])
            for inner, slot, offset in members:
                group[inner] = addresses[slot] + offset
            arguments[place] = tuple(group)
        enqueue(*arguments, stream=stream)

    return step
