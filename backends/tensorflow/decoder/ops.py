"""The decoder's primitives in TensorFlow."""

import functools
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from slimskip.backends.algorithms import segments
from slimskip.backends.algorithms.loss.cross_entropy import Head
from slimskip.backends.protocols.decoder import Advance, Named
from slimskip.backends.protocols.types import Nest, Tensor
from slimskip.backends.tensorflow.decoder.graph_scan import GraphScan, conformed
from slimskip.backends.tensorflow.decoder.step_buffer import StepBufferBase
from slimskip.backends.tensorflow.internals import pause_tape
from slimskip.backends.tensorflow.loss import head_ops
from slimskip.backends.tensorflow.ops import traits
from slimskip.backends.tensorflow.regions.entry import with_regions
from slimskip.backends.tensorflow.tensors import flatten, run_time_check, shape_of, widen

_IS_SOFTMAX = {"Softmax": True, "LogSoftmax": False, "BiasAdd": False}


@dataclass(frozen=True)
class TensorFlowDecoderOps:
    step: Any
    head: Any
    mode: str
    segment_steps: int | None
    training: bool
    loops_on_values = True

    @property
    def scans_in_place(self) -> bool:
        return bool(tf.executing_eagerly())

    def made_by_softmax(self, outputs: Tensor) -> bool | None:
        if not tf.is_symbolic_tensor(outputs):
            return None
        while outputs.op.type in (*traits.VIEWS, "Cast"):
            outputs = outputs.op.inputs[0]
        return _IS_SOFTMAX.get(outputs.op.type)

    def scan(
        self, advance: Advance, carry: Nest, context: Nest, columns: Named, *, calls_head: bool
    ) -> tuple[Nest, Named]:
        layers = [x for x in (self.step, self.head if calls_head else None) if x is not None]
        recomputes = segments.recomputes(self.mode, self.step)
        if tf.executing_eagerly():
            loop = functools.partial(segments.scan, self, advance, carry, context, columns)
            if not recomputes:
                return loop()
            return with_regions(lambda each: loop(each.recompute, self.segment_steps), layers)  # type: ignore[no-any-return]

        losses = sum(len(layer.losses) for layer in layers)
        first = {name: values[:, 0] for name, values in columns.items()}
        carry, outputs = advance(carry, context, first)
        if sum(len(layer.losses) for layer in layers) != losses:
            raise ValueError(
                "A loss cannot leave a graph loop. Return it among the step's extras and add it "
                "afterwards, or run eagerly. Received: a step that calls `add_loss` or has an "
                "activity regulariser"
            )
        rest = GraphScan(advance, carry, outputs, context, columns)
        if recomputes:
            return rest.recomputing(layers[0].name, self.segment_steps)
        return rest.keeping_activations(rest.step)

    def repeat_while(
        self, condition: Callable[[Nest], Tensor], body: Callable[[Nest], Nest], carry: Nest
    ) -> Nest:
        if tf.executing_eagerly():
            while condition(carry):
                carry = body(carry)
            return carry
        leaves = tf.nest.flatten(carry)
        leaves = [tf.constant(x) if isinstance(x, numbers.Number) else x for x in leaves]
        start, rebuild = flatten(tf.nest.pack_sequence_as(carry, leaves))
        end = tf.while_loop(
            lambda *tensors: condition(rebuild(tensors)),
            lambda *tensors: conformed(flatten(body(rebuild(tensors)))[0], start),
            start,
        )
        return rebuild(end)

    def new_buffer(self, steps: Any) -> StepBufferBase:
        # A graph may be saved and compiled elsewhere, so it gets ordinary ops.
        return StepBufferBase(steps, 1, self.mode if tf.executing_eagerly() else "plain")

    flatten = staticmethod(flatten)
    head_logits = staticmethod(head_ops.head_logits)
    head_log_probs = staticmethod(head_ops.head_log_probs)
    head_predictions = staticmethod(head_ops.head_predictions)
    without_gradients = pause_tape
    log_softmax = staticmethod(tf.nn.log_softmax)
    leaves = staticmethod(tf.nest.flatten)
    top_k = staticmethod(tf.math.top_k)
    take = staticmethod(tf.gather)
    shape = staticmethod(shape_of)
    reshape = staticmethod(tf.reshape)
    tanh = staticmethod(tf.tanh)
    log = staticmethod(tf.math.log)
    total = staticmethod(tf.reduce_sum)
    any = staticmethod(tf.reduce_any)
    widen = staticmethod(widen)

    def head_losses(
        self,
        features: Tensor,
        head: Head,
        targets: Tensor,
        scales: Tensor | None,
        smoothing: float,
        cap: float | None,
    ) -> Tensor:
        return head_ops.losses_and_predictions(
            features,
            head,
            targets,
            scales,
            smoothing,
            cap,
            training=self.training,
            is_fast=self.mode == "fast",
            predicts=False,
        )[0]

    def require_all(self, holds: Tensor, values: Tensor, message: str) -> Tensor:
        sound = tf.reduce_all(holds)
        culprit = tf.reduce_min(tf.where(holds, values.dtype.max, values))
        if tf.executing_eagerly() and not sound:
            raise ValueError(f"{message} {int(culprit)}")
        with tf.control_dependencies(run_time_check(sound, message, culprit)):
            return tf.where(sound, 0.0, float("nan"))

    def argmax(self, logits: Tensor, like: Tensor) -> Tensor:
        return tf.cast(tf.argmax(logits, -1), like.dtype)

    def pick(self, rows: Tensor, indices: Tensor) -> Tensor:
        return tf.gather(rows, indices, axis=1, batch_dims=1)

    def along(self, values: Tensor, rows: Tensor, columns: Tensor | None = None) -> Tensor:
        columns = tf.range(tf.shape(rows)[-1]) if columns is None else columns
        return tf.gather_nd(values, tf.stack([rows, rows * 0 + tf.cast(columns, rows.dtype)], -1))

    def arange(self, count: Any, like: Tensor) -> Tensor:
        return tf.range(count)

    def mean(self, rows: Tensor) -> Tensor:
        return tf.reduce_mean(rows, -1)

    def where(self, condition: Tensor, chosen: Tensor | float, otherwise: Tensor | float) -> Tensor:
        like: Tensor = chosen if tf.is_tensor(chosen) else otherwise
        return tf.where(
            condition, *(tf.convert_to_tensor(x, like.dtype) for x in (chosen, otherwise))
        )

    def cast(self, values: Tensor, like: Tensor) -> Tensor:
        return tf.cast(values, like.dtype)
