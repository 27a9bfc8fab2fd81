"""Reads torch's own allocator events from its profiler, and counts storages where it has none."""

import contextlib
import ctypes
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from slimskip.backends.frameworks import dtype_name
from slimskip.backends.torch import internals
from slimskip.profiling.records import (
    NO_LAYER,
    OPTIMIZER,
    SCOPE_PREFIX,
    Allocation,
    Phase,
    Recording,
)
from slimskip.profiling.torch_storages import MARK, Storage, StorageCounter, silent_kinds

_WHOLE_STEP = "slimskip.step"
_LOG_ERRORS = 2
_BACKWARD_NODE = "autograd::engine::evaluate_function: "


class _Origin(NamedTuple):
    layer: str = NO_LAYER
    op: str = ""
    phase: Phase = "forward"


@dataclass
class _Block:
    allocation: Allocation
    device: str
    explained_bytes: int = 0


class TorchRecorder:
    def __init__(self, device: str | None, after_step: contextlib.ExitStack) -> None:
        """`device` is the one that will be reported, if that is known."""
        if internals.is_profiling():
            raise RuntimeError(
                "torch runs one profiler at a time, and another is recording. "
                "Call `slimskip.profile` outside it."
            )
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints three lines a run
        # CUDA's allocator reports to the host-side profiler, so no device tracing is needed.
        self._profiler = torch.autograd.profiler.profile(
            profile_memory=True, record_shapes=True, use_kineto=True
        )
        self._profiler.__enter__()
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(_without_log_warnings())
        self._whole = torch.profiler.record_function(_WHOLE_STEP)
        self._whole.__enter__()
        self._counter = StorageCounter(kinds := silent_kinds(device))
        if kinds:
            after_step.enter_context(self._counter)

    def scope(self, index: int) -> Any:
        return internals.profiler_scope(f"{SCOPE_PREFIX}{index}")

    def stop(self, result: object) -> None:
        # The shapes of a block are learnt from the ops that receive it, so give it to one.
        for value in result if isinstance(result, list | tuple) else [result]:
            if isinstance(value, torch.Tensor):
                value.detach()
        self._counter.stop()
        self._whole.__exit__(None, None, None)
        with self._undo, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._profiler.__exit__(None, None, None)

    def read(self, layer_names: Sequence[str]) -> Recording:
        results: Any = self._profiler.kineto_results
        roots = sorted(results.experimental_event_tree(), key=lambda event: event.start_time_ns)
        whole = next(event for event in roots if event.name == _WHOLE_STEP)
        zero = whole.start_time_ns
        recording = Recording("torch", (whole.end_time_ns - zero) / 1e9)
        recording.untracked.append("torch's work in other threads")
        blocks: list[_Block] = []
        alive: dict[int, _Block] = {}
        marks: dict[int, tuple[float, _Origin]] = {}
        for event, origin in sorted(_walk(roots, layer_names), key=lambda e: e[0].start_time_ns):
            recording.events += 1
            fields, time = event.extra_fields, (event.start_time_ns - zero) / 1e9
            if event.name.startswith(MARK):
                marks[int(event.name.removeprefix(MARK))] = time, origin
                continue
            if not hasattr(fields, "alloc_size"):
                recording.kept_graph |= getattr(fields, "sequence_number", -1) >= 0
                _learn_shapes(getattr(fields, "inputs", ()), alive)
                continue
            # A new block at its address also ends one, which a thread freed unseen.
            if block := alive.pop(fields.ptr, None):
                end = math.nextafter(time, 0) if fields.alloc_size > 0 else time
                block.allocation = replace(block.allocation, end=end)
            if fields.alloc_size > 0:
                allocation = Allocation(fields.alloc_size, time, None, *origin)
                alive[fields.ptr] = _Block(allocation, str(fields.device))
                blocks.append(alive[fields.ptr])
        for block in blocks:
            recording.devices.setdefault(block.device, []).append(block.allocation)
        counted = _counted(self._counter.changes, marks)
        for device in sorted(counted.keys() - recording.devices.keys()):
            recording.devices[device] = counted[device]
            recording.blind_spots.append(
                f"The allocator of {device} reports nothing, so the results of ops are counted "
                "there. A kernel's own scratch, and buffers inside compiled code, are left out."
            )
        if any(device not in ("cpu", "meta") for device in recording.devices):
            recording.blind_spots.append(
                "The device's context and the allocator's cache of free blocks are not counted, "
                "so the driver's own tools show more."
            )
        return recording


