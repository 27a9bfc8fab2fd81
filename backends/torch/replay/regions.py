"""Stretches of a forward pass that a layer marks out, and that keep nothing but their inputs.

When backward first asks for a tensor that a region saved, one replay makes all that it saved.
Regions may nest. Under a plan they are not needed, since the planner chooses what to keep.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from slimskip.backends.frameworks import warn
from slimskip.backends.torch import internals
from slimskip.backends.torch.compiled.callbacks import watch_compiled_calls
from slimskip.backends.torch.replay.holding.layouts import covers_storage, laid_out, layout_of
from slimskip.backends.torch.replay.holding.probation import probation_of
from slimskip.backends.torch.replay.recording import Recording
from slimskip.backends.torch.replay.slots import Group, Slot
from slimskip.backends.torch.replay.storages import Entry, is_usual, note_survivor
from slimskip.backends.torch.replay.values import Value
from slimskip.backends.torch.replay.watching.tape import Tape, active_tape
from slimskip.backends.torch.replay.watching.writes import watching_writes

Result = TypeVar("Result")

_WORTH_A_WARNING = 1 << 20  # bytes


def recompute(function: Callable[..., Result], layers: Iterable[Any], *inputs: Tensor) -> Result:
    """Return `function(*inputs)`, keeping for backward only what it reads from outside.

    `layers` are what it calls. They serve to name a tensor in an error.
    """
    recomputer = Recomputer()
    try:
        return recomputer(function, layers, *inputs)
    finally:
        recomputer.close()


class _RegionRecording(Recording):
    def note_reason(self, entry: Entry, reason: str) -> None:
        entry.obstacle = entry.obstacle and reason


class _RegionTape(Tape):
    def __init__(self) -> None:
        super().__init__(_RegionRecording(internals.saved_tensor_hooks(False)))
        self.regions: list[Group] = []
        self.lasting: set[Value] = set()  # what later regions, too, will make again
        self.survivors: list[Entry] = []  # of the regions that have ended
        self._frame_count = -1
        self.dropped = 0
        self.kept: dict[str, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A compiled part that could not be replayed as one op runs uncompiled."""
        return watch_compiled_calls() or internals.compiles_higher_order_op()

    def begin(self) -> None:
        self._frame_count = internals.count_compiled_frames(0)
        super().begin()

    def end(self, failed: bool) -> None:
        super().end(failed)
        internals.count_compiled_frames(self._frame_count)

    def group_for(self, slot: Slot) -> Group:
        self.dropped += slot.entry.size
        return self.regions[-1]

    def note_kept(self, slot: Slot) -> None:
        if obstacle := slot.entry.obstacle:
            self.kept[obstacle] = self.kept.get(obstacle, 0) + slot.entry.size

    def run(self, function: Callable[..., Result], layers: Iterable[Any], *inputs: Any) -> Result:
        outer, self.owners = self.owners, [weakref.ref(layer) for layer in layers]
        self.regions.append(Group(self.owners))
        try:
            return function(*inputs)
        finally:
            self.regions.pop()
            self.owners = outer

    def value_of(self, tensor: Tensor) -> Value | None:
        entry = self.recording.entry_of(tensor)
        return None if entry is None else entry.value

    def end_region(self) -> None:
        """What an outermost region made is an input like any other to the next one."""
        self.recording.forget_dead()
        self.survivors = [entry for entry in self.survivors if entry.storage() is not None]
        for entry in list(self.recording.entries.values()):
            if entry.obstacle or (entry.value is not None and entry.value not in self.lasting):
                self.recording.forget(entry)
                note_survivor(entry)
                self.survivors += [entry] if entry.saved and entry.value else []


class Recomputer:
    """`recompute` for the pieces of one forward pass, which keep an input that they share once."""

    def __init__(self) -> None:
        self._tape: _RegionTape | None = None

    def __call__(
        self, function: Callable[..., Result], layers: Iterable[Any], *inputs: Tensor
    ) -> Result:
        return self._run(function, layers, inputs, lasting=False)

    def derive(self, function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """`function(tensor)`, for a cheap function whose result backward makes again, once."""
        return self._run(function, (), (tensor,), lasting=True)

    def _run(
        self, function: Callable[..., Result], layers: Iterable[Any], inputs: Any, lasting: bool
    ) -> Result:
        if not torch.is_grad_enabled():
            with watching_writes():
                return function(*inputs)
        if isinstance(outer := active_tape(), _RegionTape):
            for value in filter(None, map(outer.value_of, inputs)):
                value.sticky = True  # or each inner region would replay the outer one up to it
            return outer.run(function, layers, *inputs)
        if outer is not None:
            return function(*inputs)
        tape, layers = self._own_tape(), list(layers)
        probation = tape.recording.probation = probation_of(layers[0]) if layers else None
        try:
            with tape:
                result = tape.run(function, layers, *inputs)
            if probation:
                probation.finish()
            if lasting and isinstance(result, Tensor) and (derived := tape.value_of(result)):
                derived.sticky = True
                tape.lasting.add(derived)
            return result
        finally:
            tape.end_region()

    def _own_tape(self) -> _RegionTape:
        self._tape = self._tape or _RegionTape()
        return self._tape

    def replace(self, tensor: Tensor, stand_in: Tensor) -> None:
        """Let later regions keep `stand_in` in place of `tensor`. The two have the same values."""
        exact = torch.promote_types(tensor.dtype, stand_in.dtype) == stand_in.dtype
        if not (exact and is_usual(tensor) and covers_storage(tensor)):
            return
        tape, layout = self._own_tape(), layout_of(tensor)
        recording = tape.recording
        given, _ = recording.look_at([stand_in], {})
        call = recording.call_of(laid_out, [stand_in, layout], {}, given)
        entry = recording.new_entry(tensor.untyped_storage(), tensor)
        entry.value = Value(call, 0, layout)
        tape.lasting.add(entry.value)

    def close(self) -> None:
        """End the forward pass. From here on, an input lives only as long as its readers."""
        tape, self._tape = self._tape, None
        if tape is None:
            return
        tape.recording.close()
        for entry in tape.survivors:
            entry.hand_over(tape.recording.hooks)
        tape.lasting.clear()
        if sum(tape.kept.values()) > max(tape.dropped, _WORTH_A_WARNING):
            warn(
                "Most activations of a layer are kept instead of recomputed. For the largest part, "
                f"{max(tape.kept, key=tape.kept.__getitem__)}. Results are unchanged."
            )
