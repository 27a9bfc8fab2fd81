"""A gated sum's arithmetic: by the kernels where they can run, and else by TensorFlow's ops."""

from functools import partial

import tensorflow as tf

from slimskip.backends.kernels.dispatch import gate_trial
from slimskip.backends.kernels.runtime.launch import Runner
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.kernel_runner import Family
from slimskip.backends.tensorflow.regions.traced import OwnOp
from slimskip.backends.tensorflow.tensors import shape_of


def add_scaled(runner: Runner | None, total: Tensor | None, term: Tensor, gate: Tensor) -> Tensor:
    """total + gate * term."""
    if runner is None or total is None:
        scaled = term * tf.cast(gate, term.dtype)
        return scaled if total is None else total + scaled
    from slimskip.backends.kernels import gated_sum  # loads Triton

    flat = gated_sum.add_scaled(runner, _flat(total), _flat(term), _flat(tf.cast(gate, tf.float32)))
    return tf.reshape(flat, shape_of(total))


def gating(runner: Runner) -> OwnOp:
    """From (term, gate) to `term`, with the gradients of their product. `addition` multiplies."""
    return OwnOp(
        "Mul",
        lambda term, _: term,
        lambda inputs, gradient: _gate_gradients(runner, gradient, *inputs),
    )


def addition(runner: Runner) -> OwnOp:
    """From (term, gate) and perhaps a total to the new total, for a term from `gating`."""
    return OwnOp(
        "AddN",
        lambda term, gate, total=None: add_scaled(runner, total, term, gate),
        lambda inputs, gradient: [gradient, None, gradient][: len(inputs)],
    )


def _gate_gradients(
    runner: Runner | None, gradient: Tensor, term: Tensor, gate: Tensor
) -> list[Tensor]:
    if runner is None:
        of_gate = tf.reduce_sum(tf.cast(gradient, tf.float32) * tf.cast(term, tf.float32))
        return [gradient * tf.cast(gate, gradient.dtype), tf.cast(of_gate, gate.dtype)]
    from slimskip.backends.kernels import gated_sum  # loads Triton

    operands = map(_flat, (gradient, term, tf.cast(gate, tf.float32)))
    of_term, of_gate = gated_sum.gate_gradients(runner, *operands)
    return [tf.reshape(of_term, shape_of(term)), tf.cast(of_gate[0], gate.dtype)]


def _flat(tensor: Tensor) -> Tensor:
    return tf.reshape(tensor, [-1])


FAMILY = Family(partial(gate_trial, add_scaled, _gate_gradients))
