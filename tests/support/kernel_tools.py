"""Checking kernels without a GPU: watching the interpreter, and reading what the compiler made."""

import contextlib
import re
import subprocess
import tempfile
import threading
from typing import NamedTuple
from unittest import mock

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter as stock

from slimskip.backends.kernels.runtime import execution, interpreter
from slimskip.backends.kernels.runtime.launch import Array, Multiple, dense_strides, leaves

ARCHITECTURES = (80, 90)
# What a block may have on the smallest cards that are supported (sm_86 and sm_89), and on sm_90.
SHARED_MEMORY_LIMITS = {80: 99 * 1024, 90: 227 * 1024}


class Seen(NamedTuple):
    """An interpreted launch, with the distinct bytes that it read and wrote."""

    name: str
    launch: object
    read: int
    written: int


@contextlib.contextmanager
def watched():
    """Yield a list of `Seen`, and fail a launch for what the interpreter alone would let pass.

    That is: touching any byte outside the arrays that the kernel was given (so the gaps of a
    view and all round it are guard bands, for loads too), two programs racing for an address, and a
    false alignment hint. A masked load without `other` gives NaN.
    """
    seen, run, lock = [], interpreter.interpret, threading.Lock()

    def interpret(launch, addresses):
        watcher = _Watcher(launch, addresses)
        spies = {"create_masked_load": watcher.load, "create_masked_store": watcher.store}
        with lock, mock.patch.multiple(stock.interpreter_builder, **spies):
            run(launch, addresses)
        seen.append(watcher.finish())

    with mock.patch.object(interpreter, "interpret", interpret):
        yield seen


class _Watcher:
    def __init__(self, launch, addresses):
        self.launch, self.name = launch, launch.kernel.__name__
        self.reads, self.writes, owned = [], [], []
        for _, leaf in leaves(launch.arguments):
            if isinstance(leaf, Multiple):
                assert leaf.value % leaf.factor == 0, f"{self.name}: false hint {leaf}"
            if isinstance(leaf, Array):
                first = addresses[leaf.slot] + leaf.offset
                assert first % leaf.alignment == 0, f"{self.name}: false hint {leaf}"
                steps = [np.arange(n) * s for n, s in zip(leaf.shape, leaf.strides, strict=True)]
                owned.append(np.ravel(first + leaf.itemsize * sum(np.ix_(*steps))))
        self.owned = np.unique(np.concatenate(owned)).astype(np.uint64)

    def note(self, log, verb, pointers, mask):
        touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        places = np.searchsorted(self.owned, touched).clip(max=len(self.owned) - 1)
        assert (self.owned[places] == touched).all(), f"{self.name} {verb} outside its arrays"
        program = np.ravel_multi_index(stock.interpreter_builder.grid_idx, self.launch.grid)
        log.append((places, program, pointers.get_element_ty().primitive_bitwidth // 8))

    def load(self, pointers, mask, other, *rest):
        self.note(self.reads, "reads", pointers, mask)
        if other is None:
            kind = pointers.get_element_ty()
            dtype = stock._get_np_dtype(kind)
            ones = np.full((*pointers.data.shape, np.dtype(dtype).itemsize), 0xFF, np.uint8)
            other = stock.TensorHandle(ones.view(dtype)[..., 0], kind)
        builder = stock.interpreter_builder
        return type(builder).create_masked_load(builder, pointers, mask, other, *rest)

    def store(self, pointers, value, mask, *rest):
        self.note(self.writes, "writes", pointers, mask)
        builder = stock.interpreter_builder
        return type(builder).create_masked_store(builder, pointers, value, mask, *rest)

    def finish(self):
        writer = np.full(len(self.owned), -1)
        for places, program, _ in self.writes:
            writer[places] = program
        totals = []
        for log in (self.reads, self.writes):
            sizes = np.zeros(len(self.owned), int)
            for places, program, size in log:
                owners = writer[places]
                assert ((owners == -1) | (owners == program)).all(), f"programs of {self.name} race"
                sizes[places] = size
            totals.append(int(sizes.sum()))
        return Seen(self.name, self.launch, *totals)


def guarded(tensor, margin=3):
    """A strided view with `tensor`'s values and axis order, and a check that its margins held."""
    import torch

    filler = float("nan") if tensor.is_floating_point() else 77
    shape = [size + 2 * margin for size in tensor.shape]
    whole = torch.empty_permuted(
        shape, tensor.dim_order(), dtype=tensor.dtype, device=tensor.device
    )
    inside = tuple(slice(margin, margin + size) for size in tensor.shape)
    view = whole.fill_(filler)[inside].copy_(tensor)

    def check():
        rest = whole.clone()
        rest[inside] = filler
        torch.testing.assert_close(rest, torch.full_like(rest, filler), equal_nan=True)

    return view, check


def described(shape, dtype, strides=None, alignment=16):
    """An operand for `planned`."""
    return (dtype, tuple(shape), tuple(strides or dense_strides(shape)), alignment)


def planned(launcher, *operands, **settings):
    """The launches for `described` operands (or None), without running them."""
    return execution.launches_of(launcher, operands, tuple(settings.items()))


class Compiled(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_cores: bool
    load_bytes: frozenset  # the widths of its loads from global memory
    store_bytes: frozenset


def compiled(launch, architecture):
    """Compile as a launch on that card would; assert no spills, and shared memory that fits."""
    variant = execution.variant_of(launch)
    kernel = execution.compile_variant(variant, GPUTarget("cuda", architecture, 32))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = kernel.asm["ptx"]
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^;]*?\],\s*(0x\w+|\d+)\s*[,;]", ptx)
    found = Compiled(
        name=launch.kernel.__name__,
        registers=int(re.search(r"REG:(\d+)", usage)[1]),
        spilled_bytes=int(re.search(r"STACK:(\d+)", usage)[1]),
        shared_bytes=kernel.metadata.shared,
        tensor_cores=bool(re.search(r"\bmma\.sync|wgmma\.mma_async", ptx)),
        load_bytes=_widths(ptx, "ld") | {int(size, 0) for size in copies},
        store_bytes=_widths(ptx, "st"),
    )
    assert found.spilled_bytes == 0, found
    assert found.shared_bytes <= SHARED_MEMORY_LIMITS[architecture], found
    return found


def _widths(ptx, verb):
    accesses = re.findall(rf"\b{verb}\.global\S*?(?:\.v(\d))?\.[bfus](\d+)\s", ptx)
    return frozenset(int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses)
