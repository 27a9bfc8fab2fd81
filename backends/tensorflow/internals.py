"""TensorFlow's private calls, each with a fallback that warns.

What is lost without one is the saving, or a check on a user's layer.
"""

import contextlib
import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.frameworks import SlimskipWarning, version_of

_RECORD = "tensorflow.python.eager.record"
_XLA = "tensorflow.compiler.tf2xla.python.xla"
_CONTROL_FLOW = "tensorflow.python.ops.control_flow_util"
_CALLBACKS = "tensorflow.python.framework.op_callbacks"
_CONTEXT = "tensorflow.python.eager.context"
_HANDLES = "tensorflow.python.ops.handle_data_util"


def _find(module: str, name: str, loss: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        warnings.warn(
            f"TensorFlow {tf.__version__} has no `{module}.{name}`. Results are unchanged, "
            f"but {loss}.",
            SlimskipWarning,
            stacklevel=3,
        )
        return None


def pause_tape() -> contextlib.AbstractContextManager[None]:
    """Hide ops from every open tape, which would otherwise keep all their results."""
    stop_recording = _find(_RECORD, "stop_recording", "eager training saves no memory")
    return stop_recording() if stop_recording else contextlib.nullcontext()


def is_recorded(tensors: Sequence[Any], loss: str) -> bool | None:
    """Whether a tape is watching any of `tensors`. None if that is unknown, which costs `loss`."""
    recorded = _find(_RECORD, "should_record_backprop", loss)
    return bool(recorded(tensors)) if recorded else None


@contextlib.contextmanager
def watching_ops(callback: Callable[..., None]) -> Iterator[None]:
    """Call `callback(op_type, inputs, ...)` for each op that this thread runs or traces."""
    loss = "stateful random ops go unnoticed"
    add, remove = (_find(_CALLBACKS, f"{verb}_op_callback", loss) for verb in ("add", "remove"))
    if add and remove:
        add(callback)
    try:
        yield
    finally:
        if add and remove:
            remove(callback)


def op_types_in(name: str) -> set[str]:
    """The ops of a traced function, and of those that it calls. Empty if `name` is no function."""
    context = _find(_CONTEXT, "context", "random ops inside a `tf.function` go unnoticed")
    types: set[str] = set()
    waiting, seen = [name], set()
    while context and waiting:
        if (name := waiting.pop()) in seen or not context().has_function(name):
            continue
        seen.add(name)
        for node in context().get_function_def(name).node_def:
            types.add(node.op)
            for value in node.attr.values():
                waiting += [each.name for each in (value.func, *value.list.func) if each.name]
    return types


def declare_elements(tensor_list: Any, dtype: Any) -> None:
    """Correct the dtype that a list was given before its first write."""
    loss = "under XLA a StepBuffer of another dtype than float32 needs a write before its loop"
    create, declare = (_find(_HANDLES, f"{verb}_handle_data", loss) for verb in ("create", "set"))
    if create and declare:
        declare(tensor_list, create(tf.TensorShape(None), dtype))


def compiling_with_xla() -> bool:
    """Whether the ops now being traced belong to a `jit_compile=True` function."""
    if tf.executing_eagerly():
        return False
    in_xla = _find(_CONTROL_FLOW, "GraphOrParentsInXlaContext", "XLA saves less memory")
    return bool(in_xla and in_xla(tf.compat.v1.get_default_graph()))


def _warn_if_barriers_are_dropped() -> None:
    """Older versions of XLA's CPU compiler remove them before it orders the ops."""
    if version_of(tf) < (2, 22) and not tf.config.get_visible_devices("GPU"):
        warnings.warn(
            "Before TensorFlow 2.22, XLA on a CPU undoes most of the saving. Results are "
            f"unchanged. Use jit_compile=False, or upgrade. Received: TensorFlow {tf.__version__}",
            SlimskipWarning,
            stacklevel=1,
        )


def after(values: Sequence[Any], done: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return `values` and `done` again, such that no reader of either starts before `done` exists.

    Without this a graph hoists recomputations to its start, and XLA merges them with the forward
    pass. Use the tensors that come back: XLA drops a barrier whose results are unused.
    """
    if tf.executing_eagerly():
        return list(values), list(done)
    if compiling_with_xla():
        barrier = _find(_XLA, "optimization_barrier", "XLA saves less memory")
        if barrier:
            _warn_if_barriers_are_dropped()
            tied = barrier(*values, *done)
            return list(tied[: len(values)]), list(tied[len(values) :])
    with tf.control_dependencies(done):
        return [tf.identity(value) for value in values], list(done)
