"""Runs a step under the recorders of whichever frameworks it uses."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from slimskip.backends import allocator
from slimskip.backends.layer_calls import LayerCall, watch
from slimskip.backends.libraries import Library, imported_libraries
from slimskip.backends.sizes import format_bytes
from slimskip.conversion.goals import watch_goals
from slimskip.layers.checks import check_count, check_number
from slimskip.profiling.heap import HeapSampler
from slimskip.profiling.imports import after_importing
from slimskip.profiling.records import OPTIMIZER, AllocationRecorder, Recording
from slimskip.profiling.report import Report
from slimskip.profiling.run import prepare_advice
from slimskip.profiling.subject import Subject
from slimskip.tiling.run import ran_tiles

# The heap holds the recorder's own notes too, and kernels that are built on first use.
_HEAP_SLACK = 32 * 2**20
_HEAP_PER_EVENT = 1024

_one_at_a_time = threading.Lock()


def profile(
    step: Callable[[], object],
    *,
    name: str | None = None,
    warmup: int = 0,
    device: object = None,
    max_seconds: float | None = None,
) -> Report:
    """Run `step()` once, and report the tensor memory that it allocated.

    Args:
        step: Any callable without arguments: inference, a training step, a whole `fit`.
        name: What legends call this run. Defaults to the callable's name.
        warmup: Unrecorded calls to make first, to leave out tracing and an optimizer's state.
        device: The device to report, as in "cpu", "cuda:1" or "gpu:0". Defaults to the
            accelerator with the highest peak, or else the CPU. "meta" counts torch's tensors
            without data.
        max_seconds: Stop recording, but not the step, this long after its first layer call.
    """
    if not callable(step):
        raise TypeError(
            "`step` must be a callable without arguments, such as `lambda: model(x)`. "
            f"Received: step of type {type(step).__name__}"
        )
    warmup = check_count("warmup", warmup, least=0)
    if max_seconds is not None:
        check_number("max_seconds", max_seconds, 0, float("inf"))
    if name is None:
        name = getattr(step, "__name__", "step").replace("<lambda>", "step")
    if not _one_at_a_time.acquire(blocking=False):
        raise RuntimeError("`slimskip.profile` is already recording, and its calls cannot overlap.")
    try:
        session = _Session(max_seconds, None if device is None else str(device))
        with watch_goals(session.subject.note_goal):
            # A graph shows its layers only while it is traced.
            with contextlib.ExitStack() as watching:
                for library in imported_libraries():
                    watching.enter_context(watch(library, session.subject.around))
                for _ in range(warmup):
                    step()
            session.run(step)
        report = session.report(str(name))
        prepare_advice(report, session.subject)
        return report
    finally:
        _one_at_a_time.release()


class _Session:
    def __init__(self, max_seconds: float | None, device: str | None) -> None:
        self._max_seconds, self._device, self.subject = max_seconds, device, Subject()
        self._first_call: float | None = None
        self._thread = threading.get_ident()
        self._depth = 0
        self._recorders: dict[str, AllocationRecorder] = {}
        self._recording = True
        self._watched: set[Library] = set()
        self._undo, self._while_recording = contextlib.ExitStack(), contextlib.ExitStack()
        self._layers: dict[str, int] = {}
        self._blind_spots: list[str] = []
        self._heap: HeapSampler | None = None
        self._heap_growth = 0

    def run(self, step: Callable[[], object]) -> None:
        result = None
        ran_tiles.clear()
        with self._undo:
            self._undo.callback(lambda: self._stop(result))
            # Otherwise a recorder's small allocations settle in the holes that freed tensors leave,
            # and no tensor fits there again.
            self._while_recording.enter_context(allocator.returning_memory())
            self._attach()
            self._undo.enter_context(
                after_importing(("torch", "tensorflow", "keras"), self._attach)
            )
            result = step()

    def _attach(self) -> None:
        """Start on each framework that is imported by now."""
        if threading.get_ident() != self._thread or not self._recording:
            return
        if sys.modules.get("torch") and "torch" not in self._recorders:
            from slimskip.profiling.torch_recorder import TorchRecorder

            self._recorders["torch"] = TorchRecorder(self._device, self._undo)
        if sys.modules.get("tensorflow") and "tensorflow" not in self._recorders:
            from slimskip.profiling.tensorflow_recorder import TensorFlowRecorder

            self._recorders["tensorflow"] = TensorFlowRecorder()
        for library in imported_libraries():
            if library not in self._watched:
                self._watched.add(library)
                self._undo.enter_context(watch(library, self._around, all_threads=True))
                if library == "keras":
                    self._watch_keras_optimizers()
        if self._heap:
            self._heap.stop()  # what it saw so far is an import
        self._heap = HeapSampler()

    def _watch_keras_optimizers(self) -> None:
        """torch marks the steps of its own optimizers, and Keras does not."""
        base = sys.modules["keras"].optimizers.Optimizer
        original = base.apply

        @functools.wraps(original)
        def apply(*args: Any, **kwargs: Any) -> Any:
            with self._charging(OPTIMIZER):
                return original(*args, **kwargs)

        vars(apply)["autograph_info__"] = None  # the mark of autograph's `do_not_convert`
        if "apply" in vars(base):
            self._undo.callback(setattr, base, "apply", original)
        else:
            self._undo.callback(delattr, base, "apply")
        base.apply = apply

    @contextlib.contextmanager
    def _charging(self, layer: str) -> Iterator[None]:
        with contextlib.ExitStack() as scopes:
            if self._recording:
                index = self._layers.setdefault(layer, len(self._layers))
                for recorder in self._recorders.values():
                    scopes.enter_context(recorder.scope(index))
            yield

    @contextlib.contextmanager
    def _around(self, call: LayerCall) -> Iterator[None]:
        own_thread = threading.get_ident() == self._thread
        if own_thread and not self._depth:
            self._stop_if_late()
        with self._charging(call.name), contextlib.ExitStack() as scopes:
            if self._recording and own_thread:
                scopes.enter_context(self.subject.around(call))
            self._depth += own_thread
            try:
                yield
            finally:
                self._depth -= own_thread

    def _stop_if_late(self) -> None:
        if self._max_seconds is None or not self._recording:
            return
        if self._first_call is None:
            self._first_call = time.monotonic()
        elif time.monotonic() - self._first_call > self._max_seconds:
            self._stop(None)
            self._blind_spots.append(
                f"Recording stopped {self._max_seconds:g} s after the first layer call. "
                "What ran later is not counted."
            )

    def _stop(self, result: object) -> None:
        if not self._recording:
            return
        self._recording = False
        self._heap_growth = self._heap.stop() if self._heap else 0
        with self._while_recording as stops:
            for recorder in self._recorders.values():
                stops.callback(recorder.stop, result)

    def report(self, name: str) -> Report:
        device = self._device
        recordings = [recorder.read(list(self._layers)) for recorder in self._recorders.values()]
        reports = [
            (_report(name, recording, place), recording)
            for recording in recordings
            for place, allocations in recording.devices.items()
            if allocations
        ]
        untracked = ", ".join(
            [*(each for recording in recordings for each in recording.untracked), "NumPy's arrays"]
        )
        wanted = [pair for pair in reports if device is None or _same(pair[0].device, device)]
        if wanted:
            chosen, recording = max(
                wanted, key=lambda pair: (pair[0].device != "cpu", pair[0].peak_bytes or 0)
            )
            notes = list(recording.blind_spots)
        else:
            seconds = max((recording.seconds for recording in recordings), default=0.0)
            chosen = Report(name, " and ".join(self._recorders), device or "cpu", seconds, ())
            notes = [note for recording in recordings for note in recording.blind_spots]
            notes.append(
                f"No tensor allocation was recorded{f' on {device}' if device else ''}. "
                f"The profiler cannot see {untracked} or other processes."
            )
        notes += [
            f"{other.framework} also held up to {format_bytes(other.peak_bytes or 0)} on "
            f"{other.device}, which is not counted here."
            for other, _ in reports
            if other is not chosen and ((other.peak_bytes or 0) >= 2**20 or not wanted)
        ]
        on_host = sum(other.peak_bytes or 0 for other, _ in reports if other.device == "cpu")
        slack = _HEAP_SLACK + _HEAP_PER_EVENT * sum(each.events for each in recordings)
        if chosen.device == "cpu" and self._heap_growth > 1.5 * on_host + slack:
            notes.append(
                f"The process's heap grew by {format_bytes(self._heap_growth)}, well beyond the "
                f"tensors recorded. The rest may be {untracked}, imports, compilation or a "
                "kernel's own scratch."
            )
        missed = getattr(sys.modules.get("slimskip.layers.keras.dispatch"), "missed", ())
        notes += [f"The full saving, since {reason}." for reason in missed]
        chosen.blind_spots = (*notes, *self._blind_spots)
        chosen.tiled = ran_tiles.is_set()
        return chosen


def _report(name: str, recording: Recording, device: str) -> Report:
    allocations = tuple(recording.devices[device])
    return Report(
        name, recording.framework, device, recording.seconds, allocations, recording.kept_graph
    )


def _same(device: str, wanted: str) -> bool:
    """Whether `wanted` names `device`, in torch's spelling or in TensorFlow's."""
    kind, _, index = wanted.lower().removeprefix("/").removeprefix("device:").partition(":")
    own_kind, _, own_index = device.partition(":")
    if kind.replace("cuda", "gpu") != own_kind.replace("cuda", "gpu"):
        return False
    return not index or index == (own_index or "0")
