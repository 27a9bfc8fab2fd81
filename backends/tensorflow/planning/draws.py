"""Making XLA draw random numbers in their turn.

A dropout's bits depend on no activation. So XLA would draw those of all layers at the start of the
step, and hold each until its layer runs.
"""

import contextlib
from typing import Any

import tensorflow as tf

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.ops import traits

_KEY_OF_A_SEED = "StatelessRandomGetKeyCounter"


def in_turn() -> contextlib.AbstractContextManager[None]:
    """Meanwhile the key of each draw waits for the latest product, and keeps its value."""
    if not (internals.compiling_with_xla() and internals.is_taping()):
        return contextlib.nullcontext()
    graph, product = tf.compat.v1.get_default_graph(), None

    def on_op(kind: Any, _: Any, __: Any, outputs: Any, *___: Any, **where: Any) -> Any:
        nonlocal product
        if where.get("graph") is not graph:
            return None
        if kind in traits.CONTRACTIONS and outputs[0].dtype.is_floating:
            product = outputs[0]
        if kind != _KEY_OF_A_SEED or product is None:
            return None
        key, counter = outputs
        return tf.bitwise.bitwise_xor(key, _zero_after(product, key.dtype)), counter

    return internals.op_callback(on_op)


def _zero_after(tensor: Tensor, dtype: Any) -> Tensor:
    """The barrier keeps XLA from seeing that it is zero."""
    with internals.pause_tape():
        first = tf.reshape(tf.stop_gradient(tensor), [-1])[:1]
        (zero,) = internals.barrier(tf.zeros((), dtype))
        return tf.bitwise.bitwise_and(tf.cast(tf.reduce_any(first > 0), dtype), zero)
