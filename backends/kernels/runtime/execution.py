"""Compiling and running a launcher's work, on addresses and a stream that the caller supplies.

Triton's own launch path is passed over. It would take torch's stream, compile a variant for each
integer that happens to be 1 or a multiple of 16, and yet miss that 12 channels allow vector loads.
"""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from slimskip.backends.frameworks import version_of
from slimskip.backends.kernels.runtime.launch import (
    Array,
    ByCard,
    Launch,
    Launcher,
    Multiple,
    is_compiled_in,
    leaves,
    map_leaves,
    type_of,
    value_of,
)

# An `Array`'s dtype, shape, strides and alignment. Plain tuples are quick to build and to hash.
Description = tuple[str, tuple[int, ...], tuple[int, ...], int]
Descriptions = tuple[Description | None, ...]
Settings = tuple[tuple[str, Any], ...]
Step = Callable[[Sequence[int], int], None]
# enqueue(grid, stream, *arguments), with addresses for arrays. What is compiled in is ignored.
Enqueue = Callable[..., None]

_compiling = threading.Lock()


class Variant(NamedTuple):
    """All that a compiled kernel depends on.

    `constants` and `factors` name each argument by its indices in the nested arguments.
    """

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[tuple[int, ...], Any], ...]
    factors: tuple[tuple[tuple[int, ...], int], ...]
    num_warps: int
    num_stages: int | ByCard


def launches_of(launcher: Launcher, operands: Descriptions, settings: Settings) -> list[Launch]:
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
        from slimskip.backends.kernels.runtime import interpreter

        for each in launches_of(launcher, operands, settings):
            interpreter.interpret(each, addresses)
    else:
        for step in _prepare(launcher, operands, settings, device):
            step(addresses, stream)


def variant_of(launch: Launch) -> Variant:
    constants, factors = [], []
    for path, leaf in leaves(launch.arguments):
        if is_compiled_in(leaf):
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

    def chosen(value: Any) -> Any:
        return value.on(target.arch) if isinstance(value, ByCard) else value

    constants = {path: chosen(value) for path, value in variant.constants}
    source = ASTSource(variant.kernel, signature, constants, hints)
    options = {"num_warps": variant.num_warps, "num_stages": chosen(variant.num_stages)}
    return triton.compile(source, target=target, options=options)


@functools.cache
def enqueuer(variant: Variant, device: int) -> Enqueue:
    """Compile and load the variant. `device` has to be the current one."""
    kernel = _compiled(variant, device)
    run = kernel.run  # reading this loads the kernel
    handles = (kernel.function, kernel.packed_metadata, None, None, None)  # and no launch hooks

    def enqueue(grid: Sequence[int], stream: int, *arguments: Any) -> None:
        run(*grid, stream, *handles, *arguments)

    # Triton 3.8 spends most of a launch in Python, looking for scratch that no kernel here wants.
    if version_of(triton) != (3, 8) or run.global_scratch_size or run.profile_scratch_size:
        return enqueue
    flags = (run.launch_cooperative_grid, run.launch_pdl)
    layout = (run.arg_annotations, run.kernel_signature)
    native, fixed = run.launch, (kernel.function, *flags, *handles[1:], None, None, *layout)

    def enqueue_natively(grid: Sequence[int], stream: int, *arguments: Any) -> None:
        native(*grid, stream, *fixed, arguments)

    return enqueue_natively


@functools.lru_cache(maxsize=8192)
def _prepare(
    launcher: Launcher, operands: Descriptions, settings: Settings, device: int
) -> tuple[Step, ...]:
    """Every launch is compiled before any runs, so a failure leaves the operands as they were."""
    return tuple(_bind(each, device) for each in launches_of(launcher, operands, settings))


@functools.cache
def _compiled(variant: Variant, device: int) -> Any:
    """One for each device, since it holds that device's handles."""
    with _compiling:
        _choose_driver()
        return compile_variant(variant)


@functools.cache
def _choose_driver() -> None:
    """Without torch, set Triton's driver directly. Its own search would import torch."""
    if "torch" not in sys.modules:
        from triton.backends.nvidia.driver import CudaDriver

        triton.runtime.driver.set_active(CudaDriver())


def _bind(launch: Launch, device: int) -> Step:
    enqueue = enqueuer(variant_of(launch), device)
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
        enqueue(launch.grid, stream, *arguments)

    return step
