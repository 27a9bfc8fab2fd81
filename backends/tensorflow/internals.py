"""TensorFlow's private calls, each with a fallback that warns.

Results stay right without them; what is lost is the saving.
"""

import contextlib
import importlib
import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.frameworks import SlimskipWarning

_RECORD = "tensorflow.python.eager.record"
_XLA = "tensorflow.compiler.tf2xla.python.xla"
_CONTROL_FLOW = "tensorflow.python.ops.control_flow_util"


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


def compiling_with_xla() -> bool:
    """Whether the ops now being traced belong to a `jit_compile=True` function."""
    if tf.executing_eagerly():
        return False
    in_xla = _find(_CONTROL_FLOW, "GraphOrParentsInXlaContext", "XLA saves less memory")
    return bool(in_xla and in_xla(tf.compat.v1.get_default_graph()))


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
            tied = barrier(*values, *done)
            return list(tied[: len(values)]), list(tied[len(values) :])
    with tf.control_dependencies(done):
        return [tf.identity(value) for value in values], list(done)
