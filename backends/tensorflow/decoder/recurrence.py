"""What Keras's recurrent layers need from TensorFlow to run in segments."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from slimskip.backends.protocols.decoder import Advance, Named
from slimskip.backends.protocols.types import Nest, Tensor
from slimskip.backends.tensorflow import internals
from slimskip.backends.tensorflow.decoder.ops import TensorFlowDecoderOps


class TensorFlowRecurrence:
    takes_whole_segments = False

    def trains(self, tensors: Sequence[Tensor], training: bool | None) -> bool:
        """A graph may be differentiated from outside, after it has been traced."""
        return bool(internals.is_taping() or (training and not tf.executing_eagerly()))

    def has_cudnn(self, weights: Sequence[Tensor], is_masked: bool) -> bool:
        return bool(tf.config.list_logical_devices("GPU"))

    def obstacle(self, tensors: Sequence[Tensor]) -> str | None:
        return None

    def scan(
        self, cell: Any, advance: Advance, carry: Nest, context: Nest, columns: Named
    ) -> tuple[Nest, Named]:
        ops = TensorFlowDecoderOps(cell, None, "lean", None, True)
        return ops.scan(advance, carry, context, columns, calls_head=False)
