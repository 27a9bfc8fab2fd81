"""A gated sum's arithmetic: by the kernels where they can run, and else by TensorFlow's ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from slimskip.backends.kernels.dispatch import gate_trial
from slimskip.backends.kernels.runtime.launch import Runner
from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.kernel_runner import Family
from slimskip.backends.tensorflow.tensors import shape_of


def add_scaled(runner: Runner | None, total: Tensor | None, term: Tensor, gate: Tensor) -> Tensor:
    """total + gate * term."""
    if runner is None or total is None:
        scaled = term * tf.cast(gate, term.dtype)
        return scaled if total is None else total + scaled
    from slimskip.backends.kernels import gated_sum  # loads Triton

    flat = gated_sum.add_scaled(runner, _flat(total), _flat(term), _flat(tf.cast(gate, tf.float32)))
    return tf.reshape(flat, shape_of(total))


def gated(runner: Runner, term: Tensor, gate: Tensor) -> Tensor:
    """`term`, with the gradients of gate * term. `add_scaled` does the multiplying."""

    @tf.custom_gradient
    def owner(term: Tensor, gate: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        return tf.identity(term), lambda gradient: _gate_gradients(runner, gradient, term, gate)

    return owner(term, gate)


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
