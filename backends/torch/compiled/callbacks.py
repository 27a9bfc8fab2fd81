"""While a tape is on, `torch.compile` hands its graphs to a backend that knows the tape.

The compiler runs a callback on each new frame of Python, and that callback holds the backend.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.watching.tape import active_tape

_under_tape: "weakref.WeakKeyDictionary[Any, dict[Goal | None, Any]]" = weakref.WeakKeyDictionary()
_swapped: "weakref.WeakSet[Any]" = weakref.WeakSet()
set_callback = internals.set_frame_callback.get()  # a frame of Python here would be compiled


def watch_compiled_calls() -> bool:
    """False if the tracer is not loaded, or lacks the hooks. This loads no more of the compiler."""
    return internals.COMPILER in sys.modules and _install()


def can_plan_graphs() -> bool:
    """For code that is being compiled: whether the compiler has all the hooks that a plan needs."""
    from slimskip.backends.torch.compiled import internals as compiler

    return watch_compiled_calls() and compiler.has_aot_hooks()


@functools.cache
def _install() -> bool:
    from slimskip.backends.torch.compiled import internals as compiler

    if not compiler.has_hooks():
        return False
    frames = compiler.frames.get()
    original = compiler.callback_of_call(frames)

    def callback_of_call(callback: Any) -> Any:
        return _for_tape(original(callback))

    internals.hide_from_compiler(callback_of_call)
    compiler.callback_of_call.set(frames, callback_of_call)
    return True


def _for_tape(callback: Any) -> Any:
    if not (callback and internals.mode_count() and (tape := active_tape())):
        return callback
    from slimskip.backends.torch.compiled import internals as compiler
    from slimskip.backends.torch.compiled.compiler import UnderTape

    if not isinstance(callback, compiler.frame_callback.get()):
        return callback
    if callback in _swapped or internals.compiles_higher_order_op():
        return callback
    # A part's plan is the same under every budget, so that a budget that moves compiles nothing.
    goal = tape.goal and Goal(tape.goal.mode, tape.goal.max_bytes and 1, tape.goal.bitwise)
    known = _under_tape.setdefault(callback, {})
    if goal not in known:
        if not can_plan_graphs():
            return callback
        known[goal] = compiler.with_backend(callback, lambda backend: UnderTape(backend, goal))
        _swapped.add(known[goal])
    return known[goal]


def without_compiler(function: Callable[..., Any], *args: Any) -> Any:
    """`function(callback, *args)`, with the compiler's callback, if any, taken off."""
    callback = set_callback(None)
    try:
        return function(callback, *args)
    finally:
        set_callback(callback)


def callback_for_now(callback: Any) -> Any:
    """What to set in its place. Under a tape, frames are compiled only if they can be planned."""
    if not callback or active_tape() is None:
        return callback
    return _for_tape(callback) if can_plan_graphs() else None


def with_compiler(callback: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Inside `without_compiler`: a call whose frames are compiled again."""
    try:
        set_callback(callback_for_now(callback))
        return function(*args, **kwargs)
    finally:
        set_callback(None)


internals.skip_own_frame(without_compiler)
