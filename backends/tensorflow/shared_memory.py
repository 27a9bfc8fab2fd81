"""A tensor from outside may share its memory with an array, which may be refilled at any time.

No tensor shows whether it does. So backward, where it reads such a tensor again, gets a copy or
checks a checksum.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.ops import traits
from slimskip.backends.tensorflow.planning.recording import TapedOp
from slimskip.backends.tensorflow.values import is_numeric

_COPIED_BYTES = 16 << 10

Run = Callable[[list[Tensor]], Sequence[Tensor]]


def is_on_host(tensor: Tensor) -> bool:
    is_eager = isinstance(tensor, tf.Tensor) and not tf.is_symbolic_tensor(tensor)
    return is_eager and is_numeric(tensor.dtype) and "CPU" in tensor.backing_device


def snapshot(tensor: Tensor) -> bytes:
    """What an eager tensor holds: all its bytes if it is small, and else their checksum."""
    if (array := internals.as_array(tensor)).nbytes <= _COPIED_BYTES:
        return bytes(array.tobytes())
    with internals.eagerly(), internals.pause_tape(), tf.device(tensor.backing_device):
        return bytes(tf.fingerprint(tf.reshape(tensor, [1, -1])).numpy())


def changed(tensor: Tensor, reader: str) -> RuntimeError:
    return RuntimeError(
        f"The {tensor.dtype.name}{list(tensor.shape)} tensor that `{reader}` read has changed, and "
        "backward needs it. It shares its memory with an array. Refill that after backward, or "
        "pass a copy."
    )


class ReplayGuard:
    """Makes the replay of an eager op read what the op has read, or raise."""

    def __init__(self) -> None:
        self._snapshots: dict[bytes, bytes] = {}

    def add(self, taped: TapedOp, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Call it for each op as soon as it has been recorded."""
        call = next((value.call for value in taped.outputs if value.call), None)
        if call is None:  # its results are held, and count as coming from outside
            return
        shared = [at for at, x in enumerate(taped.inputs) if x.may_be_shared]
        shared = [at for at in shared if is_on_host(inputs[at])]
        for value, tensor in zip(taped.outputs, outputs, strict=True):
            value.may_be_shared = any(_overlaps(tensor, inputs[at]) for at in shared)
        if not shared:
            return
        reader = tf.get_current_name_scope() or taped.kind
        if taped.kind in traits.EXCERPTS and shared[0] == 0 and is_on_host(outputs[0]):
            # A decoder's steps would each check the whole sequence.
            before = {0: self._snapshot(outputs[0])}
            call.run = functools.partial(_then_restore, call.run, before, reader)
        else:
            before = {at: self._snapshot(inputs[at]) for at in shared}
            call.run = functools.partial(_restore_then, call.run, before, reader)

    def _snapshot(self, tensor: Tensor) -> bytes:
        """All the ops that read the same bytes share one copy of them."""
        now = snapshot(tensor)
        return self._snapshots.setdefault(now, now)


def _overlaps(result: Tensor, given: Tensor) -> bool:
    """A scalar does not show where it lies."""
    if not is_on_host(result):
        return False
    array = internals.as_array(result)
    return bool(array.size == 1 or np.may_share_memory(array, internals.as_array(given)))


def _restore_then(run: Run, before: Mapping[int, bytes], reader: str, inputs: list[Tensor]) -> Any:
    return run(_restored(inputs, before, reader))


def _then_restore(run: Run, before: Mapping[int, bytes], reader: str, inputs: list[Tensor]) -> Any:
    return _restored(run(inputs), before, reader)


def _restored(tensors: Sequence[Tensor], before: Mapping[int, bytes], reader: str) -> list[Tensor]:
    """`before` has snapshots of some of the tensors, by their positions."""
    result = list(tensors)
    for at, earlier in before.items():
        if snapshot(tensors[at]) == earlier:
            continue
        now = internals.as_array(tensors[at])
        if now.nbytes > _COPIED_BYTES:
            raise changed(tensors[at], reader)
        with internals.eagerly():
            result[at] = tf.constant(np.frombuffer(earlier, now.dtype).reshape(now.shape))
    return result


def copying_numpy_results() -> contextlib.AbstractContextManager[None]:
    """In the ops traced meanwhile. A `tf.numpy_function` may return the same array each time."""

    def copied(kind: Any, _: Any, __: Any, outputs: Any, *___: Any, **where: Any) -> Any:
        if where.get("graph") is None or kind not in ("PyFunc", "PyFuncStateless"):
            return None
        with internals.pause_tape():
            return [tf.stop_gradient(tf.raw_ops.DeepCopy(x=tensor)) for tensor in outputs]

    return internals.op_callback(copied)


def read_copies_of_arguments(forward: Any) -> None:
    """Make the backward function that is being traced read copies of what `forward` was given.

    Python runs between the two only if a function is differentiated from outside. What an XLA
    function hands to its backward is a copy already.
    """
    backward = tf.compat.v1.get_default_graph()
    if _outermost(backward) is _outermost(forward) or internals.is_saving():
        return
    if getattr(forward, "is_control_flow_graph", True) or internals.in_xla(forward):
        return
    for outer, inner in list(getattr(backward, "captures", ())):
        if _may_be_argument(outer, forward) and (readers := inner.consumers()):
            copy = backward.capture(_copy_of(outer))
            for reader in readers:
                for at in [at for at, x in enumerate(reader.inputs) if x is inner]:
                    internals.replace_input(reader)(at, copy)


def _outermost(graph: Any) -> Any:
    while graph.building_function and graph.outer_graph.building_function:
        graph = graph.outer_graph
    return graph


def _may_be_argument(tensor: Tensor, graph: Any) -> bool:
    if not (tf.is_symbolic_tensor(tensor) and tensor.graph is graph and is_numeric(tensor.dtype)):
        return False
    op = tensor.op
    if op.type == "IdentityN":
        return _may_be_argument(op.inputs[tensor.value_index], graph)
    if op.type in traits.MAY_ALIAS:
        return _may_be_argument(op.inputs[1 if op.type == "Split" else 0], graph)
    if op.type == "ReadVariableOp":
        # Copies of all the weights would undo the saving. Plain code reads a product's again too,
        # and a variable on a GPU is no array's.
        is_kernel = any(each.type in traits.CONTRACTIONS for each in tensor.consumers())
        return not (is_kernel or tf.config.get_visible_devices("GPU"))
    return bool(op.type == "Placeholder")


def _copy_of(tensor: Tensor) -> Tensor:
    for op in tensor.consumers():
        if op.type == "DeepCopy":
            return op.outputs[0]
    with tensor.graph.as_default(), internals.pause_tape():
        copy = tf.raw_ops.DeepCopy(x=tensor)
    internals.own_gradient.set(copy.op, lambda _, gradient: [gradient])
    return copy
