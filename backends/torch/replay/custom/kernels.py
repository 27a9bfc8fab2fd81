"""Calls whose work the tape cannot see, and that claim to be pure.

The claim is tried out when a kernel is first seen, and one that fails is kept. A kernel can also
change its ways later. So at every step each replay must give the checksum that forward gave.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.torch import checksums, internals
from slimskip.backends.torch.ops.traits import UNTRACKED, Traits
from slimskip.backends.torch.replay.custom.calls import shared_with_numpy
from slimskip.backends.torch.replay.custom.purity import (
    DRAWS,
    WRITES,
    Impure,
    Inspector,
    random_state,
)
from slimskip.backends.torch.replay.holding.layouts import view_of
from slimskip.backends.torch.replay.holding.packing import are_exact
from slimskip.backends.torch.replay.holding.seals import Owners, Seal, can_seal, is_captured
from slimskip.backends.torch.replay.recording import Given, Recording
from slimskip.backends.torch.replay.storages import storage_of
from slimskip.backends.torch.replay.values import RecordedOp, Value, results_of

VARIES = "gives another result when it runs again"
# A kernel may choose its algorithm by shape, so the first few shapes each get a trial.
_MOST_TRIALS = 4

_library_ops: dict[str, "Kernel"] = {}


class Kernel:
    """What is known of one library op or registered function. `obstacle` says why it is kept."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.obstacle: str | None = None
        self._tried: set[object] = set()

    def refuse(self, deed: str) -> None:
        self.obstacle = self.obstacle or f"`{self.name}` {deed}"

    def needs_trial(self, given: Sequence[Given]) -> bool:
        return len(self._tried) < _MOST_TRIALS and _shapes(given) not in self._tried

    def note_trial(self, given: Sequence[Given]) -> None:
        self._tried.add(_shapes(given))


def _shapes(given: Sequence[Given]) -> object:
    return tuple((each.shape, each.dtype, each.device) for *_, each, _ in given)


class Proof(Seal):
    """The checksum of a kernel's result, or of an argument from before the call.

    `after` is the argument's checksum from after the call. An accelerator compares it in backward.
    """

    __slots__ = ("after", "kernel")

    def __init__(self, tensor: Tensor, kernel: Kernel) -> None:
        super().__init__(tensor)
        self.kernel = kernel
        self.after: Tensor | None = None

    def __call__(self, remade: Tensor | None) -> None:
        if self.after is not None:
            self.compare(self.after, ())
        elif remade is not None:
            self.verify(remade, ())

    def error(self, owners: Owners) -> RuntimeError:
        deed = VARIES if self.after is None else WRITES
        self.kernel.refuse(deed)
        return RuntimeError(
            f"`{self.kernel.name}` {deed}, which it did not do at first. Discard this step's "
            "gradients and run the step again. From now on its tensors are kept."
        )


