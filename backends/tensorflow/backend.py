"""TensorFlow as the backend of Keras."""

from typing import Any

import keras
import tensorflow as tf

from slimskip.backends.interface import Backend
from slimskip.backends.protocols.skips import SkipPass
from slimskip.backends.tensorflow import internals, memory
from slimskip.backends.tensorflow.compiled_step import CompiledStep, can_measure
from slimskip.backends.tensorflow.decoder.ops import TensorFlowDecoderOps
from slimskip.backends.tensorflow.decoder.recurrence import TensorFlowRecurrence
from slimskip.backends.tensorflow.decoder.step_buffer import StepBufferBase
from slimskip.backends.tensorflow.dense import bridge
from slimskip.backends.tensorflow.loss import head_ops
from slimskip.backends.tensorflow.loss.following import follow_head
from slimskip.backends.tensorflow.planning.entry import under_plan
from slimskip.backends.tensorflow.regions.entry import recompute, with_regions
from slimskip.backends.tensorflow.skips.fold_ops import float64_of_devices
from slimskip.backends.tensorflow.skips.ops import LeanOps


def _skips(forward: SkipPass, mode: str, layers: Any, inputs: list[Any], dtype: str) -> Any:
    if mode == "plain":
        return None
    tensors = [keras.ops.convert_to_tensor(x) for x in inputs]
    return with_regions(lambda regions: forward(LeanOps(regions, dtype), mode, tensors), layers)


def _decoder(step: Any, head: Any, mode: str, length: int | None, training: bool) -> Any:
    return TensorFlowDecoderOps(step, head, mode, length, training), mode != "plain"


BACKEND = Backend(
    "tensorflow",
    dense=bridge,
    recompute=recompute,
    plan=under_plan,
    memory=memory,
    skips=_skips,
    decoder=_decoder,
    recurrence=TensorFlowRecurrence(),
    step_buffer=StepBufferBase,
    follow_head=follow_head,
    compiled_heads=head_ops,
    compiled_step=lambda data: CompiledStep if can_measure(data) else None,
    traces_steps=True,
    exporting=internals.exporting,
    is_traced=lambda value: tf.is_tensor(value) and not tf.executing_eagerly(),
    as_tensor=tf.convert_to_tensor,
    float64_of=lambda weight: float64_of_devices(),
)
