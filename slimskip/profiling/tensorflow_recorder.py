"""Reads TensorFlow's own allocator events, on CPU and GPU, from its profiler."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from slimskip.backends.frameworks import version_of
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.gradients import BACKWARD_OF, backward_of
from slimskip.profiling import tensorflow_internals
from slimskip.profiling.records import (
    NO_LAYER,
    OPTIMIZER,
    SCOPE_PREFIX,
    XLA_OP,
    Allocation,
    Phase,
    Recording,
)

_FLAG = "TF_CPU_ALLOCATOR_USE_BFC"
_FLAG_POOL, _ONEDNN_POOL = "bfc_cpu_allocator_for_gpu", "mklcpu"
_TAKES_OPTIONS = version_of(tf) > (2, 20)  # 2.20 ignores options, and warns of each
_WHOLE_STEP = "slimskip.step"
_XLA_EVENT = re.compile("(Executable|ThunkExecutor)::Execute")
_PROGRAM = re.compile(r"(__inference_|__forward_|cluster_|(Stateful)?PartitionedCall).*")
# Name scopes that TensorFlow's own functions open below a layer's.
_INNER_SCOPE = re.compile(
    r"(moments|batchnorm|convolution|depthwise|BiasAdd|resize|Repeat|stateless_dropout|gradients"
    r"|gradient_tape|(Stateful)?PartitionedCall|\w+_grad|ConstantFolding|ArithmeticOptimizer"
    r"|mul|add|sub|floordiv|truediv|Sum|Tile|Reshape|Maximum|MatMul|ConcatOffset)(_\d+)?"
)
# A graph's ops bear the optimizer's name, which is by default that of its class.
_OPTIMIZER_SCOPE = re.compile(
    r"(ada(delta|factor|grad|m|max|m_?w)|ftrl|lamb|lion|muon|nadam|rmsprop|sgd|loss_scale_optimizer)"
    r"(_\d+)?",
    re.IGNORECASE,
)


class TensorFlowRecorder:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="slimskip-profile-")
        options = tf.profiler.experimental.ProfilerOptions(
            host_tracer_level=1, python_tracer_level=0, device_tracer_level=0
        )
        try:
            tf.profiler.experimental.start(self._folder.name, options if _TAKES_OPTIONS else None)
        except tf.errors.AlreadyExistsError as error:
            self._folder.cleanup()
            raise RuntimeError(
                "TensorFlow runs one profiler at a time, and another is recording. "
                "Call `slimskip.profile` outside it."
            ) from error
        self._undo = contextlib.ExitStack()
        self._undo.callback(tf.profiler.experimental.stop)
        self._switched_on = self._undo.enter_context(tensorflow_internals.reporting())
        self._undo.enter_context(self._mark_eager_gradients())
        self._undo.enter_context(tf.profiler.experimental.Trace(_WHOLE_STEP))

    def scope(self, index: int) -> Any:
        return tf.profiler.experimental.Trace(f"{SCOPE_PREFIX}{index}")

    def stop(self, result: object) -> None:
        self._undo.close()

    @contextlib.contextmanager
    def _mark_eager_gradients(self) -> Iterator[None]:
        """A tape hands each gradient function its forward op's name scope: pass that on."""
        original, register = internals.gradient_function.found, internals.register_gradients.found
        if not (original and register):
            yield
            return

        def marked(*args: Any) -> Any:
            with backward_of(str(args[-1] or "")):
                return original(*args)

        register(marked)
        try:
            yield
        finally:
            register(original)

    def read(self, layer_names: Sequence[str]) -> Recording:
        space = internals.profile_space()
        with self._folder as folder:
            for path in Path(folder).rglob("*.xplane.pb"):
                space.MergeFromString(path.read_bytes())
        events = sorted(_events(space), key=lambda event: (event[0], -event[1]))
        zero, finish = next((e[0], e[1]) for e in events if e[2] == _WHOLE_STEP)
        recording = Recording("tensorflow", (finish - zero) / 1e12, events=len(events))
        scopes: list[tuple[int, str, bool]] = []  # end, layer, whether in backward
        alive: dict[tuple[str, int], int] = {}
        allocators = set()
        ran_xla = any(_XLA_EVENT.search(event[2]) for event in events)
        for start, end, name, stats in events:
            while scopes and scopes[-1][0] < start:
                scopes.pop()
            _, layer, backward = scopes[-1] if scopes else (0, NO_LAYER, False)
            if name.startswith(SCOPE_PREFIX):
                scopes.append((end, layer_names[int(name.removeprefix(SCOPE_PREFIX))], backward))
            elif name.startswith(BACKWARD_OF):
                named = _layer_of(name.removeprefix(BACKWARD_OF).split("/"))
                scopes.append((end, layer if named == NO_LAYER else named, True))
            elif stats:
                allocators.add(stats["allocator_name"])
                device, time = _device_of(stats["allocator_name"]), (start - zero) / 1e12
                blocks = recording.devices.setdefault(device, [])
                if name == "MemoryAllocation":
                    alive[device, stats["addr"]] = len(blocks)
                    block = _allocation(stats, time, layer, backward)
                    if block.shape is None and _PROGRAM.fullmatch(block.op):
                        compiled = ran_xla or device != "cpu"
                        block = replace(block, op=XLA_OP if compiled else "constant")
                    blocks.append(block)
                elif (index := alive.pop((device, stats["addr"]), None)) is not None:
                    blocks[index] = replace(blocks[index], end=time)
        # The flag may have been set too late, so look for the pool that it would have made.
        if not self._switched_on and _FLAG_POOL not in allocators:
            recording.devices.pop("cpu", None)  # oneDNN's large tensors alone would read too low
            recording.blind_spots.append(
                "TensorFlow's CPU allocator does not report every tensor here. "
                f"Set {_FLAG}=true before TensorFlow is imported."
            )
        if allocators & {_FLAG_POOL, _ONEDNN_POOL}:
            recording.untracked.append("the unused part of TensorFlow's pool")
        recording.blind_spots += _blind_spots(recording)
        return recording