def record_library_op(
    recording: Recording, traits: Traits, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    name = traits.pure_op.name()
    kernel = _library_ops.setdefault(name, Kernel(name))
    given, unusual = recording.look_at(args, kwargs)
    if obstacle := recording.untracked_reason() or unusual or why_kept(recording, kernel, given):
        return recording.record(traits._replace(obstacle=obstacle), args, kwargs)
    run = partial(traits.run, *args, **kwargs)
    return record(recording, kernel, traits, (args, kwargs), given, run)


def why_kept(recording: Recording, kernel: Kernel, given: Sequence[Given]) -> str | None:
    if kernel.obstacle:
        return kernel.obstacle
    if not are_exact(recording.hooks):
        return f"a replay of `{kernel.name}` cannot be checked under hooks that may round"
    if not given or not can_seal(first := given[0][2]):
        return UNTRACKED
    return UNTRACKED if is_captured(first) and kernel.needs_trial(given) else None


def record(
    recording: Recording,
    kernel: Kernel,
    traits: Traits,
    arguments: tuple[Sequence[Any], dict[str, Any]],
    given: Sequence[Given],
    run: Callable[[], Any],
) -> Any:
    """`run()`, as one op. A replay calls `traits.run`, which must give the same tensors."""
    args, kwargs = arguments
    recording.keep_if_varying(given)  # or the replay's checksum could differ for that reason
    call = recording.call_of(traits.run, list(args), kwargs, given)
    is_trial, device = kernel.needs_trial(given), given[0][2].device
    watched = [(x, entry, entry.value) for *_, x, entry in given if entry.value or is_trial]
    before = [None if _is_sealed(recording, x) else Proof(x, kernel) for x, *_ in watched]
    state = random_state(device, is_trial)
    result = run()
    if random_state(device, is_trial) != state:
        kernel.refuse(DRAWS)
    # A storage that has gone to NumPy can no longer be resized.
    if any(value and not x.untyped_storage().resizable() for x, _, value in watched):
        kernel.obstacle = kernel.obstacle or shared_with_numpy(kernel.name)
    for (tensor, entry, value), proof in zip(watched, before, strict=True):
        if proof is None:
            recording.entry_of(tensor)  # which pins it if its seal is broken
            is_written = entry.value is not value
        elif is_trial or value is None or compares_in_forward(tensor):
            is_written = proof.is_broken(tensor)
        else:
            proof.after, is_written = checksums.checksum(tensor), False
            value.checks += (proof,)
        if is_written:
            kernel.refuse(WRITES)
    _keep_buffers(recording, kernel, given, result)
    if is_trial and not kernel.obstacle:
        _try_out(kernel, call, given, result)
        kernel.note_trial(given)
    if kernel.obstacle:
        for *_, entry in given:
            recording.pin(entry, kernel.obstacle)
    replayed = None if kernel.obstacle else call
    made = recording.take_results(result, replayed, kernel.obstacle, None, given)
    for value in filter(None, (entry.value for entry in made)):
        value.checks = (Proof(results_of(result)[value.position], kernel),)
    recording.note_op(traits, args, given, made, result, replayed)
    return result


def _is_sealed(recording: Recording, tensor: Tensor) -> bool:
    """Whether a probation has its checksum already."""
    probation = recording.probation
    return probation is not None and compares_in_forward(tensor) and probation.has_seal(tensor)


def compares_in_forward(tensor: Tensor) -> bool:
    """An accelerator would have to be waited for."""
    return tensor.is_cpu


def _keep_buffers(
    recording: Recording, kernel: Kernel, given: Sequence[Given], result: Any
) -> None:
    """A result in memory that an earlier call returned has overwritten that call's result."""
    arguments = [entry for *_, entry in given]
    for each in results_of(result):
        storage = storage_of(each) if isinstance(each, Tensor) else None
        entry = None if storage is None else recording.known_entry(storage)
        if entry is not None and entry not in arguments:
            kernel.refuse(WRITES)
            recording.pin(entry, kernel.obstacle or WRITES)


def _try_out(kernel: Kernel, call: RecordedOp, given: Sequence[Given], result: Any) -> None:
    """Replay the call now, and compare."""
    at_hand: dict[Value, Any] = {}
    with internals.without_dispatch():
        for value, (*_, tensor, _) in zip(call.reads, given, strict=True):
            is_copy = value.call is None and value.tensor is not None
            storage = tensor.untyped_storage()
            at_hand[value] = value.tensor if is_copy else view_of(storage, value.layout)
    first = [each for each in results_of(result) if isinstance(each, Tensor)]
    if any(storage_of(each) is None for each in first):
        return kernel.refuse("returns a sparse tensor or a subclass")
    expected = list(map(checksums.checksum, first))
    try:
        with internals.without_autocast(), Inspector():
            second = [x for x in results_of(call.again(at_hand, set())) if isinstance(x, Tensor)]
    except Impure as deed:
        return kernel.refuse(str(deed))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the first run worked, so the step can go on
        return kernel.refuse(f"raises `{type(error).__name__}` when it runs again")
    found = list(map(checksums.checksum, second))
    arguments = {id(tensor.untyped_storage()) for *_, tensor, _ in given}
    storages = [{id(x.untyped_storage()) for x in each} - arguments for each in (first, second)]
    if len(found) != len(expected) or checksums.differing(expected, found):
        kernel.refuse(VARIES)
    elif storages[0] & storages[1]:
        kernel.refuse(WRITES)
    return None
