"""Making a graph draw random numbers in their turn.

A dropout's bits depend on no activation. So those of all layers would be drawn at the start of the
step, or of a replay, and each be held until its layer runs.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.ops import traits

_KEY_OF_A_SEED = "StatelessRandomGetKeyCounter"


def in_turn() -> contextlib.AbstractContextManager[None]:
    """Meanwhile the key of each draw waits for the latest activation, and keeps its value."""
    if not internals.is_taping():
        return contextlib.nullcontext()
    graph, latest = tf.compat.v1.get_default_graph(), None

    def on_op(kind: Any, _: Any, __: Any, outputs: Any, *___: Any, **where: Any) -> Any:
        nonlocal latest
        if where.get("graph") is not graph or not outputs:
            return None
        if _makes_an_activation(outputs[0].op):
            latest = outputs[0]
        if kind != _KEY_OF_A_SEED or latest is None:
            return None
        key, counter = outputs
        return _after(key, latest), counter

    return internals.op_callback(on_op)


def order_copies(ops: Sequence[Any]) -> None:
    """The same for the ops of a replay, outside XLA."""
    latest = None
    for op in ops:
        if latest is not None and traits.is_random(op.type):
            internals.add_control_inputs(op)([latest])
        if _makes_an_activation(op):
            latest = op


def _makes_an_activation(op: Any) -> bool:
    if not (op.inputs and op.outputs) or op.type in traits.VIEWS or traits.why_not_pure(op.type):
        return False
    return bool(op.outputs[0].dtype.is_floating and (op.outputs[0].shape.rank or 0) > 1)


def _after(key: Tensor, activation: Tensor) -> Tensor:
    if not internals.compiling_with_xla():
        (waited,), _ = internals.after([key], [activation])
        return waited
    with internals.pause_tape():
        first = tf.reshape(tf.stop_gradient(activation), [-1])[:1]
        (zero,) = internals.barrier(tf.zeros((), key.dtype))  # XLA must not see that it is zero
        bit = tf.cast(tf.reduce_any(first > 0), key.dtype)
        return tf.bitwise.bitwise_xor(key, tf.bitwise.bitwise_and(bit, zero))
