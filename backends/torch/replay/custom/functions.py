"""The calls of users' autograd functions.

Such a function may edit a tensor with no op. So during its call, whatever it is given or makes is
on probation, and what turns out to be edited is kept.

torch has no hook for these calls, and `apply` is often bound long before a step. But each call
first makes its context, and only then looks up `forward`, which is wrapped for that one call.
"""

import functools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.algorithms.planning.summary import Avoidable
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops.traits import BLANK, CHECKPOINT, CUSTOM, Traits
from slimskip.backends.torch.replay import conditions
from slimskip.backends.torch.replay.custom import kernels
from slimskip.backends.torch.replay.custom.calls import FunctionCall
from slimskip.backends.torch.replay.custom.kernels import Kernel
from slimskip.backends.torch.replay.custom.second_run import Again
from slimskip.backends.torch.replay.holding.probation import Probation
from slimskip.backends.torch.replay.recording import Recording
from slimskip.backends.torch.replay.storages import Entry
from slimskip.backends.torch.replay.values import results_of
from slimskip.backends.torch.replay.watching.watcher import Paused, watchers

# Functions that stay as they are, by the start of their module's name.
_OPAQUE = {
    "torch.utils.checkpoint": CHECKPOINT,
    "torch._functorch": "compiled code may have written it",
    "slimskip.": "a hand-written pass may have written it",
}
_DEEPEST = 4  # of the containers in which tensors are looked for; one may hold itself
_registered: "weakref.WeakKeyDictionary[type, Kernel]" = weakref.WeakKeyDictionary()


def register(function: type) -> None:
    _registered[function] = Kernel(function.__name__)


def wrap_once(context: Any, tape: Any) -> None:
    """If another thread's call comes between and takes the wrapper, this one is just kept."""
    function = internals.function_of(context)
    forward, own = function.forward, vars(function).get("forward")
    outer, is_tracked = tape.recording.function, torch.is_grad_enabled()
    is_inner = outer is not None and outer.is_open and not is_tracked
    is_wanted = function in _registered and not outer.obstacle if is_inner else is_tracked
    if not is_wanted or hasattr(forward, "tells_slimskip"):
        return
    context_reference, tape_reference = weakref.ref(context), weakref.ref(tape)

    @functools.wraps(forward)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if own is not None:
            function.forward = own
        elif "forward" in vars(function):
            del function.forward
        context, tape = context_reference(), tape_reference()
        if context is None or tape not in watchers():
            return forward(*args, **kwargs)
        return _Call(function, forward, context, tape).run(args, kwargs)

    vars(wrapper)["tells_slimskip"] = True
    internals.hide_from_compiler(wrapper)
    function.forward = staticmethod(wrapper)


class _Call:
    def __init__(self, function: Any, forward: Callable[..., Any], context: Any, tape: Any) -> None:
        self._function, self._forward, self._context = function, forward, context
        self._tape = tape
        self._recording: Recording = tape.recording
        module = function.__module__
        obstacle = next((why for start, why in _OPAQUE.items() if module.startswith(start)), None)
        name = function.__name__
        self._state = FunctionCall(name, obstacle, obstacle or _advice(name))

    def run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        recording, state, kernel = self._recording, self._state, _registered.get(self._function)
        outer, recording.function = recording.function, state
        try:
            if state.obstacle:
                return self._forward(*args, **kwargs)
            if kernel is not None and (found := self._as_one_op(kernel, args, kwargs)):
                return found[0]
            return self._on_probation(args, kwargs)
        finally:
            state.last_node = internals.next_node_number()
            if outer is not None and outer.is_open:
                recording.function = outer

    def _as_one_op(self, kernel: Kernel, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """A list with the result, or an empty one if the function has not been called."""
        recording, context = self._recording, self._context
        takes_context = bool(args) and args[0] is context
        inputs, returned = args[takes_context:], list[Any]()

        def run() -> list[Any]:
            returned.append(self._forward(*args, **kwargs))
            return [*results_of(returned[0]), *_tensors(context.to_save)]

        with Paused(self._tape) as pause:
            if not pause.is_alone:
                return []
            read, unusual = recording.look_at(inputs, kwargs)
            if obstacle := unusual or kernels.why_kept(recording, kernel, read):
                self._state.exposure = obstacle
                return []
            again = Again(self._function, inputs, None, takes_context)
            replay = partial(conditions.under_autocast, internals.autocast_now(), again)
            given = {entry: tensor for *_, tensor, entry in read}
            traits = Traits(kernel.name, replay, is_foreign=True)
            kernels.record(recording, kernel, traits, (inputs, kwargs), read, run)
        self._end(given, returned[0])
        return returned

    def _on_probation(self, args: Any, kwargs: dict[str, Any]) -> Any:
        recording, given = self._recording, self._entries([args, kwargs])
        own = None if recording.probation else Probation(self._function, uses_marks=True)
        try:
            if own is not None:
                recording.probation = own
                for entry, tensor in given.items():
                    if entry.value is not None:
                        own.watch(tensor)
            result = self._forward(*args, **kwargs)
            if self._tape.recording is recording:  # unless a backward pass has ended it
                self._end(given, result)
                if own is not None:
                    self._state.checked |= recording.check_held(own.watched())
            return result
        finally:
            if own is not None:
                recording.probation = None
                for survivor in map(recording.entries.get, own.end()):
                    if survivor not in self._state.checked:  # it lives on where we do not look
                        recording.pin(survivor, CUSTOM)

    def _end(self, given: dict[Entry, Tensor], result: Any) -> None:
        recording, state, context = self._recording, self._state, self._context
        held = self._entries(vars(context))
        # To look a tensor up is to check it.
        state.checked = {*self._entries([*given.values(), result, context.to_save]), *held}
        for entry in state.checked - given.keys():
            if entry.obstacle is BLANK:
                recording.note_reason(entry, state.exposure)
        for entry in held:
            recording.pin(entry, CUSTOM)
            if entry.obstacle:
                recording.note_reason(entry, f"`{self._function.__name__}` holds it on its `ctx`")
                recording.note_lasting(entry)
        for entry in self._entries(context.dirty_tensors):
            entry.writes += 1  # as autograd is about to count
        recording.note_function(given)

    def _entries(self, nest: Any) -> dict[Entry, Tensor]:
        with internals.without_functions():
            tensors = {id(each): each for each in _tensors(nest)}.values()
            return {entry: x for x in tensors if (entry := self._recording.entry_of(x))}


def _tensors(nest: Any, depth: int = _DEEPEST) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    if not depth or not isinstance(nest, list | tuple | dict):
        return []
    children = nest.values() if isinstance(nest, dict) else nest
    return [tensor for child in children for tensor in _tensors(child, depth - 1)]


@functools.cache
def _advice(name: str) -> str:
    return Avoidable(
        f"`{name}` works out of torch's sight. If its `forward` can safely run twice, call "
        f"`slimskip.conversion.register_replayable({name})`"
    )
