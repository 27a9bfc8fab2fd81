"""A tensor from outside may share its memory with an array, which may be refilled at any time.

No tensor shows whether it does. So backward, where it reads such a tensor again, gets a copy or
checks a checksum.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import devices, internals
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
        return bytes(_checksum(tensor).numpy())


def _checksum(tensor: Tensor) -> Tensor:
    return tf.fingerprint(tf.expand_dims(tf.stop_gradient(tensor), 0))


def changed(tensor: Tensor, reader: str) -> RuntimeError:
    shape = "" if tensor.shape.rank is None else list(tensor.shape)
    return RuntimeError(
        f"The {tensor.dtype.name}{shape} tensor that `{reader}` read has changed, and "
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


@contextlib.contextmanager
def guarding_reads_of(forward: Any) -> Iterator[None]:
    """The backward ops that are traced meanwhile read what the graph `forward` has read, or raise.

    Python runs between the two passes only if a function is differentiated from outside. What an
    XLA function hands to its backward is a copy already.
    """
    backward = tf.compat.v1.get_default_graph()
    is_outside = forward.building_function and _outermost(backward) is not _outermost(forward)
    if not is_outside or internals.is_saving() or internals.in_xla(forward):
        yield
        return
    if not hasattr(backward, "slimskip_guard"):
        backward.slimskip_guard = _FunctionGuard(forward, backward)
        backward.capture = backward.slimskip_guard.capture
    with backward.slimskip_guard.switched(True):
        yield


class _FunctionGuard:
    """Stands in for the backward graph's `capture`, through which each input of a new op passes."""

    def __init__(self, forward: Any, backward: Any) -> None:
        self._forward, self._backward, self._capture = forward, backward, backward.capture
        self._guarded: dict[int, Tensor] = {}
        self._is_on = False

    @contextlib.contextmanager
    def switched(self, is_on: bool) -> Iterator[None]:
        before, self._is_on = self._is_on, is_on
        try:
            yield
        finally:
            self._is_on = before

    def capture(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_forward = tf.is_symbolic_tensor(tensor) and tensor.graph is self._forward
        if self._is_on and is_forward and is_numeric(tensor.dtype):
            if id(tensor) not in self._guarded:
                with self.switched(False), self._backward.as_default():
                    self._guarded[id(tensor)] = self._guard(tensor)
            tensor = self._guarded[id(tensor)]
        return self._capture(tensor, *args, **kwargs)

    def _guard(self, tensor: Tensor) -> Tensor:
        source = _viewed_by(tensor)
        if source.op.type == "ReadVariableOp":
            # Copies of all the kernels would undo the saving.
            is_added = all(op.type in (*traits.SUMS, "DeepCopy") for op in source.consumers())
            is_copied = (is_added or source.shape.rank in (0, 1)) and _is_on_cpu(source)
        elif source.op.type == "Placeholder":
            is_copied = True
        elif _may_be_handed_on(source):
            is_copied = False
        else:
            return tensor
        # A loop would keep a copy for each of its steps.
        if is_copied and not self._forward.is_control_flow_graph:
            return _copy_of(tensor)
        return _checked(tensor) if _is_on_cpu(source) else tensor


def _outermost(graph: Any) -> Any:
    while graph.building_function and graph.outer_graph.building_function:
        graph = graph.outer_graph
    return graph


def _viewed_by(tensor: Tensor) -> Tensor:
    """The tensor whose memory it may take, or else itself."""
    op = tensor.op
    if op.type == "IdentityN":
        return _viewed_by(op.inputs[tensor.value_index])
    is_converted = op.type == "Cast" and op.inputs[0].dtype != tensor.dtype
    if op.type in traits.MAY_ALIAS and not is_converted:
        return _viewed_by(op.inputs[1 if op.type == "Split" else 0])
    return tensor


def _may_be_handed_on(tensor: Tensor) -> bool:
    """Whether it may be a tensor from outside, once ops such as `x * 1` have been optimised out."""
    waiting, seen = [tensor], set()
    while waiting:
        op = _viewed_by(waiting.pop()).op
        if op.type in ("Placeholder", "ReadVariableOp") or traits.runs_functions(op.type):
            return True
        if op.type in traits.MAY_VANISH and op not in seen:
            seen.add(op)
            waiting += [x for x in op.inputs if x.shape.rank == op.outputs[0].shape.rank]
    return False


def _is_on_cpu(tensor: Tensor) -> bool:
    """Only a CPU has a kernel for the checksum. A variable lives where its handle does."""
    while tf.is_symbolic_tensor(tensor):
        if tensor.op.type == "ReadVariableOp":
            tensor = tensor.op.inputs[0]
        captures = getattr(tensor.graph, "captures", ())
        captured = [outer for outer, inner in captures if inner is tensor]
        if not captured:
            break
        tensor = captured[0]
    return not devices.is_gpu(devices.short_name(tensor.device) or devices.default_device())


def _copy_of(tensor: Tensor) -> Tensor:
    for op in tensor.consumers():
        if op.type == "DeepCopy":
            return op.outputs[0]
    with tensor.graph.as_default(), internals.pause_tape():
        copy = tf.raw_ops.DeepCopy(x=tensor)
    internals.own_gradient.set(copy.op, lambda _, gradient: [gradient])
    return copy


def _checked(tensor: Tensor) -> Tensor:
    """`tensor` in the default graph, once it has been found to be as its own graph left it."""
    reader = next((op.name for op in tensor.consumers()), tensor.op.name)
    with tensor.graph.as_default(), internals.pause_tape():
        before = _checksum(tensor)
    with internals.pause_tape():
        is_same = tf.reduce_all(_checksum(tensor) == before)
        check = tf.raw_ops.Assert(condition=is_same, data=[str(changed(tensor, reader))])
    with tf.control_dependencies([check]):
        return tf.identity(tensor)