def _counted(
    changes: Sequence[Storage], marks: Mapping[int, tuple[float, _Origin]]
) -> dict[str, list[Allocation]]:
    """The storages' allocations, by device.

    A change on a thread that the profiler does not see has no time, and is placed after the last.
    """
    found: dict[Storage, Allocation] = {}
    time = 0.0
    for number, storage in enumerate(changes):
        marked, origin = marks.get(number, (time, _Origin()))
        time = max(marked, math.nextafter(time, math.inf))
        if storage in found:
            found[storage] = replace(found[storage], end=time)
        else:
            found[storage] = Allocation(
                storage.nbytes, time, None, *origin, storage.shape, storage.dtype
            )
    devices: dict[str, list[Allocation]] = {}
    for storage, allocation in found.items():
        devices.setdefault(storage.device, []).append(allocation)
    return devices


@contextlib.contextmanager
def _without_log_warnings() -> Iterator[None]:
    """Hide C++'s complaint about freeing a block from before the step, which is rightly ignored.

    Python's warnings still show, and a level that the user has set is left alone.
    """
    try:
        path = next(Path(torch.__file__).parent.glob("lib/libc10.*"))
        level = ctypes.c_int.in_dll(ctypes.CDLL(str(path)), "FLAGS_caffe2_log_level")
    except (StopIteration, OSError, ValueError):
        level = ctypes.c_int()
    before = level.value
    if not os.environ.get("TORCH_CPP_LOG_LEVEL"):
        level.value = max(before, _LOG_ERRORS)
    try:
        yield
    finally:
        level.value = before


def _walk(roots: Sequence[Any], layer_names: Sequence[str]) -> Iterator[tuple[Any, _Origin]]:
    """Every event, with the layer, outermost op and phase that it belongs to."""
    # A backward node carries the sequence number of the forward op that made it.
    forward_layers: dict[int, str] = {}
    pending = [(root, _Origin()) for root in reversed(roots)]
    while pending:
        event, origin = pending.pop()
        name = event.name
        sequence = getattr(event.extra_fields, "sequence_number", -1)
        if name.startswith(SCOPE_PREFIX):
            origin = origin._replace(layer=layer_names[int(name.removeprefix(SCOPE_PREFIX))], op="")
        elif name.startswith(_BACKWARD_NODE):
            node = name.removeprefix(_BACKWARD_NODE)
            # If a hook runs ops first, only the node's own event has the number.
            own = next((child for child in event.children if child.name == node), event)
            layer = forward_layers.get(own.extra_fields.sequence_number, origin.layer)
            origin = _Origin(layer, node, "backward")
        else:
            if name.startswith("aten::") and not origin.op:
                origin = origin._replace(op=name.removeprefix("aten::"))
            elif name.startswith("Optimizer."):
                origin = origin._replace(layer=OPTIMIZER)
            # Ops that make no autograd node carry the next node's number too. The last op with a
            # number is the one that made the node.
            if sequence >= 0 and (origin.phase == "forward" or sequence not in forward_layers):
                forward_layers[sequence] = origin.layer
        yield event, origin
        pending.extend((child, origin) for child in reversed(event.children))


def _learn_shapes(inputs: Sequence[Any], alive: dict[int, _Block]) -> None:
    """An allocation has no shape. It takes that of the largest view of it that an op receives."""
    for argument in inputs:
        for tensor in argument if isinstance(argument, list) else [argument]:
            block = alive.get(_address_of(tensor))
            if block is None or block.explained_bytes == block.allocation.nbytes:
                continue
            nbytes = math.prod(tensor.sizes) * tensor.dtype.itemsize
            if block.explained_bytes < nbytes <= block.allocation.nbytes:
                block.explained_bytes = nbytes
                dtype = dtype_name(tensor)
                block.allocation = replace(block.allocation, shape=tuple(tensor.sizes), dtype=dtype)


def _address_of(argument: Any) -> int:
    """That of its storage, or 0 if it has none or is no tensor."""
    address = getattr(argument, "storage_data_ptr", 0)
    if address is None:
        # torch hands out a reference that it does not own. Before Python 3.12, the interpreter
        # aborts once those to None have run out. One too many does no harm.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(None))
    return address or 0