def _blind_spots(recording: Recording) -> list[str]:
    found = []
    if any(block.op == XLA_OP for blocks in recording.devices.values() for block in blocks):
        found.append(
            "XLA allocates one arena for a whole program. Its size is counted, but the layers "
            "inside it cannot be seen, nor scratch that its kernels take from the system."
        )
    if any(device != "cpu" for device in recording.devices):
        found.append(
            "TensorFlow reserves most of a GPU in advance, so the driver's own tools show more."
        )
    return found


def _events(space: Any) -> Iterator[tuple[int, int, str, dict[str, Any]]]:
    """Start and end in picoseconds, name and, for the allocator's events, their fields."""
    for plane in space.planes:
        names = {key: value.name for key, value in plane.event_metadata.items()}
        words = {key: value.name for key, value in plane.stat_metadata.items()}
        for line in plane.lines:
            for event in line.events:
                name, stats = names[event.metadata_id], {}
                if name in ("MemoryAllocation", "MemoryDeallocation"):
                    for stat in event.stats:
                        kind = stat.WhichOneof("value")
                        value = getattr(stat, kind) if kind else ""
                        value = words[value] if kind == "ref_value" else value
                        stats[words[stat.metadata_id]] = value
                elif not name.startswith("slimskip.") and not _XLA_EVENT.search(name):
                    continue
                start = line.timestamp_ns * 1000 + event.offset_ps
                yield start, start + event.duration_ps, name, stats


def _device_of(allocator: str) -> str:
    found = re.fullmatch(r"(?:GPU_(\d+)_bfc|gpu_async_(\d+))", allocator)
    if found:
        return f"gpu:{found[1] or found[2]}"
    return "cpu" if "cpu" in allocator.lower() or "host" in allocator else allocator


def _layer_of(scopes: Sequence[str]) -> str:
    kept = [scope for scope in scopes if scope and not _INNER_SCOPE.fullmatch(scope)]
    if kept and _OPTIMIZER_SCOPE.fullmatch(kept[0]):
        return OPTIMIZER
    return "/".join(kept) or NO_LAYER


def _allocation(stats: dict[str, Any], time: float, layer: str, backward: bool) -> Allocation:
    # An eager op has a bare name and lies inside a scope. A graph's op has its scopes in its name.
    *scopes, op = str(stats.get("tf_op", "")).split("/")
    if scopes:
        named = _layer_of(scopes)
        layer = layer if named == NO_LAYER else named
        backward |= any(scope.startswith(("gradient_tape", "gradients")) for scope in scopes)
    shape = dtype = None
    if stats.get("data_type"):
        shape = tuple(map(int, re.findall(r"\d+", str(stats.get("shape", "")))))
        dtype = tf.as_dtype(stats["data_type"]).name
    phase: Phase = "backward" if backward else "forward"
    return Allocation(stats["requested_bytes"], time, None, layer, op, phase, shape, dtype)
