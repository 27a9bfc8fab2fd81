"""What the executor of slabs needs from TensorFlow, whose tensors cannot be filled in pieces."""

from typing import Any

import numpy as np
import tensorflow as tf

from slimskip.backends.algorithms.slabs.executor import Index, SlabStore
from slimskip.backends.algorithms.slabs.program import SlabNode
from slimskip.backends.algorithms.slabs.spilling import Spill
from slimskip.backends.tensorflow import heap


class _OnHost:
    def __init__(self, array: Any) -> None:
        self._array = array

    def __getitem__(self, index: Index) -> Any:
        return tf.convert_to_tensor(self._array[index])

    def __setitem__(self, index: Index, part: Any) -> None:
        self._array[index] = np.asarray(part)


class TensorFlowSlabOps:
    def __init__(self, spill: Spill) -> None:
        self._spill = spill

    def make_room(self, latest: Any) -> None:
        heap.make_room([latest])

    def new_store(self, node: SlabNode, like: Any, is_spilled: bool) -> SlabStore:
        dtype = like.dtype.as_numpy_dtype
        array = self._spill(node.shape, dtype) if is_spilled else None
        return _OnHost(np.empty(node.shape, dtype) if array is None else array)

    stack = staticmethod(tf.stack)
    maximum = staticmethod(tf.maximum)
    minimum = staticmethod(tf.minimum)
